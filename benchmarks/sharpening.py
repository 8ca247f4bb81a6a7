"""The defence-specific attack on a coarse step, in plain JAX, with none of the library's repairs.

The forward pass is the real defence. Backwards, each step has the derivative of a sigmoid at its
nearest edge, whose width falls during the run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxrobust as jrb

Softened = Callable[[Array, Array], Array]
"""The defence's logits, for a batch and a width."""
Specific = Callable[[jrb.Threat, np.ndarray, np.ndarray], list[Any]]

_BATCH, _STEPS, _CLASSES = 8, 100, 10


def backwards_as(exact: Array, soft: Array) -> Array:
    return lax.stop_gradient(exact) + (soft - lax.stop_gradient(soft))


def soft_round(x: Array, width: Array) -> Array:
    edge = lax.stop_gradient(jnp.floor(x)) + 0.5
    return backwards_as(jnp.round(x), jax.nn.sigmoid((x - edge) / width))


def sharpening(softened: Softened, *schedules: tuple[float, float]) -> Specific:
    """Sign steps with momentum towards each of four classes, for each first and last width."""
    runs = [(SignSteps(rank), widths) for widths in schedules for rank in range(4)]
    return _on_survivors(softened, runs)


def second_opinion(softened: Softened, *widths: float) -> Specific:
    """A different attack: Adam from random corners, with no target, at widths that stay."""
    return _on_survivors(softened, [(Adam(seed), (w, w)) for w in widths for seed in range(2)])


class SignSteps:
    def __init__(self, rank: int) -> None:
        self.rank = rank

    def start(self, x: np.ndarray, logits: np.ndarray, label: np.ndarray) -> Any:
        rival = np.argsort(-np.where(label, -np.inf, logits), axis=1)[:, self.rank]
        self.rivals = np.eye(logits.shape[1], dtype=bool)[rival]
        self.momentum = 0
        return 0

    def move(self, gradient: np.ndarray, share: float) -> np.ndarray:
        size = np.abs(gradient).mean((1, 2, 3), keepdims=True) + 1e-30
        self.momentum = 0.7 * self.momentum + gradient / size
        return 0.3 * (1 - share) * np.sign(self.momentum)


class Adam:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def start(self, x: np.ndarray, logits: np.ndarray, label: np.ndarray) -> Any:
        self.rivals = ~label
        self.mean = self.square = 0
        return self.rng.choice([-1, 1], x.shape)

    def move(self, gradient: np.ndarray, share: float) -> np.ndarray:
        self.mean = 0.8 * self.mean + 0.2 * gradient
        self.square = 0.95 * self.square + 0.05 * gradient**2
        return 0.5 * (1.05 - share) * self.mean / (np.sqrt(self.square) + 1e-20)


def _on_survivors(softened: Softened, runs: Sequence[tuple[Any, Any]]) -> Specific:
    @jax.jit
    def score(x: Array, label: Array, rivals: Array, width: Array) -> tuple[Array, Array]:
        def loss(x: Array) -> tuple[Array, Array]:
            logits = softened(x, width)
            gap = jax.nn.logsumexp(logits, 1, where=rivals) - jnp.sum(logits, 1, where=label)
            return gap.sum(), logits

        return jax.grad(loss, has_aux=True)(x)

    def run(method: Any, widths: Any, x: np.ndarray, y: np.ndarray, eps: float) -> tuple[Any, Any]:
        """Each row's last point, which is its first flip if it has one, and whether it is."""
        label = np.eye(_CLASSES, dtype=bool)[y]
        clean = np.asarray(score(x, label, ~label, np.float32(1))[1])
        point = x + eps * method.start(x, clean, label)
        best = x.copy()
        fell = clean.argmax(1) != y
        for share in np.linspace(0, 1, _STEPS):
            point = np.float32(np.clip(point, np.maximum(x - eps, 0), np.minimum(x + eps, 1)))
            width = np.float32(widths[0] * (widths[1] / widths[0]) ** share)
            gradient, logits = jax.device_get(score(point, label, method.rivals, width))
            best[~fell] = point[~fell]
            fell |= logits.argmax(1) != y
            if fell.all():
                break
            point = point + eps * method.move(gradient, share)
        return best, fell

    def attack(threat: jrb.Threat, x: np.ndarray, y: np.ndarray) -> list[Any]:
        best = x.copy()
        standing = np.ones(len(x), bool)
        for method, widths in runs:
            rows = np.flatnonzero(standing)
            for start in range(0, len(rows), _BATCH):
                part = np.resize(rows[start : start + _BATCH], _BATCH)
                points, fell = run(method, widths, x[part], y[part], float(threat.eps))
                best[part[fell]] = points[fell]
                standing[part[fell]] = False
        return [best]

    return attack
