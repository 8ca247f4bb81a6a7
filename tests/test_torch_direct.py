"""A module as its own kernel: on its own device, in batches, and with its own errors.

PyTorch's `lazy` device stands in for a card. Like CUDA, it refuses NumPy and tensors of the CPU.
"""

import os
import random
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.host.translation import checked_translation
from jaxrobust.importers.pytorch import footprint
from jaxrobust.importers.pytorch.tensors import beside, to_device
from jaxrobust.models import callback
from tests.models import boundary_distance, linear, linear_params, splitting_eps
from tests.torch_models import Layer, cnn, images, in_torch, torch

pytestmark = pytest.mark.integration

nn = torch.nn
PLAIN, X, Y = linear(classes=3)
W, B = linear_params(3)
DISTANCE = boundary_distance(PLAIN, X, Y, "Linf")
THREAT = jrb.Linf(splitting_eps(DISTANCE))
FLIPS = THREAT.eps >= DISTANCE
QUICK = {"key": 0, "preset": "quick", "checks": False}


@pytest.fixture(scope="module")
def card():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return torch.device("lazy")


@pytest.fixture
def no_callbacks(monkeypatch):
    def refuse(*arguments, **options):
        raise AssertionError("A callback was compiled.")

    monkeypatch.setattr(callback.mlir, "emit_python_callback", refuse)


def dense():
    layer = nn.Linear(*W.shape)
    layer.load_state_dict({"weight": torch.tensor(W.T), "bias": torch.tensor(B)})
    return layer.eval()


def batches_of(module):
    rows = []
    module.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    return rows


@pytest.mark.parametrize("compile", [None, False])
def test_an_evaluation_compiles_no_callback_and_says_which_path_ran(compile, no_callbacks):
    report = jrb.evaluate(jrb.from_torch(dense(), compile=compile), THREAT, X, Y, key=0)
    assert report.reportable
    np.testing.assert_array_equal(report.examples.success, FLIPS)
    path = "runs as it is, on cpu" if compile is False else "was translated into JAX"
    assert path in " ".join(str(report).split())


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = torch.zeros(X.shape[1])

    def forward(self, x):
        return x - self.mean.to(x.device)


def closure(card):
    w, b = (torch.tensor(array, device=card) for array in (W, B))
    return lambda x: x @ w + b


@pytest.mark.parametrize(
    "make", [lambda card: nn.Sequential(Normalised(), dense()).to(card), closure]
)
def test_a_module_on_a_card_runs_there_beside_a_jax_without_one(make, card, no_callbacks):
    x = torch.tensor(X, device=card)
    result = jrb.evaluate(jrb.from_torch(make(card)), THREAT, x, Y, attacks=jrb.PGD(3), **QUICK)
    assert result.counts.n_flipped >= FLIPS.sum() - 2
    assert (
        "runs as it is, on lazy:0, because JAX has only the CPU"
        in result.checks["translation"].finding
    )


def test_compile_true_translates_a_module_on_a_card(card):
    model = jrb.from_torch(nn.Sequential(Normalised(), dense()).to(card), compile=True)
    report = jrb.evaluate(model, THREAT, X, Y, **QUICK)
    np.testing.assert_array_equal(report.examples.success, FLIPS)
    assert report.checks["translation"].passed


class CudnnLSTM(nn.LSTM):
    """As on a card, it has no backward pass in evaluation mode unless cuDNN is off."""

    def forward(self, x):
        outputs = super().forward(x)[0][:, -1]
        if torch.backends.cudnn.enabled and outputs.requires_grad and type(x) is torch.Tensor:
            outputs.register_hook(lambda _: pytest.fail("cudnn RNN backward needs training mode"))
        return outputs


@pytest.mark.parametrize("compile", [None, False])
def test_a_recurrent_layer_has_a_gradient_in_evaluation_mode(compile):
    torch.manual_seed(0)
    net = CudnnLSTM(4, 3, batch_first=True).eval()
    x = images(8, (5, 4))
    y = net(torch.tensor(x)).argmax(1)
    report = jrb.evaluate(jrb.from_torch(net, compile=compile), jrb.Linf(1), x, y, **QUICK)
    assert report.counts.n_flipped
    assert torch.backends.cudnn.enabled


