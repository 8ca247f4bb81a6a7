"""Reading class labels in the forms that people have them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jaxrobust.arrays import AnyArray, as_array, is_traced
from jaxrobust.errors import InputError


def read_labels(labels: Any, rows: int, name: str = "y") -> Int[AnyArray, " rows"]:
    """Return class indices from indices, a column of them, whole floats or one-hot rows."""
    y = as_array(labels, name)
    if y.shape[:1] != (rows,) or y.ndim > 2:
        raise InputError(
            f"{name} must hold one class for each of the {rows} rows of x: got shape {y.shape}. "
            "For regression or segmentation, pass goal=jrb.Goal(loss, success)."
        )
    known = not is_traced(y)
    if known:
        y = np.asarray(y)
    if y.ndim == 2 and y.shape[1] > 1:
        y = _hot_classes(y, name)
    y = y.reshape(rows)
    if known and not (whole := np.isfinite(y) & (np.round(y) == y)).all():
        raise InputError(
            f"{name} must hold whole class numbers, but has {y[~whole][0]}. "
            "For regression, pass goal=jrb.Goal(loss, success)."
        )
    if known and (y.min() < 0 or y.max() >= 2**31):
        raise InputError(
            f"{name} runs from {y.min()} to {y.max()}, but classes count from 0. "
            f"For labels of -1 and 1, pass {name} > 0."
        )
    return y.astype(np.int32)


def _hot_classes(y: Any, name: str) -> Any:
    """Each one-hot row's class. Under a trace, a row with several labels or none gets -1."""
    binary, single = ((y == 0) | (y == 1)).all(1), (y != 0).sum(1) == 1
    if is_traced(y):
        return jnp.where(binary & ~single, -1, y.argmax(1))
    if (binary & single).all():
        return y.argmax(1)
    fault = f"{name} has shape {y.shape}, but its rows are not one-hot."
    goal = "pass them as y, with goal=jrb.Goal(loss, success)"
    if binary.all():
        raise InputError(f"{fault} For any number of labels a row, {goal}.")
    raise InputError(
        f"{fault} If they are scores for a loss of your own, such as a KL divergence, {goal}. "
        f"If only each row's top class matters, pass {name}.argmax(1)."
    )


def check_classes(labels: Any, classes: int, name: str = "y") -> None:
    """Refuse a label that the model has no logit for."""
    if (largest := int(np.max(np.asarray(labels)))) >= classes:
        raise InputError(
            f"{name} holds class {largest}, but the model has {classes} classes, 0 to "
            f"{classes - 1}. If the labels count from 1, subtract 1."
        )
