"""One target for a whole test set, some of whose rows are of that class already."""

import jax
import numpy as np
import pytest

import jaxrobust as jrb
from tests.models import KEY, affine, linear, noisy_affine

MODEL, X, PREDICTED = linear(classes=4)
TARGET = int(np.bincount(PREDICTED).argmax())
Y = np.where(np.arange(32) < 4, (PREDICTED + 1) % 4, PREDICTED)
APART = (Y == PREDICTED) & (Y == TARGET)
ELIGIBLE = (Y == PREDICTED) & (Y != TARGET)
THREAT, ATTACK, GOAL = jrb.Linf(0.5), jrb.PGD(10), jrb.Targeted(TARGET)
OPTIONS = {"key": KEY, "goal": GOAL}


def endpoint():
    return jrb.Oracle(lambda x: affine(MODEL.weights, x), output="logits")


def assert_counted_apart(examples):
    assert APART.any()
    np.testing.assert_array_equal(examples.status == jrb.Status.ALREADY_TARGET, APART)
    np.testing.assert_array_equal(examples.clean_correct, Y == PREDICTED)
    np.testing.assert_array_equal(examples.success, ELIGIBLE)


@pytest.mark.parametrize("until", ["success", "budget"])
def test_run_leaves_them_alone(until):
    result = jrb.run(ATTACK, MODEL, THREAT, X, Y, until=until, **OPTIONS)
    assert_counted_apart(result)
    np.testing.assert_array_equal(result.x_adv[APART], X[APART])


def test_a_batch_of_nothing_else_is_no_error():
    result = jrb.run(ATTACK, MODEL, THREAT, X, np.full(32, TARGET), **OPTIONS)
    np.testing.assert_array_equal(result.status == jrb.Status.ALREADY_TARGET, PREDICTED == TARGET)


@pytest.mark.slow
def test_evaluate_takes_its_rate_over_the_others(tmp_path):
    jrb.evaluate(MODEL, THREAT, X, Y, attacks=ATTACK, **OPTIONS).save(tmp_path)
    report = jrb.load(tmp_path)
    assert_counted_apart(report.examples)
    counts = report.counts
    assert (counts.n_already_target, counts.n_eligible) == (APART.sum(), ELIGIBLE.sum())
    assert (counts.n_clean_errors, counts.n_survivors) == (4, 0)
    assert (report.target_success_rate, report.interval[1], report.clean_accuracy) == (1, 1, 7 / 8)
    assert f"{APART.sum()} of them already of the target class" in " ".join(str(report).split())
    assert report.to_csv().count("already_target") == APART.sum()
    assert jrb.verify(report, MODEL).passed
    assert jrb.compare(report, report).common.sum() == ELIGIBLE.sum()


def test_measure_does_under_jit():
    def measure(y):
        return jrb.measure(MODEL, THREAT, X, y, attacks=ATTACK, checks=False, **OPTIONS)

    report = jax.jit(measure)(Y).report()
    assert_counted_apart(report.examples)
    assert report.counts.n_survivors == 0


def test_a_stochastic_model_is_not_attacked_on_them():
    model = jrb.from_function(noisy_affine, linear(4, scale=1e3)[0].weights, stochastic=True)
    assert_counted_apart(jrb.run(ATTACK, model, THREAT, X, Y, **OPTIONS))


def test_an_endpoint_is_asked_about_them_once():
    report = jrb.evaluate_queries(endpoint(), THREAT, X, Y, budget=300, **OPTIONS)
    assert_counted_apart(report.examples)
    assert (report.success_rate, report.ledger.total[APART].max()) == (1, 1)


def test_an_audit_takes_none_of_them_for_a_success():
    x_adv = jrb.run(ATTACK, MODEL, THREAT, X, Y, **OPTIONS).x_adv
    report = jrb.audit(MODEL, THREAT, X, Y, x_adv, goal=GOAL)
    assert_counted_apart(report.examples)
    assert (report.success_rate, report.faults["already_wrong"].sum()) == (1, 4)
    assert np.isfinite(report.quantile(1.0))
    np.testing.assert_array_equal(report.faults["already_target"], APART)
