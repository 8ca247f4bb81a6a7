"""Networks that the benchmarks train on MNIST, adversarially with `perturb` or on clean rows."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn
from jax import Array

import jaxrobust as jrb
from benchmarks import common

_BATCH = 64


class Transformer(nn.Module):
    """A small vision transformer, with GELU and no ReLU."""

    width: int = 32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.Dense(self.width)(
            x.reshape(len(x), 4, 7, 4, 7).transpose(0, 1, 3, 2, 4).reshape(len(x), 16, 49)
        )
        x += self.param("position", nn.initializers.normal(0.1), x.shape[1:])
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(2 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(10)(nn.LayerNorm()(x).mean(1))


class Wide(nn.Module):
    """`mnist_madry_tiny` with four times the channels."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for channels in (16, 32):
            x = nn.relu(nn.Conv(channels, (5, 5), strides=2)(x))
        return nn.Dense(10)(nn.relu(nn.Dense(128)(x.reshape(len(x), -1))))


def digits(file: Path) -> tuple[np.ndarray, np.ndarray]:
    with np.load(file) as arrays:
        return arrays["x"].astype(np.float32) / 255, arrays["y"].astype(np.int32)


def fit(
    apply: Callable[[Any, Array], Array], weights: Any, x: Any, y: Any, eps: float, steps: int
) -> Any:
    """Train on PGD's worst cases, in a radius that reaches `eps` halfway.

    Attacked in full from its first step, a network learns next to nothing.
    """
    optimiser = optax.adam(optax.cosine_decay_schedule(3e-3, steps))

    @jax.jit
    def step(weights: Any, state: Any, x: Array, y: Array, number: Array) -> tuple[Any, Any]:
        def losses(weights: Any, x: Array) -> Array:
            return jrb.cross_entropy(apply(weights, x), y)

        if eps:
            threat = jrb.Linf(eps * jax.numpy.minimum(2 * number / steps, 1))
            loss = functools.partial(losses, weights)
            x = jrb.perturb(jrb.PGD(7), loss, threat, x, key=jax.random.key(number))
        gradient = jax.grad(lambda weights: losses(weights, x).mean())(weights)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(weights, updates), state

    state = optimiser.init(weights)
    for number, batch in enumerate(np.random.default_rng(0).integers(len(x), size=(steps, _BATCH))):
        weights, state = step(weights, state, x[batch], y[batch], number)
    return weights


def train(module: nn.Module, data: Path, eps: float) -> Any:
    x, y = digits(data / "mnist_train_20000.npz")
    variables = jax.jit(module.init)(jax.random.key(0), x[:1])
    return jax.device_get(fit(module.apply, variables, x, y, eps, 1500))


def trained(module: nn.Module, data: Path, eps: float = 0) -> jrb.Model:
    return jrb.from_linen(module, common.kept(train, module, data, eps))
