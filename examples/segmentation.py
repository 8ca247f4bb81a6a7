"""The worst-case pixel accuracy of a segmentation network, by `evaluate`, PGD and SegPGD.

    python examples/segmentation.py                       # scikit-learn's 8 x 8 digits
    python examples/segmentation.py --mnist mnist.npz     # arrays x (images) and y (digits)

The scenes are synthetic: four real handwritten digits each, at random places on a noisy
background. A pixel's class is the digit whose stroke it is on, or the background, and the faint
edges of strokes are ignored. The network is a small one that this script trains.

The two baselines are written here in plain JAX, and share no code with the library. Each keeps
every scene's worst point over all of its steps, and is given at least the gradients that
`evaluate` took, checks included.
"""

import argparse
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import jaxrobust as jrb

BACKGROUND, CLASSES, IGNORE = 10, 11, 255
WIDTH, BATCH = 24, 16
STEP_SIZES = (0.25, 0.1, 0.03)
"""As fractions of eps. Each baseline tries all, and keeps each scene's worst result."""

Params = list[tuple[Array, Array]]
PixelWeights = Callable[[Array, Array], Array]


def load_digits(mnist: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Square images from 0 to 1, and their digits. MNIST is halved to 14 x 14."""
    if mnist is None:
        from sklearn import datasets

        digits = datasets.load_digits()
        return digits.images / 16, digits.target
    with np.load(mnist) as data:
        images = data["x"].reshape(-1, 14, 2, 14, 2).mean((2, 4))
        return images / images.max(), data["y"]


def compose(
    images: np.ndarray, digits: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Scenes with one digit somewhere in each quarter, and their masks."""
    side = images.shape[1]
    cell = side + 2
    ink = np.zeros((count, 2 * cell, 2 * cell))
    masks = np.full(ink.shape, BACKGROUND, np.uint8)
    for scene, row, column in np.ndindex(count, 2, 2):
        top, left = cell * np.array([row, column]) + rng.integers(3, size=2)
        chosen, box = rng.integers(len(images)), np.s_[scene, top : top + side, left : left + side]
        ink[box] = image = images[chosen]
        masks[box] = np.select([image > 0.4, image > 0.1], [digits[chosen], IGNORE], BACKGROUND)
    scenes = np.maximum(ink, rng.uniform(0, 0.3, ink.shape))
    return scenes[..., None].astype(np.float32), masks


def network(params: Params, x: Array) -> Array:
    """Convolutions at a half of the resolution, joined with those at the full one."""

    def conv(layer: int, x: Array, stride: int = 1) -> Array:
        kernel, bias = params[layer]
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", None, None, layout) + bias

    fine = jax.nn.relu(conv(0, 2 * x - 0.5))
    coarse = jax.nn.relu(conv(1, fine, stride=2))
    coarse = jax.nn.relu(conv(3, jax.nn.relu(conv(2, coarse))))
    return conv(4, fine) + conv(5, coarse).repeat(2, axis=1).repeat(2, axis=2)


def pixel_losses(logits: Array, masks: Array) -> Array:
    """Each pixel's cross-entropy. An ignored pixel's label is no class, so its loss is zero."""
    return -jnp.sum(jax.nn.one_hot(masks, CLASSES) * jax.nn.log_softmax(logits), axis=-1)


def pixel_accuracy(logits: Array, masks: Array) -> Array:
    return jnp.sum(logits.argmax(-1) == masks, (1, 2)) / jnp.sum(masks != IGNORE, (1, 2))


def train(x: np.ndarray, masks: np.ndarray, steps: int, rng: np.random.Generator) -> Params:
    shapes = [(3, 3, 1, 8), (3, 3, 8, WIDTH), (3, 3, WIDTH, WIDTH), (3, 3, WIDTH, WIDTH)]
    shapes += [(1, 1, 8, CLASSES), (1, 1, WIDTH, CLASSES)]
    params = [
        (jnp.float32(rng.normal(0, (2 / np.prod(s[:3])) ** 0.5, s)), jnp.zeros(s[3]))
        for s in shapes
    ]
    optimiser = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    @jax.jit
    def step(params: Params, state: optax.OptState, x: Array, masks: Array) -> tuple:
        gradient = jax.grad(lambda params: pixel_losses(network(params, x), masks).mean())(params)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(params, updates), state

    state = optimiser.init(params)
    for rows in rng.integers(len(x), size=(steps, BATCH)):
        params, state = step(params, state, x[rows], masks[rows])
    return params


def evenly(right: Array, progress: Array) -> Array:
    """PGD (Madry et al. 2018) climbs the mean cross-entropy."""
    return jnp.ones(right.shape)


def right_pixels_first(right: Array, progress: Array) -> Array:
    """SegPGD (Gu et al. 2022) weighs wrong pixels from 0 at the start up to 1/2 at the end."""
    return jnp.where(right, 1 - progress / 2, progress / 2)


def baseline(
    weigh: PixelWeights, params: Params, x: Array, masks: Array, eps: float, steps: int
) -> np.ndarray:
    """Each scene's lowest pixel accuracy over signed gradient steps from random starts."""
    low, high = jnp.clip(x - eps, 0, 1), jnp.clip(x + eps, 0, 1)

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradient(point: Array, progress: Array) -> tuple[Array, Array]:
        logits = network(params, point)
        weights = weigh(logits.argmax(-1) == masks, progress)
        return jnp.sum(weights * pixel_losses(logits, masks)), pixel_accuracy(logits, masks)

    worst = np.ones(len(x))
    for seed, size in enumerate(STEP_SIZES):
        point = jax.random.uniform(jax.random.key(seed), x.shape, minval=low, maxval=high)
        for step in range(steps + 1):
            direction, accuracy = gradient(point, step / steps)
            worst = np.minimum(worst, accuracy)
            point = jnp.clip(point + size * eps * jnp.sign(direction), low, high)
    return worst


def main(arguments: list[str] | None = None) -> tuple[jrb.EvaluationReport, dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mnist", help="an .npz file with 28 x 28 images x and digits y")
    parser.add_argument("--scenes", type=int, default=32)
    parser.add_argument("--training-steps", type=int, default=1500)
    parser.add_argument("--eps", type=float, default=0.1)
    parser.add_argument("--preset", default="standard")
    options = parser.parse_args(arguments)

    rng, (images, digits) = np.random.default_rng(0), load_digits(options.mnist)
    split = 4 * len(images) // 5  # No digit is both trained on and evaluated.
    params = train(*compose(images[:split], digits[:split], 4000, rng), options.training_steps, rng)
    x, masks = compose(images[split:], digits[split:], options.scenes, rng)

    report = jrb.evaluate(
        jrb.from_function(network, params),
        jrb.Linf(options.eps),
        x,
        masks,
        key=jax.random.key(0),
        goal=jrb.Segmentation(class_axis=-1, ignore_index=IGNORE),
        preset=options.preset,
    )
    print(report, end="\n\n")

    steps = -(-report.cost.backwards // (len(x) * len(STEP_SIZES)))
    by_scene = {
        "clean": pixel_accuracy(network(params, x), masks),
        "PGD": baseline(evenly, params, x, masks, options.eps, steps),
        "SegPGD": baseline(right_pixels_first, params, x, masks, options.eps, steps),
        "evaluate": pixel_accuracy(network(params, report.examples.x_adv), masks),
    }
    means = {name: float(np.mean(values)) for name, values in by_scene.items()}
    print(f"Mean pixel accuracy. The baselines take {len(STEP_SIZES)} runs of {steps} steps.")
    for name, mean in means.items():
        print(f"{name:>10}  {mean:.2%}")
    return report, means


if __name__ == "__main__":
    main()
