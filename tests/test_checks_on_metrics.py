"""With a metric as the goal, a sound model gets its number, and a masked gradient is caught."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrobust as jrb
from jaxrobust.checks.harm import excess, is_material
from tests.models import KEY, ROWS, linear

RNG = np.random.default_rng(0)
W = RNG.normal(size=24).astype(np.float32)
X = RNG.uniform(0.3, 0.7, (ROWS, 24)).astype(np.float32)
Y = (X - 0.5) @ W + np.float32(0.1 * RNG.normal(size=ROWS))
EPS = 0.05
WORST = (np.abs((X - 0.5) @ W - Y) + EPS * np.abs(W).sum()) ** 2


def regressor(faults, x):
    """Ripples make false summits. Beyond the cliff the output is that of the centre."""
    ripples, slope, cliff = faults
    x = x + ripples * jnp.sin(2000 * x)
    x = lax.stop_gradient(x) + slope * (x - lax.stop_gradient(x))
    return jnp.where(jnp.abs(x - 0.5).max(1) > cliff, 0, (x - 0.5) @ W)


def evaluate(ripples=0.0, slope=1.0, cliff=1.0, x=X, y=Y, **options):
    model = jrb.from_function(regressor, (ripples, slope, cliff))
    options = {
        "key": KEY,
        "goal": jrb.Regression(),
        "attacks": jrb.PGD(20),
        "adapt": False,
    } | options
    return jrb.evaluate(model, jrb.Linf(EPS), x, y, **options)


def failed(report):
    assert all(check.next_step for check in report.checks.values() if check.withholds)
    return {name for name, check in report.checks.items() if check.verdict == "fail"}


@pytest.mark.integration
def test_a_sound_regressor_gets_its_worst_case():
    report = evaluate(attacks=jrb.PGD(20, start="clean"))
    assert report.metric.worst == pytest.approx(WORST.mean(), rel=1e-3)
    compared = "more_steps", "more_restarts", "convergence", "black_box", "radius", "huge_budget"
    assert all(report.checks[name].passed for name in (*compared, "response", "slopes"))
    assert report.checks["boundary"].verdict == "skipped"


def test_a_true_gradient_that_leads_to_false_summits_is_caught_by_the_black_box():
    report = evaluate(ripples=2e-3)
    assert "black_box" in failed(report)
    with pytest.raises(jrb.NotReportableError, match="squared error"):
        _ = report.metric


def test_queries_within_the_search_do_not_hide_a_masked_gradient():
    check = evaluate(ripples=2e-3, attacks=[jrb.PGD(20), jrb.Square(2000)]).checks["black_box"]
    assert check.verdict == "fail"
    assert check.evidence["gain"] < 0.1 * check.evidence["damage"] < check.evidence["by_scores"]


def test_a_search_that_stopped_early_is_caught_and_what_the_checks_found_counts():
    report = evaluate(attacks=jrb.PGD(1, step_size=0.5, start="clean"))
    assert failed(report) == {"convergence"}
    np.testing.assert_allclose(report.examples.metric, WORST, rtol=1e-3)


def test_a_gradient_that_does_no_harm_in_any_budget_is_caught():
    assert {"gradient", "huge_budget"} <= failed(evaluate(slope=0.0))


@pytest.mark.integration
@pytest.mark.parametrize(("share", "factor"), [(0, 0), (0.05, 0), (0.2, 0), (0.1, -1)])
def test_a_gradient_that_is_masked_on_a_few_rows_withholds_the_metric(share, factor):
    x = np.random.default_rng(1).uniform(0.3, 0.7, (60, 24)).astype(np.float32)
    x[:, 0] = np.where(np.arange(60) < share * 60, 0.9, 0.1)

    def vjp(x, cotangent):
        return np.where(x[:, :1] > 0.5, factor, 1) * cotangent[:, None] * W

    model = jrb.from_numpy(lambda x: x @ W, vjp=vjp)
    options = {"key": KEY, "goal": jrb.Regression(), "preset": "quick"}
    report = jrb.evaluate(model, jrb.Linf(EPS), x, x @ W, **options)
    assert report.checks["slopes"].evidence["wrong"] == share * 60
    assert report.reportable == (share == 0)


def label_scores(params, x):
    """Each label has four features of its own. A misleading score grows as the true one shrinks."""
    steepness, misleads = params
    z = ((x - 0.5) * W).reshape(len(x), 6, 4).sum(2)
    return jnp.where(misleads, jnp.tanh(steepness * z) * (0.5 + 2 * jnp.exp(-4 * abs(z))), z)


def label_accuracy(scores, y):
    return jnp.mean((scores > 0) == y, axis=1)


def soft_errors(scores, y):
    return jnp.tanh(5 * jnp.where(y, -scores, scores)).mean(1)


LABEL_ACCURACY = {
    "ready": jrb.MultiLabel(metric="label_accuracy"),
    "by pixel": jrb.Segmentation(class_axis=None),
    "custom": jrb.Goal(soft_errors, metric=label_accuracy, higher_is_worse=False),
}


@pytest.mark.integration
@pytest.mark.parametrize("steepness", [None, 1e9, 300], ids=["sound", "with a jump", "with none"])
@pytest.mark.parametrize("goal", LABEL_ACCURACY.values(), ids=LABEL_ACCURACY)
def test_a_metric_made_of_decisions_is_exact_or_withheld(goal, steepness):
    z = np.asarray(label_scores((1.0, False), X))
    exact = np.mean(abs(z) > 0.03 * abs(W).reshape(6, 4).sum(1))
    model = jrb.from_function(label_scores, (np.float32(steepness or 1), np.bool_(steepness)))
    options = {"key": KEY, "goal": goal, "preset": "quick", "adapt": False}
    report = jrb.evaluate(model, jrb.Linf(0.03), X, z > 0, **options)
    if steepness is None:
        assert report.metric.worst == pytest.approx(exact)
    else:
        assert "boundary" in failed(report)


@pytest.mark.slow
def test_measure_checks_a_metrics_decisions_under_jit():
    y = np.asarray(label_scores((1.0, False), X)) > 0

    @jax.jit
    def measured(model):
        options = {"goal": LABEL_ACCURACY["ready"], "attacks": jrb.PGD(20), "adapt": False}
        return jrb.measure(model, jrb.Linf(0.03), X, y, key=KEY, **options)

    for misleads in (False, True):
        model = jrb.from_function(label_scores, (np.float32(1e9), np.bool_(misleads)))
        assert measured(model).report().checks["boundary"].passed != misleads


def test_less_harm_in_a_larger_radius_is_caught():
    report = evaluate(cliff=1.1 * EPS, x=0.5 + 1e-3 * X, y=0 * Y)
    assert "radius" in failed(report)


@pytest.mark.parametrize(
    ("gain", "strict", "material"),
    [
        ([0.1] * 10, False, False),
        ([0.12] * 10, False, True),
        ([50] + [0] * 9, False, False),
        ([0.2] + [0] * 9, True, True),
        ([0.2], False, True),
    ],
)
def test_a_search_may_miss_a_tenth_of_its_harm_and_one_row_of_several(gain, strict, material):
    assert is_material(np.array(gain), np.ones(len(gain)), strict) == material


def test_rounding_and_unusable_outputs_are_no_gain():
    harm, over = np.float32([[2, 1000.01, -np.inf, 1, 0], [1, 1000, -np.inf, -np.inf, 1]])
    assert excess(harm, over).tolist() == [1, 0, 0, 0, 0]


def test_an_audit_counts_an_example_outside_the_threat_as_its_clean_input():
    over = np.arange(ROWS) < 8
    step = np.sign((X - 0.5) @ W - Y) * np.where(over, 2, 0.9999) * EPS
    model, x_adv = jrb.from_function(regressor, (0.0, 1.0, 1.0)), X + step[:, None] * np.sign(W)
    report = jrb.audit(model, jrb.Linf(EPS), X, Y, x_adv, goal=jrb.Regression())
    honest = np.where(over, report.examples.clean_metric, WORST)
    assert report.metric.worst == pytest.approx(honest.mean(), rel=1e-3)
    assert report.naive_metric.mean() > 1.5 * report.metric.worst
    assert list(report.faults) == ["over_budget", "out_of_bounds"]
    assert "mean squared error, attacked" in str(report)


def test_the_masking_ladder_refuses_a_goal_under_which_no_row_can_fall():
    model = jrb.from_function(lambda x: x @ W)
    with pytest.raises(jrb.InputError, match="only a metric"):
        jrb.masking_ladder(model, jrb.Linf(EPS), X, Y, key=KEY, goal=jrb.Regression())


@pytest.mark.slow
def test_a_loss_that_leads_away_from_the_metric_is_caught():
    def error(outputs, y):
        return (outputs - y) ** 2

    goal = jrb.Goal(lambda outputs, y: -error(outputs, y), metric=error, metric_name="{error}")
    report = evaluate(goal=goal, y=(X - 0.5) @ W)
    assert "more_steps" in failed(report)
    assert "{error}" in report.checks["more_steps"].finding


@pytest.mark.slow
def test_a_loss_that_does_not_follow_a_metric_that_counts_is_caught():
    def is_far(outputs, y):
        return jnp.abs(outputs - y) > 0.3

    model, y = jrb.from_function(lambda x: (x - 0.5) @ W), (X - 0.5) @ W
    goal = jrb.Goal(lambda outputs, y: -((outputs - y) ** 2), metric=is_far)
    report = jrb.evaluate(model, jrb.Linf(1e-3), X, y, key=KEY, goal=goal, attacks=jrb.PGD(20))
    assert "response" in failed(report)


@pytest.mark.slow
def test_a_regressor_that_rounds_is_repaired_by_the_harm_that_each_gradient_does():
    model = jrb.from_function(lambda x: (jnp.round(1024 * x) / 1024 - 0.5) @ W)
    options = {"key": KEY, "goal": jrb.Regression(), "preset": "quick"}
    report = jrb.evaluate(model, jrb.Linf(EPS), X, Y, **options)
    assert report.metric.worst == pytest.approx(WORST.mean(), rel=0.01)
    assert "straight-through" in report.adaptations[0].action


@pytest.mark.slow
def test_measure_compares_on_the_metric_under_jit():
    def measured(model):
        options = {"key": KEY, "goal": jrb.Regression(), "attacks": jrb.PGD(20), "adapt": False}
        return jrb.measure(model, jrb.Linf(EPS), X, Y, **options)

    run = jax.jit(measured)
    sound, rippled = (
        run(jrb.from_function(regressor, (r, 1.0, 1.0))).report() for r in (0.0, 2e-3)
    )
    assert sound.reportable
    assert "black_box" in failed(rippled)


def segmenter(params, x):
    (first, second), ripples = params
    layout, x = ("NHWC", "HWIO", "NHWC"), x + ripples * jnp.sin(4000 * x)
    x = lax.conv_general_dilated(x - 0.5, first, (1, 1), "SAME", dimension_numbers=layout)
    return lax.conv_general_dilated(
        jax.nn.relu(x), second, (1, 1), "SAME", dimension_numbers=layout
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ripples", "eps", "reportable"),
    [(0.0, 1e-5, True), (0.0, 1e-3, True), (0.0, 0.1, True), (1e-3, 0.03, False)],
)
def test_a_segmenter_gets_its_number_unless_its_gradient_is_masked(ripples, eps, reportable):
    rng = np.random.default_rng(0)
    kernels = [rng.normal(size=s).astype(np.float32) for s in [(3, 3, 3, 8), (3, 3, 8, 4)]]
    model = jrb.from_function(segmenter, (kernels, ripples))
    x = rng.uniform(0.2, 0.8, (8, 12, 12, 3)).astype(np.float32)
    options = {"key": KEY, "goal": jrb.Segmentation(class_axis=-1), "preset": "quick"}
    report = jrb.evaluate(model, jrb.Linf(eps), x, model(x).argmax(-1), adapt=False, **options)
    assert report.reportable == reportable
    assert report.checks["black_box"].passed == reportable


@pytest.mark.slow
@pytest.mark.parametrize("goal", [jrb.TopK(3), jrb.MultiLabel()], ids=["top 3", "multi-label"])
def test_the_ready_goals_are_checked_at_their_own_boundaries(goal):
    model, x, y = linear(classes=8)
    y, eps = (y, 0.03) if isinstance(goal, jrb.TopK) else (np.asarray(model(x)) > 0, 0.003)
    report = jrb.evaluate(model, jrb.Linf(eps), x, y, key=KEY, goal=goal, preset="quick")
    assert 0 < report.robust_accuracy < 1
    assert all(report.checks[name].passed for name in ("huge_budget", "response", "boundary"))
