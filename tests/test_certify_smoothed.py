"""Randomised smoothing, against the exact radii of a linear model."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxrobust as jrb
from jaxrobust.certificates.sequential import BLOCK, StoppingRule

LINE = jrb.from_function(lambda x: x @ np.float32([0.6, 0.8]), output="binary_logit")
DISTANCES = np.float32([-0.5, 0.0, 0.2, 0.5, 1.0, 9.0])
X, Y = DISTANCES[:, None] * np.float32([0.6, 0.8]), np.ones(6, int)


def smoothed(model=LINE, x=X, y=Y, **options):
    return jrb.certify_smoothed(model, x, y, **{"sigma": 0.5, "key": 0, "draws": 3000} | options)


def simulated(rule, radii):
    """What the rule gives rows whose true radii, in sigmas, are these."""
    rng = np.random.default_rng(0)
    chances = special.ndtr(radii)
    counts = (lambda blocks, p=p: rng.binomial(BLOCK * len(blocks), p) for p in chances)
    return np.array([rule.certified(count) for count in counts]).T


@pytest.mark.parametrize("asked", [None, 1.0])
def test_stopping_early_is_wrong_no_more_often_than_alpha(asked):
    radius, _ = simulated(StoppingRule(0.1, 6400, asked), np.full(3000, 0.999))
    assert 0.02 < np.mean(radius > 0.999) <= 0.1


def test_one_radius_is_decided_as_all_the_draws_would_with_a_fifth_of_them():
    true = np.linspace(-1, 4, 1000)
    radius, draws = simulated(StoppingRule(0.001, 100_000, 1.0), true)
    votes = np.random.default_rng(1).binomial(100_000, special.ndtr(true))
    fixed = special.ndtri(stats.beta.ppf(0.001, votes, 100_001 - votes))
    assert np.mean((radius >= 1) == (fixed >= 1)) >= 0.98
    assert draws.mean() <= 20_000


def test_a_linear_models_radii_are_exceeded_no_more_often_than_alpha():
    found = smoothed(x=X[[3] * 200], y=Y[[3] * 200], alpha=0.2, draws=400)
    assert 0 < np.mean(found.radius > 0.5) <= 0.2


def test_the_radii_are_near_the_exact_ones_and_make_the_curve():
    found = smoothed()
    assert found.radius[:2].tolist() == [0, 0]
    np.testing.assert_allclose(found.radius[2:5], DISTANCES[2:5] - 0.06, atol=0.06)
    assert found.radius[5] == pytest.approx(0.5 * special.ndtri(0.0005 ** (1 / 3000)))
    assert found.draws[0] == 100
    radii, accuracy = found.curve()
    assert radii.tolist() == [0, *found.radius[2:]]
    np.testing.assert_allclose(6 * accuracy, [4, 4, 3, 2, 1])
    assert found.accuracy_at(0.7) == 2 / 6
    assert "The smoothed classifier, and not the model itself" in str(found)


def test_a_rows_draws_follow_its_id_on_the_host_too():
    seen = []

    def on_host(x, offset):
        seen.append(len(x))
        return x @ np.float32([0.6, 0.8]) + offset

    model = jrb.from_numpy(on_host, output="binary_logit")
    found = smoothed(model, X[[4, 2]], Y[:2], row_ids=[4, 2], context=np.zeros(2))
    np.testing.assert_array_equal(found.radius, smoothed().radius[[4, 2]])
    assert 0 <= sum(seen) - found.draws.sum() < 300


def test_a_stochastic_models_own_noise_is_fresh_in_each_draw():
    def noisy(x, key):
        return x[:, 0] + 0.5 * jax.random.normal(key, x.shape[:1])

    model = jrb.from_function(noisy, stochastic=True, output="binary_logit")
    (radius,) = smoothed(model, np.float32([[1.0]]), [1]).radius
    assert 2**-0.5 - 0.12 < radius < 2**-0.5


def test_nan_is_no_vote():
    model = jrb.from_function(lambda x: x * np.nan)
    assert not smoothed(model, y=0 * Y).radius.any()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sigma": 0}, "sigma must be above zero"),
        ({"alpha": 1}, "alpha must be between"),
        ({"draws": 150}, "multiple of 100"),
        ({"radius": 2.0}, "no radius above 1.4"),
        ({"y": Y + 1}, "classes"),
        ({"model": jrb.from_function(lambda x: x - x.mean(0))}, "other rows of its batch"),
    ],
)
def test_bad_input_is_refused(options, words):
    with pytest.raises(jrb.InputError, match=words):
        smoothed(**options)
