"""Casting 64-bit arrays to the 32 bits that JAX computes in, unless that would change their sense.

Ordinary rounding is accepted. What is refused is a value that is out of range, one that loses its
units, and rows whose differences drown in the rounding, as those of timestamps do.
"""

from collections.abc import Mapping

import jax
import numpy as np

from jaxrobust.arrays import AnyArray, is_traced
from jaxrobust.errors import InputError

_ROUNDINGS = 1000
"""A difference must be this many times the error that float32 gives it."""
_LARGE = 16
"""Below this, a difference that float32 blurs is more likely noise than a measurement."""
_NOISE = 1e-12
"""The relative difference between doubles that were meant to be equal."""
_FEWEST_ROWS = 8
_SAMPLED_VALUES = 1 << 20

FLOAT32_ADVICE = (
    "Subtract an offset or take the differences first, or compute in 64 bits with "
    'jax.config.update("jax_enable_x64", True). If the model rounds to float32 anyway, cast with '
    ".astype(np.float32)."
)


def narrowed(array: AnyArray, name: str) -> AnyArray:
    """The array in the dtype that JAX would give it."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype == dtype:
        return array
    if is_traced(array):
        return array.astype(dtype)
    with np.errstate(over="ignore"):
        narrow = np.asarray(array).astype(dtype)
    if dtype.kind in "iu" and (narrow != array).any():
        raise InputError(
            f"{name} holds integers from {array.min()} to {array.max()}, which do not fit in "
            f"{dtype}. Renumber them, or compute in 64 bits with "
            'jax.config.update("jax_enable_x64", True).'
        )
    if dtype.kind == "f":
        _require_values(np.asarray(array), narrow, name)
    return narrow


def narrowed_rows(arrays: Mapping[str, AnyArray]) -> list[AnyArray]:
    """`narrowed`, for named arrays of the same rows, which a model may subtract from each other."""
    results = [narrowed(array, name) for name, array in arrays.items()]
    rounded = {
        name: array
        for (name, array), result in zip(arrays.items(), results, strict=True)
        if array.dtype.kind == "f" and array.dtype != result.dtype and not is_traced(array)
    }
    if rounded and len(results[0]) >= _FEWEST_ROWS:
        _require_differences(rounded)
    return results


def _require_values(wide: np.ndarray, narrow: np.ndarray, name: str) -> None:
    limits = np.finfo(narrow.dtype)
    largest = np.fmax(np.fmax.reduce(wide, None, initial=0), -np.fmin.reduce(wide, None, initial=0))
    if 0 < largest < limits.tiny:
        raise InputError(
            f"{name} only reaches {largest:.3g}, which is zero in {narrow.dtype}. Rescale it, or "
            'compute in 64 bits with jax.config.update("jax_enable_x64", True).'
        )
    if largest <= 1 / limits.eps:
        return
    with np.errstate(invalid="ignore"):
        moved = abs(wide - narrow) > 0.5
    if moved.any():
        raise InputError(
            f"{name} holds {float(wide[moved][0])}, which {narrow.dtype} would round to "
            f"{float(narrow[moved][0])}. {FLOAT32_ADVICE}"
        )


def _require_differences(arrays: Mapping[str, AnyArray]) -> None:
    """Compare each column with its own first row, and with the column nearest to it in value."""
    rows = len(next(iter(arrays.values())))
    widths = [array[0].size for array in arrays.values()]
    sampled = max(_SAMPLED_VALUES // max(sum(widths), 1), _FEWEST_ROWS)
    stride = max(rows // sampled, 1)
    parts = [np.asarray(array[::stride]) for array in arrays.values()]
    table = np.concatenate([part.reshape(len(part), part[0].size) for part in parts], axis=1)
    table = np.where(np.isfinite(table), table, np.nan)
    names = np.repeat(np.arange(len(arrays)), widths)
    order = np.argsort(np.fmax.reduce(table, 0))
    table = table[:, order]
    error = table - table.astype(np.float32)
    size = np.fmax.reduce(abs(table), 0)
    comparisons = [
        (table - table[0], error - error[0]),
        (np.diff(table, prepend=np.nan), np.diff(error, prepend=np.nan)),
    ]
    for differences, errors in comparisons:
        difference = np.fmax.reduce(abs(differences), 0)
        blur = np.fmax.reduce(abs(errors), 0)
        lost = (size > _LARGE) & (difference > _NOISE * size) & (difference < _ROUNDINGS * blur)
        if lost.any():
            at = lost.argmax()
            raise InputError(
                f"{list(arrays)[names[order[at]]]} holds values near {size[at]:.6g} that differ by "
                f"at most {difference[at]:.3g}, and float32 would change those differences by up "
                f"to {blur[at]:.3g}. {FLOAT32_ADVICE}"
            )
