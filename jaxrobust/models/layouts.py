"""Finding out why a model fails on a batch, by trying it on batches of other shapes."""

import contextlib
import math
from collections.abc import Callable, Iterator

from jaxrobust.errors import InputError

Shape = tuple[int, ...]

_ONE_ROW = (
    "It works on one row, so its batch size is fixed, as by reshape(1, -1) or view(1, -1). Write "
    "len(x) for that 1. Or wrap a function that calls it row by row: "
    "jax.vmap(lambda row: fn(row[None])[0]) in JAX, "
    "lambda x: torch.cat([fn(row[None]) for row in x]) in PyTorch, and the same with "
    "np.concatenate in NumPy."
)
_NO_BATCH = (
    "It works on one example without the batch axis. Wrap a function of a batch: jax.vmap(fn) in "
    "JAX, lambda x: torch.stack([fn(row) for row in x]) in PyTorch, and the same with np.stack in "
    "NumPy."
)
_ANY_BATCH = "It must take any number of rows, of the shape and dtype of those of x."


@contextlib.contextmanager
def advising_on_layout(shape: Shape, call: Callable[[Shape], object]) -> Iterator[None]:
    """Turn a model's failure on a batch into an `InputError` that says what it takes instead.

    Args:
        shape: The shape of that batch.
        call: Calls the model on a blank batch of the shape that it is given.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # A wrong shape raises whatever the model's framework likes.
        fitting = (advice for other, advice in _alternatives(shape) if _works(call, other))
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"The model fails on a batch of shape {shape}. {next(fitting, _ANY_BATCH)} Its own "
            f"error was {type(error).__name__}: {reason}."
        ) from error


def _alternatives(shape: Shape) -> Iterator[tuple[Shape, str]]:
    rows, *row = shape
    if len(row) > 1:
        yield (rows, row[-1], *row[:-1]), "It takes channels first: pass np.moveaxis(x, -1, 1)."
        yield (rows, *row[1:], row[0]), "It takes channels last: pass np.moveaxis(x, 1, -1)."
        yield (rows, math.prod(row)), "It takes flat rows: pass x.reshape(len(x), -1)."
    yield (rows, 1, *row), "It takes an axis of channels: pass x[:, None]."
    yield (rows, *row, 1), "It takes an axis of channels: pass x[..., None]."
    yield (1, *row), _ONE_ROW
    yield tuple(row), _NO_BATCH


def _works(call: Callable[[Shape], object], shape: Shape) -> bool:
    try:
        call(shape)
    except Exception:
        return False
    return True
