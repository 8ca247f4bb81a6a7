"""`from_torch` as a user meets it: arguments, modes, later changes, and whole evaluations."""

import copy
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from tests.models import KEY
from tests.torch_models import Layer, assert_same, cnn, images, in_torch, torch

nn = torch.nn
X = images()
both_ways = pytest.mark.parametrize("compile", [True, False])


def predicted(module, x=X):
    return module(torch.tensor(x)).detach().numpy()


@pytest.mark.parametrize(
    "packed",
    [
        lambda logits: (logits, logits.sum()),
        lambda logits: {"loss": logits.sum(), "logits": logits},
        lambda logits: types.SimpleNamespace(logits=logits),
    ],
)
def test_the_logits_are_picked_by_the_stated_rule(packed):
    net = cnn()
    assert_same(net, X, jrb.from_torch(nn.Sequential(net, Layer(packed)), compile=True))


@both_ways
def test_mean_and_std(compile):
    net, mean = cnn(), (0.4, 0.5, 0.6)
    model = jrb.from_torch(net, compile=compile, mean=mean, std=0.25)
    assert_same(lambda x: net((x - torch.tensor(mean).view(3, 1, 1)) / 0.25), X, model)


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (cnn().state_dict(), {}, "load_state_dict"),
        (nn.Flatten, {}, "the class Flatten"),
        (cnn(), {"compile": "yes"}, "None, True or False"),
        (cnn(), {"std": [1, 0, 1]}, "positive"),
        (cnn(), {"mean": [0.5, 0.5]}, "one number for each channel"),
        (lambda x: {"features": x}, {}, "features.*classification head"),
    ],
)
def test_bad_arguments_are_named(module, options, message):
    with pytest.raises(jrb.InputError, match=message):
        jrb.from_torch(module, **options)(X)


@both_ways
def test_bfloat16(compile):
    net = cnn().bfloat16()
    model, x = jrb.from_torch(net, compile=compile), jnp.asarray(X, jnp.bfloat16)
    expected, pull, gradient = in_torch(lambda x: net(x.bfloat16()).float(), X)
    outputs, pullback = jax.vjp(model, x)
    np.testing.assert_allclose(outputs, expected, atol=0.02)
    assert pullback(pull)[0].dtype == jnp.bfloat16
    assert np.corrcoef(np.float32(pullback(pull)[0]).ravel(), gradient.ravel())[0, 1] > 0.9


@both_ways
@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")]
)
def test_the_callers_modes_change_nothing(mode, compile):
    expected, pull, gradient = in_torch(cnn(), X)
    with mode():
        outputs, pullback = jax.vjp(jrb.from_torch(cnn().train(), compile=compile), X)
        np.testing.assert_allclose(outputs, expected, atol=1e-6)
        np.testing.assert_allclose(pullback(pull)[0], gradient, atol=1e-6)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.last, self.log = 1.0, None, []

    def forward(self, x):
        self.last = x
        self.log.append(x)
        return self.gain * x


def test_translating_leaves_the_module_as_it_was():
    net = cnn(Remembering()).train()
    before = copy.deepcopy(net)
    jrb.from_torch(net, compile=True)(X)
    assert (net[0].last, net[0].log) == (None, [])
    for layer, twin in zip(net.modules(), before.modules(), strict=True):
        assert layer.training
        assert vars(layer).keys() == vars(twin).keys()
    torch.testing.assert_close(net.state_dict(), before.state_dict())


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor(1.0))

    def forward(self, x):
        return x * self.scale.item()


@both_ways
def test_later_changes_are_seen(compile):
    net = cnn(Remembering(), Scaled())
    model = jrb.from_torch(net, compile=compile)
    changes = [
        lambda: None,
        lambda: net[2].weight.data.mul_(-2),
        lambda: setattr(net[0], "gain", 3.0),
        lambda: net[1].scale.fill_(0.5),
        lambda: net.append(nn.Linear(4, 4)),
    ]
    for change in changes:
        change()
        np.testing.assert_allclose(model(X), predicted(net), atol=1e-5)


def test_new_weights_reach_an_attack_and_compile_nothing():
    net = cnn(Remembering())
    model, y = jrb.from_torch(net), predicted(net).argmax(1)
    enclosing = jrb.from_function(lambda x: model(x))
    holding = jrb.from_function(lambda inner, x: inner(x), model)

    def correct():
        return [
            bool(jrb.run(jrb.FGSM(), each, jrb.Linf(0.0), X, y, key=KEY).clean_correct.all())
            for each in (model, enclosing, holding)
        ]

    assert correct() == [True] * 3
    structure = jax.tree.structure(model.current())
    net[-1].weight.data.neg_(), net[-1].bias.data.neg_()
    predicted(net)  # This grows the module's log, which is no change to what it computes.
    assert correct() == [False] * 3
    assert jax.tree.structure(model.current()) == structure


def test_weights_that_the_caller_replaced_stay():
    zeroed = jax.tree.map(np.zeros_like, jrb.from_torch(cnn()))
    assert not zeroed(X).any()


def test_the_original_calls_the_module_itself():
    model = jrb.from_torch(net := cnn())
    assert_same(net, X, model.original)
    assert model.original.on_host
    assert model.original.original is None
    assert jrb.from_function(lambda inner, x: inner(x), model).original.on_host
    assert jrb.from_function(jnp.sin).original is None


def rounded(x):
    return torch.round(7 * x) / 7


@pytest.mark.parametrize(
    ("stage", "guide"),
    [
        (lambda x: x + (rounded(x) - x).detach(), None),
        (rounded, lambda x: x + (rounded(x) - x).detach()),
    ],
    ids=["in the model", "as search_model"],
)
@pytest.mark.integration
def test_a_straight_through_estimator_gets_its_number_in_inference_mode(stage, guide):
    def linear(stage):
        torch.manual_seed(0)
        return nn.Sequential(Layer(stage), Layer(lambda x: x - 0.5), nn.Linear(8, 3, bias=False))

    x = images(32, (8,))
    with torch.inference_mode():
        model, y = jrb.from_torch(linear(stage)), predicted(linear(stage), x).argmax(1)
        guide = guide and jrb.from_torch(linear(guide))
        report = jrb.evaluate(model, jrb.Linf(0.1), x, y, key=KEY, search_model=guide)
    assert report.reportable, str(report)
    wrong = predicted(linear(stage), report.examples.x_adv).argmax(1) != y
    assert 0 < report.robust_accuracy == 1 - wrong.mean() < 1
