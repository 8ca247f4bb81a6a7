"""What runs on the host: a whole module, one step of it, or a NumPy function."""

import os
import random
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from tests.models import KEY
from tests.torch_models import Layer, assert_same, cnn, images, in_jax, torch

nn = torch.nn
X = images()


def through_numpy(x):
    return torch.from_numpy(np.round(7 * x.detach().numpy()) / 7)


def line_of(function, offset=1):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


class Defended(nn.Module):
    def __init__(self, stage, after=lambda logits: logits):
        super().__init__()
        self.stage, self.net, self.after = stage, cnn(), after

    def forward(self, x):
        return self.after(self.net(self.stage(x)))


class Compressed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return through_numpy(x)

    @staticmethod
    def backward(context, pull):
        return 2 * pull


def keyed_shuffle(x):
    return x[..., torch.randperm(8, generator=torch.Generator().manual_seed(7))]


def branching(x):
    return x / 255 if x.max() > 2 else x.sin()


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (cnn(through_numpy), f"numpy() needs the values in a tensor, at {line_of(through_numpy)}"),
        (Defended(through_numpy), line_of(through_numpy)),
        (Defended(Compressed.apply), line_of(through_numpy)),
        (Defended(jrb.bpda(through_numpy), torch.tanh), line_of(through_numpy)),
        (cnn(branching), f"Python number or condition needs the values in a tensor, at {__file__}"),
        (cnn(lambda x: x * x[x > 0.5].mean()), "a boolean mask"),
        (cnn(keyed_shuffle), "a generator of its own"),
        (cnn(torch.linalg.matrix_exp), "aten.linalg_matrix_exp.default has no translation"),
    ],
)
def test_only_the_step_that_cannot_be_translated_runs_on_the_host(module, reason):
    model = assert_same(module.eval(), X, jrb.from_torch(module))
    assert "except for one step" in model.note
    assert reason in model.note
    assert "conv_general_dilated" in str(jax.make_jaxpr(model)(X))
    with pytest.raises(jrb.InputError, match="compile=None") as refusal:
        jrb.from_torch(module, compile=True)(X)
    assert reason in str(refusal.value)


def test_a_step_on_the_host_can_be_repaired():
    model = jrb.from_torch(Defended(through_numpy))
    found = [(obstacle.kind, obstacle.source) for obstacle in jrb.find_obstacles(model, X)]
    assert ("callback", line_of(through_numpy)) in found
    twin = Defended(jrb.bpda(through_numpy)).eval()
    assert_same(twin, X, jrb.repair(model, X))


def hooked(x):
    x.register_hook(torch.sign) if x.requires_grad else None
    return x


@pytest.mark.parametrize(
    "module",
    [Defended(through_numpy, torch.tanh), Defended(hooked, torch.tanh), cnn().double()],
    ids=["numpy", "hook", "float64"],
)
def test_what_cannot_be_split_runs_on_the_host_whole(module):
    model = jrb.from_torch(module.eval())
    dtype = next(module.parameters()).dtype
    assert_same(lambda x: module(x.to(dtype)).float(), X, model)
    assert model.note.startswith("The PyTorch module runs as it is, on cpu, because")
    assert model.current(X).on_host


def test_a_module_that_fails_on_real_tensors_is_refused_with_its_own_error():
    model = jrb.from_torch(cnn(), compile=True)
    with pytest.raises(jrb.InputError, match=r"takes channels first.*own error was.*channels"):
        model(X.transpose(0, 2, 3, 1))
    model(X)
    assert "host" not in model.note


class Jitter(nn.Module):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def forward(self, x):
        return x * (random.random() + self.rng.random() + torch.rand(()))


def resize_and_pad(x):
    size = int(torch.randint(4, 9, ()))
    return nn.functional.pad(nn.functional.interpolate(x, size), (0, 8 - size) * 2) * torch.rand(())


