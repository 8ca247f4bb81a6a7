"""The model's side of one step: losses, gradients and the goal, for a tile of points."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrobust.arrays import per_row, widen
from jaxrobust.attacks.base import Attack
from jaxrobust.core.problem import Rows, Task
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import row_losses
from jaxrobust.objectives.rule import Decision
from jaxrobust.program.compat import explained_differentiation
from jaxrobust.runtime.tiles import Backend
from jaxrobust.threats.base import Threat
from jaxrobust.transforms.checkpointing import checkpointed
from jaxrobust.transforms.fast import fast_on_cpu
from jaxrobust.transforms.smoothing import smoothed


class Tile(NamedTuple):
    """A point for each slot: its row, its place in its restart, and that restart's key."""

    points: Float[Array, "slots *features"]
    rows: Rows
    tie_margin: Float[Array, " slots"]
    step: Int[Array, " slots"]
    keys: PRNGKeyArray
    temperature: Any = None


class Scores(NamedTuple):
    """The model's answer for each slot. `failure` is the share of the draws that met the goal.

    `decision` is that of most draws. A stochastic model's has no margin.
    """

    loss: Float[Array, " slots"]
    gradient: Float[Array, "slots *features"]
    failure: Float[Array, " slots"]
    decision: Decision
    zero: Bool[Array, " slots"]
    non_finite: Bool[Array, " slots"]
    harm: Float[Array, " slots"] | None


class _Answer(NamedTuple):
    loss: Array
    decision: Decision
    harm: Array | None


def submitted(
    attack: Attack, threat: Threat, points: Array, clean: Array, limits: Any = None
) -> Array:
    """An attack's points as the model gets them: valid rows, in the input's dtype."""
    return threat.map(functools.partial(_submitted, attack), limits or {}, points, clean)


def _submitted(attack: Attack, threat: Threat, point: Array, clean: Array) -> Array:
    if attack.minimises and threat.is_discrete:
        return threat.no_wider_than(threat.norm(point - widen(clean))).realise(point, clean)
    realised = threat.realise(point, clean)
    if not (attack.leaves_ball(threat) and threat.is_discrete):
        return realised
    beyond = threat.with_eps(np.inf).realise(point, clean)
    return jnp.where(threat.relaxed().contains(point, widen(clean)), realised, beyond)


def passes_per_point(task: Task, attack: Attack) -> tuple[Any, Any]:
    """The forward and backward passes that scoring one point takes."""
    if not attack.uses_gradient:
        return 1, 0
    models = [task.model] if task.search_model is None else [task.model, task.search_model]
    draws = attack.gradient_draws if any(model.stochastic for model in models) else 1
    nearby = models[-1].nearby_points
    return (len(models) + nearby) * draws, max(nearby, 1) * draws


def make_scorer(
    backend: Backend, task: Task, attack: Attack, example: Tile
) -> Callable[[Tile], Scores]:
    """Build the scoring function for tiles shaped like `example`. Call this outside the loop."""
    takes_gradient = attack.uses_gradient
    guide = task.search_model if takes_gradient and task.search_model is not None else task.model

    def score(model: Model, tile: Tile, points: Array, draw: Array) -> tuple[Array, _Answer]:
        def fresh(key: PRNGKeyArray, index: Array) -> PRNGKeyArray:
            return jax.random.fold_in(jax.random.fold_in(key, index), draw)

        keys = jax.vmap(fresh)(tile.keys, tile.step) if model.stochastic else None
        temperature = tile.temperature if model is guide else None
        goal, aim = task.goal, tile.rows.aim
        outputs = widen(_predict(model.given(tile.rows.context), points, keys, temperature))
        loss = row_losses(goal, task.loss, outputs, aim)
        harm = goal.harm(outputs, aim).astype(loss.dtype) if goal.has_metric else None
        decision = goal.decide(outputs, aim, tile.tie_margin)
        if task.model.stochastic:
            decision = decision._replace(clear=decision.met)
        return loss, _Answer(loss, decision, harm)

    def one_draw(tile: Tile, draw: Array) -> tuple[_Answer, Array]:
        if not takes_gradient:
            loss, answer = score(task.model, tile, tile.points, draw)
            return answer, jnp.zeros((len(loss), 0), loss.dtype)
        with explained_differentiation():
            scored = functools.partial(score, guide, tile, draw=draw)
            lean = scored if guide.on_host else checkpointed(scored)
            loss, pull, answer = jax.vjp(lean, tile.points, has_aux=True)
            gradient = widen(pull(jnp.ones_like(loss))[0])
        if guide is not task.model:
            real, answer = score(task.model, tile, tile.points, draw)
            answer = answer._replace(loss=loss if task.search_model_scores else real)
        return answer, gradient

    first = jnp.zeros((), jnp.int32)
    if backend.on_cpu and backend.fast_gradient:
        one_draw = fast_on_cpu(one_draw, example, first)

    def scorer(tile: Tile) -> Scores:
        if takes_gradient and (guide.stochastic or task.model.stochastic):
            draws = jnp.asarray(attack.gradient_draws)
            return _cleaned(backend, *_averaged(one_draw, tile, draws, task.goal.has_metric))
        return _cleaned(backend, *one_draw(tile, first))

    return scorer


