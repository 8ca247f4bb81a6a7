from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxrobust as jrb
from examples import tabular
from jaxrobust.attacks import TableSearch
from tests.models import KEY
from tests.tables import RADII, assert_valid, reachable, threat_of, valid_rows

pytestmark = pytest.mark.integration

slow = pytest.mark.slow
X = valid_rows(96)
CENTRE = X.mean(0)


def logits(weights, x):
    return (x - CENTRE) @ weights


def linear(classes):
    """The frozen column weighs most, so that some rows survive."""
    weights = np.random.default_rng(3).normal(size=(12, classes)).astype(np.float32)
    weights[-1] = np.linspace(-2, 2, classes)
    return weights, logits(weights, X).argmax(1)


def brute_force(weights, threats, y):
    rows = zip(threats, X, y, strict=True)
    return np.array([(logits(weights, reachable(t, x)).argmax(1) != c).any() for t, x, c in rows])


@pytest.mark.parametrize("classes", [pytest.param(2, marks=slow), 5])
@pytest.mark.parametrize("kind", [pytest.param(k, marks=[slow] * (k != jrb.L2)) for k in RADII])
def test_evaluate_flips_exactly_the_rows_that_brute_force_flips(kind, classes, tmp_path):
    (weights, y), threat = linear(classes), threat_of(kind)
    model, truth = jrb.from_function(logits, weights), brute_force(weights, [threat] * len(X), y)
    report = jrb.evaluate(model, threat, X, y, key=KEY, preset="quick")
    assert 0.1 < truth.mean() < 0.95
    np.testing.assert_array_equal(report.examples.success, truth)
    assert report.reportable, report.details()
    assert_valid(report.examples.x_adv, X)

    report.save(tmp_path)
    loaded = jrb.load(tmp_path)
    assert jrb.verify(loaded, model).passed
    points, row = np.array(loaded.examples.x_adv), truth.argmax()
    points[row, :3] = 0.999 * points[row, :3] + 0.001 / 3
    assert not jrb.verify(
        replace(loaded, examples=replace(loaded.examples, x_adv=points)), model
    ).passed


@slow
def test_a_table_with_a_radius_for_each_row():
    (weights, y), eps = linear(5), np.resize(np.float32([0, 1, 2.5, 4]), len(X))
    model, threat = jrb.from_function(logits, weights), threat_of(jrb.L1, jrb.PerRow(eps))
    report = jrb.evaluate(model, threat, X, y, key=KEY, preset="quick")
    truth = brute_force(weights, [threat_of(jrb.L1, each) for each in eps], y)
    np.testing.assert_array_equal(report.examples.success, truth)
    assert report.reportable, report.details()


@slow
@pytest.mark.parametrize(
    ("attack", "kind"),
    [
        (jrb.PGD(10), jrb.Linf),
        (jrb.APGD(20), jrb.L1),
        (jrb.FMN(50), jrb.L2),
        (jrb.SigmaZero(50), jrb.L0),
        (jrb.Square(100), jrb.Linf),
        (jrb.RayS(100), jrb.Linf),
        (jrb.HopSkipJump(300), jrb.L2),
        (jrb.RadiusSearch(TableSearch(2), 8), jrb.L1),
    ],
    ids=lambda value: getattr(value, "__name__", None) or value.name,
)
def test_every_kind_of_attack_finds_only_valid_rows(attack, kind):
    (weights, y), threat = linear(2), threat_of(kind)
    result = jrb.run(attack, jrb.from_function(logits, weights), threat, X, y, key=KEY)
    truth = brute_force(weights, [threat] * len(X), y)
    assert_valid(result.x_adv, X)
    assert not (result.success & ~truth).any()
    assert result.success.sum() >= truth.sum() / 2


def test_the_survey_recipe_flips_every_row_that_one_changed_answer_flips():
    frame, y = tabular.load()
    model = tabular.train(frame[: tabular.TRAINING_ROWS], y[: tabular.TRAINING_ROWS])
    threat, x, y = next(iter(tabular.threats(frame).values())), frame[-100:], y[-100:]
    report = jrb.evaluate(model, threat, x, y, key=KEY)

    parties = [dict(zip(tabular.PARTIES, row, strict=True)) for row in np.eye(3)]
    free = frame.columns.difference([*tabular.PARTIES, *tabular.FROZEN])
    changes = parties + [{name: value} for name in free for value in frame[name].unique()]
    predict = jax.jit(lambda rows: model(rows).argmax(1))
    right = [predict(x.assign(**change).to_numpy(np.float32)) == y.to_numpy() for change in changes]
    assert report.reportable, report.details()
    assert report.robust_accuracy == pytest.approx(np.all(right, 0).mean())
