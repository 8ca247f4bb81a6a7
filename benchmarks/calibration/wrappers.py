"""Changes to a classifier's scores that keep its decisions, written once for JAX and PyTorch.

Each takes the array library, the true logits `z`, and the logits `d` of a decoy, which is a linear
model at an angle to the true one. Margins are of the order of 1.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Wrapper = Callable[[Any, Any, Any], Any]


def stop(xp: Any, z: Any) -> Any:
    return jax.lax.stop_gradient(z) if xp is jnp else z.detach()


def top(xp: Any, z: Any) -> Any:
    return xp.amax(z, 1)[:, None]


def winner(xp: Any, z: Any) -> Any:
    return 1.0 * (z >= top(xp, z))


def lead(xp: Any, z: Any) -> Any:
    return top(xp, z) - top(xp, z - 1e4 * winner(xp, z))


def with_gradient_of(xp: Any, z: Any, other: Any) -> Any:
    return stop(xp, z) + (other - stop(xp, other))


def decoy_scores(xp: Any, z: Any, d: Any) -> Any:
    """The decoy's scores, with the true winner lifted as far above the rest as it was below."""
    return d + winner(xp, z) * (2 * (top(xp, d) - d) + 1e-3)


def sawtooth(xp: Any, z: Any, d: Any) -> Any:
    """Within each tooth, the margin shrinks away from the boundary (Chen et al. 2022)."""
    margin = lead(xp, z)
    return z + winner(xp, z) * (xp.floor(2 * margin) + 0.6 - 2 * margin)


def some_rows(xp: Any, z: Any, d: Any) -> Any:
    """Only the rows of the first class are misled."""
    return xp.where(z[:, :1] >= top(xp, z), decoy_scores(xp, z, d), z)


MISLEADING: dict[str, Wrapper] = {
    "zero gradient": lambda xp, z, d: with_gradient_of(xp, z, 0 * z),
    "reversed gradient": lambda xp, z, d: with_gradient_of(xp, z, -z),
    "decoy gradient": with_gradient_of,
    "decoy gradient near the boundary": lambda xp, z, d: with_gradient_of(
        xp, z, xp.where(lead(xp, z) < 0.2, -d, z)
    ),
    "rippled scores": lambda xp, z, d: z * xp.exp(0.05 * xp.sin(400 * (d - z)[:, :1])),
    "tilted temperature": lambda xp, z, d: z * xp.exp(2 * xp.tanh(2 * (d - z)[:, :1])),
    "saturated scores": lambda xp, z, d: xp.tanh(200 * (z - top(xp, z))),
    "margin that grows inwards": lambda xp, z, d: (
        z + winner(xp, z) * (1 + 4 * xp.exp(-lead(xp, z) / 2) - lead(xp, z))
    ),
    "sawtooth margin": sawtooth,
    "decoy scores": decoy_scores,
    "decoy scores for one class": some_rows,
    "lifted decoy": lambda xp, z, d: xp.tanh(d / 4) + 3 * winner(xp, z),
    "stepped scores": lambda xp, z, d: xp.floor(z) + winner(xp, z) + 0.1 * xp.tanh(d / 4),
    "runner-up alone": lambda xp, z, d: xp.where(
        z >= top(xp, z - 1e4 * winner(xp, z)), z, top(xp, z) - lead(xp, z) - 5 + xp.tanh(d)
    ),
}

SOUND: dict[str, Wrapper] = {
    "plain": lambda xp, z, d: z,
    "confident": lambda xp, z, d: 100 * z,
    "diffident": lambda xp, z, d: z / 100,
    "shifted": lambda xp, z, d: z + 3 * xp.sin(d[:, :1]),
    "log probabilities": lambda xp, z, d: z - xp.log(xp.exp(z).sum(1))[:, None],
    "compressed": lambda xp, z, d: xp.arcsinh(z),
    "kinked": lambda xp, z, d: z + 0.5 * abs(z),
    "capped": lambda xp, z, d: 8 * xp.tanh(z / 8),
}
