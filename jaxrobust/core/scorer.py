"""What an attack is told about its points: the loss, its gradient, and whether the goal is met."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrobust.arrays import per_row, widen
from jaxrobust.core.kernel import Answer, Kernel, Query
from jaxrobust.objectives.objective import Objective
from jaxrobust.objectives.rule import Decision
from jaxrobust.program.compat import under_transformation
from jaxrobust.runtime.loops import Count, count_turns
from jaxrobust.runtime.placement import Placement
from jaxrobust.runtime.rows import Passes, no_passes


class Tile(NamedTuple):
    """What the pool asks about.

    Attributes:
        query: A point for each slot. Its keys are those of each slot's restart.
        step: How many points that restart has tried.
        stop_margin: By how much a class must win for a success to be clear.
    """

    query: Query
    step: Int[Array, " slots"]
    stop_margin: Float[Array, " slots"]


class Scores(NamedTuple):
    """What the pool is told.

    Attributes:
        loss: The loss, or -inf if it was NaN.
        gradient: Its gradient, made finite. Zero-sized for an attack that takes none.
        failure: The share of the draws that met the goal.
        decision: That of most draws. A stochastic model's has no margin.
        zero: Whether the gradient was zero.
        non_finite: Whether the loss or the gradient was NaN or infinite.
        harm: The goal's metric if it has one, signed so that higher is worse.
    """

    loss: Float[Array, " slots"]
    gradient: Float[Array, "slots *features"]
    failure: Float[Array, " slots"]
    decision: Decision
    zero: Bool[Array, " slots"]
    non_finite: Bool[Array, " slots"]
    harm: Float[Array, " slots"] | None


class _Draw(NamedTuple):
    """The readings of one draw, or their sum. The decision is in floats."""

    loss: Array
    gradient: Array
    decision: Decision
    harm: Array | None


class _Reader(eqx.Module):
    """Reads the kernels' answers. It holds no model."""

    objective: Objective
    stochastic: bool = eqx.field(static=True)
    guide_gives_loss: bool = eqx.field(static=True)


class Scorer(eqx.Module):
    """Scores tiles with one kernel or two.

    Attributes:
        guide: Gives the gradient, or for an attack that takes none, just the outputs.
        referee: If the guide is another model than the one attacked, that one's forward kernel.
        objective: The goal and the loss.
        draws: How many draws each gradient is averaged over (EOT), or `None` for one.
        guide_gives_loss: Whether the loss is the guide's. The referee says if the goal is met.
    """

    guide: Kernel
    referee: Kernel | None
    objective: Objective
    draws: Count | None = None
    guide_gives_loss: bool = eqx.field(static=True, default=False)

    @property
    def kernels(self) -> list[Kernel]:
        """The guide, and then any referee."""
        return [self.guide] if self.referee is None else [self.guide, self.referee]

    @property
    def stochastic(self) -> bool:
        """Whether the model that is attacked is random."""
        return self.kernels[-1].model.stochastic

    @property
    def passes(self) -> Passes:
        """What a point costs."""
        each_draw = sum((kernel.passes for kernel in self.kernels), no_passes())
        return each_draw if self.draws is None else each_draw * self.draws

    def prepared(
        self, placement: Placement, example: Callable[[], Tile]
    ) -> Callable[[Tile], Scores]:
        """The scoring function. Under a trace, call this outside the loop."""
        kernels: list[Callable[[Query], Answer]]
        if under_transformation():
            kernels = [kernel.inlined(placement, example().query) for kernel in self.kernels]
        else:
            kernels = [functools.partial(kernel, placement) for kernel in self.kernels]
        reader = _Reader(self.objective, self.stochastic, self.guide_gives_loss)
        needs_keys = any(kernel.model.stochastic for kernel in self.kernels)

        def answers(tile: Tile, draw: Count) -> list[Answer]:
            query = tile.query
            if needs_keys:
                query = query._replace(keys=placement.compute(_keys, query.keys, tile.step, draw))
            return [kernel(query) for kernel in kernels]

        def score(tile: Tile) -> Scores:
            if self.draws is None:
                found = answers(tile, np.int32(0))
                return placement.launch(_scores_of_one, reader, (tile, found), hot=True)

            def add(draw: Count, total: _Draw) -> _Draw:
                return placement.launch(_add, reader, (tile, answers(tile, draw), total), hot=True)

            total, _ = count_turns(add, placement.compute(_nothing, reader, tile), self.draws)
            return placement.launch(_scores_of_mean, self.draws, total, hot=True)

        return score


def _keys(keys: PRNGKeyArray, step: Array, draw: Array) -> PRNGKeyArray:
    def one(key: PRNGKeyArray, step: Array) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.fold_in(key, step), draw)

    return jax.vmap(one)(keys, step)


def _read(reader: _Reader, tile: Tile, answers: list[Answer]) -> _Draw:
    objective = reader.objective
    aim = tile.query.aim
    assert aim is not None
    outputs = answers[-1].outputs
    loss = objective.losses(answers[0].outputs if reader.guide_gives_loss else outputs, aim)
    decision = objective.goal.decide(outputs, aim, tile.stop_margin)
    if reader.stochastic:
        decision = decision._replace(clear=decision.met)
    gradient = answers[0].gradient
    if gradient is None:
        gradient = jnp.zeros((len(loss), 0), loss.dtype)
    return _Draw(loss, gradient, decision, objective.harm(outputs, aim))


def _nothing(reader: _Reader, tile: Tile) -> _Draw:
    gradient = jnp.zeros_like(widen(tile.query.points))
    zero = jnp.zeros(len(gradient), gradient.dtype)
    harm = zero if reader.objective.goal.has_metric else None
    return _Draw(zero, gradient, Decision(zero, zero, zero), harm)


def _add(placement: Placement, reader: _Reader, batch: tuple[Tile, list[Answer], _Draw]) -> _Draw:
    tile, answers, total = batch
    return jax.tree.map(lambda a, b: a + b.astype(a.dtype), total, _read(reader, tile, answers))


def _scores_of_one(
    placement: Placement, reader: _Reader, batch: tuple[Tile, list[Answer]]
) -> Scores:
    return _cleaned(placement, _read(reader, *batch))


def _scores_of_mean(placement: Placement, draws: Array, total: _Draw) -> Scores:
    return _cleaned(placement, jax.tree.map(lambda leaf: leaf / draws.astype(leaf.dtype), total))


def _cleaned(placement: Placement, draw: _Draw) -> Scores:
    """Make the loss and gradient safe to step with, and note what was wrong with them."""
    loss, gradient, decision, harm = draw
    # Read as integers, magnitudes keep their order, with infinity and NaN on top. XLA reduces
    # integers in one fused pass, where it hands floats to a library with a high fixed cost.
    integers = jnp.dtype(f"int{8 * gradient.dtype.itemsize}")
    bits = lax.bitcast_convert_type(jnp.abs(gradient), integers).reshape(len(loss), -1)
    size = jnp.max(bits, axis=1, initial=0)
    broken = size >= np.array(np.inf, gradient.dtype).view(integers)
    if gradient.size and placement.on_cpu:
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
