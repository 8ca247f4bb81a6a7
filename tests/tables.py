"""A small table of mixed columns, and every row that an attacker can reach from it."""

import itertools

import numpy as np

import jaxrobust as jrb

GROUPS = [[0, 1, 2], [3, 4, 5, 6]]
LEVELS = np.array([0] * 7 + [2, 5, 6, 0, 0])
LOWER = np.float32([0] * 7 + [0, 18, -1, -1, 0])
UPPER = np.float32([1] * 7 + [1, 22, 2.5, 1, 9])
MASK = np.arange(12) < 11
CONTINUOUS = 10
LINF_EPS = np.float32([1] * 8 + [1.5, 0.7, 0.3, 1])
RADII = {jrb.Linf: LINF_EPS, jrb.L2: 1.9, jrb.L1: 3.2, jrb.L0: 2}


def threat_of(kind, eps=None):
    eps = RADII[kind] if eps is None else eps
    return kind(eps, bounds=(LOWER, UPPER), mask=MASK, levels=LEVELS, one_hot=GROUPS)


def _discrete_parts():
    grids = [np.linspace(LOWER[i], UPPER[i], LEVELS[i]) for i in (7, 8, 9)]
    return np.array([np.hstack(row) for row in itertools.product(np.eye(3), np.eye(4), *grids)])


PARTS = _discrete_parts()


def valid_rows(count, seed=0):
    rng = np.random.default_rng(seed)
    rest = rng.uniform(LOWER[10:], UPPER[10:], (count, 2))
    return np.hstack([rng.choice(PARTS, count), rest]).astype(np.float32)


def reachable(threat, row, shares=(-1, 1)):
    """Every discrete choice in the threat, with the continuous column at shares of its reach."""
    moves, eps = np.abs(PARTS - row[:10]), np.asarray(threat.eps, float)
    if isinstance(threat, jrb.Linf):
        left = np.where((moves <= eps[:10] + 1e-6).all(1), eps[CONTINUOUS], -1)
    elif isinstance(threat, jrb.L0):
        left = eps - moves[:, :7].sum(1) / 2 - (moves[:, 7:] > 1e-6).sum(1)
        left = np.where(left >= 1, 2, left)
    else:
        left = eps**threat.order - (moves**threat.order).sum(1)
        left = np.sign(left) * np.abs(left) ** (1 / threat.order)
    fits = left >= -1e-6
    rows = np.hstack([PARTS[fits], np.tile(row[10:], (fits.sum(), 1))])
    step = left[fits, None].clip(0) * np.eye(12)[CONTINUOUS]
    return np.clip(np.vstack([rows + share * step for share in shares]), LOWER, UPPER)


def assert_valid(points, clean):
    """Checked without the threat's own methods."""
    points = np.asarray(points)
    assert (np.abs(points[:, None, :10] - PARTS).max(2).min(1) < 1e-6).all()
    np.testing.assert_array_equal(points[:, :9], points[:, :9].round())
    np.testing.assert_array_equal(points[:, ~MASK], clean[:, ~MASK])
    assert ((points >= LOWER) & (points <= UPPER)).all()