def _predict(model: Model, points: Array, keys: Array | None, temperature: Array | None) -> Array:
    if temperature is None or model.on_host:
        return model.predict_rows(points, keys)

    def one(point: Array, context: Any, key: Array | None, temperature: Array) -> Array:
        return smoothed(lambda x: model.given_row(context)(x, key), temperature)(point[None])[0]

    return jax.vmap(one)(points, model.context, keys, temperature)


def _averaged(
    one_draw: Callable[[Tile, Array], tuple[_Answer, Array]],
    tile: Tile,
    draws: Array,
    has_metric: bool,
) -> tuple[_Answer, Array]:
    """EOT. The tile is already a full batch, so draws are taken in turn, in constant memory."""

    def add(draw: Array, sums: tuple[_Answer, Array]) -> tuple[_Answer, Array]:
        return jax.tree.map(lambda s, v: s + v.astype(s.dtype), sums, one_draw(tile, draw))

    gradient = jnp.zeros_like(widen(tile.points))
    zero = jnp.zeros(len(gradient), gradient.dtype)
    nothing = _Answer(zero, Decision(zero, zero, zero), zero if has_metric else None), gradient
    sums = lax.fori_loop(jnp.zeros_like(draws), draws, add, nothing)
    return jax.tree.map(lambda total: total / draws.astype(total.dtype), sums)


def _cleaned(backend: Backend, answer: _Answer, gradient: Array) -> Scores:
    """Make the loss and gradient safe to step with, and note what was wrong with them."""
    loss, decision, harm = answer
    # Read as integers, magnitudes keep their order, with infinity and NaN on top. XLA reduces
    # integers in one fused pass, where it hands floats to a library with a high fixed cost.
    integers = jnp.dtype(f"int{8 * gradient.dtype.itemsize}")
    bits = lax.bitcast_convert_type(jnp.abs(gradient), integers).reshape(len(loss), -1)
    size = jnp.max(bits, axis=1, initial=0)
    broken = size >= np.array(np.inf, gradient.dtype).view(integers)
    if gradient.size and backend.on_cpu:
        gradient = lax.cond(jnp.any(broken), _finite, lambda g: g, gradient)
    elif gradient.size:  # On a GPU, a branch would wait for the host.
        gradient = _finite(gradient)
    return Scores(
        loss=jnp.where(jnp.isnan(loss), -jnp.inf, loss),
        gradient=gradient,
        failure=decision.met.astype(jnp.float32),
        decision=jax.tree.map(lambda share: share > 0.5, decision),
        zero=(size == 0) & (gradient.size > 0),
        non_finite=broken | ~jnp.isfinite(loss),
        harm=None if harm is None else jnp.where(jnp.isnan(harm), -jnp.inf, harm),
    )


def _finite(gradient: Array) -> Array:
    """NaN becomes zero. An infinity keeps its sign, at the size of the row's largest entry."""
    finite = jnp.where(jnp.isfinite(gradient), gradient, 0)
    largest = jnp.max(jnp.abs(finite).reshape(len(finite), -1), axis=1)
    largest = per_row(jnp.where(largest > 0, largest, 1), gradient)
    return jnp.where(jnp.isinf(gradient), jnp.sign(gradient) * largest, finite)