@pytest.mark.parametrize("compile", [None, False])
@pytest.mark.parametrize("stage", [Jitter(), resize_and_pad])
def test_draws_on_the_host_come_from_the_key(stage, compile):
    model = jrb.from_torch(
        nn.Sequential(Layer(stage), nn.Flatten()), stochastic=True, compile=compile
    )
    states, keys = (random.getstate(), torch.get_rng_state().tolist()), jax.random.split(KEY, 3)
    together = model.predict_rows(X, keys)
    np.testing.assert_array_equal(together[2:], model(X[2:], keys[2]))
    assert (together[2:] != model(X[2:], keys[0])).any()
    # It is linear, so this holds only if the gradient has the draws of its forward pass.
    outputs, gradient = in_jax(model, X, jnp.ones_like(together), KEY)
    np.testing.assert_allclose(np.vdot(gradient, X), outputs.sum(), rtol=1e-4)
    assert states == (random.getstate(), torch.get_rng_state().tolist())


@pytest.mark.parametrize("stage", [Jitter(), lambda x: x + torch.randn_like(x)])
def test_a_draw_is_never_baked_in(stage):
    model = jrb.from_torch(cnn(stage))
    assert (model(X) != model(X)).any()
    assert "needs stochastic=True" in model.note


@pytest.mark.parametrize("takes_generator", [True, False])
def test_a_stochastic_numpy_model(takes_generator):
    def predict(x, rng):
        return x * rng.normal(size=x.shape)

    def vjp(x, pull, rng):
        return predict(pull, rng)

    if takes_generator:
        model = jrb.from_numpy(predict, vjp=vjp, stochastic=True)
    else:
        model = jrb.from_numpy(
            lambda x: predict(x, np.random), vjp=lambda x, c: vjp(x, c, np.random), stochastic=True
        )
    outputs, gradient = in_jax(model, X, X, KEY)
    np.testing.assert_array_equal(outputs, gradient)
    assert (outputs != model(X, jax.random.key(1))).any()


def counted(module):
    rows = []
    module.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    model = jrb.from_torch(module, compile=False)
    return model, rows


def test_a_gradient_costs_one_forward_pass():
    model, rows = counted(net := cnn())
    model(X), rows.clear()
    jax.block_until_ready(jax.jit(jax.vmap(jax.grad(lambda x: model(x).sum())))(np.stack([X, X])))
    assert rows == [6]
    expected = torch.autograd.functional.jacobian(net, torch.tensor(X))
    np.testing.assert_allclose(jax.jacrev(model)(X), expected, atol=1e-6)


def test_the_cost_is_what_a_counter_in_the_module_sees():
    model, rows = counted(net := nn.Linear(8, 3))
    x = images(32, (8,))
    y = net(torch.tensor(x)).argmax(1)
    model(x), rows.clear()
    options = {"attacks": [jrb.PGD(100)], "checks": False}
    report = jrb.evaluate(model, jrb.Linf(1e-6), x, y, key=KEY, **options)
    assert report.cost.forwards == sum(rows)
    assert np.mean(np.array(rows) >= 16) > 0.95


def test_a_surrogate_is_declared_on_the_host_too():
    net = cnn(jrb.bpda(lambda x: torch.round(7 * x) / 7))
    model = assert_same(net, X, jrb.from_torch(net, compile=False))
    x = images(8)
    assert jrb.check_gradient(model, x, model(x).argmax(1), key=KEY).verdict == "pass"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="It pins a process to a core.")
def test_one_core_is_enough():
    script = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np, jaxrobust as jrb
model = jrb.from_numpy(lambda x: x)
call, slow = jax.jit(lambda x: model(x + 1)), jax.jit(lambda x: x @ x.T @ x)
x = np.zeros((2000, 784), "f4")
for _ in range(4):
    x = call(slow(x) * 0)
assert x.sum() == x.size
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_rows_that_jax_sends_one_by_one_reach_a_step_together():
    calls = []
    model = jrb.from_torch(cnn(lambda x: calls.append(len(x)) or through_numpy(x)))
    one_by_one = jax.jit(jax.vmap(lambda row: model(row[None])[0]))
    np.testing.assert_allclose(one_by_one(X), model(X), atol=1e-6)
    calls.clear()
    jax.block_until_ready(one_by_one(X))
    assert calls == [len(X)]
