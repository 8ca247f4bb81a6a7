"""Per-example losses. Higher is better for the attacker, and none is reduced over the batch.

Each takes an optional `target`: a class for each row to steer towards, or -1 for none. Labels
that have the logits' shape are soft. The cross-entropy uses all of their probabilities, and the
margins, whose sign says which class wins, use their top class.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrobust.arrays import AnyArray, widen
from jaxrobust.errors import InputError

Logits = Float[Array, "rows classes"]
Labels = Int[AnyArray, " rows"]
Losses = Float[Array, " rows"]
Loss = Callable[..., Losses]

_OVERSHOOT = 2


def margin(logits: Logits, y: Labels, target: Labels | None = None) -> Losses:
    """The best other logit, or the target's, minus the true one. It never saturates.

    Examples:
        >>> margin(jnp.array([[3.0, 1.0, 2.0]]), jnp.array([0])).tolist()
        [-1.0]
    """
    others, true = _others_and_true(logits, y, target)
    return jnp.max(others, axis=-1) - true


def log_odds(logits: Logits, y: Labels, target: Labels | None = None) -> Losses:
    """The log of the odds against the true class, log((1 - p) / p).

    Cross-entropy is the softplus of this. The two gradients therefore point the same way, but this
    one does not underflow to zero on a confident model. With a target it is the targeted margin.
    """
    others, true = _others_and_true(logits, y, target)
    return jax.nn.logsumexp(others, axis=-1) - true


def cross_entropy(logits: Logits, y: Labels, target: Labels | None = None) -> Losses:
    """Minus the log probability of the true class, or plus that of the target.

    For soft labels it is the mean of that over their classes. Its gradient underflows in float32
    once the true logit leads by about 87.

    Examples:
        >>> round(float(cross_entropy(jnp.zeros((1, 2)), jnp.array([0]))[0]), 4)
        0.6931
    """
    if jnp.shape(y) == logits.shape:
        soft = _soft_cross_entropy(widen(logits), jnp.asarray(y))
        if target is None:
            return soft
        return jnp.where(target >= 0, -cross_entropy(logits, jnp.maximum(target, 0)), soft)
    if target is None:
        return jax.nn.softplus(log_odds(logits, y))
    aimed = target >= 0
    return jnp.where(aimed, -1, 1) * cross_entropy(logits, jnp.where(aimed, target, y))


def dlr(logits: Logits, y: Labels, target: Labels | None = None) -> Losses:
    """The difference of logits ratio: a margin that ignores the logits' shift and scale.

    With logits sorted z1 >= z2 >= ..., the margin is divided by z1 - z3, or with a target by
    z1 - (z3 + z4) / 2. From Croce and Hein 2020, arXiv 2003.01690.
    """
    needed = 3 if target is None else 4
    if logits.shape[-1] < needed:
        raise InputError(
            f"The {'' if target is None else 'targeted '}DLR loss needs {needed} classes, but the "
            f"model has {logits.shape[-1]}. Use loss=jrb.margin."
        )
    top = jax.lax.top_k(widen(logits), needed)[0]
    third = top[..., 2]
    if target is not None:
        third = jnp.where(target >= 0, (third + top[..., 3]) / 2, third)
    spread = top[..., 0] - third
    return margin(logits, y, target) / jnp.where(spread > 0, spread, 1)


def dlr_or_margin(logits: Logits, y: Labels, target: Labels | None = None) -> Losses:
    """DLR, or the margin where there are too few classes for it."""
    return (dlr if logits.shape[-1] >= 4 else margin)(logits, y, target)


def all_positive(margins: Float[Array, "rows margins"]) -> Losses:
    """A loss that is positive just where every margin is, and is there the least of them.

    Elsewhere each margin pulls in proportion to how far it trails a level. Were only the least to
    pull, each step would undo the one before. The level, which is held constant, is above zero by
    twice the least margin's shortfall, so that a search crosses the boundary and does not settle
    on it.
    """
    least = margins.min(1)
    behind = (least < 0) & jnp.isfinite(least)
    shortfall = jax.lax.stop_gradient(jnp.where(behind, -least, 1))
    gaps = jnp.maximum(_OVERSHOOT - margins / shortfall[:, None], 0)
    distance = jnp.linalg.norm(jnp.where(behind[:, None], gaps, 1), axis=1)
    return jnp.where(behind, -shortfall * distance / (1 + _OVERSHOOT), least)


BUILT_IN: dict[str, Loss] = {
    loss.__name__: loss for loss in (cross_entropy, log_odds, margin, dlr, dlr_or_margin)
}


def read_loss(loss: Any) -> Loss | None:
    """Accept a function, the name of a built-in loss, or `None` for the default."""
    if loss is None or callable(loss):
        return loss
    if isinstance(loss, str) and loss in BUILT_IN:
        return BUILT_IN[loss]
    raise InputError(
        f"loss must be a function of (outputs, y), or one of {list(BUILT_IN)}: got {loss!r}."
    )


def loss_name(loss: Loss) -> str:
    """What to call a loss in a report."""
    return getattr(loss, "__name__", type(loss).__name__)


def _soft_cross_entropy(logits: Logits, y: Float[Array, "rows classes"]) -> Losses:
    """Taken from the top logit, so a confident model's gradient is as exact as for a hard label."""
    top = logits.argmax(-1)
    is_top = _is_class(logits, top)
    gaps = jnp.sum(jnp.where(is_top, logits, 0), axis=-1, keepdims=True) - logits
    gaps = jnp.where(is_top | (jnp.isinf(gaps) & (y == 0)), 0, gaps)
    return jnp.sum(y * (gaps + cross_entropy(logits, top)[..., None]), axis=-1)


def _is_class(logits: Logits, label: Labels) -> Bool[Array, "rows classes"]:
    label = jnp.asarray(label)
    return jax.lax.broadcasted_iota(label.dtype, logits.shape, logits.ndim - 1) == label[..., None]


def _others_and_true(logits: Logits, y: Labels, target: Labels | None) -> tuple[Logits, Losses]:
    logits = widen(logits)
    is_true = _is_class(logits, jnp.argmax(y, -1) if jnp.shape(y) == logits.shape else y)
    is_other = ~is_true
    if target is not None:
        is_other = jnp.where(target[..., None] >= 0, _is_class(logits, target), is_other)
    return jnp.where(is_other, logits, -jnp.inf), jnp.sum(jnp.where(is_true, logits, 0), axis=-1)
