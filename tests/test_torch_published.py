"""Small versions of what published defences do, each as its authors would write it."""

import collections
import copy
import warnings

import jax
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.importers.pytorch import recorder
from tests.test_torch_direct import QUICK, THREAT, Purifier, X, Y, dense
from tests.torch_models import Layer, assert_same, cnn, images, in_jax, in_torch, torch

pytestmark = pytest.mark.integration

nn = torch.nn


class Squeeze(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return torch.round(15 * x) / 15


class Compress(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return torch.from_numpy(np.round(255 * x.detach().numpy()) / 255)

    @staticmethod
    def backward(context, pull):
        raise NotImplementedError("backward not implemented")


@pytest.mark.parametrize("function", [Squeeze, Compress])
def test_a_function_with_no_backward_is_an_obstacle_and_is_repaired(function):
    net = nn.Sequential(Layer(function.apply), dense())
    report = jrb.evaluate(jrb.from_torch(net), THREAT, X, Y, key=0)
    assert report.obstacles
    assert report.reportable
    ends = [function.apply(torch.tensor(X + side * THREAT.eps).clamp(0, 1)) for side in (-1, 1)]
    weight = net[1].weight.detach()
    worst = [torch.where(row > weight[Y], ends[1], ends[0]) for row in weight]
    falls = np.any([net[1](point).argmax(1).numpy() != Y for point in worst], axis=0)
    np.testing.assert_array_equal(report.examples.success, falls & report.examples.clean_correct)


@pytest.mark.parametrize("compile", [None, False])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_reentrant_checkpoint_has_its_gradient(compile):
    from torch.utils.checkpoint import checkpoint

    net = cnn()
    model = jrb.from_torch(lambda x: checkpoint(net, x, use_reentrant=True), compile=compile)
    assert_same(net, images(), model)
    assert_same(net, images(), model.original or model)
    assert all(each.grad is None and each.requires_grad for each in net.parameters())


class Tent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = dense()
        self.optimiser = torch.optim.Adam(self.layer.parameters(), 1e-4)

    @torch.enable_grad()
    def forward(self, x):
        logits = self.layer(x)
        (-logits.softmax(1) * logits.log_softmax(1)).sum().backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        return logits


class RunningSum(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place
        self.register_buffer("total", torch.zeros(X.shape[1]))

    def forward(self, x):
        if self.in_place:
            self.total += x.detach().mean(0)
        else:
            self.total = self.total + x.detach().mean(0)
        return x - 0.01 * self.total


@pytest.mark.parametrize("compile", [None, False])
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (Tent, "layer.weight"),
        (lambda: nn.Sequential(RunningSum(True), dense()), "0.total"),
        (lambda: nn.Sequential(RunningSum(False), dense()), "0.total"),
    ],
)
def test_a_module_that_remembers_its_calls_is_refused_and_left_as_it_was(make, name, compile):
    net = make()
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(jrb.InputError, match=f"changes its own state in each call: {name}"):
        jrb.evaluate(jrb.from_torch(net, compile=compile), THREAT, X, Y, **QUICK)
    assert all(torch.equal(value, before[name]) for name, value in net.state_dict().items())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x


def test_state_that_changes_no_answer_is_allowed():
    assert_same(net := cnn(Counting()), images(), jrb.from_torch(net, compile=False))


def descend(x, steps=100):
    z = x.detach().clone().requires_grad_()
    optimiser = torch.optim.Adam([z], lr=0.01)
    with torch.enable_grad():
        for _ in range(steps):
            optimiser.zero_grad()
            ((z - x.detach()).square().sum() + z.diff().square().sum()).backward()
            optimiser.step()
    return z.detach()


def costly_steps(model, x):
    program = str(jax.make_jaxpr(model)(x))
    return program.count("tanh") + program.count("sqrt")


def recurrent(steps):
    torch.manual_seed(0)
    layer = nn.LSTM(8, 5, batch_first=True).eval()
    return lambda x: layer(x[:, 0, :1].repeat(1, steps, 1))[0][:, -1]


@pytest.mark.parametrize(
    "make", [Purifier, recurrent, lambda steps: cnn(lambda x: descend(x, steps))]
)
def test_a_loop_is_compiled_once(make):
    x = images()
    short, long = (assert_same(make(steps), x, tolerance=1e-4) for steps in (20, 60))
    assert 0 < costly_steps(long, x) == costly_steps(short, x) < 10


@pytest.mark.parametrize("seed", range(6))
def test_a_loop_may_read_and_keep_any_of_its_values(seed):
    lag, kept, stride = np.random.default_rng(seed).integers(1, 4, 3).tolist()

    def loop(x):
        past = [x, x.cos(), x.sin()]
        for step in range(24):
            shift = torch.tensor([step // stride / 50] * 8)
            past.append((0.5 * past[-1] + past[-lag] / (step + 2) + shift).sin() + 0.1 * x)
        return sum(past[::-kept][:5]) + past[7]

    assert_same(loop, images(), tolerance=1e-4)


def test_each_round_of_a_loop_has_its_own_draws():
    def walk(x):
        for _ in range(64):
            x = x + torch.randn_like(x)
        return x

    x = np.zeros((64, 64), "f4")
    model = jrb.from_torch(walk, stochastic=True)
    assert "scan" in str(jax.make_jaxpr(model)(x, jax.random.key(0)))
    assert model(x, jax.random.key(0)).std() == pytest.approx(8, rel=0.05)


def test_layers_with_weights_of_their_own_are_not_a_loop():
    net = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(20)))
    assert "scan" not in str(jax.make_jaxpr(assert_same(net, images()))(images()))


def test_what_is_too_long_to_translate_runs_as_it_is():
    steps = recorder.MOST_STEPS // 10
    net = cnn(lambda x: descend(x, steps))
    model = assert_same(net, images(), jrb.from_torch(net))
    assert "one step that runs on the host, because it is too long" in model.note


def test_a_hundred_adam_steps_in_forward_get_a_report():
    net = nn.Sequential(Layer(descend), dense())
    report = jrb.evaluate(jrb.from_torch(net), THREAT, X, Y, **QUICK)
    assert report.checks["translation"].passed
    assert report.adaptations
    assert report.counts.n_flipped


class Clamp(torch.autograd.Function):
    """It has the gradient at a bound that newer releases of PyTorch give `clamp`."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.clamp(0, 1)

    @staticmethod
    def backward(context, pull):
        (x,) = context.saved_tensors
        return pull * ((x > 0) & (x < 1))


@pytest.mark.parametrize("clamp", [lambda x: x.clamp(0, 1), Clamp.apply])
def test_either_side_of_a_kink_is_right(clamp):
    net = nn.Sequential(Layer(lambda x: (clamp if type(x) is torch.Tensor else ours)(x)), dense())

    def ours(x):
        return x.clamp(0, 1)

    x = X * (X > 0.5)
    report = jrb.evaluate(jrb.from_torch(net), THREAT, x, Y, **QUICK)
    assert report.checks["translation"].passed


def as_complex(x):
    return torch.complex(x, x.flip(1))


AT_THE_EDGES = {
    "conj": lambda x: (as_complex(x) * as_complex(x).conj()).real,
    "conj, imag": lambda x: 2 * as_complex(x).conj().imag,
    "hfft": lambda x: torch.fft.hfft(as_complex(x)),
    "ihfft": lambda x: torch.fft.ihfft(x + 1).imag * 2,
    "atan2": lambda x: torch.atan2(x, x.flip(1)),
    "angle": lambda x: as_complex(x).angle(),
    "sinc": torch.sinc,
    "large integers": lambda x: x * 2**31 + ((9 * x).long() < 2**31) + x.clamp(max=2**40),
    "int8": lambda x: x + (255 * x).to(torch.int8) + (255 * x).to(torch.uint8).to(torch.int8),
    "nearest": lambda x: nn.functional.interpolate(x, scale_factor=1.1),
    "nearest, doubled": lambda x: nn.functional.interpolate(x, scale_factor=(2.1, 1.6)),
    "bilinear": lambda x: nn.functional.interpolate(x, scale_factor=1.1, mode="bilinear"),
}


@pytest.mark.parametrize("name", AT_THE_EDGES)
def test_operators_at_their_edges(name):
    x = images()
    assert_same(AT_THE_EDGES[name], x * (x > 0.5))


@pytest.mark.parametrize("shape", [(3, 8), (1, 100, 100), (3, 4, 4, 4)])
def test_a_resize_that_keeps_the_size_has_pytorch_s_pixels(shape):
    def resize(x):
        return nn.functional.interpolate(x, scale_factor=1 + 0.9 / shape[-1])

    x = images(2, shape)
    np.testing.assert_array_equal(jrb.from_torch(resize, compile=True)(x), resize(torch.tensor(x)))


def test_integers_that_jax_cannot_hold_leave_the_module_as_it_is():
    def hashed(x):
        return x + ((9 * x).long() + 2**40) % 7

    assert "runs as it is" in assert_same(hashed, images(), jrb.from_torch(hashed)).note


def quantised(kind):
    from torch.ao import quantization

    torch.manual_seed(0)
    layers = nn.Conv2d(3, 6, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(54, 4)
    net = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    with warnings.catch_warnings(action="ignore"):
        if kind == "dynamic":
            return net, quantization.quantize_dynamic(net, {nn.Linear})
        observed = quantization.fuse_modules(net, ["1", "2"])
        observed.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        observed = quantization.prepare(observed)
        observed(torch.tensor(images(256)))
        return net, quantization.convert(observed)


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_an_int8_module_has_the_gradient_of_its_dequantised_weights(kind):
    net, int8 = quantised(kind)
    x = images(16)
    _, pull, expected = in_torch(net, x)
    for compile, tolerance in ((False, 0), (True, 0.02)):
        outputs, gradient = in_jax(jrb.from_torch(int8, compile=compile).current(x), x, pull)
        np.testing.assert_allclose(outputs, int8(torch.tensor(x)).detach(), atol=tolerance)
        assert np.corrcoef(gradient.ravel(), expected.ravel())[0, 1] > 0.9


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_an_int8_module_is_attacked_as_well_as_its_float_one():
    net, int8 = quantised("static")
    x = images(32)
    y = int8(torch.tensor(x)).argmax(1)
    reports = [jrb.evaluate(jrb.from_torch(m), jrb.Linf(0.03), x, y, key=0) for m in (net, int8)]
    assert reports[1].checks["translation"].passed
    assert 0 < reports[1].counts.n_survivors <= reports[0].counts.n_survivors + 1
    assert "dequantised" in reports[1].checks["translation"].finding


def test_a_vote_among_neighbours_is_told_of_search_model():
    stored = torch.tensor(X)
    labels = nn.functional.one_hot(torch.tensor(Y).long()).float()

    def vote(x):
        distances = np.linalg.norm(x.detach().numpy()[:, None] - X, axis=2)
        return labels[np.argsort(distances, 1)[:, :3]].sum(1)

    def soft(x):
        return 3 * (-10 * torch.cdist(x, stored).square()).softmax(1) @ labels

    model, threat = jrb.from_torch(vote), jrb.Linf(0.02)
    report = jrb.evaluate(model, threat, X, Y, key=0, preset="quick")
    assert not report.reportable
    assert "search_model=" in str(report)
    guided = jrb.evaluate(model, threat, X, Y, key=0, search_model=jrb.from_torch(soft))
    assert "that of the search model" in guided.checks["gradient"].finding
    assert "agrees with the model's" not in " ".join(str(guided).split())


class Remembering(nn.Module):
    """It is random too, so that two calls are expected to differ."""

    def __init__(self, store, note, count):
        super().__init__()
        self.store, self.note, self.count = store, note, count

    def forward(self, x):
        self.note(self.store)
        return x + 0.01 * torch.randn_like(x) + 0.9 ** float(self.count(self.store))


@pytest.mark.parametrize("compile", [None, False])
@pytest.mark.parametrize(
    ("make", "note", "count"),
    [
        (dict, lambda store: store.update({len(store): 1}), len),
        (collections.deque, lambda store: store.append(1), len),
        (lambda: np.zeros(1), lambda store: np.add(store, 1, out=store), np.sum),
        (lambda: [torch.zeros(())], lambda store: store[0].add_(1), sum),
    ],
    ids=["dict", "deque", "array", "tensor in a list"],
)
def test_state_in_any_container_is_refused(make, note, count, compile):
    net = nn.Sequential(Remembering(make(), note, count), dense())
    with pytest.raises(jrb.InputError, match="changes its own state"):
        jrb.evaluate(jrb.from_torch(net, stochastic=True, compile=compile), THREAT, X, Y, **QUICK)
    assert count(net[0].store) == 0


def test_a_recording_leaves_nothing_in_a_deque():
    seen = collections.deque(maxlen=5)
    jrb.from_torch(lambda x: seen.append(x) or x.sin())(X)
    assert not seen


def test_torch_cond_runs_as_it_is():
    def choose(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_allclose(jrb.from_torch(choose, compile=False)(X), np.sin(X), rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("layer", [nn.ReLU6(), nn.LeakyReLU(0.2), nn.Hardswish(), nn.LayerNorm(8)])
def test_further_int8_layers(layer):
    from torch.ao import quantization

    torch.manual_seed(0)
    net = nn.Sequential(
        quantization.QuantStub(), nn.Linear(8, 8), layer, quantization.DeQuantStub()
    )
    x = images(64, (8,))
    with warnings.catch_warnings(action="ignore"):
        net.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        observed = quantization.prepare(net.eval())
        observed(torch.tensor(x))
        int8 = quantization.convert(observed)
    expected = int8(torch.tensor(x)).detach().numpy()
    found = jrb.from_torch(int8, compile=True)(x)
    np.testing.assert_allclose(found, expected, atol=0.02 * np.ptp(expected))
