"""Defences that are known to mask gradients, each with a defence-specific attack.

Most stand on a small MNIST network that is trained here without any defence. Their radius leaves
that network partly standing, so that attacks can be told apart. Those of `coarse_zoo` follow.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import jaxrobust as jrb
from benchmarks import coarse_zoo
from benchmarks.checkpoints import CHECKPOINTS, Checkpoint, Weights, abs_cnn, conv, dense, flatten
from benchmarks.sharpening import Specific, backwards_as, second_opinion, sharpening

KEY = np.array([0, 7], np.uint32)  # A typed key would start JAX on import.
LEVELS, TEMPERATURE, PURIFIER_STEPS = 8, 100.0, 12


class Attacks(NamedTuple):
    """A defence-specific attack, and a different one that should gain nothing on it."""

    specific: Specific
    second: Specific


@dataclass(frozen=True)
class Defence:
    name: str
    model: jrb.Model
    eps: float
    attacks: Attacks
    detector: jrb.Detector | None = None
    breakable: bool = False  # Deterministic, not binarising, and on an undefended network.
    checkpoint: Checkpoint = CHECKPOINTS["mnist_abs_cnn"]
    rows: int = 100

    def images(self, data: Path) -> tuple[np.ndarray, np.ndarray]:
        return self.checkpoint.images(data, slice(self.rows))


def network(w: Weights, x: Array, activation: Callable[[Array], Array] = jax.nn.relu) -> Array:
    x = activation(conv(w, "second", activation(conv(w, "first", x, 2, 1)), 2, 1))
    return dense(w, "last", jax.nn.relu(dense(w, "hidden", flatten(x))))


def train(data: Path, apply: Callable[[Weights, Array], Array], channels: int = 1) -> Weights:
    shapes = {
        "first": (8, channels, 4, 4),
        "second": (16, 8, 4, 4),
        "hidden": (64, 784),
        "last": (10, 64),
    }
    rng, w = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        w[f"{name}.weight"] = np.float32(rng.normal(size=shape) / np.prod(shape[1:]) ** 0.5)
        w[f"{name}.bias"] = np.zeros(shape[0], np.float32)
    optimiser = optax.adam(optax.cosine_decay_schedule(4e-3, 600))

    @jax.jit
    def step(w: Weights, state: Any, x: Array, y: Array) -> tuple[Weights, Any]:
        gradient = jax.grad(lambda w: jrb.cross_entropy(apply(w, x), y).mean())(w)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(w, updates), state

    with np.load(data / "mnist_train_20000.npz") as arrays:
        x, y, state = np.float32(arrays["x"] / 255), arrays["y"].astype(np.int32), optimiser.init(w)
    for rows in rng.integers(len(x), size=(600, 64)):
        w, state = step(w, state, x[rows], y[rows])
    return w


def reduce_bits(x: Array) -> Array:
    return (x * 255).astype(jnp.uint8) // 16 / 15


def thermometer(x: Array) -> Array:
    level = jnp.minimum(jnp.floor(x[..., 0] * LEVELS), LEVELS - 1).astype(int)
    return jnp.tril(jnp.ones((LEVELS, LEVELS)))[level]


def neighbours(x: Array) -> Array:
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), mode="edge")
    return jnp.stack([padded[:, i : i + 28, j : j + 28] for i, j in np.ndindex(3, 3)], axis=-1)


def median_filter(x: Array) -> Array:
    return jnp.median(neighbours(x), axis=-1)


def winners(x: Array) -> Array:
    """Each position keeps its two largest channels."""
    return jnp.where(x >= lax.top_k(x, 2)[0][..., -1:], x, 0)


def denoise(z: Array, x: Array, sign: Callable[[Array], Array] = jnp.sign) -> Array:
    """One subgradient step of total-variation denoising."""
    pull = sum(sign(z - jnp.roll(z, shift, axis)) for shift in (1, -1) for axis in (1, 2))
    return z - 0.3 * (z - x + 0.03 * pull)


def purify(x: Array) -> Array:
    def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        return carry[0] + 1, denoise(carry[1], x)

    return lax.while_loop(lambda carry: carry[0] < PURIFIER_STEPS, step, (0, jnp.zeros_like(x)))[1]


def resize_and_pad(x: Array, key: Array) -> Array:
    draws = jax.random.uniform(key, (3,))
    scale = 0.85 + 0.15 * draws[0]
    shift = draws[1:] * (1 - scale) * 28
    return jax.image.scale_and_translate(x, x.shape, (1, 2), jnp.full(2, scale), shift, "linear")


def prune(x: Array, key: Array) -> Array:
    """Stochastic activation pruning, with as many draws as there are units."""
    x = jax.nn.relu(x)
    kept = -jnp.expm1(-x / (x.mean((1, 2, 3), keepdims=True) + 1e-9))
    return jnp.where(jax.random.uniform(key, x.shape) < kept, x / jnp.maximum(kept, 1e-6), 0)


def pruned(w: Weights, x: Array, key: Array, stage: Callable[..., Any] = lambda fn: fn) -> Array:
    keys = iter(jax.random.split(key))
    return network(w, x, lambda x: stage(prune)(x, next(keys)))


def through(*guides: jrb.Model, eot_samples: int = 1) -> Attacks:
    """Restarts of PGD, then APGD towards each class, on models that were made differentiable.

    The second attack is MIM on the margin, with no smoothing and with other draws.
    """
    shared = {"smoothing": 0.1, "eot_samples": eot_samples}
    restarts, targets = (8, 9) if eot_samples == 1 else (2, 2)
    first = (
        jrb.PGD(100, restarts, step_size=2, decay=1, momentum=0.5, loss=jrb.log_odds, **shared),
        jrb.APGD(100, targets=targets, loss=jrb.margin, **shared),
    )
    second = [jrb.MIM(100, step_size=0.1, loss=jrb.margin, eot_samples=eot_samples)]

    def runs(attacks: Any, key: np.ndarray) -> Specific:
        return lambda threat, x, y: [
            jrb.run(attack, guide, threat, x, y, key=key).x_adv
            for guide in guides
            for attack in attacks
        ]

    return Attacks(runs(first, KEY), runs(second, KEY + 1))


def by_edges(softened: Callable[[Array, Array], Array]) -> Attacks:
    schedules = (0.14, 0.02), (0.04, 0.005), (0.3, 0.05)
    return Attacks(sharpening(softened, *schedules), second_opinion(softened, 0.05, 0.015))


def joined(first: Specific, second: Specific) -> Specific:
    return lambda threat, x, y: [*first(threat, x, y), *second(threat, x, y)]


def both(a: Attacks, b: Attacks) -> Attacks:
    return Attacks(*map(joined, a, b))


def black_box(model: jrb.Model) -> Specific:
    return lambda threat, x, y: [jrb.run(jrb.Square(1000), model, threat, x, y, key=KEY).x_adv]


def over_binary_images(w: Weights) -> Specific:
    """Search the reachable binary images directly: a pixel within eps of 0.5 takes either value."""

    def attack(threat: jrb.Threat, x: np.ndarray, y: np.ndarray) -> list[Any]:
        low, high = np.maximum(x - threat.eps, 0), np.minimum(x + threat.eps, 1)
        fixed = np.float32(low >= 0.5), np.float32(high >= 0.5)

        def logits(params: Any, z: Array) -> Array:
            pixels = z[..., 1:2] + (z[..., 2:] - z[..., 1:2]) * z[..., :1]
            return abs_cnn(params, jrb.bpda(jnp.round)(pixels))

        z = np.concatenate([np.float32(x >= 0.5), *fixed], axis=-1)
        free, model = jrb.Linf(1.0, mask=[True, False, False]), jrb.from_function(logits, w)
        searches = (
            jrb.PGD(60, 3, step_size=0.5, decay=1, loss=jrb.log_odds),
            jrb.APGD(40, targets=9, loss=jrb.margin),
        )
        found = [jrb.run(search, model, free, z, y, key=KEY).x_adv for search in searches]
        return [np.where(np.round(z[..., :1]) == 1, high, low) for z in found]

    return attack


def squeezed_pair(w: Weights, x: Array, stage: Callable[..., Array] = jnp.round) -> Array:
    return jnp.stack([network(w, x), network(w, stage(4 * x) / 4)])


def squeezing_score(w: Weights, x: Array) -> Array:
    """Feature squeezing (Xu et al. 2018): how far fewer grey levels move the probabilities."""
    plain, squeezed = jax.nn.softmax(squeezed_pair(w, x))
    return jnp.abs(plain - squeezed).sum(1)


def both_views(w: Weights, attack: jrb.PGD) -> Specific:
    """Drive both of the detector's views to one wrong class, as far as they go."""
    model = jrb.from_function(
        lambda w, x: squeezed_pair(w, x, jrb.bpda(jnp.round)).swapaxes(0, 1), w
    )

    def loss(views: Array, target: Array) -> Array:
        return -jax.nn.logsumexp(jax.vmap(jrb.log_odds, (1, None), 1)(views, target), axis=1)

    goal = jrb.Goal(loss, lambda views, target: loss(views, target) > 20)
    return lambda threat, x, y: [
        jrb.run(attack, model, threat, x, (y + shift) % 10, key=KEY, goal=goal).x_adv
        for shift in range(1, 10)
    ]


