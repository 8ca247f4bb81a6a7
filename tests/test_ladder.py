"""Each run of the ladder has a model, with a gradient that is not zero, that it must catch."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.checks.bisection import MOST_STEPS, Interval
from jaxrobust.checks.challenge import too_many
from tests.models import KEY, affine, boundary_distance, linear, splitting_eps

pytestmark = pytest.mark.integration

X = np.full((72, 16), 0.5, np.float32) + np.linspace(0, 1e-3, 72, dtype=np.float32)[:, None]
X[64:] -= 0.3  # These cannot be flipped, so that the figure is not exact.
Y = np.zeros(72, int)
THREAT, PGD_1 = jrb.Linf(0.1), [jrb.PGD(1)]
IDLE = jrb.PGD(0, start="clean")


def binary(score):
    return jrb.from_function(lambda x: score((x - 0.5) / 0.1), output="binary_logit")


def ramp(u):
    return u.mean(1) - 0.8


def trap(u):
    """The boundary is near the corner of ones. Off the diagonal, the slope leads elsewhere."""
    return jnp.where(u.std(1) < 0.01, u.mean(1) - 0.9, -0.5 + 0.1 * (u[:, 0] - u[:, 1]))


def evaluate(model, **options):
    report = jrb.evaluate(model, THREAT, X, Y, key=KEY, attacks=PGD_1, adapt=False, **options)
    assert not report.examples.zero_gradients.any()
    return report


def test_a_single_step_that_beats_twenty_is_caught():
    report = evaluate(binary(trap))
    assert report.checks["more_steps"].verdict == "fail"
    assert report.counts.n_flipped == 64
    assert not report.reportable


def test_strict_checks_fail_on_the_one_flip_that_the_usual_ones_allow():
    x = np.concatenate([X[:1], np.resize(X[64:], (71, 16))])
    usual, strict = (
        jrb.evaluate(binary(ramp), THREAT, x, Y, key=KEY, attacks=IDLE, adapt=False, strict=strict)
        for strict in (False, True)
    )
    assert usual.counts.n_flipped == strict.counts.n_flipped == 1
    assert usual.robust_accuracy == 71 / 72
    assert strict.checks["convergence"].verdict == "fail"
    assert not strict.reportable


def test_a_restart_that_still_flips_rows_after_the_long_run_is_caught():
    # Searches bounce around 0.99. The failures are where the short schedule's bounces land.
    sizes = (1 + np.cos(np.pi * np.arange(8, 12) / 20)) / 2
    spots = (1 + np.diff(sizes)).astype(np.float32)

    def score(u):
        landed = (jnp.abs(u[:, :1] - spots).min(1) < 5e-6) & (u[:, 1] > 0.5)
        return jnp.where(landed, 1.0, -1 - jnp.abs(u[:, 0] - 0.99))

    x = np.full_like(X, 0.5)
    report = jrb.evaluate(binary(score), THREAT, x, Y, key=KEY, attacks=PGD_1, adapt=False)
    assert "after 10 restarts of 200" in report.checks["more_restarts"].finding
    assert report.checks["more_restarts"].verdict == "fail"
    assert not report.reportable


def test_a_surrogate_that_beats_the_white_box_is_caught():
    smooth = binary(ramp)
    shattered = binary(lambda u: u.mean(1) - 0.8 + 0.01 * jnp.sin(2000 * u).mean(1))
    report = evaluate(shattered, surrogate=smooth)
    assert report.checks["transfer"].verdict == "fail"
    assert report.counts.n_flipped == 64


def test_survivors_of_a_budget_that_is_known_to_be_enough_are_caught():
    model = binary(lambda u: jnp.where(u.mean(1) > 3, 1.0, -1 - ((u - 0.3) ** 2).mean(1)))
    x = np.concatenate([X[:-1], np.full((1, 16), 0.9, np.float32)])
    report = jrb.evaluate(model, THREAT, x, Y, key=KEY, attacks=PGD_1, adapt=False)
    assert report.checks["huge_budget"].verdict == "fail"
    unknown = evaluate(model)
    assert unknown.checks["gradient"].verdict == "pass"
    assert unknown.checks["huge_budget"].verdict == "skipped"
    assert unknown.checks["boundary"].verdict == "inconclusive"
    assert not unknown.reportable


def test_the_pure_ladder_runs_under_jit():
    model, x, y = linear()
    distance = boundary_distance(model, x, y, "Linf")
    threat = jrb.Linf(splitting_eps(distance))
    flips = jax.jit(jrb.masking_ladder)(model, threat, x, y, key=KEY, surrogate=model)
    for run in ("1 step", "20 steps", "200 steps x 10", "transfer"):
        np.testing.assert_array_equal(flips[run], distance < threat.eps)
    assert flips["huge budget"].all()
    frozen = jax.jit(jrb.masking_ladder)(model, jrb.Linf(0.0), x, y, key=KEY, surrogate=model)
    assert frozen["huge budget"].all()
    assert not frozen["20 steps"].any()


@pytest.mark.parametrize(
    ("loss", "most_steps"),
    [
        (lambda gap: gap + gap * jnp.abs(gap), 12),
        (lambda gap: -gap, 18),
        (lambda gap: jnp.where(gap > 0, 1e6, -1e-6), 21),
        (lambda gap: gap * jnp.nan, 18),
    ],
    ids=["sound", "reversed", "lopsided", "not a number"],
)
def test_losses_may_hasten_a_bisection_but_never_move_its_result(loss, most_steps):
    edges = jnp.linspace(0.03, 0.97, 12)

    interval, steps = Interval.whole(jnp.ones(12, bool)), 0
    while interval.is_wide.any() and steps < MOST_STEPS:
        share = interval.ask(steps)
        interval = interval.tell(share, loss(share - edges), share > edges)
        steps += 1
    assert interval.has_both_sides.all()
    assert ((edges - interval.low >= 0) & (edges - interval.low <= 2.0**-18)).all()
    assert steps <= most_steps


def test_with_no_survivor_the_figure_is_exact_whatever_the_gradient():
    model = binary(lambda u: jax.lax.stop_gradient(jnp.abs(u).mean(1)) - 0.3)
    report = jrb.evaluate(model, THREAT, X[:64], Y[:64], key=KEY, attacks=PGD_1, adapt=False)
    assert report.robust_accuracy == 0
    assert re.search("is exact.*The gradient is all zero", report.checks["gradient"].finding)
    assert not [attempt for attempt in report.attacks if attempt.name.startswith("check")]


def test_the_long_run_waits_for_evidence_unless_the_checks_are_strict():
    def runs(**options):
        report = jrb.evaluate(binary(ramp), THREAT, X, Y, key=KEY, adapt=False, **options)
        assert report.robust_accuracy == 8 / 72
        return {attempt.name: attempt.rows for attempt in report.attacks}

    assert "check: 200 steps x 10" not in runs(attacks=jrb.PGD(20))
    assert runs(attacks=jrb.PGD(20), strict=True)["check: 200 steps x 10"] == 8


@pytest.mark.parametrize(
    ("flips", "rows", "strict", "fails"),
    [
        (0, 1, True, False),
        (1, 1000, True, True),
        (1, 2, False, False),
        (2, 16, False, True),
        (2, 64, False, False),
        (3, 64, False, True),
        (15, 1000, False, False),
        (16, 1000, False, True),
    ],
)
def test_a_challenger_may_flip_one_row_or_one_in_a_hundred(flips, rows, strict, fails):
    assert too_many(flips, rows, strict) == fails


def test_an_attack_without_gradients_runs_on_a_model_without_them():
    plain, x, y = linear()
    model, options = jrb.from_numpy(lambda x: affine(plain.weights, x)), {"key": KEY}
    distance = boundary_distance(plain, x, y, "Linf")
    threat = jrb.Linf(splitting_eps(distance))
    report = jrb.evaluate(model, threat, x, y, attacks=jrb.Square(300), **options)
    np.testing.assert_array_equal(report.examples.success, distance < threat.eps)
    with pytest.raises(jrb.NotReportableError, match="no white-box search"):
        _ = report.robust_accuracy
    with pytest.raises(jrb.InputError, match=r"attacks=\[jrb.Square"):
        jrb.evaluate(model, threat, x, y, **options)
