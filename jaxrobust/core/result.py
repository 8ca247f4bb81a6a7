"""What an attack found for each example."""

import enum
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrobust.arrays import AnyArray, where_rows
from jaxrobust.core.judge import Judgement
from jaxrobust.objectives.rule import Aim, Rule


class Status(enum.IntEnum):
    """How one example's attack ended."""

    SURVIVED = 0
    SUCCESS = 1
    CLEAN_ERROR = 2
    ZERO_GRADIENT = 3
    NON_FINITE = 4
    UNVERIFIED = 5
    INVALID_INPUT = 6
    NO_START = 7
    CUT_SHORT = 8
    ALREADY_TARGET = 9

    @property
    def message(self) -> str:
        """What the status means, and what to do next."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.SURVIVED: "It survived this search, which is not a proof that it would survive another.",
    Status.SUCCESS: "The goal was met within the threat, and confirmed on the model as given.",
    Status.CLEAN_ERROR: "The model was already wrong on the clean input.",
    Status.ZERO_GRADIENT: (
        "It survived, but the gradient was zero at most steps, so little was searched. "
        "Try loss=jrb.margin, and jrb.bpda around any step that rounds or compares."
    ),
    Status.NON_FINITE: (
        "It survived, but the loss or the gradient was NaN or infinite on the way. "
        "Look for a sqrt, log or norm at zero."
    ),
    Status.UNVERIFIED: (
        "The search saw a success that did not hold when scored again. "
        "Check that the model is deterministic, and that rows do not affect each other."
    ),
    Status.INVALID_INPUT: (
        "The input is not finite or is outside the bounds, or its label or target is not valid. "
        "It was not attacked. Make the same call outside jit for the details."
    ),
    Status.NO_START: (
        "It survived, but the attack found no point at any distance that meets the goal, and so "
        "never began. Try a larger budget, or another attack."
    ),
    Status.CUT_SHORT: "It did not get its whole budget, and counts as unbroken.",
    Status.ALREADY_TARGET: (
        "Its label is its target, and the model gets it right. It was not attacked, and is neither "
        "a flip nor a survivor."
    ),
}


def first_that_applies(endings: Mapping[Status, Any], xp: Any) -> Any:
    """For each row, the first status whose flag is set, or else `SURVIVED`."""
    status = np.int32(Status.SURVIVED)
    for ending, applies in reversed(list(endings.items())):
        status = xp.where(applies, np.int32(ending), status)
    return status


class AttackResult(eqx.Module):
    """One entry for each example, in the order of `x`.

    Attributes:
        x_adv: The example found, or for a survivor the best point tried, in the dtype of `x`.
            NaN for a row that was not valid, which only a trace lets through.
        clean_correct: Whether the model was right on the clean input.
        success: Whether it was right when clean, and `x_adv` is verified to meet the goal.
        distance: The norm of `x_adv - x`.
        status: A `Status`.
        loss: The attack's objective at `x_adv`, on the model as given.
        points: How many points were scored. This and the next two count every restart of a
            survivor, and the winning restart of a row that was retired.
        zero_gradients: At how many of them the gradient was zero.
        non_finite: At how many the loss or the gradient was NaN or infinite.
        failure_probability: For a stochastic model, the share of fresh draws on which it is wrong
            at `x_adv`, or gives the target, with ties broken as by `argmax`. `clean_correct` means
            right on more than half, and `success` that a one-sided 95% bound puts the share that
            meets the goal over a half.
        history: If asked for, the loss at every point, and NaN where a row had been retired.
        closest: For an attack that starts outside the ball, the distance of the nearest point
            that met the goal, within the threat or not. Infinite if there was none.
        clean_accuracy: For a stochastic model, the share of draws on which it is right when clean.
        clean_prediction: For a classifier, the class that it gives the clean input. A stochastic
            model's is that of its mean outputs.
        prediction: The same for `x_adv`.
        clean_margin: For a classifier, the largest other logit minus the label's, when clean.
        margin: The same at `x_adv`.
        clean_metric: For a goal with a metric, its value on the clean input.
        metric: Its value at `x_adv`, the worst that was found.
    """

    x_adv: Float[AnyArray, "rows *features"]
    clean_correct: Bool[AnyArray, " rows"]
    success: Bool[AnyArray, " rows"]
    distance: Float[AnyArray, " rows"]
    status: Int[AnyArray, " rows"]
    loss: Float[AnyArray, " rows"]
    points: Int[AnyArray, " rows"]
    zero_gradients: Int[AnyArray, " rows"]
    non_finite: Int[AnyArray, " rows"]
    failure_probability: Float[AnyArray, " rows"] | None = None
    history: Float[AnyArray, "rows restarts points"] | None = None
    closest: Float[AnyArray, " rows"] | None = None
    clean_accuracy: Float[AnyArray, " rows"] | None = None
    clean_prediction: Int[AnyArray, " rows"] | None = None
    prediction: Int[AnyArray, " rows"] | None = None
    clean_margin: Float[AnyArray, " rows"] | None = None
    margin: Float[AnyArray, " rows"] | None = None
    clean_metric: Float[AnyArray, " rows"] | None = None
    metric: Float[AnyArray, " rows"] | None = None

    @property
    def eligible(self) -> Bool[AnyArray, " rows"]:
        """The rows that could be flipped: those right when clean, unless already of the target."""
        return self.clean_correct & (self.status != Status.ALREADY_TARGET.value)

    def voided(self) -> "AttackResult":
        """With NaN for the point of each invalid row, which must not pass for an attacked one."""
        invalid = self.status == Status.INVALID_INPUT.value
        blank = jnp.full_like(self.x_adv, jnp.nan)
        return replace(
            self,
            x_adv=where_rows(invalid, blank, self.x_adv),
            distance=jnp.where(invalid, jnp.nan, self.distance),
            loss=jnp.where(invalid, jnp.nan, self.loss),
        )

    @classmethod
    def of(
        cls,
        clean: Judgement,
        points: AnyArray,
        final: Judgement,
        *,
        goal: Rule | None = None,
        aim: Aim | None = None,
        claimed: Array,
        tally: Array,
        queries: Any = 0,
        stochastic: bool,
        history: Array | None = None,
        closest: Array | None = None,
    ) -> "AttackResult":
        """Combine the clean pass, what a search claimed and counted, and the verification."""
        scored, zero_gradients, non_finite = tally.T
        success = clean.correct & final.met
        endings = {
            Status.INVALID_INPUT: ~clean.valid & ~clean.at_target,
            Status.ALREADY_TARGET: clean.already_target,
            Status.CLEAN_ERROR: ~clean.correct,
            Status.SUCCESS: success,
            Status.UNVERIFIED: claimed,
            Status.NON_FINITE: non_finite > 0,
            Status.ZERO_GRADIENT: 2 * zero_gradients > scored - queries,
        }
        if closest is not None:
            endings[Status.NO_START] = closest == np.inf
        return cls(
            x_adv=points,
            clean_correct=clean.correct | clean.already_target,
            success=success,
            distance=final.distance,
            status=first_that_applies(endings, np if isinstance(success, np.ndarray) else jnp),
            loss=final.loss,
            points=scored,
            zero_gradients=zero_gradients,
            non_finite=non_finite,
            failure_probability=final.failure if stochastic else None,
            history=history,
            closest=closest,
            clean_accuracy=clean.accuracy if stochastic else None,
            **_readings(goal, aim, clean, "clean_"),
            **_readings(goal, aim, final, ""),
        )


def _readings(goal: Rule | None, aim: Aim | None, judged: Judgement, prefix: str) -> dict[str, Any]:
    """The fields that say what the model made of some points, on the host if the verdict is."""
    if goal is None or aim is None:
        return {}
    xp: Any = np if isinstance(judged.outputs, np.ndarray) else jnp
    values = {"prediction": goal.predict(judged.outputs)}
    if goal.classifies:
        logits = goal.logits(judged.outputs)
        is_label = xp.arange(logits.shape[1]) == aim.y[:, None]
        with np.errstate(invalid="ignore"):
            own, rival = (xp.where(m, logits, -np.inf).max(1) for m in (is_label, ~is_label))
            values["margin"] = rival - own
    if judged.harm is not None:
        signed = judged.harm if goal.higher_is_worse else -judged.harm
        values["metric"] = xp.where(judged.harm > -np.inf, signed, np.nan)
    return {prefix + name: value for name, value in values.items()}
