"""The goal against a model that gives each pixel, voxel, frame or token a class."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrobust.arrays import is_traced, setting, widen
from jaxrobust.errors import InputError
from jaxrobust.objectives.labels import read_per_row
from jaxrobust.objectives.losses import Losses, margin
from jaxrobust.objectives.parts import Parts, soft_flips
from jaxrobust.objectives.ready import flat, long_axes
from jaxrobust.objectives.rule import Aim, Flags, Margins, usable

Metric = Literal["pixel_accuracy", "iou"]
_NAMES = {"pixel_accuracy": "pixel accuracy", "iou": "mean IoU"}
_NOT_A_CLASS = np.iinfo(np.int32).min


class Segmentation(Parts):
    """Make each row's pixel accuracy, or its mean IoU, as low as possible.

    `y` has a class for each pixel, so its shape is that of the outputs less the class axis.

    Args:
        class_axis: Where the outputs have their classes: 1 for (rows, classes, height, width), -1
            for (rows, height, width, classes), or `None` for one logit a pixel, where above 0
            means class 1.
        ignore_index: The label of pixels that count for nothing, such as 255 or -100.
        metric: `"pixel_accuracy"`, or `"iou"`: the mean of the intersection over union of the
            classes that the row's labels or predictions have.
        threshold: With it a row can also flip, when its metric falls below this.

    Examples:
        >>> Segmentation(class_axis=1, ignore_index=255, threshold=0.5).describe()
        'the pixel accuracy, ignoring label 255, falls below 0.5'
    """

    class_axis: Literal[1, -1] | None = eqx.field(static=True)
    ignore_index: int | None = eqx.field(static=True)
    metric: Metric = eqx.field(static=True)
    threshold: float | None = eqx.field(static=True)

    def __init__(
        self,
        *,
        class_axis: Literal[1, -1] | None,
        ignore_index: int | None = None,
        metric: Metric = "pixel_accuracy",
        threshold: float | None = None,
    ) -> None:
        if class_axis not in (1, -1, None):
            raise InputError(
                "class_axis must be 1 if the classes come first, -1 if they come last, or None "
                f"for one logit a pixel: got {class_axis!r}."
            )
        if not (ignore_index is None or isinstance(ignore_index, Integral)):
            raise InputError(f"ignore_index must be one integer or None: got {ignore_index!r}.")
        if metric not in list(_NAMES):
            raise InputError(f"metric must be one of {list(_NAMES)}: got {metric!r}.")
        if threshold is not None and setting(threshold, "threshold", high=1) == 0:
            raise InputError("threshold must be above 0, as no metric can fall below that.")
        self.class_axis = None if class_axis is None else 1 if class_axis == 1 else -1
        self.ignore_index = None if ignore_index is None else int(ignore_index)
        self.metric, self.threshold = metric, None if threshold is None else float(threshold)

    @property
    def loss(self) -> Callable[["Segmentation", Array, Aim], Losses]:
        """A smooth share of wrong pixels."""
        return flipped_pixels

    @property
    def has_success(self) -> bool:
        """Whether there is a threshold."""
        return self.threshold is not None

    @property
    def metric_name(self) -> str:
        """The chosen metric's."""
        return _NAMES[self.metric]

    @property
    def higher_is_worse(self) -> bool:
        """No."""
        return False

    def logits(self, outputs: Any) -> Any:
        """The outputs with their classes last."""
        xp: Any = np if isinstance(outputs, np.ndarray) else jnp
        if self.class_axis is None:
            return xp.stack([xp.zeros_like(outputs), outputs], axis=-1)
        return xp.moveaxis(outputs, self.class_axis, -1)

    def aim(self, y: Any, rows: int) -> Aim:
        """Read a whole number for each pixel."""
        y = read_per_row(y, rows)
        if y.ndim < 2:
            raise InputError(f"y must have a class for each pixel of a row: got shape {y.shape}.")
        if not jnp.issubdtype(y.dtype, jnp.floating):
            return Aim(y.astype(np.int32))
        if is_traced(y):
            return Aim(jnp.where(y % 1 == 0, y.astype(np.int32), _NOT_A_CLASS))
        if not (whole := np.isfinite(y) & (np.round(y) == y)).all():
            raise InputError(
                f"y must hold whole class numbers, but has {y[~whole][0]:g}. Masks must not be "
                "scaled to [0, 1], and are resized by the nearest neighbour."
            )
        return Aim(y.astype(np.int32))

    def check_outputs(self, outputs: Array) -> None:
        """Refuse outputs that have no pixels, or a class axis with one class."""
        if self.class_axis is None:
            return
        if outputs.ndim < 3:
            raise InputError(
                f"The model gives shape {outputs.shape}, but with class_axis={self.class_axis} it "
                "needs axes for rows, classes and pixels."
            )
        if outputs.shape[self.class_axis] == 1:
            raise InputError(
                f"The model gives shape {outputs.shape}, which has one class at class_axis="
                f"{self.class_axis}. For one logit a pixel, pass class_axis=None."
            )

    def valid(self, outputs: Array, aim: Aim) -> Flags:
        """Whether some pixels count, and all of those have classes of the model."""
        logits, y, counted = self.pixels(outputs, aim)
        return counted.any(1) & (~counted | ((y >= 0) & (y < logits.shape[2]))).all(1)

    def check_labels(self, aim: Aim, classes: int) -> None:
        """Refuse labels that are out of range, and rows in which no pixel counts."""
        y = np.asarray(aim.y).reshape(len(aim.y), -1)
        counted = y != self.ignore_index
        if (wrong := counted & ((y < 0) | (y >= classes))).any():
            raise InputError(
                f"y holds class {y[wrong][0]}, but the model has {classes} classes, 0 to "
                f"{classes - 1}. If it marks pixels to leave out, pass ignore_index={y[wrong][0]}."
            )
        if len(empty := np.flatnonzero(~counted.any(1))):
            raise InputError(
                f"y is all ignore_index in {len(empty)} row(s), first in row {empty[0]}, which so "
                f"have no {self.metric_name}. Leave those rows out."
            )

    def pixels(
        self, outputs: Array, aim: Aim
    ) -> tuple[Float[Array, "rows pixels classes"], Int[Array, "rows pixels"], Bool[Array, "..."]]:
        """Each pixel's logits, its label, and whether it counts."""
        logits = self.logits(widen(outputs))
        if long_axes(logits.shape[:-1]) != long_axes(aim.y.shape):
            hint = "Check class_axis, and that the outputs are resized to the labels."
            if aim.y.shape[1:] == outputs.shape[1:]:
                hint = f"If y is one-hot, pass y.argmax({self.class_axis})."
            raise InputError(
                f"y has rows of shape {aim.y.shape[1:]}, but outputs of shape {outputs.shape[1:]} "
                f"with class_axis={self.class_axis} need {logits.shape[1:-1]}. {hint}"
            )
        y = flat(aim.y)
        counted = jnp.ones(y.shape, bool) if self.ignore_index is None else y != self.ignore_index
        return logits.reshape(*y.shape, -1), y, counted

    def count_parts(self, outputs: Array) -> int:
        """The pixels."""
        classes = 1 if self.class_axis is None else outputs.shape[self.class_axis]
        return math.prod(outputs.shape[1:]) // classes

    def margins(self, outputs: Array, aim: Aim) -> Float[Array, "rows pixels"]:
        """By how much another class leads each pixel's label."""
        logits, y, counted = self.pixels(outputs, aim)
        return jnp.where(counted, margin(logits, jnp.where(counted, y, 0)), -jnp.inf)

    def wrong(self, outputs: Array, aim: Aim) -> Bool[Array, "rows pixels"]:
        """Whether each pixel counts, and is given another class."""
        logits, y, counted = self.pixels(outputs, aim)
        return counted & (logits.argmax(2) != y)

    def measure(self, outputs: Array, aim: Aim) -> Float[Array, " rows"]:
        """The metric of the model's predictions. As in `argmax`, the lowest class wins a tie."""
        logits, _, _ = self.pixels(outputs, aim)
        return self._score(outputs, aim, logits.argmax(2))

    def correct(self, outputs: Array, aim: Aim) -> Flags:
        """Whether the row has a metric, and it is not below any threshold."""
        return self.measure(outputs, aim) >= (self.threshold or 0)

    def leads(self, outputs: Array, aim: Aim, by: Margins) -> Flags:
        """Whether the metric is below the threshold, even if each label wins its near ties."""
        if self.threshold is None:
            return jnp.zeros(len(outputs), bool)
        logits, y, _ = self.pixels(outputs, aim)
        beaten = self.margins(outputs, aim) > by[:, None]
        return self._score(outputs, aim, jnp.where(beaten, logits.argmax(2), y)) < self.threshold

    def describe(self) -> str:
        """The goal, in words."""
        ignored = "" if self.ignore_index is None else f", ignoring label {self.ignore_index},"
        aim = f"falls below {self.threshold:g}" if self.threshold else "is made as low as possible"
        return f"the {self.metric_name}{ignored} {aim}"

    def _score(self, outputs: Array, aim: Aim, predicted: Int[Array, "rows pixels"]) -> Array:
        logits, y, counted = self.pixels(outputs, aim)
        labelled = _one_hot(y, counted, logits)
        if self.metric == "pixel_accuracy":
            score = jnp.sum(counted & (predicted == y), axis=1) / counted.sum(1)
        else:
            chosen = _one_hot(predicted, counted, logits)
            both, either = (labelled & chosen).sum(1), (labelled | chosen).sum(1)
            score = jnp.sum(both / jnp.maximum(either, 1), axis=1) / jnp.sum(either > 0, axis=1)
        return jnp.where(usable(outputs), score, jnp.nan)


