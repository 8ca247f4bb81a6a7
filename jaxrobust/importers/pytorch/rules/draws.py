"""Random numbers. They have PyTorch's distributions, and come from the model's key."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrobust.importers.pytorch.graph import Call, Rule


def _uniform(call: Call, _: Any, low: float = 0.0, high: float = 1.0) -> Array:
    return jax.random.uniform(call.key, call.shape, call.dtype, low, high)


def _normal(call: Call, mean: Any = 0.0, std: Any = 1.0, _: Any = None) -> Array:
    mean, std = jax.lax.stop_gradient((mean, std))  # In PyTorch they get no gradient.
    return mean + std * jax.random.normal(call.key, call.shape, call.dtype)


def _standard_normal(call: Call, _: Any) -> Array:
    return jax.random.normal(call.key, call.shape, call.dtype)


def _integers(call: Call, *ends: Any) -> Array:
    low, high = ends if len(ends) == 2 else (0, *ends)
    return jax.random.randint(call.key, call.shape, low, high)


def _bernoulli(call: Call, chance: Any) -> Array:
    return jax.random.uniform(call.key, call.shape) < chance


def _dropout(call: Call, x: Array, rate: float, train: bool | None) -> tuple[Array, Array]:
    if train is False:
        return x, jnp.ones(x.shape, bool)
    kept = _bernoulli(call, 1 - rate)
    return x * kept * (0 if rate == 1 else 1 / (1 - rate)), kept


def _multinomial(call: Call, weights: Array, count: int, replacement: bool = False) -> Array:
    scores = jnp.log(weights)
    if replacement:
        return jax.random.categorical(call.key, scores[..., None, :], shape=call.shape)
    return jax.lax.top_k(scores + jax.random.gumbel(call.key, scores.shape), count)[1]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), _uniform),
    **dict.fromkeys(("randn", "randn_like"), _standard_normal),
    **dict.fromkeys(
        ("bernoulli.p", "bernoulli.float", "bernoulli.Tensor"),
        lambda call, _, p=0.5: _bernoulli(call, p),
    ),
    "bernoulli.default": _bernoulli,
    "exponential": lambda call, _, rate=1.0: jax.random.exponential(call.key, call.shape) / rate,
    "multinomial": _multinomial,
    "native_dropout": _dropout,
    "normal": _normal,
    "normal.default": lambda call, _, mean=0.0, std=1.0: _normal(call, mean, std),
    "poisson": lambda call, rate: jax.random.poisson(call.key, jax.lax.stop_gradient(rate)),
    "randint": lambda call, *args: _integers(call, *args[:-1]),
    "randint_like": lambda call, _, *ends: _integers(call, *ends),
    "random.from": lambda call, _, low, high: _integers(call, low, high),
    "random.to": lambda call, _, high: _integers(call, high),
    "randperm": lambda call, count: jax.random.permutation(call.key, count),
}
