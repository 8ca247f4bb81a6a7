"""Defences whose PyTorch code is long or cannot all be recorded, each in JAX and as its twin.

They stand before the MNIST network of `defence_zoo`, and have no defence-specific attack.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from jax import Array, lax
from torch import Tensor
from torch.nn import functional

import jaxrobust as jrb
from benchmarks.defence_zoo import network, train
from benchmarks.torch_defence_zoo import Defended, Network

ROWS, EPS = 32, 0.1
ADAM_STEPS, ADAM_RATE = 100, 0.01
ODE_STEPS, RANK = 10, 12
SIZES = range(24, 29)


def roughness(z: Array | Tensor, x: Array | Tensor) -> Array | Tensor:
    """Of images with their channel left out."""
    slopes = ((z[:, 1:] - z[:, :-1]) ** 2).sum() + ((z[:, :, 1:] - z[:, :, :-1]) ** 2).sum()
    return ((z - x) ** 2).sum() + 0.3 * slopes


def optimised(x: Array) -> Array:
    image = lax.stop_gradient(x[..., 0])
    optimiser = optax.adam(ADAM_RATE)

    def step(carry: tuple[Array, optax.OptState], _: None) -> tuple[tuple, None]:
        z, state = carry
        update, state = optimiser.update(jax.grad(roughness)(z, image), state)
        return (z + update, state), None

    (z, _), _ = lax.scan(step, (image, optimiser.init(image)), length=ADAM_STEPS)
    return z[..., None]


def torch_optimised(x: Tensor) -> Tensor:
    image = x[:, 0].detach()
    z = image.clone().requires_grad_()
    optimiser = torch.optim.Adam([z], ADAM_RATE)
    with torch.enable_grad():
        for _ in range(ADAM_STEPS):
            optimiser.zero_grad()
            roughness(z, image).backward()
            optimiser.step()
    return z.detach()[:, None]


def runge_kutta(tanh: Callable, z: Array | Tensor) -> Array | Tensor:
    """One step of a flow that draws each pixel to black or white."""

    def slope(z: Array | Tensor) -> Array | Tensor:
        return (1 + tanh(4 * z - 2)) / 2 - z

    a = slope(z)
    b = slope(z + a / (2 * ODE_STEPS))
    c = slope(z + b / (2 * ODE_STEPS))
    d = slope(z + c / ODE_STEPS)
    return z + (a + 2 * b + 2 * c + d) / (6 * ODE_STEPS)


def flow(x: Array) -> Array:
    return lax.scan(lambda z, _: (runge_kutta(jnp.tanh, z), None), x, length=ODE_STEPS)[0]


def torch_flow(x: Tensor) -> Tensor:
    """As ODE solvers do, it reads its state into Python at each step."""
    for _ in range(ODE_STEPS):
        x = runge_kutta(torch.tanh, x)
        assert torch.isfinite(x).all(), "The solver diverged."
    return x


def low_rank(images: np.ndarray) -> np.ndarray:
    left, sizes, right = np.linalg.svd(images.reshape(-1, 28, 28))
    kept = (left[..., :RANK] * sizes[:, None, :RANK]) @ right[:, :RANK]
    return kept.clip(0, 1).reshape(images.shape)


def resized(x: Array, key: Array) -> Array:
    def to_size(size: int) -> Array:
        small = jax.image.resize(x, (len(x), size, size, 1), "linear", antialias=False)
        return jnp.pad(small, ((0, 0), (0, 28 - size), (0, 28 - size), (0, 0)))

    choice = jax.random.randint(key, (), 0, len(SIZES))
    return lax.switch(choice, [partial(to_size, size) for size in SIZES])


def torch_resized(x: Tensor) -> Tensor:
    size = int(torch.randint(SIZES.start, SIZES.stop, ()))
    return functional.pad(functional.interpolate(x, size, mode="bilinear"), (0, 28 - size) * 2)


def twins(data: Path) -> Iterator[tuple[str, jrb.Model, jrb.Model]]:
    """Each defence's name, its JAX model, and its PyTorch one."""
    weights = train(data, network)
    stages = {
        "100 steps of Adam": (optimised, torch_optimised),
        "ODE block": (flow, torch_flow),
        "low rank, in NumPy": (
            lambda x: jax.pure_callback(
                lambda x: low_rank(np.asarray(x)), x, x, vmap_method="broadcast_all"
            ),
            lambda x: torch.from_numpy(low_rank(x.detach().numpy())),
        ),
    }
    for name, (in_jax, in_torch) in stages.items():
        model = jrb.from_function(lambda w, x, stage=in_jax: network(w, stage(x)), weights)
        yield name, model, jrb.from_torch(Defended(in_torch, Network(weights)))
    yield (
        "random size",
        jrb.from_function(lambda w, x, key: network(w, resized(x, key)), weights, stochastic=True),
        jrb.from_torch(Defended(torch_resized, Network(weights)), stochastic=True),
    )
