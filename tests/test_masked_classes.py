"""Sound models whose classes are masked, or whose free features are ignored, get their number."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from tests.models import FEATURES, KEY, affine, linear

pytestmark = pytest.mark.integration

MODEL, X, _ = linear(classes=10, rows=64)
W, B = MODEL.weights
EPS = 0.03
OPTIONS = {"key": KEY, "preset": "quick"}


def masked(params, x):
    """The last ten features say which classes are allowed."""
    return jnp.where(x[:, FEATURES:] > 0.5, affine(params, x[:, :FEATURES]), -jnp.inf)


@pytest.mark.parametrize("by_row", [False, True])
def test_five_of_ten_classes_are_masked(by_row):
    allowed = np.random.default_rng(0).random((len(X) if by_row else 1, 10)).argsort(1) < 5
    x = np.hstack([X, np.broadcast_to(allowed, (len(X), 10))])
    logits = np.asarray(masked((W, B), x))
    y = logits.argmax(1)
    reach = EPS * abs(W.T[y][:, None] - W.T).sum(2)
    falls = (logits + reach > logits.max(1, keepdims=True)).any(1)
    report = jrb.evaluate(jrb.from_function(masked, (W, B)), jrb.Linf(EPS), x, y, **OPTIONS)
    assert 0 < report.robust_accuracy < 1
    expected = np.where(falls, jrb.Status.SUCCESS, jrb.Status.SURVIVED)
    np.testing.assert_array_equal(report.examples.status, expected)


def stepped(params, x):
    """The first four features count only in whole steps, and have no gradient."""
    weights, share = params
    return affine(weights, x.at[:, :4].set(share * jnp.round(x[:, :4] - 0.2)))


@pytest.mark.parametrize("is_ignored", [True, False])
def test_a_mask_may_free_only_features_that_the_model_ignores(is_ignored):
    model = jrb.from_function(stepped, ((W, B), np.float32(not is_ignored)))
    y = np.asarray(model(jnp.asarray(X))).argmax(1)
    threat = jrb.Linf(EPS, mask=np.arange(FEATURES) < 4)
    report = jrb.evaluate(model, threat, X, y, adapt=False, **OPTIONS)
    assert report.reportable == is_ignored
    assert (report.counts.n_survivors == len(X)) == is_ignored
