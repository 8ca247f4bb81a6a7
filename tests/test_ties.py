"""One decision rule: a row counts as flipped exactly if `argmax` says so at its own example."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.transforms.precision import emulate_matmuls
from tests.models import KEY, affine, linear

pytestmark = pytest.mark.integration

EPS, ROWS = 0.05, 64
SMOOTH, X, Y = linear(rows=ROWS)
W, B = SMOOTH.weights
THREAT = jrb.Linf(EPS)


rounded = jrb.bpda(jnp.round)


def coarse(params, x):
    return rounded(affine(params, x))


def score(params, x):
    logits = affine(params, x)
    return rounded(logits[:, 1] - logits[:, 0])


# The first logit is constant, so the worst point of a row is one corner.
PARAMS = (2 * (W - W[:, :1]), 2 * (B - B[0]) + np.float32([0, 0.5]))
MODEL = jrb.from_function(coarse, PARAMS)
SLOPE = PARAMS[0][:, 1]


def predicted(x):
    return np.asarray(MODEL(np.float32(x))).argmax(1)


LABELS = predicted(X)
CORNERS = X + EPS * np.sign(SLOPE) * np.where(LABELS == 0, 1, -1)[:, None]
FLIPS = predicted(CORNERS) != LABELS
ONLY_TIES = FLIPS & (np.asarray(MODEL(np.float32(CORNERS)))[:, 1] == 0)

GOALS = {
    "misclassify": (MODEL, None, LABELS),
    "targeted": (MODEL, jrb.Targeted(1 - LABELS), LABELS),
    "top-k": (MODEL, jrb.TopK(1), LABELS),
    "binary logit": (jrb.from_function(score, PARAMS, output="binary_logit"), None, LABELS),
    "multi-label": (jrb.from_function(score, PARAMS), jrb.MultiLabel(), LABELS[:, None]),
    "segmentation": (
        jrb.from_function(lambda params, x: coarse(params, x)[:, None], PARAMS),
        jrb.Segmentation(class_axis=-1, threshold=0.5),
        LABELS[:, None],
    ),
}


@pytest.mark.parametrize(("model", "goal", "y"), GOALS.values(), ids=GOALS)
def test_a_tie_that_the_label_loses_is_a_flip_under_every_goal(model, goal, y):
    assert ONLY_TIES.sum() > 5
    found = jrb.run(jrb.PGD(20), model, THREAT, X, y, key=KEY, goal=goal)
    np.testing.assert_array_equal(found.success, FLIPS)
    np.testing.assert_array_equal(predicted(found.x_adv) != LABELS, FLIPS)


def test_a_search_goes_on_from_a_tie_to_a_point_that_clears_it():
    found = jrb.run(jrb.PGD(40, step_size=0.1), MODEL, jrb.Linf(0.3), X, LABELS, key=KEY)
    assert (np.asarray(jrb.margin(MODEL(found.x_adv), LABELS)) > 0).all()


@pytest.mark.parametrize("detector", [None, lambda x: 0 * x[:, 0]], ids=["alone", "detector"])
def test_a_report_on_rounded_logits_has_the_exact_count(detector):
    model = jrb.from_function(lambda params, x: jnp.round(affine(params, x)), PARAMS)
    report = jrb.evaluate(model, THREAT, X, LABELS, key=KEY, detector=detector)
    assert report.reportable, report.details()
    np.testing.assert_array_equal(report.examples.success, FLIPS)
    np.testing.assert_array_equal(predicted(report.examples.x_adv) != LABELS, FLIPS)
    assert jrb.verify(report, model, detector=detector).passed


def test_measure_and_sweep_count_ties_alike():
    measured = jrb.measure(MODEL, THREAT, X, LABELS, key=KEY, preset="quick", checks=False)
    np.testing.assert_array_equal(measured.examples.success, FLIPS)
    swept = jrb.sweep(jrb.PGD(), {"steps": [20]}, MODEL, THREAT, X, LABELS, key=KEY)
    np.testing.assert_array_equal(swept.flipped[0], FLIPS)


def test_the_smallest_perturbation_ends_where_the_tie_begins():
    report = jrb.minimum_perturbation(MODEL, jrb.Linf(0.3), X, LABELS, key=KEY, checks=False)
    exact = abs(affine(PARAMS, X)[:, 1] - 0.5) / abs(SLOPE).sum()
    np.testing.assert_allclose(report.examples.distance, exact, rtol=0.02, atol=1e-4)
    assert (predicted(report.examples.x_adv) != LABELS).all()


def test_queries_count_a_tie():
    oracle = jrb.Oracle(MODEL, output="logits")
    found = jrb.evaluate_queries(oracle, THREAT, X, LABELS, key=KEY, budget=300).examples
    assert found.success[ONLY_TIES].any()
    np.testing.assert_array_equal(found.success, predicted(found.x_adv) != LABELS)


def test_an_audit_counts_the_ties_that_the_label_loses_and_names_the_others():
    level = np.asarray(MODEL(X))[:, 1] == 0
    x_adv = np.float32(np.where(LABELS[:, None] == 1, CORNERS, X))
    report = jrb.audit(MODEL, THREAT, X, LABELS, x_adv)
    np.testing.assert_array_equal(report.examples.success, FLIPS & (LABELS == 1))
    np.testing.assert_array_equal(report.faults["tied"], level)


def test_a_margin_for_rounding_leaves_no_misclassified_survivor():
    exact, x, y = linear(classes=4, shape=(64,), rows=256)
    model = emulate_matmuls(exact, "bfloat16")
    found = jrb.run(jrb.PGD(20), model, jrb.Linf(0.004), x, y, key=KEY)
    wrong = np.asarray(model(found.x_adv)).argmax(1) != y
    np.testing.assert_array_equal(found.success, found.clean_correct & wrong)
