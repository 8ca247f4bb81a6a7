"""Refusing a table whose rows are not valid, and warning of columns that cannot change."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrobust.arrays import AnyArray, widen
from jaxrobust.errors import InputError
from jaxrobust.threats.lp import LpThreat
from jaxrobust.threats.per_row import ARGUMENTS

Names = Sequence[Any] | None
_MOST_NAMED = 6


def feature_name(index: Any, names: Names) -> str:
    """What a message calls the feature at a flat index: a frame's column, or else its number."""
    return f"feature {index}" if names is None else f"column {names[index]!r}"


def invalid_cells(threat: LpThreat, x: AnyArray) -> np.ndarray:
    """Marks what makes each row invalid, with shape (rows, flat features)."""
    with jax.ensure_compile_time_eval():
        return np.asarray(_invalid_cells(*threat.split(), x)).reshape(len(x), -1)


@jax.jit
def _invalid_cells(shared: LpThreat, limits: Any, x: AnyArray) -> Any:
    return shared.map(type(shared).invalid_features, limits, widen(x))


def check_columns(threat: LpThreat, shape: tuple[int, ...], names: Names) -> None:
    """Refuse levels that the bounds cannot hold, and warn if eps is too small for a step."""
    columns, rank = threat.columns(shape), len(shape) + 1
    given = (threat.over_rows(name, rank) for name in ARGUMENTS)
    arrays = np.broadcast_arrays(np.ones((1, *shape)), *(True if v is None else v for v in given))
    _, eps, lower, upper, free = (values.reshape(len(values), -1) for values in arrays)
    span, levels = upper - lower, columns.levels
    for bad, need in (
        ((levels > 0) & ~np.isfinite(span), "finite bounds to spread them between"),
        ((levels == 1) & (span > 0), "equal bounds. A continuous one has 0, and a boolean 2"),
    ):
        if bad.any():
            at = bad.any(0).argmax()
            raise InputError(
                f"levels is {levels[at]} for {feature_name(at, names)}, which needs {need}."
            )
    stride = np.where(levels > 1, span, 0) / np.maximum(levels - 1, 1)
    step = np.where(columns.grouped, threat.switch_distance, stride if threat.order else stride > 0)
    meant = free & (eps > 0)
    short = meant & (eps < step * (1 - 1e-6))
    if (stuck := np.flatnonzero(meant.any(0) & (short == meant).all(0))).size:
        listed = ", ".join(feature_name(at, names) for at in stuck[:_MOST_NAMED])
        more = f" and {len(stuck) - _MOST_NAMED} more" * (len(stuck) > _MOST_NAMED)
        warnings.warn(
            f"Under this {threat.name} threat, {listed}{more} can never change: a step or a change "
            f"of category there needs eps of {step[:, stuck].max():.7g}, and it is "
            f"{eps[:, stuck].max():.7g}. Raise eps (Linf takes one for each feature), or freeze "
            "them with mask.",
            stacklevel=2,
        )


def check_rows(threat: LpThreat, x: AnyArray, names: Names) -> None:
    """Refuse a clean row that the attacker could not submit either."""
    if not (invalid := invalid_cells(threat, x)).any():
        return
    row, at = divmod(int(invalid.argmax()), invalid.shape[1])
    columns, values = threat.columns(x.shape[1:]), np.asarray(x[row], np.float64).ravel()
    others = f" In all, {invalid.any(1).sum()} of {len(x)} rows are not valid."
    if columns.grouped[at]:
        group = threat.one_hot[columns.group[at]]
        label = list(group) if names is None else [names[index] for index in group]
        raise InputError(
            f"Row {row} of x has {values[list(group)].tolist()} in the one_hot group {label}, "
            f"where exactly one must be 1 and the rest 0.{others} Keep a column for every "
            "category, the first and a missing value included."
        )
    lower, upper = (
        np.broadcast_to(threat.over_rows(bound, x.ndim), x.shape)[row].flat[at]
        for bound in ("lower", "upper")
    )
    raise InputError(
        f"Row {row} of x has {values[at]:.7g} in {feature_name(at, names)}, not one of its "
        f"{columns.levels[at]} levels from {lower:.7g} to {upper:.7g}.{others} An integer column "
        "has upper - lower + 1 levels, and a continuous one 0."
    )
