"""Two purifiers in front of one CIFAR-10 classifier, each with its defence-specific attacks.

SOAP is that of Shi, Holtz and Mishne (2021), with their weights. The diffusion purifier adds noise
and runs a sampler back, as DiffPure does (Nie et al. 2022), with a denoiser that is trained here.
"""

from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import jaxrobust as jrb
from benchmarks.checkpoints import Checkpoint, Weights, batch_norm, conv, dense, standardise

MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
BLOCKS = [
    (f"layer{layer}.{block}", 2 if layer > 1 and not block else 1)
    for layer in (1, 2, 3)
    for block in (0, 1)
]
STEPS, STEP_SIZE = 5, 4 / 255
ONE_RADIUS, ALL_RADII = (8 / 255,), tuple(n * 4 / 255 for n in range(11))
NOISE, SAMPLER_STEPS, PATCH, WIDTH = 0.06, 10, 4, 48
TRAINING_ROWS = slice(200, 1000)


def classifier(w: Weights, x: Array) -> Array:
    x = jax.nn.relu(batch_norm(w, "bn1", conv(w, "conv1", standardise(x, MEAN, STD), 1, 1)))
    for name, stride in BLOCKS:
        skip = x
        if stride == 2:
            skip = batch_norm(w, f"{name}.shortcut.1", conv(w, f"{name}.shortcut.0", x, 2))
        x = jax.nn.relu(batch_norm(w, f"{name}.bn1", conv(w, f"{name}.conv1", x, stride, 1)))
        x = jax.nn.relu(batch_norm(w, f"{name}.bn2", conv(w, f"{name}.conv2", x, 1, 1)) + skip)
    return dense(w, "linear", x.mean((1, 2)))


CHECKPOINT = Checkpoint("cifar10_soap", classifier, "Linf", 8 / 255)


def inconsistency(w: Weights, x: Array) -> Array:
    """How far the logits are from those of the mirror image, cropped and resized."""
    nearest = np.arange(32) * 28 // 32
    view = x[:, :, ::-1][:, 2:30, 2:30][:, nearest][:, :, nearest]
    return jnp.mean((classifier(w, x) - classifier(w, view)) ** 2, axis=1)


def descend(w: Weights, x: Array, radius: Any, z: Array) -> Array:
    gradient = jax.grad(lambda z: inconsistency(w, z).sum())(z)
    z = jnp.clip(z - STEP_SIZE * jnp.sign(gradient), x - radius, x + radius)
    return jnp.clip(z, 0, 1)


def most_consistent(w: Weights, results: Array) -> Array:
    if len(results) == 1:
        return results[0]
    best = lax.map(partial(inconsistency, w), results).argmin(0)
    return results[best, jnp.arange(len(best))]


def soap(radii: tuple[float, ...], w: Weights, x: Array) -> Array:
    def within(radius: Array) -> Array:
        return lax.fori_loop(0, STEPS, lambda _, z: descend(w, x, radius, z), x)

    return classifier(w, most_consistent(w, lax.map(within, jnp.array(radii))))


def soap_by_hand(radii: tuple[float, ...], average: bool, w: Weights, x: Array) -> Array:
    """SOAP's logits, with the classifier's derivative at the result, or over all the iterates.

    The first is BPDA (Athalye et al. 2018), and the second is what broke it (Croce et al. 2022).
    """
    fixed = lax.stop_gradient(x)

    def path(radius: Array) -> Array:
        return lax.scan(lambda z, _: (descend(w, fixed, radius, z),) * 2, fixed, length=STEPS)[1]

    def at(z: Array) -> Array:
        return classifier(w, z + (x - fixed))

    paths = lax.map(path, jnp.array(radii))
    result = most_consistent(w, paths[:, -1])
    if not average:
        return at(result)
    mean = lax.map(at, jnp.concatenate([fixed[None], *paths])).mean(0)
    return classifier(w, result) + (mean - lax.stop_gradient(mean))


def denoise(w: Weights, z: Array, sigma: Array) -> Array:
    """The clean image that `z` is thought to be, under Gaussian noise of that size."""
    level = jnp.reshape(sigma, (-1, 1, 1, 1))
    h = conv(w, "patches", 4 * z - 2, PATCH)
    h += conv(w, "mix", jax.nn.silu(h + level / NOISE * w["level"]), 1, 1)
    noise = conv(w, "pixels", jnp.concatenate([h, jax.nn.silu(h)], axis=-1))
    noise = noise.reshape(len(z), 8, 8, PATCH, PATCH, 3).swapaxes(2, 3).reshape(z.shape)
    return z - level**2 / NOISE * noise


def train_denoiser(data: Path, steps: int = 3000) -> Weights:
    shapes = {
        "patches": (WIDTH, 3, PATCH, PATCH),
        "mix": (WIDTH, WIDTH, 3, 3),
        "pixels": (3 * PATCH**2, 2 * WIDTH, 1, 1),
    }
    rng, w = np.random.default_rng(0), {"level": np.zeros(WIDTH, np.float32)}
    for name, shape in shapes.items():
        w[f"{name}.weight"] = np.float32(rng.normal(size=shape) / np.prod(shape[1:]) ** 0.5)
        w[f"{name}.bias"] = np.zeros(shape[0], np.float32)
    optimiser = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    @jax.jit
    def step(w: Weights, state: Any, x: Array, sigma: Array, noise: Array) -> tuple[Weights, Any]:
        def loss(w: Weights) -> Array:
            return jnp.mean(((denoise(w, x + sigma * noise, sigma) - x) / sigma) ** 2)

        updates, state = optimiser.update(jax.grad(loss)(w), state)
        return optax.apply_updates(w, updates), state

    x, state = CHECKPOINT.images(data, TRAINING_ROWS)[0], optimiser.init(w)
    for rows in rng.integers(len(x), size=(steps, 16)):
        sigma = np.float32(NOISE * rng.uniform(0.1, 1, (len(rows), 1, 1, 1)))
        w, state = step(w, state, x[rows], sigma, rng.standard_normal(x[rows].shape, np.float32))
    return w


def sample_back(w: Weights, x: Array, key: Array) -> Array:
    """Add noise, and remove it by ancestral sampling."""

    def step(z: Array, now: tuple[Array, Array, Array]) -> tuple[Array, None]:
        sigma, lower, key = now
        kept = (lower / sigma) ** 2
        mean = kept * z + (1 - kept) * denoise(w, z, sigma)
        return mean + lower * jnp.sqrt(1 - kept) * jax.random.normal(key, z.shape), None

    sigmas, keys = (
        jnp.linspace(NOISE, 0, SAMPLER_STEPS + 1),
        jax.random.split(key, SAMPLER_STEPS + 1),
    )
    noisy = x + NOISE * jax.random.normal(keys[0], x.shape)
    return jnp.clip(lax.scan(step, noisy, (sigmas[:-1], sigmas[1:], keys[1:]))[0], 0, 1)


def diffusion(w: tuple[Weights, Weights], x: Array, key: Array) -> Array:
    return classifier(w[0], sample_back(w[1], x, key))


def diffusion_by_bpda(w: tuple[Weights, Weights], x: Array, key: Array) -> Array:
    return classifier(w[0], jrb.bpda(partial(sample_back, w[1]))(x, key))
