"""Projected gradient descent (Madry et al. 2018, arXiv 1706.06083)."""

import warnings
from typing import Any, Literal, NamedTuple, get_args

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.arrays import AnyArray, count, is_traced, setting
from jaxrobust.attacks.base import GradientAttack, Probe, cosine
from jaxrobust.errors import InputError
from jaxrobust.objectives.losses import Loss, read_loss
from jaxrobust.threats.base import Point, Threat

Start = Literal["uniform", "boundary", "clean"]
_STARTS = get_args(Start)


class PGDState(NamedTuple):
    """The point to score, and the state of the optimiser or the momentum, if there is one."""

    x: Point
    memory: optax.OptState


class PGD(GradientAttack):
    """Step up the gradient, project back on the threat, and repeat.

    Update: `x = project(x + step_size * eps * steepest(gradient))`, from a random start. `steepest`
    is the sign under Linf, and the gradient at length one under L2.

    Cost: `steps + 1` gradients for each restart.

    Paper: Madry et al. 2018, arXiv 1706.06083.

    Args:
        steps: The steps in each restart.
        restarts: Independent searches for each example. The worst case is kept.
        step_size: The step, **as a fraction of eps**. By default it starts at 1 and decays to 0,
            which needs no tuning. A size that you give stays constant, unless you give `decay`.
        decay: The share of the step size that is lost by the end, along a cosine.
        start: `"uniform"` within the ball, on its `"boundary"`, or the `"clean"` input.
        start_radius: The radius of a random start, as a fraction of eps.
        momentum: The share of the last direction that is kept in each step.
        smoothing: Soften the derivatives of ReLU, max, clip and max-pool, from this temperature
            down to zero. About 0.1 suits most networks. The forward pass stays exact, and a model
            that runs outside JAX is attacked as it is.
        schedule: An optax schedule, whose value multiplies the step.
        optimiser: An optax optimiser to use in place of steepest steps, such as `optax.adam(0.1)`.
            Its updates are in units of eps. The default step is then a constant 1.
        loss: A per-example loss. The default is the goal's own, or else cross-entropy.
        eot_samples: The draws that each gradient is averaged over, if the model is stochastic.
        history: Keep the loss of every point, in `AttackResult.history`. Its shape depends on
            `steps` and `restarts`, so other values then compile again.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model, x = jrb.from_function(lambda x: x), [[0.5, 0.25]]  # The logits are the input.
        >>> attack, threat = jrb.PGD(steps=10, step_size=0.25), jrb.Linf(0.2)
        >>> result = jrb.run(attack, model, threat, x, [0], key=jax.random.key(0))
        >>> result.success.tolist()
        [True]
    """

    steps: AnyArray
    restarts: AnyArray
    step_size: AnyArray
    decay: AnyArray
    start: AnyArray
    start_radius: AnyArray
    momentum: AnyArray | None
    smoothing: AnyArray | None
    eot_samples: AnyArray
    _given: AnyArray  # Whether step_size and decay were. As a leaf, it compiles nothing again.
    schedule: optax.Schedule | None = eqx.field(static=True)
    optimiser: optax.GradientTransformation | None = eqx.field(static=True)
    loss: Loss | None = eqx.field(static=True)
    history: tuple[int, int] | None = eqx.field(static=True)

    def __init__(
        self,
        steps: ArrayLike = 40,
        restarts: ArrayLike = 1,
        *,
        step_size: ArrayLike | None = None,
        decay: ArrayLike | None = None,
        start: Start = "uniform",
        start_radius: ArrayLike = 1.0,
        momentum: ArrayLike | None = None,
        smoothing: ArrayLike | None = None,
        schedule: optax.Schedule | None = None,
        optimiser: optax.GradientTransformation | None = None,
        loss: Loss | str | None = None,
        eot_samples: ArrayLike = 1,
        history: bool = False,
    ) -> None:
        if start not in _STARTS:
            raise InputError(f"start must be one of {_STARTS}: got {start!r}.")
        if optimiser is not None and not isinstance(optimiser, optax.GradientTransformation):
            raise InputError(f"optimiser must be built, as in optax.adam(0.1): got {optimiser!r}.")
        if schedule is not None and not callable(schedule):
            raise InputError(f"schedule must be a function of the step number: got {schedule!r}.")
        if optimiser is not None and momentum is not None:
            raise InputError("Give momentum to the optimiser, as in optax.sgd(0.1, momentum=0.9).")
        self._given = np.array([step_size is not None, decay is not None])
        if decay is None:
            decay = step_size is None and schedule is None and optimiser is None
        self.steps, self.restarts = count(steps, "steps", low=0), count(restarts, "restarts")
        self.step_size = setting(1.0 if step_size is None else step_size, "step_size")
        self.decay = setting(decay, "decay", high=1)
        self.start = count(_STARTS.index(start), "start", low=0)
        self.start_radius = setting(start_radius, "start_radius", high=1)
        self.momentum = None if momentum is None else setting(momentum, "momentum", high=1)
        self.smoothing = None if smoothing is None else setting(smoothing, "smoothing")
        self.eot_samples = count(eot_samples, "eot_samples")
        self.schedule, self.optimiser, self.loss = schedule, optimiser, read_loss(loss)
        self.history = (int(self.restarts), int(self.steps) + 1) if history else None
        if schedule is None and optimiser is None:
            _warn_if_short(self.steps, self.step_size)

    def init(self, threat: Threat, origin: Point, key: PRNGKeyArray) -> PGDState:
        """Draw the start."""
        noise = threat.noise(key, origin, on_boundary=self.start == _STARTS.index("boundary"))
        reach = jnp.where(self.start == _STARTS.index("clean"), 0, self.start_radius)
        x = threat.project(
            origin + reach.astype(origin.dtype) * threat.radius(origin) * noise, origin
        )
        if self.optimiser is not None:
            return PGDState(x, self.optimiser.init(x - origin))
        return PGDState(x, None if self.momentum is None else jnp.zeros_like(x))

    def step(self, state: PGDState, probe: Probe, threat: Threat, origin: Point) -> PGDState:
        """Move, and project."""
        if self.optimiser is None:
            direction, memory = threat.steepest(probe.gradient), None
            if self.momentum is not None:
                kept = jnp.where(probe.index > 0, self.momentum, 0).astype(origin.dtype)
                direction = memory = kept * state.memory + (1 - kept) * direction
        else:  # optax minimises.
            descent = -threat.movable(probe.gradient)
            direction, memory = self.optimiser.update(descent, state.memory, state.x - origin)
        size = self.step_size * (1 - self.decay * (1 - cosine(probe.index, self.steps)))
        if self.schedule is not None:
            size *= self.schedule(probe.index)
        move = size.astype(origin.dtype) * threat.radius(origin) * direction
        return PGDState(threat.project(state.x + move, origin), memory)

    @property
    def history_shape(self) -> tuple[int, int] | None:
        """The (restarts, points) of the loss history, if one is kept."""
        return self.history

    def settings(self) -> dict[str, Any]:
        """The fields that are set, with the start by name."""
        settings = super().settings()
        if not is_traced(self.start):
            settings["start"] = _STARTS[int(self.start)]
        return settings | ({"history": True} if self.history else {})

    def _arguments(self) -> dict[str, Any]:
        step_size, decay = np.asarray(self._given)
        return super()._arguments() | {
            "step_size": self.step_size if step_size else None,
            "decay": self.decay if decay else None,
            "start": _STARTS[int(self.start)],
            "history": self.history is not None,
        }


def _warn_if_short(steps: AnyArray, step_size: AnyArray) -> None:
    if not is_traced((steps, step_size)) and 0 < steps * step_size < 0.5:
        warnings.warn(
            f"{steps} steps of size {step_size:g} cover only {steps * step_size:.2g} of eps. "
            "step_size is a fraction of eps: for a step of 2/255 at eps 8/255, pass 0.25.",
            stacklevel=4,
        )
