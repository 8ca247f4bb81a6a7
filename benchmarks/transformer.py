"""A small vision transformer with GELU and no ReLU, trained here on MNIST."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn
from jax import Array

import jaxrobust as jrb


class Transformer(nn.Module):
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


def trained(data: Path, steps: int = 1500, threat: jrb.Threat | None = None) -> jrb.Model:
    """Trained on clean rows, or on PGD's worst cases within `threat` once a third is done.

    Attacked from its first step, it learns next to nothing.
    """
    with np.load(data / "mnist_train_20000.npz") as arrays:
        x, y = arrays["x"].astype(np.float32) / 255, arrays["y"].astype(np.int32)
    module, optimiser = Transformer(), optax.adam(optax.cosine_decay_schedule(3e-3, steps))

    @jax.jit
    def step(variables: Any, state: Any, x: Array, y: Array, key: Any) -> tuple[Any, Any]:
        if threat is not None and key is not None:
            model = jrb.from_linen(module, variables)
            x = jrb.run(jrb.PGD(5), model, threat, x, y, key=key, until="budget").x_adv
        gradient = jax.grad(lambda v: jrb.cross_entropy(module.apply(v, x), y).mean())(variables)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(variables, updates), state

    variables = jax.jit(module.init)(jax.random.key(0), x[:1])
    state = optimiser.init(variables)
    for number, batch in enumerate(np.random.default_rng(0).integers(len(x), size=(steps, 64))):
        key = jax.random.key(number) if 3 * number >= steps else None
        variables, state = step(variables, state, x[batch], y[batch], key)
    return jrb.from_linen(module, variables)
