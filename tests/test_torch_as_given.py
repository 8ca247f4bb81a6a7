"""A report is of the module as its user runs it: its weights, modes, integers and precision."""

import jax
import numpy as np
import pytest

import jaxrobust as jrb
from tests.models import (
    KEY,
    affine,
    boundary_distance,
    compilations,
    linear,
    linear_params,
    peer,
    splitting_eps,
)

pytestmark = pytest.mark.integration

torch = peer("torch")
nn = torch.nn

PLAIN, X, Y = linear(classes=3)
W, B = linear_params(3)
OTHER = W + np.random.default_rng(1).normal(size=W.shape).astype(np.float32) / 2
DISTANCE = boundary_distance(PLAIN, X, Y, "Linf")
THREAT = jrb.Linf(splitting_eps(DISTANCE))
QUICK = {"key": KEY, "preset": "quick", "checks": False}


def dense(w=W):
    layer = nn.Linear(*w.shape)
    layer.load_state_dict({"weight": torch.tensor(w.T), "bias": torch.tensor(B)})
    return layer


def exact_survivors(w, b=B):
    right = affine((w, b), X).argmax(1) == Y
    distance = boundary_distance(jrb.from_function(affine, (w, b)), X, Y, "Linf")
    return int((right & (distance > THREAT.eps)).sum())


def test_a_second_module_of_one_architecture_compiles_nothing():
    jrb.evaluate(jrb.from_torch(dense()), THREAT, X, Y, **QUICK)
    with compilations() as seen:
        report = jrb.evaluate(jrb.from_torch(dense(1.01 * W)), THREAT, X, Y, **QUICK)
    assert report.counts.n_survivors == exact_survivors(1.01 * W)
    assert not seen


def test_a_measurement_of_weights_from_before_load_state_dict_is_refused():
    net = dense()
    model = jrb.from_torch(net)
    net.load_state_dict(dense(OTHER).state_dict())
    measure = jax.jit(lambda model: jrb.measure(model, THREAT, X, Y, **QUICK))
    for given in (model, None):
        with pytest.raises(jrb.InputError, match=r"not the one that was measured.*current\(\)"):
            measure(model).report(given)
    assert measure(model.current()).report(model).counts.n_survivors == exact_survivors(OTHER)


def mc_dropout():
    net = nn.Sequential(nn.Dropout(0.1), dense()).eval()
    net[0].train()
    return net


def test_mc_dropout_must_be_declared_and_the_refusal_names_the_layer():
    with pytest.raises(jrb.InputError, match=r"layer 0 \(Dropout\).*stochastic=True"):
        jrb.evaluate(jrb.from_torch(mc_dropout()), THREAT, X, Y, **QUICK)


def test_mc_dropout_stays_on_and_scores_what_the_report_says():
    net = mc_dropout()
    report = jrb.evaluate(jrb.from_torch(net, stochastic=True), THREAT, X, Y, **QUICK)
    assert net[0].training
    torch.manual_seed(0)
    x_adv = torch.tensor(report.examples.x_adv)
    own = np.mean([net(x_adv).argmax(1).numpy() == Y for _ in range(500)], axis=0)
    assert 0.2 < own.mean() < 0.7
    assert 1 - report.examples.failure_probability.mean() == pytest.approx(own.mean(), abs=0.04)


def test_batch_norm_that_was_left_training_is_refused_by_name():
    net = nn.Sequential(dense(), nn.BatchNorm1d(3)).eval()
    net[1].train()
    with pytest.raises(jrb.InputError, match=r"layer 1 \(BatchNorm1d\).*other rows"):
        jrb.evaluate(jrb.from_torch(net), THREAT, X, Y, **QUICK)


class MergesOnEval(nn.Module):
    """As a LoRA layer does, it adds an update to its weights in `train(False)`."""

    def __init__(self):
        super().__init__()
        self.layer = dense(OTHER)
        self.update = torch.tensor((W - OTHER).T)

    def train(self, mode=True):
        if mode != self.training:
            self.layer.weight.data += -self.update if mode else self.update
        return super().train(mode)

    def forward(self, x):
        return self.layer(x)


def test_a_module_s_own_eval_is_called_undone_and_reported():
    net = MergesOnEval()
    report = jrb.evaluate(jrb.from_torch(net), THREAT, X, Y, **QUICK)
    assert report.counts.n_clean_correct == len(X)
    assert report.counts.n_survivors == exact_survivors(W)
    assert "its eval() was called" in report.checks["translation"].finding
    assert net.training
    np.testing.assert_allclose(net.layer.weight.detach().T, OTHER, atol=1e-5)


class Hashed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = dense()
        self.table = torch.tensor(
            np.random.default_rng(2).normal(0, 0.3, (97, 3)), dtype=torch.float32
        )

    def forward(self, x, ids):
        return self.layer(x) + self.table[(ids.long() * 1_000_003) % 97]


def test_rows_whose_integers_overflow_32_bits_get_the_module_s_verdict():
    net = Hashed().eval()
    ids = np.arange(len(X), dtype=np.int64)
    ids[1::4] += 6000  # The translation check takes every fourth row, and so none of these.
    logits = net(torch.tensor(X), torch.tensor(ids)).detach().numpy()
    y = logits.argmax(1)
    gaps = logits[np.arange(len(X)), y][:, None] - logits
    reach = THREAT.eps * np.abs(W.T[y][:, None] - W.T[None]).sum(2)
    report = jrb.evaluate(jrb.from_torch(net), THREAT, X, y, context=ids, **QUICK)
    assert report.examples.clean_correct.all()
    np.testing.assert_array_equal(report.examples.success, (reach > gaps).any(1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_nearest_flip_holds_on_a_half_precision_module(dtype):
    torch.manual_seed(0)
    net = nn.Sequential(dense(), nn.Tanh(), nn.Linear(3, 3)).eval()
    net[2].load_state_dict({"weight": 3 * torch.eye(3), "bias": torch.zeros(3)})
    net = net.to(dtype)

    def predict(x):
        return net(torch.tensor(x).to(dtype)).argmax(1).numpy()

    y = predict(X)
    report = jrb.minimum_perturbation(jrb.from_torch(net), jrb.Linf(0.3), X, y, **QUICK)
    assert report.examples.success.all()
    assert (predict(report.examples.x_adv) != y).all()
    slack = 1.03 if dtype == torch.float16 else 1.15
    assert np.median(report.examples.distance) < slack * np.median(DISTANCE)
