"""The headline of a stochastic model, and the counts beside it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from tests.models import KEY, linear, noisy_affine

pytestmark = pytest.mark.integration

MODEL, X, Y = linear(classes=4)
NOISY = jrb.from_function(noisy_affine, MODEL.weights, stochastic=True)


def evaluate(model, eps, y, **options):
    """With the checks waived, so that the headline can be read."""
    options |= {"attacks": jrb.PGD(10), "checks": False, "adapt": False, "eot_samples": 4}
    report = jrb.evaluate(model, jrb.Linf(eps), X, y, key=KEY, **options)
    report.checks.clear()
    return report


def tied(x, key):
    top = x[:, 0] + 0.1 * jax.random.uniform(key)
    return jnp.stack([top, top, top - 1], axis=1)


@pytest.mark.parametrize("detector", [None, jrb.Detector(lambda x: x[:, 1], threshold=2.0)])
def test_a_tie_goes_to_the_lowest_class_as_it_does_when_clean(detector):
    y = (np.arange(32) < 8).astype(int)
    report = evaluate(jrb.from_function(tied, stochastic=True), 0.1, y, detector=detector)
    np.testing.assert_array_equal(report.examples.failure_probability, y)
    assert report.robust_accuracy == report.clean_accuracy == 0.75
    assert (report.counts.n_survivors, report.counts.n_flipped) == (24, 0)
    assert report.randomness.frozen_on_fresh_draws == 24


@pytest.mark.parametrize("eps", [0.0, 0.02])
def test_an_attack_never_seems_to_raise_the_accuracy(eps):
    report = evaluate(NOISY, eps, Y)
    draws = np.asarray(jax.vmap(NOISY, (None, 0))(X, jax.random.split(KEY, 500)))
    assert report.clean_accuracy == pytest.approx(np.mean(draws.argmax(2) == Y), abs=0.03)
    assert report.robust_accuracy <= report.clean_accuracy


def test_the_printed_counts_add_up_to_the_headline(tmp_path):
    evaluate(NOISY, 0.02, Y).save(tmp_path)
    report = jrb.load(tmp_path)
    text = " ".join(report.details().split())
    assert "right on most of 64 draws, and flipped means fooled on at least 40" in text
    parts = re.search(r"([\d.]+) rows' worth from the survivors, and ([\d.]+) from", text).groups()
    assert sum(map(float, parts)) == pytest.approx(32 * report.robust_accuracy, abs=0.1)
    assert "at chance" not in report.verdict
    assert float(parts[0]) <= report.counts.n_survivors