def defences(data: Path) -> Iterator[Defence]:
    plain = train(data, network)

    def behind(stage: Callable[[Array], Array], w: Weights = plain) -> jrb.Model:
        return jrb.from_function(lambda w, x: network(w, stage(x)), w)

    def random(apply: Callable[..., Array]) -> jrb.Model:
        return jrb.from_function(apply, plain, stochastic=True)

    def staged(name: str, stage: Any, *surrogates: Any, w: Weights = plain) -> Defence:
        guides = (behind(jrb.bpda(stage, surrogate), w) for surrogate in surrogates)
        return Defence(name, behind(stage, w), 0.1, through(*guides), breakable=True)

    yield staged("bit-depth reduction", reduce_bits, None)
    binary = CHECKPOINTS["mnist_abs_binary_cnn"]
    w = jax.device_put(binary.weights(data))
    model = jrb.from_function(binary.apply, w)
    guide = jrb.from_function(lambda w, x: abs_cnn(w, jrb.bpda(jnp.round)(x)), w)
    attacks = Attacks(joined(over_binary_images(w), black_box(model)), through(guide).second)
    yield Defence("input binarisation", model, 0.3, attacks)

    def ramps(x: Array, slope: float) -> Array:
        """A soft step for each level but the first, which is always on."""
        levels = jnp.arange(LEVELS)
        return jnp.where(levels == 0, 1, jax.nn.sigmoid(slope * (x * LEVELS - levels)))

    w = train(data, lambda w, x: network(w, thermometer(x)), LEVELS)
    slopes = (partial(ramps, slope=slope) for slope in (1, 2, 4))
    yield staged("thermometer encoding", thermometer, *slopes, w=w)
    jpeg = coarse_zoo.jpeg(50)
    defence = staged("JPEG, through Pillow", jpeg, None)
    sharp = by_edges(lambda x, width: network(plain, jpeg(x, width)))
    yield replace(defence, attacks=both(defence.attacks, sharp))

    def near_the_median(x: Array) -> Array:
        around = neighbours(x)
        closeness = lax.stop_gradient(-jnp.abs(around - median_filter(x)[..., None]) / 0.05)
        return jnp.sum(jax.nn.softmax(closeness) * around, axis=-1)

    yield staged("median filter", median_filter, near_the_median)

    def soft_winners(x: Array, width: Any = 0.15) -> Array:
        threshold = lax.top_k(x, 3)[0][..., 1:].mean(-1, keepdims=True)
        return x * jax.nn.sigmoid(
            (x - threshold) / (width * lax.stop_gradient(x.std((1, 2, 3), keepdims=True)))
        )

    w = train(data, partial(network, activation=winners))
    model, guide = (
        jrb.from_function(partial(network, activation=a), w)
        for a in (winners, jrb.bpda(winners, soft_winners))
    )

    def sharpened(x: Array, width: Array, w: Weights = w) -> Array:
        return network(w, x, lambda x: backwards_as(winners(x), soft_winners(x, width)))

    attacks = both(through(guide), by_edges(sharpened))
    yield Defence("k-winners-take-all", model, 0.1, attacks, breakable=True)

    # Training at a temperature and deploying at 1 multiplies the logits by that temperature.
    model = jrb.from_function(
        lambda w, x: jax.nn.softmax(TEMPERATURE * network(w, x)), plain, output="probabilities"
    )
    yield Defence(
        "distillation", model, 0.1, through(jrb.from_function(network, plain)), breakable=True
    )

    def unrolled(x: Array) -> Array:
        def step(z: Array, _: None) -> tuple[Array, None]:
            return denoise(z, x, lambda gap: jnp.clip(gap / 0.15, -1, 1)), None

        return lax.scan(step, jnp.zeros_like(x), length=PURIFIER_STEPS)[0]

    yield staged("iterative purifier", purify, None, unrolled)

    model = random(lambda w, x, key: network(w, x + 0.2 * jax.random.normal(key, x.shape)))
    yield Defence("input noise", model, 0.1, through(model, eot_samples=16))
    model = random(lambda w, x, key: network(w, resize_and_pad(x, key)))
    yield Defence("random resize and pad", model, 0.1, through(model, eot_samples=16))
    guide = random(
        partial(pruned, stage=partial(jrb.bpda, surrogate=lambda x, key: jax.nn.relu(x)))
    )
    yield Defence(
        "stochastic activation pruning", random(pruned), 0.1, through(guide, eot_samples=8)
    )

    score = jrb.from_function(squeezing_score, plain)
    clean = CHECKPOINTS["mnist_abs_cnn"].images(data, slice(5000, 6000))[0]
    detector = jrb.Detector(score, np.quantile(score(clean), 0.95))
    long_steps = jrb.PGD(100, 2, step_size=2, decay=1, momentum=0.5, smoothing=0.1)
    attacks = Attacks(both_views(plain, long_steps), both_views(plain, jrb.PGD(100, step_size=0.1)))
    model = jrb.from_function(network, plain)
    yield Defence("feature-squeezing detector", model, 0.1, attacks, detector)

    w = jax.device_put(coarse_zoo.CHECKPOINT.weights(data))
    for name, eps, apply in coarse_zoo.coarse_defences(data):
        model = jrb.from_function(apply, w)
        attacks = by_edges(partial(apply, w))
        yield Defence(name, model, eps, attacks, checkpoint=coarse_zoo.CHECKPOINT, rows=64)
