"""Choosing the inputs that the gradient is checked on, and the scale of their features."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.checks.gradient.probes import Domain, loss_and_noise, output_precision
from jaxrobust.checks.gradient.surfaces import Surfaces
from jaxrobust.errors import InputError
from jaxrobust.objectives.goals import Aim
from jaxrobust.threats.base import Threat

_SCANNED = (8, 40)
"""How many rows have been scored after each look for right, wrong and unsaturated ones."""

_SATURATED = 1e-4
"""A loss that moves less than this for a unit change of the logits has saturated."""


class Inputs(NamedTuple):
    """The chosen rows.

    Attributes:
        rows: Their positions in the user's batch.
        x: The inputs.
        aim: Their labels.
        correct: Whether the model gets each right.
        saturated: Whether the loss has stopped responding to the outputs.
        compared_aim: `aim`, with a saturated row's label replaced by its runner-up. A float32
            softmax loses the true class's term there, in sound wrappers too.
    """

    rows: np.ndarray
    x: np.ndarray
    aim: Aim
    correct: np.ndarray
    saturated: np.ndarray
    compared_aim: Aim


def choose_inputs(
    surfaces: Surfaces, x: np.ndarray, aim: Any, wanted: int, rng: np.random.Generator
) -> Inputs:
    """Take up to half from the rows that the model gets wrong, and prefer unsaturated ones."""
    order, goal = rng.permutation(len(x)), surfaces.goal
    parts: list[np.ndarray] = []
    for scanned in _SCANNED:
        done = sum(map(len, parts))
        parts.append(surfaces.predict(x[order[done : max(scanned, wanted + done)]]))
        outputs: Any = np.concatenate(parts)
        rows = order[: len(outputs)]
        goal.check_outputs(outputs)
        goal.check_labels(aim, goal.logits(outputs).shape[-1])
        seen = take_rows(aim, rows)
        correct = (
            goal.logits(outputs).argmax(1) == seen.y
            if goal.classifies
            else np.ones(len(rows), bool)
        )
        finite, saturated = _condition(surfaces, outputs, seen)
        good = finite & ~saturated
        mixed = (good & ~correct).any() or not goal.classifies
        if len(rows) == len(x) or (mixed and (good & correct).any() and good.sum() >= wanted):
            break
    if not finite.any():
        raise InputError(
            "The loss is NaN or infinite on every row tried, so there is nothing to differentiate. "
            "Check the weights and the scale of x."
        )
    ranked = np.argsort(saturated, kind="stable")
    right, wrong = (ranked[(finite & side)[ranked]] for side in (correct, ~correct))
    picks = np.resize(
        np.concatenate([right[:1], wrong[: wanted // 2], right[1:], wrong[wanted // 2 :]]), wanted
    )
    chosen = compared = take_rows(seen, picks)
    if goal.classifies and chosen.target is None and saturated[picks].any():
        logits = goal.logits(outputs[picks])
        others = np.where(np.arange(logits.shape[1]) == chosen.y[:, None], -np.inf, logits)
        compared = Aim(np.where(saturated[picks], others.argmax(1), chosen.y).astype(np.int32))
    return Inputs(rows[picks], x[rows[picks]], chosen, correct[picks], saturated[picks], compared)


def _condition(surfaces: Surfaces, outputs: np.ndarray, aim: Aim) -> tuple[np.ndarray, np.ndarray]:
    """Whether each row's loss is finite, and whether it has saturated."""
    loss, noise = loss_and_noise(surfaces, outputs, aim)
    size = np.abs(outputs.astype(np.float64)).reshape(len(outputs), -1).max(1)
    flat = noise < _SATURATED * output_precision(outputs) * size
    return np.isfinite(loss), flat & surfaces.goal.classifies


def find_domain(data: np.ndarray, chosen: np.ndarray, box: Threat) -> Domain:
    """Images and signals have one scale. The columns of a table each have their own."""
    dtype = jnp.promote_types(data.dtype, np.float32)
    x = (data if data.ndim == 2 else chosen).astype(dtype)
    axis = 0 if data.ndim == 2 else None
    spread, size = np.ptp(x, axis=axis), np.abs(x).max(axis=axis)
    scale = np.maximum(spread, 0.1 * size)
    scale = np.where(scale > 0, scale, np.max(scale) or 1)
    low, high, scale = (
        np.broadcast_to(np.asarray(values, dtype), (1, *data.shape[1:])).ravel()
        for values in (box.lower, box.upper, scale)
    )
    return Domain(low, high, scale)
