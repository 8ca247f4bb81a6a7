import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.models.combine import with_input_diversity
from tests.models import KEY, affine, boundary_distance, cnn, linear, splitting_eps

TARGET, X, Y = linear()
DISTANCE = boundary_distance(TARGET, X, Y, "Linf")
THREAT = jrb.Linf(splitting_eps(DISTANCE))
MISLEADING = linear(scale=-3)[0]


def transfer(surrogates, target=TARGET, **options):
    sent = []

    def endpoint(x):
        sent.append(x)
        return affine(target.weights, x).argmax(1)

    oracle, policy = jrb.Oracle(endpoint, output="labels"), jrb.QueryPolicy(canaries=0)
    options = {"budget": 10, "losses": [jrb.margin], "key": KEY, "policy": policy} | options
    report = jrb.evaluate_transfer(oracle, surrogates, THREAT, X, Y, **options)
    assert report.ledger.total.sum() == sum(map(len, sent))
    assert report.ledger.total.max() <= options["budget"]
    return report, sent


def test_a_perfect_surrogate_reaches_the_optimum_with_one_candidate():
    report, _ = transfer(TARGET, losses=[jrb.margin, jrb.log_odds])
    np.testing.assert_array_equal(report.examples.success, THREAT.eps > DISTANCE)
    np.testing.assert_allclose(np.abs(report.examples.x_adv - X), THREAT.eps, atol=1e-6)
    np.testing.assert_array_equal(report.ledger.by_purpose["rejected"], THREAT.eps < DISTANCE)


def test_the_rate_is_over_all_correct_rows_and_a_conditional_one_has_its_fraction():
    report, _ = transfer([TARGET])
    share = np.mean(THREAT.eps > DISTANCE)
    assert report.success_rate == share
    assert report.given_surrogate_success == (1.0, share)


def test_a_fixed_list_does_not_depend_on_the_target_and_says_so():
    report, sent = transfer([MISLEADING, TARGET])
    _, other = transfer([MISLEADING, TARGET], target=linear(scale=2)[0])
    np.testing.assert_array_equal(sent[1], other[1])
    assert [attempt.flips for attempt in report.attacks] == [0, 0, report.counts.n_flipped]
    assert "no feedback from the target" in str(report)


def test_adaptive_selection_learns_which_surrogate_works_and_is_called_a_query_attack():
    fixed, adaptive = (
        transfer([MISLEADING, TARGET], budget=3, protocol=protocol)[0]
        for protocol in ("fixed", "adaptive")
    )
    assert fixed.success_rate == 0
    np.testing.assert_array_equal(adaptive.examples.success, THREAT.eps > DISTANCE)
    assert "query attack" in str(adaptive)
    assert fixed.differences(adaptive)[0].startswith("knowledge")


def test_input_diversity_moves_images_and_still_transfers():
    model, x, y = cnn()
    assert with_input_diversity(TARGET, X.shape[1:], 1.0) is None
    assert not np.allclose(with_input_diversity(model, x.shape[1:], 1.0)(x, KEY), model(x))
    oracle, threat = jrb.Oracle(model, output="labels"), jrb.Linf(0.03)
    report = jrb.evaluate_transfer(oracle, model, threat, x, y, key=KEY, budget=2)
    white_box = jrb.run(jrb.PGD(), model, threat, x, y, key=KEY)
    assert report.counts.n_flipped >= 0.7 * white_box.success.sum() > 0


def test_bad_surrogates_are_refused_before_any_query():
    for surrogates, message in (
        ([], "at least one"),
        ([affine], "Wrap it"),
        ([TARGET, linear(3)[0]], "different shapes"),
    ):
        with pytest.raises(jrb.InputError, match=message):
            transfer(surrogates)
