"""The goal against a classifier with a detector: fool the one, and slip past the other."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxrobust.arrays import AnyArray
from jaxrobust.objectives.losses import Loss, Losses
from jaxrobust.objectives.rule import Aim, Flags, Margins, Rule


class Evade(Rule):
    """Meet another goal, with the detector's score, the last output, no higher than a threshold.

    Attributes:
        goal: What must happen to the classifier.
        threshold: A higher score raises the alarm.
        weight: What one unit of the score counts for in the loss, against one of the logits.
    """

    goal: Rule
    threshold: Array
    weight: AnyArray

    @property
    def classifies(self) -> bool:
        """Whether the inner goal does."""
        return self.goal.classifies

    @property
    def steerable(self) -> bool:
        """Whether the inner goal is."""
        return self.goal.steerable

    def logits(self, outputs: Any) -> Any:
        """All but the score."""
        return outputs[:, :-1]

    def count_targets(self, outputs: Array) -> int:
        """As the inner goal does."""
        return self.goal.count_targets(self.logits(outputs))

    def likeliest_targets(self, outputs: Array, aim: Aim, most: int) -> Int[Array, "rows targets"]:
        """As the inner goal does."""
        return self.goal.likeliest_targets(self.logits(outputs), aim, most)

    def choose_loss(self, requested: Loss | None, default: Loss) -> Loss:
        """As the inner goal does."""
        return self.goal.choose_loss(requested, default)

    def aim(self, y: Any, rows: int) -> Aim:
        """As the inner goal does."""
        return self.goal.aim(y, rows)

    def shared(self) -> "Evade":
        """The goal without its per-row arrays."""
        return Evade(self.goal.shared(), self.threshold, self.weight)

    def with_targets(self, targets: Any) -> "Evade":
        """As the inner goal does."""
        return Evade(self.goal.with_targets(targets), self.threshold, self.weight)

    def check_outputs(self, outputs: Array) -> None:
        """As the inner goal does."""
        self.goal.check_outputs(self.logits(outputs))

    def valid(self, outputs: Array, aim: Aim) -> Flags:
        """As the inner goal does."""
        return self.goal.valid(self.logits(outputs), aim)

    def check_labels(self, aim: Aim, classes: int) -> None:
        """As the inner goal does."""
        self.goal.check_labels(aim, classes)

    def correct(self, outputs: Array, aim: Aim) -> Flags:
        """Whether the classifier is right. False alarms are reported apart."""
        return self.goal.correct(self.logits(outputs), aim)

    def fails(self, outputs: Array, aim: Aim) -> Flags:
        """Whether the classifier fails, with no alarm."""
        return self.goal.fails(self.logits(outputs), aim) & (outputs[:, -1] <= self.threshold)

    def objective(self, loss: Loss, outputs: Array, aim: Aim) -> Losses:
        """Above zero only if both the loss and the room under the threshold are."""
        room = self.weight * (self.threshold - outputs[:, -1])
        return _both(self.goal.objective(loss, self.logits(outputs), aim), room)

    def leads(self, outputs: Array, aim: Aim, by: Margins) -> Flags:
        """Whether the inner goal leads, and the score is as far under the threshold."""
        score = outputs[:, -1]  # A hard alarm, or a count, may rest exactly on its threshold.
        quiet = (score <= self.threshold - by / self.weight) | (score == self.threshold)
        return self.goal.leads(self.logits(outputs), aim, by) & quiet

    def describe(self) -> str:
        """The success rule, in words."""
        return f"{self.goal.describe()}, and the detector scores at most {self.threshold:.6g}"

    def settings(self) -> dict[str, Any]:
        """The inner goal's. The detector is the user's to pass again."""
        return self.goal.settings()


def _both(a: Array, b: AnyArray) -> Array:
    """A smooth minimum that is positive exactly where both are (the Fischer-Burmeister function).

    Unlike a weighted sum, it has no weight at which the optimum meets one condition alone.
    """
    length = jnp.hypot(a, b)
    # The second form is the same, and loses nothing to cancellation when one is far larger.
    exact = 2 * a * b / jnp.where(a + b > 0, a + b + length, 1)
    return jnp.where(a + b > 0, exact, a + b - length)
