"""Refusals that need the model's answers on the clean inputs. They run on the host."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrobust.arrays import take_rows, widen
from jaxrobust.core.devices import Launcher
from jaxrobust.core.judge import Judgement, judge
from jaxrobust.core.task import Rows, Task
from jaxrobust.core.tiles import Backend
from jaxrobust.errors import InputError

SOFTMAX_MESSAGE = (
    "The model's outputs are never negative and sum to 1, so it seems to end in a softmax. Taken "
    'as logits, they flatten the loss and weaken every attack. Pass output="probabilities", or '
    "better, remove the softmax."
)


def looks_like_probabilities(task: Task, outputs: np.ndarray) -> bool:
    """Whether outputs that were declared as logits are a distribution in every row."""
    if not task.goal.classifies or task.model.output != "logits":
        return False
    return is_distribution(task.goal.logits(outputs))


def is_distribution(outputs: np.ndarray) -> bool:
    """Whether every row is never negative and sums to 1."""
    return bool((outputs >= 0).all() and np.allclose(outputs.sum(1), 1, atol=4e-3, rtol=0))


def screen(launch: Launcher, task: Task, rows: Rows, clean: Judgement, chunk: int) -> int:
    """Refuse labels that are out of range, and a model whose rows affect each other.

    Returns:
        The forward passes made.
    """
    task.goal.check_labels(rows.aim, task.goal.logits(clean.outputs).shape[-1])
    first = np.minimum(np.arange(chunk), len(rows.x) - 1)
    few = take_rows(jax.device_get(rows), first)
    if chunk < 2:
        return 0

    def predict(points: Array) -> np.ndarray:
        if task.model.stochastic:  # Verdicts send its rows one by one, which would hide the fault.
            return np.asarray(launch.fetch(launch(_with_one_key, task, None, points)))
        return np.asarray(judge(launch, task, few, points, 1, chunk)[0].outputs)

    # Reversed, and drawn halfway to one value, the mates stay within the range of the data.
    wide = few.x.astype(jnp.promote_types(few.x.dtype, np.float32))
    swapped = ((wide[::-1] + wide.min()) / 2).astype(few.x.dtype)
    swapped[::2] = few.x[::2]
    outputs = predict(few.x) if task.model.stochastic else np.asarray(clean.outputs)[first]
    if not differs(predict(swapped)[::2], outputs[::2]):
        return chunk * (1 + task.model.stochastic)
    if differs(predict(few.x), outputs):
        raise InputError(
            "The model gave two different answers for the same batch. Turn Dropout off, or if the "
            "randomness is part of the defence, take a key and pass stochastic=True."
        )
    raise InputError(
        "A row's outputs changed when the other rows of its batch did. The usual cause is "
        "BatchNorm in training mode, or a normalisation over the whole batch. Switch the model to "
        "inference, and use stored statistics."
    )


def _with_one_key(backend: Backend, task: Task, _: None, x: Array) -> Array:
    return widen(task.model(x, task.key))


def differs(a: Any, b: Any, tolerance: float = 1e-3) -> bool:
    """Whether two batches of outputs differ by more than rounding."""
    a, b = (np.nan_to_num(v, posinf=0, neginf=0) for v in (a, b))
    return bool(np.abs(a - b).max() > tolerance * np.abs(b).max())
