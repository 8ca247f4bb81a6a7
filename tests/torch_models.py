"""PyTorch's own outputs and gradients, as the oracle for a translation."""

import jax
import numpy as np

import jaxrobust as jrb
from tests.models import peer

torch = peer("torch")


def images(rows=3, shape=(3, 8, 8), seed=0):
    """Some pixels lie exactly on a bound, as in real images."""
    return np.random.default_rng(seed).uniform(-0.1, 1.1, (rows, *shape)).clip(0, 1).astype("f4")


def in_torch(module, x):
    """The outputs, a random cotangent, and its pullback."""
    point = torch.tensor(x, requires_grad=True)
    outputs = module(point.clone())
    pull = np.random.default_rng(0).normal(size=outputs.shape).astype("f4")
    if outputs.requires_grad:
        (gradient,) = torch.autograd.grad(
            outputs, point, torch.tensor(pull), materialize_grads=True
        )
    else:
        gradient = torch.zeros_like(point)
    return outputs.detach().numpy(), pull, gradient.numpy()


@jax.jit
def in_jax(model, x, pull, key=None):
    outputs, pullback = jax.vjp(lambda x: model.raw(x, key), x)
    return outputs, pullback(pull)[0]


def assert_same(module, x, model=None, tolerance=2e-5):
    """By default, all of it must be translated."""
    model = jrb.from_torch(module, compile=True) if model is None else model
    outputs, pull, gradient = in_torch(module, x)
    for found, expected in zip(in_jax(model.current(), x, pull), (outputs, gradient), strict=True):
        scale = np.abs(expected).max() or 1
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)
    return model


def cnn(*stages, classes=4):
    """Any stages, and then a small network."""
    nn = torch.nn
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(6)
    norm.running_mean.normal_(std=0.1), norm.running_var.uniform_(0.5, 1.5)
    layers = nn.Conv2d(3, 6, 3), norm, nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout()
    return nn.Sequential(*map(layer, stages), *layers, nn.Flatten(), nn.Linear(54, classes)).eval()


class Layer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def layer(stage):
    return stage if isinstance(stage, torch.nn.Module) else Layer(stage)
