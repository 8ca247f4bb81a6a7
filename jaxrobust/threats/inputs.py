"""Reading clean inputs, and refusing those that do not match their threat."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxrobust.arrays import AnyArray, is_sharded, is_traced, take_rows
from jaxrobust.errors import InputError
from jaxrobust.frames import column_names
from jaxrobust.narrowing import FLOAT32_ADVICE, narrowed_rows
from jaxrobust.threats.base import GRID_TOLERANCE, Point, Threat, fit
from jaxrobust.threats.batch import read_batch
from jaxrobust.threats.l0 import L0
from jaxrobust.threats.linf import Linf
from jaxrobust.threats.lp import LpThreat
from jaxrobust.threats.per_row import ARGUMENTS
from jaxrobust.threats.validity import Names, check_columns, check_rows, feature_name

_BLOCK_BYTES = 1 << 22
_BOUND_TOLERANCE = 1e-5
"""How far outside its bounds rounding may leave a clean value, relative to their magnitude."""
_FEWEST_STEPS = 16
"""How many float32 values a radius must span, if the inputs were given as doubles."""


def read_inputs(x: Any, threat: Threat | None = None) -> AnyArray:
    """Return `x` as a float batch. Values are checked where they are known, and shapes always."""
    names = column_names(x)
    table = threat if isinstance(threat, LpThreat) and threat.is_table else None
    given = read_batch(x, any_numbers=names is not None or table is not None)
    (x,) = narrowed_rows({"x": given})
    if threat is not None:
        _check_shapes(threat, x.shape)
        _check_labels(threat, names)
    if table is not None and not is_traced(table):
        check_columns(table, x.shape[1:], names)
    if not is_traced((x, threat)):
        seen = _summarise(x, threat)
        _check_finite(x, seen, names)
        if threat is not None:
            _check_range(threat, seen.smallest, seen.largest, names)
            _check_own_range(threat, x, names)
            _check_scale(threat, x.ndim, seen)
            _check_grid(threat, seen.off_grid, float(jnp.finfo(x.dtype).eps))
            if x.dtype != given.dtype:
                _check_resolution(threat, seen, names)
        if table is not None:
            check_rows(table, x, names)
    return x


def require_resolution(x: np.ndarray, threat: Threat) -> None:
    """For `x` that has been narrowed from doubles already, what `read_inputs` would have asked."""
    _check_shapes(threat, x.shape)
    _check_resolution(threat, _summarise(x, None), None)


class _Summary(NamedTuple):
    smallest: np.ndarray
    largest: np.ndarray
    fractional: bool
    off_grid: float


def _summarise(x: AnyArray, threat: Threat | None) -> _Summary:
    """Reduce a sharded batch where it is, and any other in blocks, as it may not fit in memory."""
    if is_sharded(x):
        return _Summary(*jax.device_get(_summarise_block(x, threat, jnp)))
    x = np.asarray(x)
    rows = max(_BLOCK_BYTES // x[0].nbytes, 1)
    parts = (slice(at, at + rows) for at in range(0, len(x), rows))
    blocks = (_summarise_block(x[part], threat and _of_rows(threat, part), np) for part in parts)
    merges: Any = np.minimum, np.maximum, np.maximum, np.maximum
    return functools.reduce(
        lambda a, b: _Summary(*(merge(*pair) for merge, *pair in zip(merges, a, b, strict=True))),
        blocks,
    )


def _of_rows(threat: Threat, rows: slice) -> Threat:
    shared, limits = threat.split()
    return shared.with_rows(take_rows(limits, rows))


def _summarise_block(x: AnyArray, threat: Threat | None, xp: Any) -> _Summary:
    x, off = xp.asarray(x, jnp.promote_types(x.dtype, np.float32)), 0.0
    with np.errstate(invalid="ignore"):
        if threat is not None and threat.is_discrete and not threat.is_table:
            lower, upper = (np.asarray(threat.over_rows(n, x.ndim)) for n in ("lower", "upper"))
            position = (x - lower) / np.where(upper > lower, upper - lower, 1) * (threat.levels - 1)
            free = True if threat.mask is None else np.asarray(threat.over_rows("mask", x.ndim))
            off = (abs(position - xp.round(position)) * free).max()
        return _Summary(x.min(0), x.max(0), (x != xp.round(x)).any(), off)


def require_threat(threat: Any) -> Threat:
    """Refuse anything else, such as a bare eps."""
    if isinstance(threat, list | tuple) and any(isinstance(each, Threat) for each in threat):
        raise InputError(
            "A list of threats is a union, which only jrb.evaluate and jrb.measure take. Here, "
            "make one call for each threat."
        )
    if not isinstance(threat, Threat):
        raise InputError(f"threat must be one such as jrb.Linf(8 / 255): got {threat!r}.")
    return threat


def is_valid_input(threat: Threat, origin: Point) -> Bool[Array, ""]:
    """Whether one clean input is finite, in bounds and a valid row. It works under a trace."""
    low, high = _tolerant_bounds(fit(threat.lower, origin), fit(threat.upper, origin), jnp)
    valid = jnp.isfinite(origin) & (origin >= low) & (origin <= high)
    if isinstance(threat, LpThreat) and threat.is_table:
        valid &= ~threat.invalid_features(origin)
    return jnp.all(valid)


def _tolerant_bounds(lower: Any, upper: Any, xp: Any) -> tuple[Any, Any]:
    finite = [xp.where(xp.isfinite(bound), abs(bound), 0) for bound in (lower, upper)]
    slack = _BOUND_TOLERANCE * xp.maximum(*finite)
    return lower - slack, upper + slack


def _check_labels(threat: Threat, columns: Names) -> None:
    """A pandas series is read by position, so its labels must be in the order of the columns."""
    for name, labels in threat.labels:
        if columns and set(labels) == set(columns) and list(labels) != list(columns):
            raise InputError(
                f"{ARGUMENTS.get(name, name)} is a series in the order {list(labels)}, but the "
                f"columns of x are {list(columns)}. Put it in their order, with [x.columns]."
            )


def _check_shapes(threat: Threat, batch: tuple[int, ...]) -> None:
    limits, features = threat.split()[1], batch[1:]
    for name, argument in ARGUMENTS.items():
        if name in limits:
            _check_per_row_shape(argument, limits[name].shape, batch)
        elif (array := getattr(threat, name)) is not None and not _fits(
            array.shape, (1, *features)
        ):
            raise InputError(
                f"{argument} has shape {array.shape}, which does not broadcast over one example of "
                f"shape {features}. Per-channel values have shape (C,) with channels last, and "
                "(C, 1, 1) with channels first. For an entry for each row, wrap it in jrb.PerRow."
            )
    if not _fits(shape := np.shape(threat.levels), (1, *features)):
        raise InputError(f"levels has shape {shape}, but one example has shape {features}.")
    if isinstance(threat, LpThreat) and threat.is_table:
        threat.columns(features)  # It refuses an index that the example lacks.


def _check_per_row_shape(argument: str, shape: tuple[int, ...], batch: tuple[int, ...]) -> None:
    if shape[0] != batch[0]:
        raise InputError(f"{argument} is a PerRow of {shape[0]} rows, but x has {batch[0]}.")
    leading = shape + (1,) * (len(batch) - len(shape))
    could_lead = leading != shape and math.prod(shape[1:]) > 1 and _fits(leading, batch)
    if could_lead or not _fits(shape[1:], batch[1:]):
        advice = f"such as {leading}" if could_lead else "of the same length or of length 1"
        raise InputError(
            f"{argument} is a PerRow of shape {shape}, which does not line up with x of shape "
            f"{batch}. Give it an axis for each of x's, {advice}."
        )


def _fits(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    sizes = zip(shape[::-1], full[::-1], strict=False)
    return len(shape) <= len(full) and all(size in (1, whole) for size, whole in sizes)


def _check_finite(x: AnyArray, seen: _Summary, names: Names) -> None:
    if not (np.isfinite(seen.smallest).all() and np.isfinite(seen.largest).all()):
        rows = np.flatnonzero([not np.isfinite(row).all() for row in np.asarray(x)])
        at = np.argmin(np.isfinite(np.asarray(x[rows[0]])))
        where = f", {feature_name(at, names)}" * (x.ndim == 2)
        raise InputError(
            f"x holds NaN or infinity in {len(rows)} rows, first in row {rows[0]}{where}. "
            "Fill or drop missing values before evaluating."
        )


def _check_range(threat: Threat, smallest: np.ndarray, largest: np.ndarray, names: Names) -> None:
    lower, upper = np.asarray(threat.lower), np.asarray(threat.upper)
    low, high = _tolerant_bounds(lower, upper, np)
    if (smallest >= low).all() and (largest <= high).all():
        return
    if lower.size > 1 or upper.size > 1 or names is not None:
        outside = ((smallest < low) | (largest > high)).reshape(smallest.shape)
        feature = tuple(int(i) for i in np.argwhere(outside)[0])
        label = f"Feature {feature}" if names is None else f"Column {names[feature[0]]!r}"
        hint = f"{label} runs from {smallest[feature]:.4g} to {largest[feature]:.4g}."
        if lower.size == upper.size == 1:
            hint += " Each bound may be an array with an entry for each column."
    elif smallest.min() >= 0 and 16 * upper < largest.max() <= 255:
        hint = "It looks like the 0-255 scale: pass x / 255, and give eps on that scale."
    else:
        hint = (
            "If x is standardised, move that step into the model, or give the bounds and eps in "
            "standardised units: (0 - mean) / std, (1 - mean) / std and eps / std. If x has no "
            "bounds, pass bounds=None."
        )
    raise InputError(
        f"x runs from {smallest.min():.4g} to {largest.max():.4g}, outside the threat's bounds "
        f"({lower.min():.4g}, {upper.max():.4g}). {hint}"
    )


def _check_own_range(threat: Threat, x: AnyArray, names: Names) -> None:
    if not {"lower", "upper"} & set(threat.per_row):
        return
    lower, upper = (np.asarray(threat.over_rows(name, x.ndim)) for name in ("lower", "upper"))
    low, high = _tolerant_bounds(lower, upper, np)
    if (outside := (x < low) | (x > high)).any():
        at = np.unravel_index(int(outside.argmax()), x.shape)
        least, most = (np.broadcast_to(bound, x.shape)[at] for bound in (lower, upper))
        label = feature_name(at[1] if x.ndim == 2 else tuple(map(int, at[1:])), names)
        raise InputError(
            f"Row {at[0]} of x has {float(x[at]):.4g} in {label}, "
            f"outside that row's bounds ({least:.4g}, {most:.4g})."
        )


def _check_scale(threat: Threat, rank: int, seen: _Summary) -> None:
    """Catch images whose eps or bounds were meant for the other of the 0-1 and 0-255 scales."""
    upper, eps = np.asarray(threat.upper), float(np.max(np.asarray(threat.eps)))
    byte_bounds, largest = bool((upper == 255).all()), float(seen.largest.max())
    if byte_bounds and rank > 2 and 0 < largest <= 1 <= eps and seen.fractional:
        raise InputError(
            f"The bounds are on the 0-255 scale, but x only reaches {largest:.4g}. "
            "Use bounds=(0, 1), and divide eps by 255."
        )
    maybe_bytes = byte_bounds or (np.isinf(upper).all() and rank > 2 and not seen.fractional)
    if isinstance(threat, Linf) and maybe_bytes and 16 < largest <= 255 and 0 < eps < 0.25:
        raise InputError(
            f"x is on the 0-255 scale, where eps={eps:.4g} is a fraction of one grey level. "
            f"Pass eps={eps * 255:.4g}, or x / 255 with bounds=(0, 1)."
        )


def _check_resolution(threat: Threat, seen: _Summary, names: Names) -> None:
    """Refuse doubles that, once rounded, could hardly move within eps."""
    if isinstance(threat, L0) or (threat.is_discrete and not threat.is_table):
        return
    size = np.maximum(abs(seen.smallest), abs(seen.largest))[None]
    eps = np.broadcast_to(threat.eps, size.shape)
    coarse = (eps > 0) & (eps < _FEWEST_STEPS * np.spacing(size))
    if threat.mask is not None:
        coarse &= np.asarray(threat.mask)
    if threat.levels is not None:
        coarse &= np.asarray(threat.levels) == 0
    if coarse.any():
        at = int(coarse.argmax())
        raise InputError(
            f"x reaches {size.flat[at]:.6g} in {feature_name(at, names)}, where float32 moves in "
            f"steps of {np.spacing(size.flat[at]):.2g}. That is too coarse for a radius of "
            f"{eps.flat[at]:.4g}. {FLOAT32_ADVICE}"
        )


def _check_grid(threat: Threat, off: float, precision: float) -> None:
    if off and off > max(GRID_TOLERANCE, precision * threat.levels):
        raise InputError(
            f"levels={threat.levels} puts every value on a grid between the bounds, but x is up to "
            f"{off:.2g} of a level off it. Round x to the grid first, or drop levels."
        )
