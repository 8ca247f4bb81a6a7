"""Models that are not what they were declared to be."""

import jax
import numpy as np
import pytest
from scipy import special

import jaxrobust as jrb
from tests.models import KEY, peer

RNG = np.random.default_rng(0)
X, W = RNG.random((32, 4), np.float32), RNG.normal(size=(4, 3)).astype(np.float32)
THREAT = jrb.Linf(0.1)


def logits(x):
    return (x - 0.5) @ W


def chance(x):
    return jax.nn.sigmoid(logits(x)[:, 0])


Y = logits(X)[:, 0] > 0


def clean_correct(model, x=X, y=Y, goal=None):
    return jrb.audit(model, THREAT, x, y, x, goal=goal).examples.clean_correct.sum()


@pytest.mark.parametrize("rows", [slice(None), Y, slice(1)], ids=["all", "positives", "one"])
def test_a_sigmoid_is_no_binary_logit(rows):
    with pytest.raises(jrb.InputError, match=r'sigmoid.*output="probabilities"'):
        clean_correct(jrb.from_function(chance, output="binary_logit"), X[rows], Y[rows])
    declared = jrb.from_function(chance, output="probabilities")
    assert clean_correct(declared, X[rows], Y[rows]) == len(Y[rows])


def test_nor_is_it_on_the_host():
    model = jrb.from_numpy(lambda x: special.expit(logits(x)[:, 0]), output="binary_logit")
    with pytest.raises(jrb.InputError, match="sigmoid"):
        jrb.run(jrb.Square(), model, THREAT, X, Y, key=KEY)


def test_sigmoids_for_several_labels_need_their_threshold():
    model, y = jrb.from_function(lambda x: jax.nn.sigmoid(logits(x))), logits(X) > 0
    with pytest.raises(jrb.InputError, match=r"MultiLabel\(threshold=0\.5\)"):
        clean_correct(model, y=y, goal=jrb.MultiLabel())
    assert clean_correct(model, y=y, goal=jrb.MultiLabel(threshold=0.5)) == len(X)


@pytest.mark.parametrize("score", [lambda x: x[:, 0], lambda x: 0 * x[:, 0] + 0.5])
def test_a_logit_that_is_between_0_and_1_on_the_data_is_accepted(score):
    model = jrb.from_function(score, output="binary_logit")
    assert clean_correct(model, y=np.ones(len(X))) == len(X)


def test_only_a_suspect_model_is_called_outside_the_bounds():
    seen = []
    model = jrb.from_numpy(lambda x: seen.append(x) or logits(x)[:, 0], output="binary_logit")
    assert clean_correct(model) == len(X)
    assert all(((x >= 0) & (x <= 1)).all() for x in seen)


@pytest.mark.parametrize(
    "scores", [lambda x: 9 * logits(x), lambda x: jax.nn.log_softmax(logits(x))]
)
def test_logits_are_no_probabilities(scores):
    y = logits(X).argmax(1)
    with pytest.raises(jrb.InputError, match='output="logits"'):
        clean_correct(jrb.from_function(scores, output="probabilities"), y=y)
    assert clean_correct(jrb.from_function(scores), y=y) == len(X)


@pytest.mark.parametrize(
    ("in_training", "fault"),
    [
        (lambda x: x + x.clone().normal_(), "two different answers"),
        (lambda x: x - x.mean(0), "the other rows of its batch"),
    ],
)
def test_a_layer_that_was_left_in_training_mode_is_named(in_training, fault):
    nn = peer("torch").nn

    class Defence(nn.Module):
        def forward(self, x):
            return in_training(x) if self.training else x

    module = nn.Sequential(Defence(), nn.Linear(4, 2)).eval()
    module[0].train()
    with pytest.raises(jrb.InputError, match=f"{fault}.*training mode.*Defence"):
        clean_correct(jrb.from_torch(module))
    module[0].eval()
    model = jrb.from_torch(module)
    assert clean_correct(model, y=model(X).argmax(1)) == len(X)