def flipped_pixels(goal: Segmentation, outputs: Array, aim: Aim) -> Losses:
    """A smooth share of the pixels that are wrong, or for the IoU a smooth share of it lost."""
    margins = goal.margins(outputs, aim)
    logits, y, counted = goal.pixels(outputs, aim)
    if goal.metric == "iou":
        return goal.steered(_lost_iou(margins, logits, y, counted), outputs, aim)
    return goal.steered(soft_flips(margins, counted), outputs, aim)


def _lost_iou(margins: Array, logits: Array, y: Array, counted: Array) -> Losses:
    """Each labelled class weighs the same, and any other that wins a pixel adds a zero IoU."""
    sizes = _one_hot(y, counted, logits).sum(1)
    weights = counted / jnp.maximum(jnp.take_along_axis(sizes, y, axis=1, mode="clip"), 1)
    kept = 1 - soft_flips(margins, weights)

    is_top = jnp.arange(logits.shape[2]) == logits.argmax(2)[..., None]
    top = logits.max(2, keepdims=True)
    second = jnp.where(is_top, -jnp.inf, logits).max(2, keepdims=True)
    leads = jnp.where(counted[..., None], logits - jnp.where(is_top, second, top), -jnp.inf)
    absent = sizes == 0
    spurious = absent.sum(1) * soft_flips(leads.max(1), absent)
    labelled = jnp.maximum(jnp.sum(~absent, axis=1), 1)
    return 1 - kept * labelled / (labelled + spurious)


def _one_hot(classes: Array, counted: Array, logits: Array) -> Bool[Array, "rows pixels classes"]:
    return (classes[..., None] == jnp.arange(logits.shape[2])) & counted[..., None]
