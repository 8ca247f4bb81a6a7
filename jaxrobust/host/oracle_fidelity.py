"""The fidelity check of a deployed system that is reached through an `Oracle`."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from scipy import special

from jaxrobust.arrays import as_array
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.checks.fidelity import check_fidelity
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model
from jaxrobust.queries.oracle import Interface, Oracle, read_answers, to_bytes
from jaxrobust.threats.base import Threat


def oracle_fidelity(
    model: Model, oracle: Oracle, x: np.ndarray, threat: Threat, context: Any = None
) -> Check:
    """`check_fidelity`, on what the oracle can be sent, and to the precision that it answers in."""
    interface, forward = oracle.interface, jax.jit(lambda model, x: model(x))
    if interface.encoding == "uint8":
        x = _on_the_grid(x, threat)
    refusals: list[np.ndarray] = []

    def deployed(x: np.ndarray, context: Any = None) -> np.ndarray:
        answers = oracle.call(x, threat, lambda: jax.random.key(len(refusals)), context)
        read = read_answers(answers, interface, len(x))
        ours = np.asarray(forward(model.given(context), x), np.float64)
        if interface.output == "labels":
            refusals.append(read < 0)
            return np.where(read < 0, ours.argmax(1), read)
        refusals.append(np.isnan(read).reshape(len(x), -1).all(1))
        return _nearest_reading(np.asarray(as_array(answers, "The answer"), float), ours, interface)

    check = check_fidelity(model, deployed, x, output=interface.output, context=context)
    if not (check.passed and (refused := int(np.concatenate(refusals)[: len(x)].sum()))):
        return check
    finding = (
        f"The deployed system refused {refused} of {len(x)} inputs, and agrees with the attacked "
        "model on the rest."
    )
    return replace(check, verdict=Verdict.INCONCLUSIVE, finding=finding, required=False)


def _on_the_grid(x: np.ndarray, threat: Threat) -> np.ndarray:
    """The inputs that the oracle will see, so that the wrapper gets the same."""
    lower, upper = np.asarray(threat.lower), np.asarray(threat.upper)
    if not np.isfinite(upper - lower).all():
        raise InputError(
            'encoding="uint8" maps the threat\'s bounds to 0 and 255, but they are not finite. '
            "Give the threat bounds=(lower, upper)."
        )
    return (lower + to_bytes(x, threat) / 255 * (upper - lower)).astype(x.dtype)


def _nearest_reading(answers: np.ndarray, ours: np.ndarray, interface: Interface) -> np.ndarray:
    """Of all the scores that the interface would report as `answers`, the nearest to ours."""
    probabilities = interface.output == "probabilities"
    if answers.size == len(answers) and ours.shape[1:] == (2,):
        score = answers.reshape(-1, 1)
        answers = np.hstack([1 - score if probabilities else 0 * score, score])
    if answers.shape != ours.shape or ours.ndim != 2:
        return answers
    told = np.isfinite(answers)
    if probabilities:
        expected = special.softmax(ours, axis=1)
    else:  # Logits are only known up to a shift.
        gaps = np.ma.masked_invalid(np.where(told, answers, np.nan) - ours)
        expected = ours + ((gaps.max(1) + gaps.min(1)) / 2).filled(0)[:, None]
    half = 0 if interface.decimals is None else 10.0**-interface.decimals / 2
    low, high = answers - half, answers + half
    # A class that is left out is below every reported one. A refused row says nothing.
    hidden = ~told if interface.top_k is not None else np.isnan(answers).all(1, keepdims=True)
    lowest = np.where(told, high, np.inf).min(1, keepdims=True)
    return np.clip(expected, np.where(hidden, -np.inf, low), np.where(hidden, lowest, high))
