"""The loop of `perturb`: every row takes every step of an attack, and keeps its best point.

No row is ever retired, so unlike the pool it needs no queue, and the loss sees the whole batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrobust.arrays import cast_floats, is_traced, where_rows, widen
from jaxrobust.attacks.base import Attack, Probe
from jaxrobust.core.slots import next_state, submitted
from jaxrobust.threats.base import Threat
from jaxrobust.threats.per_row import Limits
from jaxrobust.transforms.eot import eot
from jaxrobust.transforms.fast import fast_on_cpu
from jaxrobust.transforms.smoothing import smoothed

Points = list[Float[Array, "rows *features"]]
"""A batch for each array that is attacked."""

BatchLoss = Callable[[Points, PRNGKeyArray], Float[Array, " rows"]]


class Part(NamedTuple):
    """One array that is attacked, with its threat as `Threat.split` gives it."""

    clean: Float[Array, "rows *features"]
    threat: Threat
    limits: Limits


class _Best(NamedTuple):
    points: Points
    loss: Float[Array, " rows"]


class Ascent(NamedTuple):
    """An attack on a loss.

    Attributes:
        attack: Steps in each part by itself.
        loss: Takes a batch for each part, and a key.
        parts: What is attacked.
        stochastic: Whether the loss uses its key.
    """

    attack: Attack
    loss: BatchLoss
    parts: list[Part]
    stochastic: bool

    def run(self, key: PRNGKeyArray, *, fast: bool = False) -> Points:
        """Each row's point of highest loss. `fast` rewrites the convolutions for a CPU."""
        clean = [part.clean for part in self.parts]
        score: Callable[..., Any] = self._score
        if fast:
            score = fast_on_cpu(score, clean, key, self._temperature(self._start(key), np.int32(0)))

        def restart(number: Any, best: _Best) -> _Best:
            return self._restart(score, jax.random.fold_in(key, number), best)

        lowest = jnp.full_like(widen(clean[0][(..., *[0] * (clean[0].ndim - 1))]), -jnp.inf)
        best = _Best(clean, lowest)
        restarts = self.attack.restarts
        if not is_traced(restarts) and restarts == 1:
            return restart(np.int32(0), best).points
        return lax.fori_loop(np.int32(0), restarts, restart, best).points

    def _restart(self, score: Callable[..., Any], key: PRNGKeyArray, best: _Best) -> _Best:
        attack = self.attack
        for_start, for_loss = jax.random.split(key)

        def step(index: Array, carry: tuple[list[Any], _Best]) -> tuple[list[Any], _Best]:
            states, best = carry
            points = self._ask(states)
            draw = jax.random.fold_in(for_loss, index)
            loss, gradients = score(points, draw, self._temperature(states, index))
            loss = jnp.where(jnp.isnan(loss), -jnp.inf, loss)
            return self._tell(states, index, loss, gradients), self._kept(best, points, loss, index)

        start = self._start(for_start), best
        states, best = lax.fori_loop(np.int32(0), attack.steps, step, start)
        # No step follows the last point, so it needs no gradient.
        points = self._ask(states)
        loss = self._expected(self.loss)(points, jax.random.fold_in(for_loss, attack.steps))
        return self._kept(best, points, loss, attack.steps)

    def _start(self, key: PRNGKeyArray) -> list[Any]:
        states = []
        for number, (clean, threat, limits) in enumerate(self.parts):
            keys = jax.random.split(jax.random.fold_in(key, number), len(clean))
            origin = widen(clean)
            state = threat.map(self.attack.init, limits, origin, sharded_like(keys, clean))
            states.append(sharded_like(cast_floats(state, origin.dtype), clean))
        return states

    def _ask(self, states: list[Any]) -> Points:
        return [
            submitted(self.attack, part.threat, state.x, part.clean, part.limits)
            for part, state in zip(self.parts, states, strict=True)
        ]

    def _temperature(self, states: list[Any], index: Any) -> Array | None:
        temperature = self.attack.temperature(states[0], index)
        return None if temperature is None else jnp.mean(temperature)

    def _score(
        self, points: Points, key: PRNGKeyArray, temperature: Array | None
    ) -> tuple[Array, Points]:
        """Each row's loss, and the gradients of their sum. Those are empty if none is needed."""
        if not self.attack.uses_gradient:
            loss = self.loss(points, key)
            return loss, [jnp.zeros_like(loss)[:, None][:, :0]] * len(points)

        def one_draw(points: Points, key: PRNGKeyArray) -> tuple[Array, Points]:
            def loss_at(points: Points) -> Array:
                return self.loss(points, key)

            softened = loss_at if temperature is None else smoothed(loss_at, temperature)
            loss, pull = jax.vjp(softened, points)
            (gradients,) = pull(jnp.ones_like(loss))
            return loss, [jnp.nan_to_num(widen(gradient)) for gradient in gradients]

        return self._expected(one_draw)(points, key)

    def _expected(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return eot(fn, self.attack.gradient_draws) if self.stochastic else fn

    def _tell(self, states: list[Any], index: Array, loss: Array, gradients: Points) -> list[Any]:
        indices = jnp.full_like(loss, index, jnp.int32)
        no_success = jnp.zeros_like(loss, bool)
        stepped = []
        for part, state, gradient in zip(self.parts, states, gradients, strict=True):
            origin = widen(part.clean)
            probe = Probe(indices, loss.astype(origin.dtype), gradient, no_success)
            after = next_state(self.attack, part.threat, state, probe, origin, part.limits)
            stepped.append(sharded_like(after, part.clean))
        return stepped

    def _kept(self, best: _Best, points: Points, loss: Array, index: Any) -> _Best:
        attack = self.attack
        # A later point wins a tie, so the search still moves where the loss has saturated.
        better = (loss >= best.loss) & (loss > -jnp.inf)
        if self.stochastic and attack.uses_gradient:
            # Among noisy losses, an early point would win by luck.
            better &= 4 * index >= 3 * attack.steps
        for (clean, threat, limits), batch in zip(self.parts, points, strict=True):
            if attack.leaves_ball(threat):
                better &= threat.map(type(threat).contains, limits, widen(batch), widen(clean))
        return where_rows(better, _Best(points, loss.astype(best.loss.dtype)), best)


def sharded_like(rows: Any, like: Array) -> Any:
    """Arrays with a row axis, cut along the Explicit mesh axes that `like`'s rows are."""
    sharding = jax.typeof(like).sharding
    if not any(sharding.spec[:1]):
        return rows
    return jax.reshard(rows, NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0])))
