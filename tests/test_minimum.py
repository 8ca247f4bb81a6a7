"""Minimum distances against closed forms, and the population that goes with them."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from tests.models import KEY, affine, boundary_distance, linear, linear_params, splitting_eps

pytestmark = pytest.mark.integration

MODEL, X, Y = linear(classes=4)


def nearest(threat, model=MODEL, y=Y, **options):
    return jrb.minimum_perturbation(model, threat, X, y, key=KEY, **options)


@pytest.fixture(scope="module")
def whole():
    return nearest(jrb.Linf(10.0, bounds=None))


@pytest.mark.parametrize("norm", ["L2", "L1"])
def test_distances_are_within_a_percent_of_the_closed_form(norm):
    report = nearest(getattr(jrb, norm)(10.0, bounds=None), checks=False)
    ratio = report.examples.distance / boundary_distance(MODEL, X, Y, norm)
    assert report.examples.success.all()
    assert 1 < ratio.min() <= ratio.max() < 1.01


def test_the_report_gives_counts_first_and_labels_its_distances(whole):
    exact = boundary_distance(MODEL, X, Y, "Linf")
    np.testing.assert_allclose(whole.examples.distance, exact, rtol=0.01)
    assert whole.mean_distance == pytest.approx(exact.mean(), rel=0.01)
    assert whole.median_distance == pytest.approx(np.median(exact), rel=0.01)
    assert whole.accuracy_at(splitting_eps(exact)) == np.mean(exact > splitting_eps(exact))
    text = " ".join(str(whole).split())
    order = ["32 evaluated", "32 correct", "0 dropped", "32 flipped", "100.00%", "FMN", "Median"]
    assert [text.index(part) for part in order] == sorted(text.index(part) for part in order)
    assert "flipped rows alone" in text


def test_a_boundary_point_is_still_a_success_in_any_batch(whole):
    alone = [MODEL(point[None]).argmax() for point in whole.examples.x_adv]
    assert (np.array(alone) != Y).all()


def test_clean_errors_are_dropped_and_change_no_other_distance(whole):
    wrong = np.arange(len(Y)) % 10 < 3
    report = nearest(jrb.Linf(10.0, bounds=None), y=np.where(wrong, (Y + 1) % 4, Y))
    assert (report.counts.n_clean_errors, report.counts.n_flipped) == (wrong.sum(), (~wrong).sum())
    np.testing.assert_allclose(
        report.examples.distance[~wrong], whole.examples.distance[~wrong], 2e-3
    )
    assert report.mean_distance == pytest.approx(whole.examples.distance[~wrong].mean(), 2e-3)


def test_an_unbroken_row_counts_as_beyond_the_cap_in_the_median_and_not_in_the_mean():
    exact = boundary_distance(MODEL, X, Y, "Linf")
    cap = np.sort(exact)[9:11].mean()
    report = nearest(jrb.Linf(cap, bounds=None))
    assert report.success_rate == 10 / 32
    assert report.median_distance == np.inf
    assert report.quantile(0.25) == pytest.approx(np.quantile(exact, 0.25), rel=0.01)
    assert report.mean_distance == pytest.approx(np.sort(exact)[:10].mean(), rel=0.01)
    assert "beyond the cap" in str(report)


def test_a_constant_model_has_no_flips_and_no_mean():
    constant = jrb.from_function(
        affine, (np.zeros((12, 4), np.float32), np.arange(4, dtype=np.float32))
    )
    report = nearest(jrb.Linf(10.0, bounds=None), constant, 0 * Y + 3, adapt=True, preset="quick")
    assert (report.counts.n_flipped, report.mean_distance) == (0, None)
    assert not report.reportable


def test_without_labels_the_rule_is_named(whole):
    report = nearest(jrb.Linf(10.0, bounds=None), y=None, checks=False)
    assert "own first prediction" in report.threat_model.goal
    np.testing.assert_allclose(report.examples.distance, whole.examples.distance, rtol=2e-3)


def test_a_cluster_at_zero_withholds_and_names_both_causes(whole):
    x = np.where((np.arange(32) < 10)[:, None], X + 0.9995 * (whole.examples.x_adv - X), X)
    y = np.asarray(MODEL(x)).argmax(1)
    report = jrb.minimum_perturbation(MODEL, jrb.Linf(10.0, bounds=None), x, y, key=KEY)
    assert report.checks["near_zero"].verdict == "fail"
    with pytest.raises(jrb.NotReportableError, match=r"(?s)leaked.*channel"):
        _ = report.median_distance
    assert "%" not in str(report)


def test_a_hidden_gradient_withholds_the_distances():
    model = jrb.from_function(lambda w, x: affine(w, jnp.round(x * 64) / 64), linear_params(4))
    report = nearest(jrb.Linf(0.5), model, attacks=jrb.FMN(20), adapt=False)
    assert report.checks["gradient"].cause == "zero"
    assert not report.reportable


def test_l0_finds_the_fewest_features_that_brute_force_does():
    w, b = (np.asarray(part, np.float64) for part in MODEL.weights)

    def fewest(x, label):
        toward = w - w[:, [label]]
        gains = np.sort(np.maximum(toward * (1 - x[:, None]), -toward * x[:, None]), 0)[::-1]
        return 1 + np.argmax((x @ toward + b - b[label] + gains.cumsum(0) > 1e-3).any(1))

    report = nearest(jrb.L0(12), checks=False)
    assert report.examples.distance.tolist() == list(
        itertools.starmap(fewest, zip(X, Y, strict=True))
    )


@pytest.mark.parametrize(
    ("attack", "slack"),
    [(jrb.FMN(300), 0.01), (jrb.DDN(300), 0.03), (jrb.RadiusSearch(jrb.PGD(20)), 0.01)],
)
def test_each_attack_alone_returns_its_nearest_success(attack, slack):
    model, x, y = linear()
    result = jrb.run(attack, model, jrb.L2(5.0, bounds=None), x, y, key=KEY)
    assert result.success.all()
    assert np.median(result.distance / boundary_distance(model, x, y, "L2")) < 1 + slack


def test_a_radius_search_around_a_query_attack_on_a_grid_of_levels():
    model, x, _ = linear()
    x = np.round(x * 255) / 255
    y = np.asarray(model(x)).argmax(1)
    result = jrb.run(
        jrb.RadiusSearch(jrb.Square(200)), model, jrb.Linf(0.25, levels=256), x, y, key=KEY
    )
    levels = np.ceil(255 * boundary_distance(model, x, y, "Linf"))
    np.testing.assert_allclose(np.median(255 * result.distance - levels), 0, atol=0.01)
