import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize

import jaxrobust as jrb
from tests.models import KEY

ORDERS = {jrb.Linf: np.inf, jrb.L2: 2, jrb.L1: 1}
KINDS = ORDERS | {jrb.L0: 0}
seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)
project = jax.jit(lambda threat, point, origin: threat.project(point, origin))
realise = jax.jit(lambda threat, point, origin: threat.realise(point, origin))
contains = jax.jit(lambda threat, point, origin: threat.contains(point, origin))


@pytest.mark.parametrize("kind", KINDS)
@seeded
@given(seed=st.integers(0, 10**6), eps=st.sampled_from([0, 1e-6, 0.03, 0.5, 4, np.inf]))
def test_a_projection_is_feasible_and_leaves_feasible_points_alone(kind, seed, eps):
    rng = np.random.default_rng(seed)
    origin = rng.choice([0, 1, 0.2, 0.77], 9).astype(np.float32)
    mask = rng.random(9) < 0.8
    threat = kind(eps, mask=mask)
    point = np.asarray(project(threat, origin + rng.normal(size=9).astype(np.float32), origin))
    assert np.linalg.norm(point - origin.astype(float), KINDS[kind]) <= eps * (1 + 1e-5) + 6e-8
    assert 0 <= point.min() <= point.max() <= 1
    np.testing.assert_array_equal(point[~mask], origin[~mask])
    assert contains(threat, point, origin)
    np.testing.assert_allclose(project(threat, point, origin), point, atol=1e-6)


@seeded
@given(seed=st.integers(0, 10**6), eps=st.integers(0, 6))
def test_the_l0_projection_is_the_nearest_of_all_supports_ties_included(seed, eps):
    rng = np.random.default_rng(seed)
    origin, point = rng.choice([0, 0.25, 1], 6).astype(np.float32), rng.integers(-4, 8, 6) / 4
    supports = [s for s in itertools.product([0, 1], repeat=6) if sum(s) <= eps]
    least = np.linalg.norm(np.where(supports, point.clip(0, 1), origin) - point, axis=1).min()
    found = project(jrb.L0(eps), np.float32(point), origin)
    assert np.sum(found != origin) <= eps
    assert np.linalg.norm(found - point) == pytest.approx(least)


def test_sums_of_long_rows_stay_accurate():
    values = np.full(224 * 224 * 3 + 1, 0.7, np.float32)
    assert float(jrb.L1(1).norm(values)) == pytest.approx(values.astype(float).sum(), rel=3e-6)


@pytest.mark.parametrize("kind", [jrb.L2, jrb.L1])
@pytest.mark.parametrize("seed", range(5))
def test_the_projection_on_ball_and_box_is_as_near_as_a_solver_gets(kind, seed):
    rng = np.random.default_rng(seed)
    origin, point = rng.random(6).astype(np.float32), 2 * rng.normal(size=6).astype(np.float32)
    wanted = np.abs(point - origin).astype(float)
    solved = optimize.minimize(
        lambda moves: np.sum((moves - wanted) ** 2),
        np.zeros(6) + 1e-3,
        bounds=[(0, room) for room in np.where(point > origin, 1 - origin, origin)],
        constraints={
            "type": "ineq",
            "fun": lambda moves: 0.8 - np.linalg.norm(moves, ORDERS[kind]),
        },
        tol=1e-10,
    )
    moves = np.abs(project(kind(0.8), point, origin) - origin)
    np.testing.assert_allclose(moves, solved.x, atol=2e-3)


@pytest.mark.parametrize("kind", ORDERS)
@seeded
@given(seed=st.integers(0, 10**6), levels=st.sampled_from([0.4, 1, 2.5, 8, 40]))
def test_points_on_a_grid_of_levels_stay_within_the_threat(kind, seed, levels):
    rng = np.random.default_rng(seed)
    origin, threat = (
        (rng.integers(256, size=9) / 255).astype(np.float32),
        kind(levels / 255, levels=256),
    )
    inside = project(threat, origin + rng.normal(size=9).astype(np.float32), origin)
    point = np.asarray(realise(threat, inside, origin))
    np.testing.assert_allclose(point * 255, np.round(point * 255), atol=1e-4)
    moves = np.round(point * 255) - np.round(origin * 255)
    assert np.linalg.norm(moves, ORDERS[kind]) <= levels
    assert moves.any() == (levels >= 1)
    assert contains(threat, point, origin)


@pytest.mark.parametrize("kind", ORDERS)
def test_contains_refuses_what_is_outside(kind):
    threat, origin = kind(0.1, mask=[True, True, False]), jnp.array([0.5, 0.0, 0.5])
    for point in ([0.601, 0, 0.5], [0.5, -0.01, 0.5], [0.5, 0, 0.51], [np.nan, 0, 0.5]):
        assert not contains(threat, jnp.array(point), origin)


@pytest.mark.parametrize("kind", ORDERS)
def test_noise_is_uniform_in_the_ball_or_on_its_boundary(kind):
    draw = jax.vmap(kind(1.0).noise, (0, None, None))
    keys = jax.random.split(KEY, 4000)
    norms = np.linalg.norm(draw(keys, jnp.zeros(3), False), ORDERS[kind], axis=1)
    assert np.mean(norms < 0.5) == pytest.approx(0.5**3, abs=0.02)
    on_boundary = np.linalg.norm(draw(keys, jnp.zeros(3), True), ORDERS[kind], axis=1)
    np.testing.assert_allclose(on_boundary, 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jrb.Linf(-0.1), "zero or more"),
        (lambda: jrb.Linf(np.nan), "zero or more"),
        (lambda: jrb.Linf("8/255"), "must hold numbers"),
        (lambda: jrb.Linf(np.inf, bounds=None), "finite bounds"),
        (lambda: jrb.Linf(0.1, bounds=(1, 0)), "in that order"),
        (lambda: jrb.Linf(0.1, bounds=1), "lower, upper"),
        (lambda: jrb.L2([0.1, 0.2]), "one eps"),
        (lambda: jrb.L2(0.1, mask=[0, 3, 5]), "indices"),
        (lambda: jrb.L2(0.1, levels=1), "levels"),
        (lambda: jrb.L2(0.1, bounds=None, levels=256), "finite bounds"),
    ],
)
def test_a_bad_threat_is_refused_by_name(build, message):
    with pytest.raises(jrb.InputError, match=message):
        build()
