"""The goals against a classifier's top class: any wrong one, or a chosen one."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from jaxrobust.arrays import AnyArray, as_array, is_traced
from jaxrobust.errors import InputError
from jaxrobust.objectives.labels import Widths, check_classes, read_labels, read_soft_labels
from jaxrobust.objectives.losses import BUILT_IN, Labels, Loss, Losses, cross_entropy, margin
from jaxrobust.objectives.rule import Aim, Flags, Margins, Rule, usable


class Classification(Rule):
    """A goal for a model that gives one logit a class, and rows that each have one class."""

    @property
    def classifies(self) -> bool:
        """Yes."""
        return True

    def check_outputs(self, outputs: Array) -> None:
        """Refuse anything but one logit a class."""
        require_class_logits(outputs)

    def valid(self, outputs: Array, aim: Aim) -> Flags:
        """Whether each row's label is a class that the model has."""
        aim.widths.require(outputs.shape[1])
        return (aim.y >= 0) & (aim.y < outputs.shape[1])

    def check_labels(self, aim: Aim, classes: int) -> None:
        """Refuse labels that are out of range."""
        aim.widths.require(classes)
        check_classes(aim.y, classes)

    def correct(self, outputs: Array, aim: Aim) -> Flags:
        """Whether the model is right. As in `argmax`, the lowest class wins a tie."""
        return usable(outputs) & (jnp.argmax(outputs, axis=1) == aim.y)


class Misclassify(Classification):
    """The default goal: any class other than the label wins. The lowest class wins a tie.

    A soft label stands for its top class everywhere but in the cross-entropy.
    """

    @property
    def steerable(self) -> bool:
        """Yes: each wrong class is a target."""
        return True

    def count_targets(self, outputs: Array) -> int:
        """The wrong classes."""
        return outputs.shape[1] - 1

    def likeliest_targets(self, outputs: Array, aim: Aim, most: int) -> Int[Array, "rows targets"]:
        """The wrong classes, from the highest logit down."""
        return likeliest_targets(outputs, aim.y, most)

    def aim(self, y: Any, rows: int) -> Aim:
        """Read classes, one-hot rows or probabilities."""
        return Aim(read_labels(y, rows), soft=read_soft_labels(y), widths=Widths.of(y=y))

    def objective(self, loss: Loss, outputs: Array, aim: Aim) -> Losses:
        """The loss of the label, steered to a target if the attack chose one."""
        soft = loss is cross_entropy and aim.soft is not None and aim.soft.shape == outputs.shape
        y = aim.soft if soft else aim.y
        if aim.target is None:
            return loss(outputs, y)
        if loss in BUILT_IN.values():
            return loss(outputs, y, aim.target)
        steered = -loss(outputs, jnp.maximum(aim.target, 0))
        return jnp.where(aim.target >= 0, steered, loss(outputs, y))

    def leads(self, outputs: Array, aim: Aim, by: Margins) -> Flags:
        """Whether some other class leads the label."""
        return margin(outputs, aim.y) > by

    def describe(self) -> str:
        """The success rule, in words."""
        return "the prediction differs from the true label"

    def settings(self) -> dict[str, Any]:
        """Its kind."""
        return {"kind": "Misclassify"}


class Targeted(Classification):
    """The goal that a chosen class is the prediction. The lowest class wins a tie.

    Args:
        targets: One class for all rows, or one for each. A correct row whose label is its target
            is not attacked, and is counted apart, as `Status.ALREADY_TARGET`.
    """

    targets: AnyArray | None

    def __init__(self, targets: ArrayLike) -> None:
        self.targets = as_array(targets, "targets")

    def aim(self, y: Any, rows: int) -> Aim:
        """Pair each label with its target."""
        labels, targets = read_labels(y, rows), self.targets
        assert targets is not None
        if targets.ndim == 0:
            targets = targets.reshape(1).repeat(rows)
        targets = read_labels(targets, rows, "targets")
        if not is_traced((labels, targets)) and (labels == targets).all() and np.ptp(labels):
            raise InputError(
                "The target equals the label in every row, so there is nothing to attack. Give "
                "the classes to steer towards, such as (y + 1) % classes, or leave goal out."
            )
        return Aim(labels, targets, widths=Widths.of(y=y, targets=self.targets))

    def shared(self) -> Rule:
        """The goal without its targets."""
        return eqx.tree_at(lambda goal: goal.targets, self, None)

    def with_targets(self, targets: Any) -> Rule:
        """The goal for these targets."""
        return Targeted(targets)

    def valid(self, outputs: Array, aim: Aim) -> Flags:
        """Whether each row's label and target are classes of the model."""
        return super().valid(outputs, aim) & super().valid(outputs, Aim(aim.target))

    def fails(self, outputs: Array, aim: Aim) -> Flags:
        """Whether the prediction is the target."""
        return self.correct(outputs, Aim(aim.target))

    def check_labels(self, aim: Aim, classes: int) -> None:
        """Refuse labels and targets that are out of range."""
        super().check_labels(aim, classes)
        check_classes(aim.target, classes, "targets")

    def objective(self, loss: Loss, outputs: Array, aim: Aim) -> Losses:
        """Minus the loss of the target."""
        return -loss(outputs, aim.target)

    def leads(self, outputs: Array, aim: Aim, by: Margins) -> Flags:
        """Whether the target leads every other class."""
        assert aim.target is not None
        return -margin(outputs, aim.target) > by

    def describe(self) -> str:
        """The success rule, in words."""
        return "the prediction equals the target"

    def settings(self) -> dict[str, Any]:
        """Its kind. The targets are stored with the rows."""
        return {"kind": "Targeted"}


def require_class_logits(outputs: Array) -> None:
    """Refuse outputs that are not of shape (rows, classes)."""
    if outputs.size == len(outputs):
        raise InputError(
            f"The model gives one score a row, with shape {outputs.shape}. Declare it with "
            'output="binary_logit" or output="probabilities". For regression, pass '
            "goal=jrb.Regression() or a jrb.Goal."
        )
    if outputs.ndim != 2:
        raise InputError(
            f"The model gives shape {outputs.shape}, not (rows, classes). Drop the extra axes, "
            "or pass goal=jrb.Segmentation(class_axis=...) or a jrb.Goal."
        )


def likeliest_targets(logits: Array, y: Labels, most: int) -> Array:
    """Each row's wrong classes, from the highest logit down, and -1 for any that is masked."""
    classes = logits.shape[1]
    others = jnp.where((jnp.arange(classes) == y[:, None]) | jnp.isnan(logits), -jnp.inf, logits)
    values, targets = jax.lax.top_k(others, min(most, classes - 1))
    return jnp.where(values > -jnp.inf, targets, -1)
