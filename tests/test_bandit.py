"""The presets' scheduler: where its budget goes, when it stops, and what it finds."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from benchmarks import safety, solver
from jaxrobust.stages import PRESETS, Among, Bandit, Round, Setting
from jaxrobust.stages.cohorts import COHORT
from jaxrobust.stages.gains import Gains, exposure
from tests.models import KEY, boundary_distance, linear, splitting_eps

integration = pytest.mark.integration
WAVES = 48


def waves(x):
    """Each feature has a low summit at 0.1 and a high one at 0.9, with a valley at the start."""
    height = jnp.where(x > 0.5, 1.0, 0.5) * jnp.sin(np.pi * (x - 0.5) / 0.8) ** 2
    return height.mean(1) - 0.95


RUGGED = jrb.from_function(waves, output="binary_logit")
FRESH = Setting("fresh", jrb.PGD(12, step_size=0.2, decay=1))
IDLE = Setting("idle", FRESH.attack.replace(start_radius=0, steps=12))
HOPS = replace(FRESH, name="hops", warm=0.9)


def search_waves(*settings, rows=16, budget=1500, **options):
    x = np.full((rows, WAVES), 0.5, np.float32)
    preset = [Bandit("bandit", [replace(FRESH, name="first"), *settings], budget, 1e6)]
    options |= {"key": KEY, "preset": preset, "checks": False, "adapt": False}
    return jrb.evaluate(RUGGED, jrb.Linf(0.5), x, np.zeros(rows, int), **options)


def test_exposure_is_the_sum_of_inverse_squares():
    for before, runs in [(0, 1), (0, 8), (3, 1), (20, 8)]:
        expected = sum(1 / n**2 for n in range(before + 1, before + runs + 1))
        assert exposure(before, runs) == pytest.approx(expected, rel=0.1)


def test_gains_give_the_chance_of_closing_a_gap_where_they_are_exponential():
    rng = np.random.default_rng(0)
    drawn = rng.exponential(0.05, 200_000) * (rng.random(200_000) < 0.2)
    gains = Gains(len(drawn), drawn.sum(), (drawn**2).sum())
    for gap in (0.0, 0.05, 0.15):
        assert gains.chance_beyond(gap, 1e3) == pytest.approx(np.mean(drawn > gap), rel=0.1)


def test_a_bandit_needs_settings():
    with pytest.raises(jrb.InputError, match="list of settings"):
        Bandit("bandit", [jrb.PGD()], 100, 1000)


@integration
def test_hops_build_on_the_best_point_where_fresh_restarts_cannot():
    assert search_waves(FRESH, budget=6000).counts.n_flipped == 0
    assert search_waves(HOPS, budget=6000).counts.n_flipped >= 12


@integration
def test_the_budget_goes_to_the_setting_that_pays_and_is_not_passed_by_more_than_a_turn():
    report = search_waves(IDLE, HOPS, budget=500)
    spent = {attempt.name: attempt.cost.backwards for attempt in report.attacks}
    assert spent["hops"] > 5 * spent["idle"] > 0
    assert 500 <= report.examples.points.mean() <= 500 * 1.25


@integration
def test_a_cohort_spends_and_finds_the_same_beside_another_in_any_order_and_tile():
    ids = np.concatenate([np.arange(8), COHORT + np.arange(8)])
    both = search_waves(FRESH, HOPS, budget=300, row_ids=ids).examples
    alone = search_waves(FRESH, HOPS, budget=300, rows=8, row_ids=ids[:7:-1], tile=3).examples
    np.testing.assert_array_equal(alone.points[::-1], both.points[8:])
    np.testing.assert_allclose(alone.x_adv[::-1], both.x_adv[8:], atol=1e-4)


@integration
def test_it_stops_soon_where_further_runs_gain_nothing():
    model, x, y = linear(classes=6, shape=(48,))
    distance = boundary_distance(model, x, y, "Linf")
    threat = jrb.Linf(splitting_eps(distance), bounds=None)
    preset = [stage for stage in PRESETS["standard"] if stage.name != "black box"]
    examples = jrb.evaluate(model, threat, x, y, key=KEY, preset=preset, checks=False).examples
    np.testing.assert_array_equal(examples.success, distance < threat.eps)
    assert examples.points[~examples.success].mean() < preset[2].budget / 3


@integration
def test_a_round_takes_the_nearest_number_of_pairs_to_its_share():
    model, x, y = linear()
    preset = [Round(str(share), jrb.PGD(2), targets=0, share=share) for share in (0.01, 0.1, 0.5)]
    preset.append(Round("again", jrb.PGD(2), among=Among.LAST_ROUND))
    report = jrb.evaluate(model, jrb.Linf(1e-4), x, y, key=KEY, preset=preset, checks=False)
    rows = {attempt.name: attempt.rows for attempt in report.attacks}
    assert rows == {"0.1": 3, "0.5": 16, "again": 16}


@pytest.fixture(scope="module")
def properties():
    return safety.problem(safety.make((5, 8, 8, 5), boxes=8), depth=1e-3)


@integration
def test_the_standard_preset_finds_each_tiny_unsafe_region_that_a_solver_does(properties):
    options = {"key": KEY, "goal": safety.UNSAFE}
    report = jrb.evaluate(*properties, **options)
    assert report.counts.n_flipped == 8
    sign_steps = jrb.PGD(120, 16)
    assert jrb.run(sign_steps, *properties, **options).success.sum() <= 4


@integration
def test_the_least_of_several_margins_reaches_a_linear_programs_optimum_in_many_dimensions():
    layers = solver.random_layers(100, 5)
    lower = np.random.default_rng(0).uniform(-0.6, -0.4, (8, 100)).astype(np.float32)
    upper = lower + 1
    programs = (solver.Program(layers, *box) for box in zip(lower, upper, strict=True))
    best = np.array([program.highest(safety.LEADS, seconds=10) for program in programs])
    middle, highest = (safety.lead(solver.network(layers, x)) for x in (lower + 0.5, best))
    given = safety.problem((layers, lower, upper, middle, highest), depth=1e-2)
    assert jrb.evaluate(*given, key=KEY, goal=safety.UNSAFE).counts.n_flipped == 8


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_shor_reaches_the_optimum_of_a_linear_model_on_the_edge_of_the_threat(norm):
    model, x, y = linear(shape=(4,))
    distance = boundary_distance(model, x, y, norm)
    eps = splitting_eps(distance)
    result = jrb.run(jrb.Shor(), model, getattr(jrb, norm)(eps, bounds=None), x, y, key=KEY)
    np.testing.assert_array_equal(result.success, distance < eps)
    left = boundary_distance(model, np.asarray(result.x_adv), y, norm)[distance > eps]
    np.testing.assert_allclose(left, distance[distance > eps] - eps, atol=2e-3 * eps)


def test_shor_refuses_an_image():
    model, x, y = linear(shape=(28, 28))
    with pytest.raises(jrb.InputError, match="at most 256 features"):
        jrb.run(jrb.Shor(), model, jrb.Linf(0.1), x, y, key=KEY)


def test_the_solver_agrees_with_a_grid():
    layers = solver.random_layers(2, 6, 6, 2)
    layers = [(weights, bias + 0.1) for weights, bias in layers]
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 801)] * 2), -1).reshape(-1, 2)
    margins = np.array([[1.0, -1.0], [-0.5, 2.0]])
    point = solver.Program(layers, -np.ones(2), np.ones(2)).highest(margins, seconds=10)
    found, expected = ((solver.network(layers, x) @ margins.T).min(-1).max() for x in (point, grid))
    assert expected - 1e-4 <= found <= expected + 1e-2
