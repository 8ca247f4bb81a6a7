"""Which rows of a linear model can be made to meet a goal, by closed forms and a solver."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy import optimize

Region = tuple[np.ndarray, np.ndarray]
"""The inputs `x` at which every entry of `slopes @ x + offsets` is positive."""


def can_reach(
    region: Region, x: np.ndarray, norm: str, eps: float, free: np.ndarray | None
) -> bool:
    """Whether the threat around `x` meets a region. The bounds are [0, 1], and under L2 none."""
    free = np.ones(len(x), bool) if free is None else free
    slopes, values, x = region[0][:, free], region[0] @ x + region[1], x[free]
    alone = [
        value + most_gain(slope, x, norm, eps) for slope, value in zip(slopes, values, strict=True)
    ]
    if len(values) == 1 or min(alone) <= 0:
        return min(alone) > 0
    if norm == "L2":
        return _least_distance(slopes, values) < eps
    return _best_slack(slopes, values, x, norm, eps) > 0


def most_at_once(
    slopes: np.ndarray, offsets: np.ndarray, reaches: Callable[[Region], bool], enough: int
) -> int:
    """The most of some half-spaces that one input lies in, up to `enough`, by branch and bound."""

    def extend(chosen: list[int], others: Sequence[int], best: int) -> int:
        best = max(best, len(chosen))
        if best >= enough:
            return best
        fitting = [i for i in others if reaches((slopes[[*chosen, i]], offsets[[*chosen, i]]))]
        for place, index in enumerate(fitting):
            if best < min(enough, len(chosen) + len(fitting) - place):
                best = extend([*chosen, index], fitting[place + 1 :], best)
        return best

    return extend([], range(len(offsets)), 0)


def most_gain(slope: np.ndarray, x: np.ndarray, norm: str, eps: float) -> float:
    """The most that a linear function rises within the threat."""
    size, room = np.abs(slope), np.where(slope > 0, 1 - x, x)
    if norm == "Linf":
        return float(size @ np.minimum(room, eps))
    if norm == "L2":
        return float(eps * np.linalg.norm(slope))
    if norm == "L0":
        return float(np.sort(size * room)[::-1][: int(eps)].sum())
    order = np.argsort(-size)
    return float(size[order] @ np.diff(np.minimum(np.cumsum(room[order]), eps), prepend=0))


def _least_distance(slopes: np.ndarray, values: np.ndarray) -> float:
    """Least distance programming, as non-negative least squares (Lawson and Hanson 1974)."""
    system, last = np.vstack([slopes.T, -values]), np.eye(slopes.shape[1] + 1)[-1]
    residual = system @ optimize.nnls(system, last)[0] - last
    return float(np.linalg.norm(residual[:-1] / residual[-1])) if residual[-1] < -1e-12 else np.inf


def _best_slack(
    slopes: np.ndarray, values: np.ndarray, x: np.ndarray, norm: str, eps: float
) -> float:
    """The variables are each feature's move up, its move down, the slack, and under L0 a flag."""
    n, flags = len(x), len(x) * (norm == "L0")
    room = np.minimum(np.concatenate([1 - x, x]), eps if norm == "Linf" else 1)
    rows = np.hstack([slopes, -slopes, -np.ones((len(values), 1)), np.zeros((len(values), flags))])
    limits = [optimize.LinearConstraint(rows, -values)]
    if norm == "L1":
        limits.append(optimize.LinearConstraint(np.r_[np.ones(2 * n), 0], ub=eps))
    if norm == "L0":
        moved = np.hstack([np.diag(1 / room[:n]), np.diag(1 / room[n:]), np.zeros((n, 1))])
        limits.append(optimize.LinearConstraint(np.hstack([moved, -np.eye(n)]), ub=0))
        limits.append(optimize.LinearConstraint(np.r_[np.zeros(2 * n + 1), np.ones(n)], ub=eps))
    place = np.arange(2 * n + 1 + flags)
    bounds = optimize.Bounds(np.where(place == 2 * n, -np.inf, 0), np.r_[room, 1, np.ones(flags)])
    cost, whole = -1.0 * (place == 2 * n), place > 2 * n
    solve = partial(optimize.milp, cost, constraints=limits, integrality=whole, bounds=bounds)
    result = solve()
    # HiGHS's presolve fails on a few integer programs.
    return -(result if result.success else solve(options={"presolve": False})).fun