def small_card(most):
    def forward(x):
        if len(x) > most and type(x) is torch.Tensor:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return x

    return nn.Sequential(Layer(forward), dense())


@pytest.mark.parametrize("compile", [None, False])
def test_running_out_of_memory_narrows_the_batch(compile):
    report = jrb.evaluate(jrb.from_torch(small_card(3), compile=compile), THREAT, X, Y, **QUICK)
    np.testing.assert_array_equal(report.examples.success, FLIPS)


@pytest.mark.parametrize("compile", [None, False])
def test_a_module_never_gets_more_rows_than_the_tile(compile):
    net, rows = dense(), []
    net.register_forward_pre_hook(
        lambda _, inputs: rows.append(len(inputs[0]) * (type(inputs[0]) is torch.Tensor))
    )
    jrb.evaluate(jrb.from_torch(net, compile=compile), THREAT, X, Y, tile=4, **QUICK)
    assert max(rows) == 4


def test_jax_leaves_pytorch_room_on_the_card():
    script = "import os, jaxrobust; print(os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'])"

    def setting(**given):
        others = {name: v for name, v in os.environ.items() if not name.startswith("XLA_PYTHON")}
        return subprocess.check_output([sys.executable, "-c", script], env=others | given).strip()

    assert setting() == b"false"
    assert setting(XLA_PYTHON_CLIENT_PREALLOCATE="true") == b"true"


def through_numpy(x):
    return torch.from_numpy(x.detach().numpy()) + x - x.detach()


def test_a_step_on_the_host_needs_no_cpu_platform(monkeypatch):
    def without_cpu(*args, **options):
        if "cpu" in (*args, *options.values()):
            raise RuntimeError("Unknown backend cpu")
        return jax.devices()

    monkeypatch.setattr(jax, "local_devices", without_cpu)
    model = jrb.from_torch(nn.Sequential(Layer(through_numpy), dense()))
    report = jrb.evaluate(model, THREAT, X, Y, **QUICK)
    np.testing.assert_array_equal(report.examples.success, FLIPS)


def test_arrays_on_one_device_are_handed_over_without_a_copy():
    array = jax.numpy.asarray(X)
    tensor = to_device(array, torch.device("cpu"))
    assert tensor.data_ptr() == array.unsafe_buffer_pointer()
    back = beside(2 * tensor, array)
    assert isinstance(back, jax.Array)
    np.testing.assert_array_equal(back, 2 * X)


class OwnError(Exception):
    pass


@pytest.mark.parametrize("compile", [None, False])
def test_an_error_in_the_user_s_code_comes_back_as_itself(compile):
    def stage(x):
        x = through_numpy(x)
        if len(x) > 2 and torch.isin(x, torch.tensor(X) + THREAT.eps.item()).sum() > len(x):
            raise OwnError("mine")
        return x

    model = jrb.from_torch(nn.Sequential(Layer(stage), dense()), compile=compile)
    with pytest.raises(OwnError, match="mine"):
        jrb.evaluate(model, THREAT, X, Y, **QUICK)


def noisy():
    return nn.Sequential(Layer(lambda x: x + 0.05 * torch.randn_like(x)), dense())


def test_a_random_module_draws_in_batches_and_gets_its_number(no_callbacks):
    rows = batches_of(net := noisy())
    model = jrb.from_torch(net, stochastic=True, compile=False)
    report = jrb.evaluate(model, THREAT, X, Y, key=0, preset="quick")
    assert report.reportable
    assert sum(size for size in rows if size > 1) > 0.8 * sum(rows)
    x_adv = torch.tensor(report.examples.x_adv)
    own = np.mean([net(x_adv).argmax(1).numpy() == Y for _ in range(500)])
    assert report.robust_accuracy == pytest.approx(own, abs=0.04)


def test_a_folder_of_a_random_module_knows_its_weights(tmp_path):
    model = jrb.from_torch(net := noisy(), stochastic=True, compile=False)
    options = QUICK | {"attacks": jrb.PGD(2), "folder": tmp_path}
    first = jrb.evaluate(model, THREAT, X, Y, **options)
    assert jrb.evaluate(model, THREAT, X, Y, tile=4, **options).counts == first.counts
    net[1].weight.data *= 1.5
    with pytest.raises(jrb.InputError, match="weights"):
        jrb.evaluate(model, THREAT, X, Y, **options)


