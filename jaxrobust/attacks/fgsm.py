"""The fast gradient sign method (Goodfellow et al. 2015, arXiv 1412.6572)."""

from typing import ClassVar, NamedTuple

import equinox as eqx
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.arrays import AnyArray, count
from jaxrobust.attacks.base import GradientAttack, Probe
from jaxrobust.objectives.losses import Loss, read_loss
from jaxrobust.threats.base import Point, Threat


class FGSMState(NamedTuple):
    """The point to score."""

    x: Point


class FGSM(GradientAttack):
    """One step of length eps from the clean input. A baseline, far too weak for a robustness claim.

    Update: `x = project(x + eps * steepest(gradient))`, once. Under Linf, `steepest` is the sign.

    Cost: 2 gradients, since the point that it reaches is scored like any other.

    Paper: Goodfellow et al. 2015, arXiv 1412.6572.

    Args:
        loss: A per-example loss. The default is the goal's own, or else cross-entropy.
        eot_samples: The draws that the gradient is averaged over, if the model is stochastic.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model, x = jrb.from_function(lambda x: x), [[0.5, 0.25]]  # The logits are the input.
        >>> attack, threat = jrb.FGSM(), jrb.Linf(0.2)
        >>> result = jrb.run(attack, model, threat, x, [0], key=jax.random.key(0))
        >>> result.success.tolist()
        [True]
    """

    eot_samples: AnyArray
    loss: Loss | None = eqx.field(static=True)

    steps: ClassVar[AnyArray] = count(1, "steps")
    restarts: ClassVar[AnyArray] = count(1, "restarts")
    smoothing: ClassVar[None] = None

    def __init__(self, *, loss: Loss | str | None = None, eot_samples: ArrayLike = 1) -> None:
        self.loss = read_loss(loss)
        self.eot_samples = count(eot_samples, "eot_samples")

    def init(self, threat: Threat, origin: Point, key: PRNGKeyArray) -> FGSMState:
        """Start at the clean input."""
        return FGSMState(origin)

    def step(self, state: FGSMState, probe: Probe, threat: Threat, origin: Point) -> FGSMState:
        """Take the one step."""
        move = threat.radius(origin) * threat.steepest(probe.gradient)
        return FGSMState(threat.project(origin + move, origin))
