"""`evaluate` against defences whose true robust accuracy has a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrobust as jrb
from tests.models import KEY, affine, boundary_distance, linear, linear_params, splitting_eps

pytestmark = pytest.mark.integration

PLAIN, X, Y = linear(rows=72)
PARAMS = linear_params()
DISTANCE = boundary_distance(PLAIN, X, Y, "Linf")
EPS = splitting_eps(DISTANCE)
TOWARD = np.sign(np.diff(PARAMS[0]).T) * (1 - 2 * Y[:, None])
CORNER = np.float32(X + EPS * TOWARD)


def quantised_on_host(w, x):
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return affine(w, jax.pure_callback(lambda x: np.round(32 * x) / 32, shape, x))


DEFENCES = {
    "on the host": (quantised_on_host, "logits", "callback"),
    "shattered": (lambda w, x: affine(w, x + 1e-4 * jnp.sin(1e6 * x)), "logits", "stage"),
    "distilled": (lambda w, x: jax.nn.softmax(1e6 * affine(w, x)), "probabilities", "saturation"),
}


@pytest.mark.parametrize("name", DEFENCES)
def test_a_defence_that_only_hides_the_gradient_gets_its_true_number(name):
    apply, output, kind = DEFENCES[name]
    model = jrb.from_function(apply, PARAMS, output=output)
    report = jrb.evaluate(model, jrb.Linf(EPS), X, Y, key=KEY)
    survives = (model(X).argmax(1) == Y) & (model(CORNER).argmax(1) == Y)
    assert report.robust_accuracy == np.mean(np.asarray(survives))
    assert [obstacle.kind for obstacle in report.obstacles] == [kind]
    assert report.adaptations[0].check == "gradient"
    assert "repaired" in report.threat_model.knowledge


@pytest.mark.slow
def test_a_random_quantising_defence_gets_its_expected_accuracy_beside_the_frozen_claim():
    def defence(w, x, key):
        return affine(w, jnp.round(32 * (x + 0.1 * jax.random.normal(key, x.shape))) / 32)

    model = jrb.from_function(defence, PARAMS, stochastic=True)
    report = jrb.evaluate(model, jrb.Linf(EPS), X, Y, key=KEY, preset="quick")
    slope = np.diff(PARAMS[0])
    truth = stats.norm.cdf((DISTANCE - EPS) * np.abs(slope).sum() / (0.1 * np.linalg.norm(slope)))
    assert report.robust_accuracy == pytest.approx(truth.mean(), abs=0.02)
    assert report.interval[0] < truth.mean() < report.interval[1]
    assert not (report.examples.success & (truth > 0.55)).any()
    assert report.randomness.frozen_on_fresh_draws / len(X) > report.robust_accuracy - 0.02
    assert "frozen draw" in " ".join(report.details().split())


def test_robustness_that_collapses_under_eot_is_caught():
    def noisy_slope(w, x, key):
        wobble = 40 * jax.random.normal(key, x.shape)
        return affine(w, x + 1e-4 * jnp.sin(1e4 * x * wobble / 10))

    model = jrb.from_function(noisy_slope, PARAMS, stochastic=True)
    options = {
        "key": KEY,
        "attacks": jrb.PGD(20, loss=jrb.log_odds),
        "adapt": False,
        "eot_samples": 16,
    }
    report = jrb.evaluate(model, jrb.Linf(EPS), X, Y, **options)
    assert report.checks["eot"].verdict == "fail"


def test_a_success_must_also_evade_the_detector():
    # It watches the feature that the attack gains most from, and so halves that one's use.
    watched = np.abs(np.diff(PARAMS[0])).argmax()
    x = X.copy()
    x[:, watched] = 0.5 + np.linspace(-1e-4, 1e-4, len(x))
    y = np.asarray(PLAIN(x)).argmax(1)
    detector = jrb.Detector(lambda x: jnp.abs(x[:, watched] - 0.5), threshold=0.01)
    report = jrb.evaluate(PLAIN, jrb.Linf(0.06), x, y, key=KEY, detector=detector)
    slopes = np.abs(np.diff(PARAMS[0])).ravel()
    gap = boundary_distance(PLAIN, x, y, "Linf") * slopes.sum()
    evading, fooling = gap < 0.06 * slopes.sum() - 0.05 * slopes[watched], gap < 0.06 * slopes.sum()
    assert evading.sum() < fooling.sum()
    assert abs(report.counts.n_flipped - evading.sum()) <= 1
    assert detector.score(report.examples.x_adv)[report.examples.success].max() <= 0.01
    assert report.false_alarm_rate == 0
    curve = report.detection.trade_off
    assert curve[0].false_alarms == np.sum(detector.score(x) > curve[0].threshold) > 0
    assert curve[-1].evasions == fooling.sum()
    assert jrb.verify(report, PLAIN, detector=detector)


def test_a_search_that_stopped_while_the_loss_rose_is_caught():
    report = jrb.evaluate(PLAIN, jrb.Linf(EPS), X, Y, key=KEY, attacks=jrb.PGD(1, step_size=0.5))
    assert report.checks["convergence"].verdict == "fail"
    assert report.checks["response"].verdict == report.checks["radius"].verdict == "pass"


@pytest.mark.slow
def test_a_loss_that_ignores_every_setting_is_caught_and_so_is_a_missed_planted_example():
    def flat(x):
        return jnp.round(x * 64) / 64

    model = jrb.from_function(lambda w, x: affine(w, jnp.round(x / 2) + 0.3), PARAMS)
    features, y = jrb.from_function(flat), np.asarray(model(X)).argmax(1)
    options = {"key": KEY, "attacks": jrb.PGD(20), "adapt": False, "features": features}
    report = jrb.evaluate(model, jrb.Linf(0.05), X, y, **options)
    assert report.checks["response"].verdict == report.checks["binarization"].verdict == "fail"


def test_the_binarization_test_passes_a_search_that_works():
    features = jrb.from_function(lambda x: jnp.tanh(x))
    options = {"key": KEY, "attacks": jrb.PGD(20), "features": features}
    check = jrb.evaluate(PLAIN, jrb.Linf(EPS), X, Y, **options).checks["binarization"]
    assert check.verdict == "pass"
    assert check.evidence["found"] == check.evidence["rows"] > 2 * check.evidence["by_noise"]


def test_a_loss_that_falls_with_the_radius_is_caught():
    def score(x):
        u = (x - 0.5) / 0.1
        return jnp.where(jnp.abs(u).max(1) < 1.02, u.mean(1) - 1.1, jnp.abs(u).mean(1) - 9)

    model, x = jrb.from_function(score, output="binary_logit"), 0.5 + 1e-3 * X
    report = jrb.evaluate(model, jrb.Linf(0.1), x, 0 * Y, key=KEY, attacks=jrb.PGD(), adapt=False)
    assert report.checks["radius"].verdict == "fail"
