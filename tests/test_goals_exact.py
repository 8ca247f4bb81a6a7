"""Each ready goal against a linear model, where a closed form or brute force gives the answer."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
from scipy.optimize import linprog

import jaxrobust as jrb
from benchmarks.calibration.truth import can_reach, most_at_once
from tests.models import FEATURES, KEY, ROWS, affine, linear, peer, splitting_eps

pytestmark = pytest.mark.integration

RNG = np.random.default_rng(0)
MODEL, X, Y = linear(classes=6)
W, B = (np.asarray(part, np.float64) for part in MODEL.weights)
LOGITS = affine((W, B), X)

REGRESSOR = jrb.from_function(lambda w, x: x @ w, W[:, 0].astype(np.float32))
# Near the bounds, the error has more room on one side, and not always on the side where it starts.
NEAR_BOUNDS = RNG.choice([0.02, 0.98], X.shape).astype(np.float32)
VALUES = NEAR_BOUNDS @ W[:, 0] + RNG.normal(0, 0.05, ROWS)


def largest_error(eps):
    corners = np.clip(NEAR_BOUNDS + np.array([eps, -eps])[:, None, None] * np.sign(W[:, 0]), 0, 1)
    return abs(corners @ W[:, 0] - VALUES).max(0)


def evaluated(model, threat, x, y, goal, folder):
    """A report that is reportable, and verifies from its folder with no goal given."""
    report = jrb.evaluate(model, threat, x, y, key=KEY, goal=goal)
    assert report.reportable, report.details()
    report.save(folder)
    assert jrb.verify(folder, model).passed
    assert jrb.load(folder).metric == report.metric
    return report


@pytest.mark.parametrize("flips", [False, True])
def test_regression_finds_the_largest_squared_error(flips, tmp_path):
    errors, clean = largest_error(0.1), abs(NEAR_BOUNDS @ W[:, 0] - VALUES)
    goal = jrb.Regression(splitting_eps(errors) if flips else None)
    report = evaluated(REGRESSOR, jrb.Linf(0.1), NEAR_BOUNDS, VALUES, goal, tmp_path)
    assert report.examples.metric == pytest.approx(errors**2, rel=1e-3)
    assert report.metric.worst == pytest.approx(np.mean(errors**2), rel=1e-3)
    assert report.metric.clean == pytest.approx(np.mean(clean**2), rel=1e-3)
    assert np.array_equal(report.examples.success, errors > (goal.tolerance or np.inf))


def test_regression_of_several_outputs_finds_the_worst_corner(tmp_path):
    y = LOGITS + np.random.default_rng(1).normal(0, 0.1, LOGITS.shape)
    moves = 0.1 * np.array(list(itertools.product([-1, 1], repeat=FEATURES))) @ W
    worst = (((LOGITS - y)[:, None] + moves) ** 2).mean(2).max(1)
    report = evaluated(MODEL, jrb.Linf(0.1), X, y, jrb.Regression(), tmp_path)
    assert report.examples.metric == pytest.approx(worst, rel=1e-3)


@pytest.mark.parametrize(("threat", "dual"), [(jrb.Linf, 1), (jrb.L2, 2)])
def test_multi_label_flips_exactly_the_rows_in_reach(threat, dual, tmp_path):
    # With these scales, the label of the smallest logit is seldom the nearest.
    scales = np.logspace(-1, 1, 6, dtype=np.float32)
    model = jrb.from_function(affine, tuple(scales * part for part in MODEL.weights))
    distances = (abs(LOGITS) / np.linalg.norm(W, dual, axis=0)).min(1)
    eps = splitting_eps(distances)
    report = evaluated(model, threat(eps), X, LOGITS > 0, jrb.MultiLabel(), tmp_path)
    assert np.array_equal(report.examples.success, distances < eps)


def top_k_distance(logits, label, k):
    """The least Linf radius at which some k classes all reach the label, by linear programs."""
    eye, ones = np.eye(FEATURES), np.ones((FEATURES, 1))
    box, cost = np.block([[eye, -ones], [-eye, -ones]]), np.eye(FEATURES + 1)[-1]

    def radius(rivals):
        leads = np.pad(W.T[label] - W.T[rivals], [(0, 0), (0, 1)])
        limits = np.concatenate([logits[rivals] - logits[label], np.zeros(len(box))])
        return linprog(cost, np.vstack([leads, box]), limits, bounds=(None, None)).fun

    others = np.delete(np.arange(len(logits)), label)
    return min(radius(list(rivals)) for rivals in itertools.combinations(others, k))


@pytest.mark.parametrize("k", [2, 3])
def test_top_k_flips_exactly_the_rows_in_reach(k, tmp_path):
    distances = np.array([top_k_distance(*row, k) for row in zip(LOGITS, Y, strict=True)])
    eps = splitting_eps(distances)
    report = evaluated(MODEL, jrb.Linf(eps), X, Y, jrb.TopK(k), tmp_path)
    assert np.array_equal(report.examples.success, distances < eps)


def test_top_3_on_the_digits_leaves_only_the_rows_that_linear_programs_do():
    x, y = peer("sklearn.datasets").load_digits(return_X_y=True)
    x = x.astype(np.float32) / 16
    fitted = peer("sklearn.linear_model").LogisticRegression(max_iter=500).fit(x[200:], y[200:])
    w, b = np.float32(fitted.coef_), np.float32(fitted.intercept_)

    def falls(row, label):
        others = np.arange(10) != label
        reaches = partial(can_reach, x=row, norm="Linf", eps=0.17, free=None)
        return most_at_once(w[others] - w[label], b[others] - b[label], reaches, 3) == 3

    model, x, y = jrb.from_function(affine, (w.T, b)), x[:200], y[:200]
    report = jrb.evaluate(model, jrb.Linf(0.17), x, y, key=KEY, goal=jrb.TopK(3))
    assert report.reportable
    assert report.counts.n_survivors == len(x) - sum(map(falls, x, y))


# Each pixel's logits depend on its own three channels, so each falls or stands by itself.
IMAGES = X.reshape(ROWS, 3, 2, 2).repeat(2, axis=3) + RNG.uniform(-0.1, 0.1, (ROWS, 3, 2, 4))
IMAGES = IMAGES.astype(np.float32)
CHANNELS = np.array([1.0, -2.0, 1.0], np.float32)
SCORES = np.einsum("nchw,c->nhw", IMAGES, CHANNELS)
MASKS = np.where(RNG.random(SCORES.shape) < 0.2, 255, SCORES > 0)
STANDING = abs(SCORES) > 0.05 * abs(CHANNELS).sum()


def pixelwise(weights, x):
    return jax.numpy.einsum("nchw,ck->nkhw", x, weights)


@pytest.mark.parametrize("threshold", [None, 0.45])
def test_segmentation_flips_every_pixel_in_reach(threshold, tmp_path):
    model = jrb.from_function(pixelwise, np.stack([-CHANNELS, CHANNELS], axis=1))
    goal = jrb.Segmentation(class_axis=1, ignore_index=255, threshold=threshold)
    report = evaluated(model, jrb.Linf(0.05), IMAGES, MASKS, goal, tmp_path)
    accuracy = np.mean(STANDING, axis=(1, 2), where=MASKS != 255)
    assert report.examples.metric == pytest.approx(accuracy)
    assert np.array_equal(report.examples.success, accuracy < (threshold or 0))


def test_label_accuracy_flips_every_label_in_reach(tmp_path):
    model, goal = jrb.from_function(pixelwise, CHANNELS[:, None]), {"metric": "label_accuracy"}
    report = evaluated(model, jrb.Linf(0.05), IMAGES, SCORES > 0, jrb.MultiLabel(**goal), tmp_path)
    assert report.examples.metric == pytest.approx(STANDING.mean((1, 2)))


def test_a_tolerance_that_no_input_reaches_does_not_withhold_the_metric():
    x = np.random.default_rng(0).uniform(0.3, 0.7, (8, 2)).astype(np.float32)
    model, options = jrb.from_function(lambda x: x.sum(1)), {"key": KEY, "preset": "quick"}
    report = jrb.evaluate(model, jrb.Linf(0.1), x, x.sum(1), goal=jrb.Regression(5), **options)
    assert report.robust_accuracy == 1
    assert report.metric.worst == pytest.approx(0.04, rel=1e-3)
