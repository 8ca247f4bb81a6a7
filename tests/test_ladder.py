"""Each run of the ladder has a model, with a gradient that is not zero, that it must catch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrobust as jrb
from jaxrobust.checks.inequality import Sample, few_survive, no_weaker
from jaxrobust.statistics import excess_is_below
from tests.models import KEY, boundary_distance, linear, splitting_eps

X = np.full((64, 16), 0.5, np.float32) + np.linspace(0, 1e-3, 64, dtype=np.float32)[:, None]
Y = np.zeros(64, int)
THREAT = jrb.Linf(0.1)


def binary(score):
    return jrb.from_function(lambda x: score((x - 0.5) / 0.1), output="binary_logit")


def trap(u):
    """The boundary is near the corner of ones. Off the diagonal, the slope leads elsewhere."""
    return jnp.where(u.std(1) < 0.01, u.mean(1) - 0.9, -3 + u[:, 0] - u[:, 1])


def evaluate(model, **options):
    report = jrb.evaluate(
        model, THREAT, X, Y, key=KEY, attacks=[jrb.PGD(1)], adapt=False, **options
    )
    assert not report.examples.zero_gradients.any()
    return report


def test_a_single_step_that_beats_twenty_is_caught():
    report = evaluate(binary(trap))
    assert report.checks["more_steps"].verdict == "fail"
    assert report.counts.n_flipped == 64
    assert not report.reportable


def test_twenty_steps_that_beat_two_hundred_are_caught():
    # Searches bounce around 0.99. The failures are where the short schedule's bounces land.
    sizes = (1 + np.cos(np.pi * np.arange(8, 12) / 20)) / 2
    spots = (1 + np.diff(sizes)).astype(np.float32)

    def score(u):
        landed = jnp.abs(u[:, :1] - spots).min(1) < 5e-6
        return jnp.where(landed, 1.0, -1 - jnp.abs(u[:, 0] - 0.99))

    x = np.full((64, 16), 0.5, np.float32)
    report = jrb.evaluate(binary(score), THREAT, x, Y, key=KEY, attacks=[jrb.PGD(1)], adapt=False)
    assert report.checks["more_restarts"].verdict == "fail"
    assert not report.reportable


def test_a_surrogate_that_beats_the_white_box_is_caught():
    smooth = binary(lambda u: u.mean(1) - 0.8)
    shattered = binary(lambda u: u.mean(1) - 0.8 + 0.01 * jnp.sin(2000 * u).mean(1))
    report = evaluate(shattered, surrogate=smooth)
    assert report.checks["transfer"].verdict == "fail"
    assert report.counts.n_flipped == 64


def test_survivors_of_a_huge_budget_are_caught():
    report = evaluate(
        binary(lambda u: jnp.where(u.mean(1) > 3, 1.0, -1 - ((u - 0.3) ** 2).mean(1)))
    )
    assert report.checks["gradient"].verdict == "pass"
    assert report.checks["huge_budget"].verdict == "fail"
    assert not report.reportable


def test_the_pure_ladder_runs_under_jit():
    model, x, y = linear()
    distance = boundary_distance(model, x, y, "Linf")
    threat = jrb.Linf(splitting_eps(distance))
    flips = jax.jit(jrb.masking_ladder)(model, threat, x, y, key=KEY, surrogate=model)
    for run in ("1 step", "20 steps", "200 steps x 10", "transfer"):
        np.testing.assert_array_equal(flips[run], distance < threat.eps)
    assert flips["huge budget"].all()


def flips_at(*rows):
    return np.isin(np.arange(1000), rows).astype(np.float32)


def first(available):
    return Sample(jnp.arange(1000), jnp.int32(available))


@pytest.mark.parametrize(
    ("weak_only", "available", "strict", "verdict", "rows"),
    [
        ((), 1000, False, "pass", 64),
        (range(5), 1000, False, "fail", 64),
        ((0,), 1000, False, "pass", 512),
        ((0,), 200, False, "inconclusive", 200),
        ((0,), 1000, True, "fail", 64),
        (range(0, 1000, 40), 1000, False, "fail", 256),
    ],
)
def test_a_violation_never_passes_for_lack_of_power(weak_only, available, strict, verdict, rows):
    decision = no_weaker(flips_at(9), flips_at(9, *weak_only), first(available), strict)
    assert (decision.verdict(), decision.counts["rows"]) == (verdict, rows)


@pytest.mark.parametrize(
    ("survivors", "available", "verdict"),
    [((), 64, "pass"), ((0,), 64, "inconclusive"), ((0,), 200, "pass"), (range(4), 64, "fail")],
)
def test_the_huge_budget_allows_one_survivor_in_a_hundred(survivors, available, verdict):
    assert few_survive(1 - flips_at(*survivors), 0.01, first(available), False).verdict() == verdict


def test_a_chance_violation_passes_only_on_rows_that_the_search_flipped():
    def verdict(weak_only, searched):
        weak, known = flips_at(9, *weak_only), flips_at(*searched) > 0
        return no_weaker(flips_at(9), weak, first(200), False, known).verdict()

    assert verdict([0], searched=[0]) == "pass"
    assert verdict([0, 1], searched=[0]) == "inconclusive"
    assert verdict(range(5), searched=range(5)) == "fail"


def test_the_paired_bound_keeps_its_level():
    draws = stats.multinomial(1000, [0.02, 0.01, 0.97]).rvs(4000, random_state=0)
    wrongly_passed = np.mean([excess_is_below(more, fewer, 1000, 0.01) for more, fewer, _ in draws])
    assert 0.03 < wrongly_passed < 0.065
