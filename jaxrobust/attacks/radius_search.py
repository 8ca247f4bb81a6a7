"""A search over the radius, which makes a minimum-norm attack of any fixed-radius one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from jaxrobust.arrays import AnyArray, cast_floats, count, where_rows
from jaxrobust.attacks.base import Attack, Probe
from jaxrobust.errors import InputError
from jaxrobust.objectives.losses import Loss
from jaxrobust.threats.base import Point, Scalar, Threat
from jaxrobust.threats.l0 import L0

_LEAN = 0.75
"""Where the next radius lies between the two ends. A success is cheap, so it leans that way."""
_CLOSED, _REOPENED = 0.998, 0.94
"""A failure proves nothing, so once the ends meet, the lower is moved down again."""


class RadiusState(NamedTuple):
    """The search's progress.

    Attributes:
        x: The point to score.
        inner: The state of the current run.
        scored: How many points that run has scored.
        radius: Its radius.
        low: The largest radius at which a run failed.
        high: The distance of the nearest success.
        key: Gives the next run's key.
    """

    x: Point
    inner: Any
    scored: Int[Array, ""]
    radius: Scalar
    low: Scalar
    high: Scalar
    key: PRNGKeyArray


class RadiusSearch(Attack):
    """Find the nearest success by running a fixed-radius attack at one radius after another.

    Update: the first run is at the threat's eps. Each later one is at `low + 0.75 * (high - low)`,
    where `low` is the largest radius that failed and `high` the distance of the nearest success.

    Cost: `runs` whole runs of `attack`. A run ends at its first success, so more radii than that
    are tried.

    Paper: none. It is a bisection.

    Args:
        attack: Any fixed-radius attack, such as `PGD(30)` or `Square(500)`.
        runs: The budget, in whole runs.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model, x = jrb.from_function(lambda x: x), [[0.5, 0.25]]  # The logits are the input.
        >>> attack, threat = jrb.RadiusSearch(jrb.PGD(10), 20), jrb.L2(1.0)
        >>> result = jrb.run(attack, model, threat, x, [0], key=jax.random.key(0))
        >>> round(float(result.distance[0]), 2)
        0.18
    """

    attack: Attack
    runs: AnyArray

    minimises = True

    def __init__(self, attack: Attack, runs: ArrayLike = 12) -> None:
        if not isinstance(attack, Attack) or attack.minimises:
            raise InputError(f"attack must have a fixed radius, as jrb.PGD() has: got {attack!r}.")
        self.attack, self.runs = attack, count(runs, "runs")

    @property
    def steps(self) -> AnyArray:
        """The points of all runs, but the first."""
        return self.runs * (self.attack.steps + 1) - 1

    @property
    def restarts(self) -> AnyArray:
        """The attack's own. Each is a search of its own."""
        return self.attack.restarts

    @property
    def loss(self) -> Loss | None:
        """The attack's own."""
        return self.attack.loss

    @property
    def default_loss(self) -> Loss:
        """The attack's own."""
        return self.attack.default_loss

    @property
    def rivals(self) -> int:
        """The attack's own."""
        return self.attack.rivals

    @property
    def uses_gradient(self) -> bool:
        """Whether the attack does."""
        return self.attack.uses_gradient

    @property
    def gradient_draws(self) -> AnyArray | int:
        """The attack's own."""
        return self.attack.gradient_draws

    def check(self, threat: Threat, shape: tuple[int, ...]) -> None:
        """Refuse what the attack refuses."""
        self.attack.check(threat, shape)

    def leaves_ball(self, threat: Threat) -> bool:
        """Whether the attack does."""
        return self.attack.leaves_ball(threat)

    def temperature(self, state: RadiusState, index: Array) -> AnyArray | None:
        """That of the current run."""
        return self.attack.temperature(state.inner, state.scored)

    def init(self, threat: Threat, origin: Point, key: PRNGKeyArray) -> RadiusState:
        """Begin a run at the cap."""
        zero = jnp.zeros((), origin.dtype)
        return self._run(threat, origin, threat.diameter(origin), zero, zero + jnp.inf, key)

    def start_from(self, state: RadiusState, x: Point) -> RadiusState:
        """Score `x` first. If it is a success, the search goes on below its distance."""
        return state._replace(x=x, inner=self.attack.start_from(state.inner, x))

    def step(self, state: RadiusState, probe: Probe, threat: Threat, origin: Point) -> RadiusState:
        """Step the run, or if it has ended, move an end of the bracket and begin the next."""
        within = threat.no_wider_than(state.radius)
        inner = self.attack.step(state.inner, probe._replace(index=state.scored), within, origin)
        distance = threat.norm(state.x - origin)
        high = jnp.where(probe.success, jnp.minimum(state.high, distance), state.high)
        won, spent = (
            probe.success & (high <= 1.001 * state.radius),
            state.scored >= self.attack.steps,
        )
        low = jnp.where(spent & ~won, state.radius, state.low)
        low = jnp.where(low > _CLOSED * high, _REOPENED * high, low)
        radius = jnp.minimum(low + _LEAN * (high - low), threat.diameter(origin))
        if isinstance(threat, L0):
            radius = jnp.floor(radius)
        going_on = state._replace(x=inner.x, inner=inner, scored=state.scored + 1, high=high)
        begun = self._run(threat, origin, radius, low, high, state.key)
        return where_rows(won | spent, *cast_floats((begun, going_on), origin.dtype))

    def _run(
        self, threat: Threat, origin: Point, radius: Scalar, low: Scalar, high: Scalar, key: Array
    ) -> RadiusState:
        key, own = jax.random.split(key)
        inner = self.attack.init(threat.no_wider_than(radius), origin, own)
        return RadiusState(inner.x, inner, jnp.zeros((), jnp.int32), radius, low, high, key)
