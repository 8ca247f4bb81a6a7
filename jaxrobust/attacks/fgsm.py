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
    """One step of length eps from the clean input, in the threat's steepest direction.

    It is a baseline, and far too weak to support a robustness claim. It scores two points.

    Args:
        loss: A per-example loss. The default is the goal's own, or else cross-entropy.
        eot_samples: The draws that the gradient is averaged over, if the model is stochastic.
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
