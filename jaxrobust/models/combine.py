"""Models made of other models."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.arrays import widen
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model

_SMALLEST_SCALE = 0.9
_SHORTEST_SIDE = 8


def ensemble(models: Sequence[Model]) -> Model:
    """The mean of the models' logits (Dong et al. 2018, arXiv 1710.06081)."""
    return _joined(_mean, tuple(models))


def _joined(fn: Callable[..., Array], parts: tuple[Model, ...]) -> Model:
    stochastic, on_host = (any(getattr(m, a) for m in parts) for a in ("stochastic", "on_host"))
    return Model(fn, parts, stochastic=stochastic, on_host=on_host, wraps=True)


def _mean(models: Sequence[Model], x: Array, key: PRNGKeyArray | None = None) -> Array:
    keys = [None] * len(models) if key is None else jax.random.split(key, len(models))
    outputs = [widen(model(x, part)) for model, part in zip(models, keys, strict=True)]
    if len(shapes := {output.shape[1:] for output in outputs}) > 1:
        raise InputError(f"The surrogates give outputs of different shapes: {sorted(shapes)}.")
    return jnp.mean(jnp.stack(outputs), axis=0)


def with_frozen_draw(model: Model, key: PRNGKeyArray) -> Model:
    """A stochastic model that makes the same draw for every row, every time."""
    return model.wrapped(_frozen, key, stochastic=False)


def _frozen(params: tuple[Model, PRNGKeyArray], x: Array) -> Array:
    model, key = params
    return model.predict_rows(x, jnp.broadcast_to(key, len(x)))


def with_one_key(model: Model, key: PRNGKeyArray) -> Model:
    """A stochastic model that takes whole batches, always with the same key."""
    return model.wrapped(_keyed, key, stochastic=False)


def _keyed(params: tuple[Model, PRNGKeyArray], x: Array) -> Array:
    return params[0](x, params[1])


def with_alarm(model: Model, detector: Model) -> Model:
    """The model's logits, with the detector's score as one more column."""
    return _joined(_beside, (model, detector))


def parts_of(model: Model) -> tuple[Model, ...]:
    """The classifier and the detector that `with_alarm` joined, or else the model alone."""
    if model.function.value is not _beside:
        return (model,)
    return tuple(part.given(model.context) for part in model.parts())


def _beside(parts: tuple[Model, Model], x: Array, key: PRNGKeyArray | None = None) -> Array:
    logits, score = (widen(part(x, key)) for part in parts)
    if score.shape == (len(x), 2):
        score = score[:, 1] - score[:, 0]
    if score.size != len(x) or logits.ndim != 2:
        raise InputError(
            f"A detector must give one score a row, beside a classifier's logits: got shapes "
            f"{score.shape} and {logits.shape}."
        )
    return jnp.concatenate([logits, score.reshape(-1, 1)], axis=1)


def with_input_diversity(model: Model, features: tuple[int, ...], chance: float) -> Model | None:
    """The model behind a random shrink and pad, or `None` if that does not apply to the inputs."""
    space = tuple(axis + 1 for axis, size in enumerate(features) if size >= _SHORTEST_SIDE)
    if len(space) != 2 or not chance:
        return None
    return model.wrapped(_diverse, space, np.float32(chance), stochastic=True)


def _diverse(params: tuple[Model, tuple[int, int], Array], x: Array, key: PRNGKeyArray) -> Array:
    model, space, chance = params
    own, inner = jax.random.split(key)
    draws = jax.random.uniform(own, (4,))
    scale = _SMALLEST_SCALE + (1 - _SMALLEST_SCALE) * draws[1]
    shift = draws[2:] * (1 - scale) * jnp.array([x.shape[axis] for axis in space])
    moved = jax.image.scale_and_translate(x, x.shape, space, jnp.full(2, scale), shift, "linear")
    return model(jnp.where(draws[0] < chance, moved.astype(x.dtype), x), inner)
