"""Models whose work is all done outside JAX, so that the host calls them and compiles nothing."""

from typing import Any

from jaxrobust.models.bridge import Batch, BatchFunction
from jaxrobust.models.model import Model


def is_direct(model: Model) -> bool:
    """Whether it is such a model, or only wraps some."""
    if model.wraps:
        return all(map(is_direct, model.parts()))
    return isinstance(model.function.value, BatchFunction)


def draws_in_batches(model: Model) -> bool:
    """Whether it is random, and a search may draw for a whole tile at once."""
    functions = _functions(model)
    return model.stochastic and is_direct(model) and all(f.draws_in_batches for f in functions)


def batch_of(model: Model, x: Any) -> Batch:
    """The rows that suit every part of it that runs outside JAX."""
    batches = [function.batch(x, model.context) for function in _functions(model)] or [Batch()]
    return Batch(*map(min, zip(*batches, strict=True)))


def _functions(model: Model) -> list[BatchFunction]:
    own = model.function.value
    inner = [function for part in model.parts() for function in _functions(part)]
    return [own] if isinstance(own, BatchFunction) else inner
