"""Labels that are not classes, or not this model's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrobust as jrb
from tests.models import KEY, linear

pytestmark = pytest.mark.integration

MODEL, X, Y = linear(classes=4)
LOGITS, THREAT = np.asarray(MODEL(X)), jrb.Linf(0.3)


def test_multi_hot_labels_are_sent_to_a_goal_that_works():
    y = (LOGITS > 0).astype(np.float32)
    with pytest.raises(jrb.InputError, match=r"jrb\.MultiLabel") as refusal:
        jrb.run(jrb.PGD(10), MODEL, THREAT, X, y, key=KEY)
    assert "argmax" not in str(refusal.value)
    goal = jrb.Goal(lambda z, y: ((1 - 2 * y) * z).max(1), lambda z, y: ((z > 0) != (y > 0)).any(1))
    assert jrb.run(jrb.PGD(10), MODEL, THREAT, X, y, key=KEY, goal=goal).success.all()


def test_under_jit_they_are_invalid_and_no_label_is_dropped():
    y = np.eye(4)[Y]
    y[0], y[1] = 1, 0
    result = jax.jit(lambda y: jrb.run(jrb.FGSM(), MODEL, THREAT, X, y, key=KEY))(y)
    assert np.flatnonzero(result.status == jrb.Status.INVALID_INPUT).tolist() == [0, 1]


SOFT = np.random.default_rng(0).dirichlet(np.ones(4), len(X)).astype(np.float32)


def test_the_cross_entropy_of_soft_labels_is_optaxs_and_margins_take_the_top_class():
    def with_gradient(loss):
        values, pull = jax.vjp(lambda z: loss(z, SOFT), LOGITS)
        return np.column_stack([values, *pull(np.ones_like(values))])

    expected = with_gradient(optax.softmax_cross_entropy)
    assert with_gradient(jrb.cross_entropy) == pytest.approx(expected, abs=1e-5)
    assert np.array_equal(jrb.margin(LOGITS, SOFT), jrb.margin(LOGITS, SOFT.argmax(1)))


def test_one_hot_rows_keep_a_confident_models_gradient():
    logits = jnp.array([[40.0, 0.0, -jnp.inf]])
    gradient = jax.jit(jax.grad(lambda z, y: jrb.cross_entropy(z, y).sum()))
    hard = gradient(logits, np.array([0]))
    assert hard[0, 0] < 0
    assert np.allclose(gradient(logits, np.eye(3)[:1]), hard, atol=0)


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_run_climbs_the_whole_soft_label_and_judges_by_its_top_class(transform):
    attack = transform(lambda y: jrb.run(jrb.FGSM(), MODEL, THREAT, X, y, key=KEY, until="budget"))
    result, before = attack(SOFT), optax.softmax_cross_entropy(LOGITS, SOFT)
    gradient = (jax.nn.softmax(LOGITS) - SOFT) @ MODEL.weights[0].T
    assert np.allclose(result.x_adv, X + 0.3 * np.sign(gradient), atol=1e-6)
    assert (optax.softmax_cross_entropy(MODEL(result.x_adv), SOFT) > before).all()
    assert np.array_equal(result.clean_correct, SOFT.argmax(1) == Y)


def kl(z, y):
    return (jax.nn.softmax(y) * (jax.nn.log_softmax(y) - jax.nn.log_softmax(z))).sum(1)


def test_logits_for_a_loss_of_ones_own_are_too():
    attack = jrb.PGD(10, loss=kl)
    with pytest.raises(jrb.InputError, match=r"jrb\.Goal"):
        jrb.run(attack, MODEL, THREAT, X, LOGITS, key=KEY)
    goal = jrb.Goal(kl, lambda z, y: kl(z, y) > 0.1)
    assert jrb.run(attack, MODEL, THREAT, X, LOGITS, key=KEY, goal=goal).success.all()


def squared_error(z, y):
    return jnp.sum((z - y) ** 2, axis=1)


DRIFT = jrb.Goal(squared_error, lambda z, y: squared_error(z, y) > 0.5)


@pytest.mark.slow
def test_a_loss_at_its_minimum_is_not_a_detached_gradient():
    model = jrb.from_function(lambda x: 2 * x[:, :4])
    y = model(X)
    report = jrb.evaluate(model, jrb.Linf(0.1), X, y, key=KEY, goal=DRIFT, preset="quick")
    assert (report.robust_accuracy, report.adaptations) == (1, ())

    def gradient(x, y):
        return np.pad(4 * (2 * x[:, :4] - y), ((0, 0), (0, 8)))

    assert jrb.check_gradient(model, X, y, key=KEY, goal=DRIFT, loss_gradient=gradient).passed


def test_but_it_hides_none():
    model = jrb.from_function(lambda x: jax.lax.stop_gradient(2 * x[:, :4]))
    assert jrb.check_gradient(model, X, model(X), key=KEY, goal=DRIFT).cause == "zero"


@pytest.mark.parametrize(
    ("correct", "remark"), [(0, "No row was correct"), (1, "at chance"), (9, "at chance"), (24, "")]
)
def test_the_verdict_line_doubts_labels_that_the_model_only_guesses(correct, remark, tmp_path):
    y = np.where(np.arange(32) < correct, Y, (Y + 1) % 4)
    report = jrb.evaluate(MODEL, THREAT, X, y, key=KEY, attacks=jrb.FGSM(), checks=False)
    report.save(tmp_path)
    for each in (report, jrb.load(tmp_path), jrb.audit(MODEL, THREAT, X, y, X)):
        assert remark in each.verdict
        assert ("Check the labels" in each.verdict) == bool(remark)