def test_mc_dropout_with_no_time_costs_few_calls():
    net = cnn()
    net[4].train()
    rows = batches_of(net)
    x = images(64)
    model = jrb.from_torch(net, stochastic=True)
    report = jrb.evaluate(model, jrb.Linf(0.1), x, np.arange(64) % 4, key=0, time_limit=0)
    assert report.unfinished
    assert len(rows) < 1000  # A call for each row and draw would make 8,192.


class Purifier(nn.Module):
    def __init__(self, steps):
        super().__init__()
        torch.manual_seed(0)
        self.steps = steps
        self.denoiser = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8))

    def forward(self, x):
        for step in range(self.steps):
            x = x - self.denoiser(x) / (step + 10)
        return x.flatten(1)


def test_a_purifier_s_memory_does_not_grow_with_its_steps(monkeypatch):
    monkeypatch.setattr(footprint, "_LARGE_CALL", 1000)
    x = images()

    def kept(steps):
        net, sizes = Purifier(steps), []
        model = jrb.from_torch(net, compile=False)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.numel()) or tensor, lambda tensor: tensor
        ):
            _, pullback = jax.vjp(model, x)
        _, pull, expected = in_torch(net, x)
        np.testing.assert_allclose(pullback(pull)[0], expected, atol=1e-5)
        return sum(sizes)

    one_call = x.size // 8 * 512
    assert 0 < kept(20) < one_call


def shifted_by_a_python_draw(x):
    return x + int(torch.randint(3, ())) / 100


@pytest.mark.parametrize(
    ("stage", "path"),
    [(nn.Identity(), "runs as it is"), (Layer(lambda x: (9 * x).round() / 9), "translated into")],
)
def test_a_module_that_draws_on_the_host_runs_as_it_is_unless_it_needs_a_repair(stage, path):
    net = nn.Sequential(stage, Layer(shifted_by_a_python_draw), dense())
    checked = checked_translation(jrb.from_torch(net, stochastic=True), X, 0)
    assert path in checked.model.note


@pytest.mark.parametrize(
    ("activation", "path"), [(nn.GELU(), "runs as it is"), (nn.ReLU(), "translated into")]
)
def test_a_large_module_runs_as_it_is_unless_it_has_kinks(activation, path, monkeypatch):
    monkeypatch.setattr(footprint, "_LARGE_MODEL", 1)
    net = nn.Sequential(activation, nn.Softmax(1), dense())
    assert path in checked_translation(jrb.from_torch(net), X, 0).model.note
    assert checked_translation(jrb.from_torch(net, compile=True), X, 0).checks[0].passed


def test_run_translates_a_large_module_only_to_smooth_it(monkeypatch):
    monkeypatch.setattr(footprint, "_LARGE_MODEL", 1)
    model = jrb.from_torch(dense())
    np.testing.assert_array_equal(
        jrb.run(jrb.APGD(targets=2), model, THREAT, X, Y, key=0).success, FLIPS
    )
    assert "will be translated" in model.note
    jrb.run(jrb.PGD(2, smoothing=0.1), model, THREAT, X, Y, key=0)
    assert "was translated" in model.note


class Moody(nn.Module):
    """What it computes depends on an attribute, and on generators that PyTorch does not replay."""

    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place
        self.generator = torch.Generator()

    def forward(self, x):
        x = nn.functional.leaky_relu(x, inplace=self.in_place)
        return (
            x * self.level * random.random() * torch.rand(x.shape, generator=self.generator)
        ).sin()


@pytest.mark.parametrize("in_place", [False, True])
def test_a_submodule_is_computed_again_just_as_it_was(in_place, monkeypatch):
    block = Moody(in_place)

    def sampler(x):
        for level in range(1, 5):
            block.level = level
            x = block(x + 0.1) + x
        return x

    def gradient():
        model = jrb.from_torch(sampler, stochastic=True, compile=False)
        return jax.grad(lambda x: model(x, jax.random.key(0)).sum())(X)

    expected = gradient()
    monkeypatch.setattr(footprint, "_LARGE_CALL", 1)
    np.testing.assert_array_equal(gradient(), expected)
