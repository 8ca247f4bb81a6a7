"""Judging points that were made elsewhere, or earlier."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.core.records import Cost
from jaxrobust.host.reference import reference_of, rejudge
from jaxrobust.host.session import Session
from jaxrobust.threats.base import GRID_TOLERANCE, Threat
from jaxrobust.threats.lp import LpThreat
from jaxrobust.threats.validity import invalid_cells

_ROUNDING = 1e-6
"""How far outside the box another library's clipping may leave a value, relative to its range."""
_BLOCK = 256


class Replayed(NamedTuple):
    """Verdicts on clean rows and points, and which are within the ball, or are no valid input.

    Each verdict is a `Judgement` of NumPy arrays.
    """

    clean: Any
    judged: Any
    within: np.ndarray
    outside: np.ndarray


def replay(session: Session, points: np.ndarray) -> Replayed:
    """Judge on the draws of a report's last verification, and check levels and groups too."""
    problem = session.problem
    threat = problem.threat
    clean = session.state.clean
    judged = session.judge(points)
    if (reference := reference_of(problem.model)) is not None:
        clean = rejudge(problem, reference, problem.rows.x, clean)
        judged = rejudge(problem, reference, points, judged)
        session.charge(Cost(2 * len(points) * problem.draws))
    within = judged.feasible
    if not within.all():
        within = within | session.judge(points, threat.without_box()).feasible
    limits = problem.rows.limits
    blocks = [slice(at, at + _BLOCK) for at in range(0, len(points), _BLOCK)]
    outside = np.concatenate(
        [_outside_domain(threat.with_rows(take_rows(limits, b)), points[b]) for b in blocks]
    )
    return Replayed(clean, judged._replace(feasible=within & ~outside), within, outside)


def _outside_domain(threat: Threat, points: np.ndarray) -> np.ndarray:
    lower, upper = (np.asarray(threat.over_rows(n, points.ndim)) for n in ("lower", "upper"))
    wide = points.astype(np.promote_types(points.dtype, np.float32), copy=False)
    slack = _ROUNDING * np.nan_to_num(upper - lower, posinf=1)
    with np.errstate(invalid="ignore"):
        valid = np.isfinite(wide) & (wide >= lower - slack) & (wide <= upper + slack)
        if isinstance(threat, LpThreat) and threat.is_table:
            valid &= ~invalid_cells(threat, points).reshape(points.shape)
        elif threat.is_discrete:
            position = (
                (wide - lower) / np.where(upper > lower, upper - lower, 1) * (threat.levels - 1)
            )
            tolerance = max(
                GRID_TOLERANCE, float(jax.numpy.finfo(points.dtype).eps) * threat.levels
            )
            frozen = (
                False if threat.mask is None else ~np.asarray(threat.over_rows("mask", points.ndim))
            )
            valid &= (np.abs(position - np.round(position)) <= tolerance) | frozen
    return ~valid.reshape(len(points), -1).all(1)
