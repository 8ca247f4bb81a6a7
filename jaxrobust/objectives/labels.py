"""Reading class labels in the forms that people have them."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxrobust.arrays import AnyArray, as_array, is_traced
from jaxrobust.errors import InputError
from jaxrobust.narrowing import narrowed_rows

_SUM_TOLERANCE = 0.01
"""Enough for probabilities that were rounded to bfloat16."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Widths:
    """The number of columns of each argument that gave its labels one-hot or as probabilities."""

    columns: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, **labels: Any) -> "Widths":
        """From arguments by name. Those that hold class numbers are left out."""
        arrays = {name: as_array(value, name) for name, value in labels.items()}
        return cls(tuple((name, y.shape[1]) for name, y in arrays.items() if _has_columns(y)))

    def require(self, classes: int) -> None:
        """Refuse columns that cannot be the model's classes, one for one."""
        for name, width in self.columns:
            if width != classes:
                raise InputError(
                    f"{name} has {width} columns, but the model has {classes} classes. An encoder "
                    "leaves out a class that the rows lack, which shifts the later ones. Pass the "
                    f"class numbers, or encode them as np.eye({classes})[labels]."
                )


def read_labels(labels: Any, rows: int, name: str = "y") -> Int[AnyArray, " rows"]:
    """Return class indices from indices, a column of them, whole floats, or rows' top classes."""
    y = as_array(labels, name)
    if y.shape[:1] != (rows,) or y.ndim > 2:
        raise InputError(
            f"{name} must hold one class for each of the {rows} rows of x: got shape {y.shape}. "
            "For other tasks, pass goal=jrb.Regression(), jrb.Segmentation(...) or a jrb.Goal."
        )
    known = not is_traced(y)
    if known:
        y = np.asarray(y)
    if _has_columns(y):
        y = _top_classes(y, name)
    y = y.reshape(rows)
    if known and not (whole := np.isfinite(y) & (np.round(y) == y)).all():
        raise InputError(
            f"{name} must hold whole class numbers, but has {y[~whole][0]}. "
            "For regression, pass goal=jrb.Regression() or a jrb.Goal. Soft labels have one "
            "column a class."
        )
    if known and (y.min() < 0 or y.max() >= 2**31):
        raise InputError(
            f"{name} runs from {y.min()} to {y.max()}, but classes count from 0. "
            f"For labels of -1 and 1, pass {name} > 0."
        )
    return y.astype(np.int32)


def read_soft_labels(labels: Any) -> Float[AnyArray, "rows classes"] | None:
    """The probabilities that `read_labels` took the top classes of, unless all are 0 or 1."""
    y: Any = as_array(labels, "y")
    if not _has_columns(y) or not jnp.issubdtype(y.dtype, jnp.floating):
        return None
    if not is_traced(y):
        y = np.asarray(y, np.float32)
        return None if _is_binary(y).all() else y
    return jnp.where(
        _is_distribution(y)[:, None], y, jnp.arange(y.shape[1]) == y.argmax(1)[:, None]
    )


def read_per_row(values: Any, rows: int) -> AnyArray:
    """Read a `y` that is one array of any shape. Unless it is traced, it is then on the host."""
    y = as_array(values, "y")
    if y.shape[:1] != (rows,):
        raise InputError(f"y must have {rows} rows, as x has: got shape {y.shape}.")
    return narrowed_rows({"y": y if is_traced(y) else np.asarray(y)})[0]


def _has_columns(y: AnyArray) -> bool:
    """Whether the labels have one column a class."""
    return y.ndim == 2 and y.shape[1] > 1


def _top_classes(y: Any, name: str) -> Any:
    """Each row's top class. Under a trace, a row with several labels or none gets -1."""
    binary, distribution = _is_binary(y), _is_distribution(y)
    if is_traced(y):
        return jnp.where(binary & ~distribution, -1, y.argmax(1))
    if distribution.all():
        return y.argmax(1)
    fault = f"{name} has shape {y.shape}, but its rows are not one-hot"
    if binary.all():
        raise InputError(
            f"{fault}. For any number of labels a row, pass goal=jrb.MultiLabel() or a jrb.Goal."
        )
    raise InputError(
        f"{fault}, and row {np.argmin(distribution)} is not probabilities that sum to 1. Pass "
        "logits through a softmax. For other values, pass goal=jrb.Regression() or a jrb.Goal."
    )


def _is_binary(y: Any) -> Any:
    return ((y == 0) | (y == 1)).all(1)


def _is_distribution(y: Any) -> Any:
    return (y >= 0).all(1) & (abs(y.astype(np.float32).sum(1) - 1) <= _SUM_TOLERANCE)


def check_classes(labels: Any, classes: int, name: str = "y") -> None:
    """Refuse a label that the model has no logit for."""
    if (largest := int(np.max(np.asarray(labels)))) >= classes:
        raise InputError(
            f"{name} holds class {largest}, but the model has {classes} classes, 0 to "
            f"{classes - 1}. If the labels count from 1, subtract 1."
        )
