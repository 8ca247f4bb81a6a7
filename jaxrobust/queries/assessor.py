"""Turning an oracle's answers into losses and verdicts."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrobust.arrays import take_rows
from jaxrobust.core.screening import is_distribution
from jaxrobust.errors import InputError
from jaxrobust.objectives.losses import Loss, margin
from jaxrobust.objectives.objective import Objective
from jaxrobust.objectives.rule import Aim, Rule
from jaxrobust.queries.oracle import Interface


class Assessment(NamedTuple):
    """What the answers say about each row's point.

    Attributes:
        loss: The objective, or -inf if the point was refused. From labels, it is `failure`.
        correct: Whether the model is right.
        met: Whether the goal is met.
        failure: The share of the single answers that meet it.
        refused: Whether no answer was usable.
        metric: The goal's metric, or NaN if it has none.
        prediction: A classifier's class, or else -1.
        margin: A classifier's largest other logit minus the label's, or NaN if that is not told.
    """

    loss: np.ndarray
    correct: np.ndarray
    met: np.ndarray
    failure: np.ndarray
    refused: np.ndarray
    metric: np.ndarray
    prediction: np.ndarray
    margin: np.ndarray

    @classmethod
    def blank(cls, rows: int) -> "Assessment":
        """What is known of rows that have had no answer."""
        correct, met, refused = np.zeros((3, rows), bool)
        failure, metric, margin = np.full((3, rows), np.nan, np.float32)
        loss, prediction = np.full(rows, -np.inf, np.float32), np.full(rows, -1, np.int32)
        return cls(loss, correct, met, failure, refused, metric, prediction, margin)

    def put(self, rows: np.ndarray, seen: "Assessment") -> None:
        """Overwrite some rows' entries."""
        for array, values in zip(self, seen, strict=True):
            array[rows] = values


class Assessor:
    """Judges answers by the goal, combining repeats as the interface says."""

    def __init__(self, interface: Interface, goal: Rule, loss: Loss, aim: Aim, rows: int) -> None:
        self.interface, self.goal, self.loss, self.aim = interface, goal, loss, aim
        self._size = min(rows, 256)
        self._objective: Objective | None = None

    def screen(self, answers: np.ndarray) -> None:
        """Refuse an interface or labels that these first answers contradict."""
        if self.interface.output == "labels":
            return
        if self.goal.classifies and answers[0].size == answers.shape[1]:
            raise InputError(
                "The oracle gives one logit a row. Return both classes' logits, as "
                'np.stack([0 * z, z], 1), or the chance of class 1 with output="probabilities".'
            )
        self.goal.check_outputs(answers[0])
        self.goal.check_labels(self.aim, self.goal.logits(answers[0]).shape[-1])
        if (
            self.goal.classifies
            and self.interface.output == "logits"
            and is_distribution(answers[0]).all()
        ):
            raise InputError(
                'The answers are never negative and sum to 1. Pass output="probabilities".'
            )

    def __call__(self, answers: np.ndarray, rows: np.ndarray) -> Assessment:
        """Assess answers of shape (repeats, rows, ...)."""
        aim = take_rows(self.aim, rows)
        if self.interface.output == "labels":
            return _judge_labels(answers, aim)
        if self._objective is None:
            self._objective = Objective.of(self.goal, self.loss, answers[0], aim)
        judge = functools.partial(_judge_scores, self.interface, self._objective)
        parts = []
        for start in range(0, len(rows), self._size):
            at = np.minimum(np.arange(start, start + self._size), len(rows) - 1)
            parts.append(judge(answers[:, at], take_rows(aim, at)))
        return jax.tree.map(lambda *each: np.concatenate(each)[: len(rows)], *parts)


def _judge_labels(answers: np.ndarray, aim: Aim) -> Assessment:
    met = answers != aim.y if aim.target is None else answers == aim.target
    failure, refused = (met & (answers >= 0)).mean(0), np.all(answers < 0, axis=0)
    votes = (answers[:, None] == answers).sum(0) * (answers >= 0)
    return Assessment.blank(len(refused))._replace(
        loss=np.where(refused, -np.inf, failure),
        correct=(answers == aim.y).mean(0) > 0.5,
        met=failure > 0.5,
        failure=failure,
        refused=refused,
        prediction=answers[votes.argmax(0), np.arange(len(refused))],
    )


@functools.partial(jax.jit, static_argnums=0)
def _judge_scores(
    interface: Interface, objective: Objective, answers: Array, aim: Aim
) -> Assessment:
    goal = objective.goal
    mean = answers.mean(0)
    if interface.output == "probabilities" and len(answers) > 1:  # The answers are their logs.
        mean = jax.nn.logsumexp(answers, axis=0) - math.log(len(answers))
    failure = jax.vmap(lambda outputs: goal.met(outputs, aim))(answers).mean(0)
    if interface.combine == "vote":
        correct = jax.vmap(lambda outputs: goal.correct(outputs, aim))(answers).mean(0) > 0.5
        met = failure > 0.5
    else:
        correct, met = goal.correct(mean, aim), goal.met(mean, aim)
    refused = jnp.isnan(mean).reshape(len(mean), -1).any(1)
    losses = objective.losses(mean, aim)
    losses = jnp.where(refused | jnp.isnan(losses), -jnp.inf, losses)
    seen: dict[str, Any] = {"loss": losses, "correct": correct, "met": met, "failure": failure}
    seen |= {"refused": refused, "metric": goal.measure(mean, aim)}
    if (prediction := goal.predict(mean)) is not None:
        seen["prediction"] = jnp.where(refused, -1, prediction)
        if interface.top_k is None:  # Otherwise one of the two logits may be a guess.
            seen["margin"] = margin(goal.logits(mean), aim.y)
    return Assessment.blank(len(mean))._replace(**seen)
