"""The checks, the repairs and `audit` give each row its own context and its own threat."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from tests import tables
from tests.models import FEATURES, KEY, ROWS, affine

pytestmark = pytest.mark.integration

RNG = np.random.default_rng(0)
W = RNG.normal(size=FEATURES).astype(np.float32)
X = RNG.uniform(0.3, 0.7, (ROWS, FEATURES)).astype(np.float32)
# Any input at all leaves the first 16 rows in their class, and half of them are in each.
CONTEXT = {
    "sign": RNG.choice(np.float32([-1, 1]), ROWS),
    "bias": np.float32([-50, 50] * 8 + [0] * (ROWS - 16)),
}
EPS = np.float32([0, *RNG.uniform(0.01, 0.1, ROWS - 1)])
MASK = RNG.random((ROWS, FEATURES)) < 0.8
THREAT = jrb.Linf(jrb.PerRow(EPS), mask=jrb.PerRow(MASK))


def score(x, context):
    return context["sign"] * ((x - 0.5) @ W) + context["bias"]


def with_trap(trap, x, context):
    """In the trap the slope leads to 0.5, and only inputs near the upper bound are of class 1."""
    trapped = jnp.where(x.mean(1) > 0.75, 1.0, -1 - ((x - 0.5) ** 2).mean(1))
    return jnp.where(trap > 0, trapped, score(x, context))


MODEL, TRAPPED = (jrb.from_function(with_trap, t, output="binary_logit") for t in (0.0, 1.0))
Y = (score(X, CONTEXT) > 0).astype(int)
FLIPS = np.abs(score(X, CONTEXT)) < EPS * (MASK @ np.abs(W))
OPTIONS = {"key": KEY, "context": CONTEXT, "attacks": jrb.PGD(20), "adapt": False}


def test_another_rows_outputs_are_not_taken_to_hold_under_this_rows_context():
    report = jrb.evaluate(MODEL, THREAT, X, Y, **OPTIONS)
    assert 0 < FLIPS.sum() < 16
    np.testing.assert_array_equal(report.examples.success, FLIPS)
    assert report.reportable
    assert 0 < report.checks["huge_budget"].evidence["rows"] <= 16
    assert report.checks["boundary"].evidence["uphill"] >= 16 - FLIPS.sum()
    outside = {attempt.name for attempt in report.attacks if attempt.outside_threat}
    assert outside == {"check: twice the radius", "check: huge budget"}


def test_another_rows_input_that_flips_a_row_in_its_own_context_can_fail_the_huge_budget():
    x = np.concatenate([X[:-1], np.full((1, FEATURES), 0.95, np.float32)])
    report = jrb.evaluate(TRAPPED, THREAT, x, 0 * Y, **OPTIONS)
    check = report.checks["huge_budget"]
    assert check.verdict == "fail"
    assert check.evidence["survivors"] == check.evidence["rows"] > 16
    assert all(check.next_step for check in report.checks.values() if check.withholds)


def test_the_gradient_check_keeps_each_input_with_its_context():
    def exact(x, y, context):
        return jax.grad(lambda x: jrb.cross_entropy(MODEL(x, context=context), y).sum())(x)

    def negated(x, y, context):
        return -exact(x, y, context)

    options = {"key": KEY, "context": CONTEXT | {"bias": 0 * CONTEXT["bias"]}}
    assert jrb.check_gradient(MODEL, X, Y, loss_gradient=exact, **options)
    assert jrb.check_gradient(MODEL, X, Y, loss_gradient=negated, **options).cause == "sign"


def test_the_fidelity_check_gives_the_deployed_system_each_batchs_context():
    def unsigned(x, context):
        return score(x, context | {"sign": 1})

    options = {"context": CONTEXT, "batch": 16, "output": "logits"}
    assert jrb.check_fidelity(MODEL, score, X, **options)
    check = jrb.check_fidelity(MODEL, unsigned, X, **options)
    assert check.evidence["differing_rows"] == np.sum(CONTEXT["sign"] < 0)


@pytest.mark.parametrize("check", [jrb.check_gradient, jrb.gradient_errors])
def test_a_context_of_another_length_is_named(check):
    with pytest.raises(jrb.InputError, match=r"context\['sign'\] has shape \(3,\)"):
        check(MODEL, X, Y, key=KEY, context=CONTEXT | {"sign": np.ones(3)})


def test_an_audit_holds_each_example_to_its_own_rows_threat():
    toward = MASK * np.sign(W) * (CONTEXT["sign"] * (1 - 2 * Y))[:, None]
    over = np.arange(ROWS) % 2 == 1
    x_adv = X + np.float32(toward * (EPS * np.where(over, 1.05, 0.999))[:, None])
    report = jrb.audit(MODEL, THREAT, X, Y, x_adv, context=CONTEXT)
    np.testing.assert_array_equal(report.faults["over_budget"], over)
    np.testing.assert_array_equal(report.examples.success, FLIPS & ~over)


@pytest.mark.slow
def test_the_pure_tools_take_a_context_under_jit():
    options = {"key": KEY, "context": CONTEXT}
    flips = jax.jit(jrb.masking_ladder)(MODEL, THREAT, X, Y, surrogate=MODEL, **options)
    for run in ("1 step", "20 steps", "transfer"):
        np.testing.assert_array_equal(flips[run], FLIPS)
    assert not flips["huge budget"][:16].any()
    assert flips["huge budget"][16:].all()
    errors = jax.jit(jrb.gradient_errors)(MODEL, X, Y, **options)
    assert errors.relative_error[16:].max() < 0.01
    report = jax.jit(jrb.measure)(MODEL, THREAT, X, Y, attacks=jrb.PGD(20), **options).report()
    assert report.robust_accuracy == 1 - FLIPS.mean()


@pytest.mark.slow
def test_a_repair_and_the_binarization_test_follow_the_context():
    def rounded(x, context):
        return jnp.round(4096 * x) / 4096 * context["sign"][:, None]

    model = jrb.from_function(
        lambda x, c: score(rounded(x, c) * c["sign"][:, None], c), output="binary_logit"
    )
    features = jrb.from_function(rounded)
    report = jrb.evaluate(model, THREAT, X, Y, features=features, **OPTIONS | {"adapt": True})
    np.testing.assert_array_equal(report.examples.success, FLIPS)
    assert report.reportable
    assert [obstacle.kind for obstacle in report.obstacles] == ["rounding"]
    assert report.checks["binarization"].evidence["found"] == ROWS - 1  # One has no room.


@pytest.mark.slow
def test_a_random_model_with_a_context_gets_its_number():
    def noisy(x, context, key):
        return score(x, context) + 1e-3 * jax.random.normal(key, (len(x),))

    model = jrb.from_function(noisy, stochastic=True, output="binary_logit")
    report = jrb.evaluate(model, THREAT, X, Y, **OPTIONS)
    assert report.robust_accuracy == pytest.approx(1 - FLIPS.mean(), abs=0.02)


@pytest.mark.slow
def test_on_a_table_a_linear_model_gets_its_number_and_a_false_summit_does_not():
    x, threat = tables.valid_rows(48), tables.threat_of(jrb.Linf)
    w = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)
    params = w, -x.mean(0) @ w

    def scores(switched, x):
        """Switched, it leads away from a third category, and the frozen column has no say."""
        trap = jnp.where(x[:, 2] > 0.9, 1.0, -1 - x[:, 2])[:, None] * jnp.float32([0, 1, 0])
        return jnp.where(switched > 0, trap - jnp.float32([0, 0, 9]), affine(params, x))

    sound, trapped = (jrb.from_function(scores, switched) for switched in (0.0, 1.0))
    y = affine(params, x).argmax(1)
    report = jrb.evaluate(sound, threat, x, y, key=KEY, preset="quick")
    holds = [
        (affine(params, tables.reachable(threat, r)).argmax(1) == c).all()
        for r, c in zip(x, y, strict=True)
    ]
    assert 0 < report.robust_accuracy == np.mean(holds)
    narrow = tables.threat_of(jrb.Linf, np.float32([0.5] * 3 + [*tables.LINF_EPS[3:]]))
    with pytest.warns(UserWarning, match="eps"):  # Only the huge budget can switch that category.
        report = jrb.evaluate(trapped, narrow, x, 0 * y, key=KEY, attacks=jrb.FGSM(), adapt=False)
    assert report.checks["huge_budget"].verdict == "fail"
