"""The outputs of the model as given: a module or a file itself, and not its translation."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrobust.arrays import AnyArray, take_rows, widen
from jaxrobust.errors import CannotBoundError
from jaxrobust.models.context import first_row
from jaxrobust.models.model import Model
from jaxrobust.program.compat import Jitted

_ROWS = 32
_TOLERANCE = 1e-3


def as_given(model: Model, x: AnyArray, context: PyTree) -> Model:
    """A translated model's original, ready for rows like these, or else the model."""
    return (model.original or model).given(first_row(context)).current(x[:1]).given(None)


def scores(model: Model, x: AnyArray, keys: PRNGKeyArray | None = None) -> np.ndarray:
    """A batch's logits. A model outside JAX is called with nothing compiled around it."""
    return np.asarray((_logits if model.on_host else _compiled_logits)(model, x, keys))


def clean_scores(model: Model, x: np.ndarray, context: PyTree) -> np.ndarray:
    """Every row's logits, in batches of one size, with products in full float32."""
    model = as_given(model, x, context)
    size = min(_ROWS, len(x))
    batches = np.resize(np.arange(len(x)), (-(-len(x) // size), size))
    with jax.default_matmul_precision("highest"):
        parts = [scores(model.given(take_rows(context, rows)), x[rows]) for rows in batches]
    return np.concatenate(parts)[: len(x)]


def require_agreement(bounded: np.ndarray, given: np.ndarray) -> None:
    """Refuse a proof unless the program that was bounded gives the model's outputs for a row."""
    if not np.abs(bounded - given).max() <= _TOLERANCE * max(np.abs(given).max(), 1):
        raise CannotBoundError(
            "The model as given has other outputs than its program has for a row alone, so a bound "
            "on that program would say nothing of it. Either it mixes the rows of a batch, or it "
            "rounds more coarsely than float32, or its translation is wrong."
        )


def _logits(model: Model, x: Any, keys: PRNGKeyArray | None) -> Array:
    return widen(model.predict_rows(x, keys))


_compiled_logits = Jitted(_logits, optimised=True)
