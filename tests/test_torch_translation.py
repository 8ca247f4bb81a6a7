"""A translation against PyTorch itself: operations, mutation, and derivatives."""

import jax
import numpy as np
import pytest

import jaxrobust as jrb
from tests.models import KEY
from tests.torch_models import assert_same, cnn, images, in_jax, torch

nn, F = torch.nn, torch.nn.functional
X = images()


class Picked(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


def on_sequences(layer):
    return Picked(layer, lambda layer, x: layer(x[:, 0, :4])[0])


LAYERS = {
    "convolution": lambda: nn.Conv2d(3, 6, (3, 2), 2, (1, 0), 2, 3, padding_mode="reflect"),
    "transposed": lambda: nn.ConvTranspose2d(3, 6, 3, 2, 1, 1, groups=3),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 2, 3)),
    "max pool": lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    "dilated max pool": lambda: nn.MaxPool2d(2, 1, dilation=2),
    "average pool": lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive pool": lambda: nn.AdaptiveAvgPool2d((3, 5)),
    "norms": lambda: nn.Sequential(nn.GroupNorm(1, 3), nn.LayerNorm(8), nn.InstanceNorm2d(3)),
    "activations": lambda: nn.Sequential(nn.PReLU(3), nn.GELU(), nn.SiLU(), nn.ELU(), nn.Mish()),
    "attention": lambda: Picked(nn.TransformerEncoderLayer(8, 2, 8), lambda f, x: f(x[:, 0])),
    "LSTM": lambda: on_sequences(nn.LSTM(8, 4, batch_first=True, bidirectional=True)),
    "GRU": lambda: on_sequences(nn.GRU(8, 4, batch_first=True)),
    "data parallel": lambda: nn.DataParallel(cnn()),
}
FUNCTIONS = {
    "bounds": lambda x: x.abs() + F.leaky_relu(x) + F.hardtanh(x),
    "clamp": lambda x: x.clamp(0.1, 0.9),  # Its gradient on a bound differs by release.
    "norm of zero": lambda x: (x * 0).norm(dim=1) + x.std(1),
    "nearest": lambda x: F.interpolate(x, (5, 16)),
    "bilinear": lambda x: F.interpolate(x, scale_factor=1.4, mode="bilinear"),
    "antialiased": lambda x: F.interpolate(x, 5, mode="bicubic", antialias=True),
    "patches": lambda x: F.fold(F.unfold(x, 3, padding=1) ** 2, 8, 3, padding=1),
    "sorting": lambda x: (y := x.flatten(1).cumsum(1).sin()).topk(3)[0] + y.median(1, True)[0],
    "indices": lambda x: x[:, [2, 0]].gather(2, (7 * x[:, :2]).long()),
    "integers": lambda x: ((255 * x).to(torch.uint8) // 16 / 15) * x,
    "spectrum": lambda x: torch.fft.irfft2(torch.fft.rfft2(x) ** 2, norm="ortho"),
    "decomposed": lambda x: F.glu(F.pixel_unshuffle(x, 2), 1).lerp(x[:, :1, :4, :4], 0.3),
    "rolls": lambda x: x.roll((1, -3), (1, -1)) * x.roll(5) + (9 * x).long().roll(2, 2),
    "across rows": lambda x: x - x.mean(0),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    torch.manual_seed(0)
    assert_same(LAYERS[name]().eval(), X)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    assert_same(FUNCTIONS[name], X)


def test_a_pixel_on_a_bound_of_a_clamp_has_a_gradient():
    model = jrb.from_torch(lambda x: x.clamp(0, 1), compile=True)
    np.testing.assert_array_equal(jax.grad(lambda x: model(x).sum())(X), np.ones_like(X))


def through_a_view(x):
    row = x[:, 0]
    x[:, :2].mul_(x[:, 2:].clone())
    x.transpose(1, 2)[:, 1] += 1
    return row * x[:, 1]


def into_a_constant(x):
    canvas = torch.zeros(len(x), 3, 10, 10)
    top = canvas[:, :, :5]
    canvas[:, :, 1:-1, 1:-1] = x
    return top.exp()


def by_a_mask(x):
    x[x > 0.5] = 2
    return x.unsqueeze_(1) ** 2


def into_integers(x):
    levels = (4 * x).long()
    levels[:, 1] += 3
    return levels * x


def straight_through(x):
    return (x + (torch.round(7 * x) / 7 - x).detach()) ** 2


def without_grad(x):
    with torch.no_grad():
        scale = x.sum()
    return x * scale


def replaced_data(x):
    y = x * 3
    y.data = y.data.round()
    return y**2


def rounded_unseen(x):
    y, z = x * 3, x * 5
    y.data.round_()
    with torch.no_grad():
        z[:, 0].floor_()
    return y * z


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(context, x, level, gain):
        context.save_for_backward(x, y := (x > level).float() * gain)
        return y

    @staticmethod
    def backward(context, pull):
        x, y = context.saved_tensors
        pushed = pull.clone()
        pushed[x > 0.8] = 0
        return pushed * (1 + y), None, 2 * pull


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, pull):
        return -pull


class Substituted(torch.autograd.Function):
    """Its backward pass uses autograd."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.round(), x.floor()

    @staticmethod
    def backward(context, first, second):
        with torch.enable_grad():
            x = context.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(x.sin(), x, first + 2 * second)[0]


def optimised(x):
    shift = torch.zeros_like(x, requires_grad=True)
    optimiser = torch.optim.SGD([shift], lr=0.1, momentum=0.9)
    for _ in range(2):
        optimiser.zero_grad()
        (x.detach() + shift).sin().sum().backward()
        optimiser.step()
    return (x + shift) ** 2


def purifier(create_graph):
    energy = cnn()

    def purify(x):
        with torch.enable_grad():
            z = x if create_graph else x.detach().requires_grad_()
            loss = energy(z).logsumexp(1).sum()
            (slope,) = torch.autograd.grad(loss, z, create_graph=create_graph)
        return (x - 20 * slope) ** 2

    return purify


@pytest.mark.parametrize(
    "function",
    [
        through_a_view,
        into_a_constant,
        by_a_mask,
        into_integers,
        straight_through,
        without_grad,
        replaced_data,
        rounded_unseen,
        optimised,
        pytest.param(lambda x: Clipped.apply(x, 0.5, x.sin()) ** 2, id="custom"),
        pytest.param(lambda x: Reversed.apply(Reversed.apply(x.relu_()).exp()), id="custom view"),
        pytest.param(lambda x: torch.mul(*Substituted.apply(3 * x)), id="custom pair"),
        pytest.param(lambda x: jrb.bpda(torch.round, torch.sin)(3 * x) ** 2, id="bpda"),
        pytest.param(purifier(False), id="inner gradient"),
        pytest.param(purifier(True), id="second derivative"),
    ],
)
def test_mutation_and_derivatives_are_pytorchs(function):
    assert_same(function, X)


def test_a_translation_is_pure_and_takes_any_batch():
    net = cnn()
    model = jrb.from_torch(net)
    assert set(model.weights) == set(net.state_dict())
    assert "callback" not in str(jax.make_jaxpr(model)(X))
    assert model.note == "The PyTorch module was translated into JAX."
    expected = net(torch.tensor(x := images(4))).detach()
    np.testing.assert_allclose(jax.vmap(model)(x[:, None])[:, 0], expected, atol=1e-6)
    rows, mesh = jax.P("rows"), jax.sharding.Mesh(jax.devices(), "rows")
    sharded = jax.shard_map(lambda m, x: m(x), mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows)
    np.testing.assert_allclose(jax.jit(sharded)(model, x), expected, atol=1e-6)
    jax.export.export(in_jax, platforms=["tpu", "cuda"])(model, x, expected.numpy())


def test_a_weight_that_pytorch_expands_is_not_copied_for_each_token():
    attention = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    module = torch.nn.Sequential(attention, torch.nn.Flatten()).eval().requires_grad_(False)
    x = np.random.default_rng(0).random((3, 5, 8), np.float32)
    model = jrb.from_torch(module, compile=True)
    np.testing.assert_allclose(model(x), module(torch.tensor(x)), atol=1e-5)
    assert "f32[5,8,24]" not in str(jax.make_jaxpr(lambda x: model(x))(x))


def test_an_obstacle_names_the_line_of_pytorch():
    def defence(x):
        x = torch.round(7 * x) / 7
        return x + 0.1 * torch.randn_like(x)

    first = defence.__code__.co_firstlineno
    found = jrb.find_obstacles(jrb.from_torch(cnn(defence), stochastic=True), X)
    assert [(obstacle.kind, obstacle.source) for obstacle in found] == [
        ("rounding", f"{__file__}:{first + 1}"),
        ("random", f"{__file__}:{first + 2}"),
    ]


@pytest.mark.parametrize(
    "estimator",
    [
        lambda x, y: x + (y - x).detach(),
        lambda x, y: (y.detach() - x.detach()) + x,
        lambda x, y: x - x.detach() + y.detach(),
        lambda x, y: y.detach() + x - x.data,
        lambda x, y: x - (x - y).detach(),
    ],
)
def test_a_straight_through_estimator_counts_as_declared(estimator):
    model = assert_same(lambda x: estimator(x := x + x, x.round()) ** 2, X)
    assert "declared_bpda" in str(jax.make_jaxpr(model)(X))


def test_sound_layers_are_no_obstacle():
    net = cnn(nn.GELU(), nn.LeakyReLU(), lambda x: x.clamp(0, 1).softmax(1).abs(), straight_through)
    assert jrb.find_obstacles(jrb.from_torch(net), X) == ()


@pytest.mark.parametrize(
    ("draw", "mean", "std"),
    [
        (lambda x: torch.randn_like(x) - torch.randn(x.shape), 0, 2**0.5),
        (lambda x: torch.empty_like(x).uniform_(1, 3), 2, 3**-0.5),
        (lambda x: torch.normal(x, 2.0), 1, 2),
        (lambda x: F.dropout(x, 0.2), 1, 0.5),
        (lambda x: torch.bernoulli(x / 2), 0.5, 0.5),
        (lambda x: torch.randint(2, 4, x.shape).float(), 2.5, 0.5),
    ],
)
def test_draws_have_pytorchs_distribution_and_come_from_the_key(draw, mean, std):
    model, x = jrb.from_torch(draw, stochastic=True, compile=True), np.ones((2, 5000), "f4")
    before, found = torch.get_rng_state(), model(x, KEY)
    np.testing.assert_allclose([found.mean(), found.std()], [mean, std], atol=0.06)
    assert (found == model(x, KEY)).all()
    assert (found != model(x, jax.random.key(1))).any()
    assert torch.equal(before, torch.get_rng_state())
