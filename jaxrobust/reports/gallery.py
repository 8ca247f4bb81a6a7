"""How one example is shown: as images, as a sequence, or as the features that changed."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxrobust.attacks.query import channel_axis
from jaxrobust.core.result import AttackResult, Status
from jaxrobust.errors import InputError
from jaxrobust.reports import figures
from jaxrobust.reports.document import Table, counted
from jaxrobust.reports.parts import ThreatModel

_SHOWN_ROWS, _SHOWN_FEATURES = 8, 8
_SMALLEST_SIDE, _WIDEST_TABLE, _MOST_CHANNELS = 8, 256, 4
_ENDINGS = {Status.SUCCESS: "Flipped", Status.CLEAN_ERROR: "Wrong when clean"}
_RAISED, _LOWERED = (0.8, 0.25, 0.2), (0.23, 0.46, 0.69)


class Row(NamedTuple):
    """One row's id, clean input and class, with its entry of each array of the examples."""

    id: int
    x: np.ndarray
    label: Any
    outcome: AttackResult


class Exhibit(NamedTuple):
    """One row on the page. It has images with their names, a plot, or a table."""

    caption: str
    images: Sequence[tuple[str, str]] = ()
    plot: str = ""
    table: Table | None = None


def rows_to_show(examples: AttackResult, labels: np.ndarray | None) -> np.ndarray:
    """Those whose metric moved the most, or else flipped ones, of many classes, first."""
    if examples.metric is not None and examples.clean_metric is not None:
        with np.errstate(invalid="ignore"):
            moved = np.abs(np.asarray(examples.metric) - np.asarray(examples.clean_metric))
        return np.argsort(-moved, kind="stable")[:_SHOWN_ROWS]
    order = np.lexsort((~examples.eligible, ~examples.success))
    repeated = np.ones(len(order), bool)
    if labels is not None:
        repeated[order[np.unique(labels[order], return_index=True)[1]]] = False
    return np.lexsort((repeated, ~examples.eligible, ~examples.success))[:_SHOWN_ROWS]


def exhibit(
    row: Row, threat: ThreatModel, name: Callable[[Any], Any], names: Sequence[str] | None
) -> Exhibit:
    """Choose the form from the example's shape, and from what the threat says of its features.

    Args:
        row: What to show.
        threat: The threat that its example lies in.
        name: Gives a class's name.
        names: The features' names, which make it a table.
    """
    caption, pair = _caption(row, threat, name), np.array([row.x, row.outcome.x_adv], np.float64)
    size = pair[0].size
    if names is not None and len(names) != size:
        raise InputError(f"feature_names has {len(names)} names, but a row has {size} features.")
    is_table = names is not None or bool(threat.one_hot) or size == 1
    if not is_table and (images := _as_images(pair, threat)) is not None:
        return Exhibit(caption, images=_panels(images))
    if is_table or (pair.ndim == 2 and (size <= _WIDEST_TABLE or np.ndim(threat.levels))):
        return Exhibit(caption, table=_changes(pair.reshape(2, -1), names))
    return Exhibit(caption, plot=figures.plot_as_png(partial(_plot_sequence, pair=pair), (6, 2.8)))


def _caption(row: Row, threat: ThreatModel, name: Callable[[Any], Any]) -> str:
    outcome, status = row.outcome, Status(int(row.outcome.status))
    said = [f"Row {row.id}" + ("" if row.label is None else f", label {name(row.label)}")]
    if outcome.prediction is not None:
        clean, attacked = name(outcome.clean_prediction), name(outcome.prediction)
        said.append(f"Predicted {clean} when clean, and {attacked} under attack")
    if outcome.metric is not None:
        said.append(
            f"Its {threat.metric} went from {outcome.clean_metric:.4g} to {outcome.metric:.4g}"
        )
    ending = _ENDINGS.get(status, status.name.replace("_", " ").capitalize())
    distance = f"{threat.norm} distance {outcome.distance:.4g}"
    said.append(f"{ending}, at {distance}" if threat.has_success else distance)
    return ". ".join(said) + "."


def _as_images(pair: np.ndarray, threat: ThreatModel) -> np.ndarray | None:
    """With 1 or 3 channels last. Without channels, only square-ish pixels from 0 up are taken."""
    shape = pair.shape[1:]
    if len(shape) == 3 and (axis := channel_axis(shape)) is not None:
        pair = np.moveaxis(pair, axis + 1, -1)
        return pair[..., :3] if shape[axis] >= 3 else pair[..., :1]
    lower, upper = threat.bounds or (-np.inf, np.inf)
    if np.ndim(threat.levels) or not (lower == 0 and np.ndim(upper) == 0 and upper < np.inf):
        return None
    if len(shape) == 1 and math.isqrt(shape[0]) ** 2 == shape[0]:
        shape = (math.isqrt(shape[0]),) * 2
    if len(shape) == 2 and min(shape) >= max(_SMALLEST_SIDE, max(shape) / 2):
        return pair.reshape(2, *shape, 1)
    return None


def _panels(pair: np.ndarray) -> list[tuple[str, str]]:
    pair = np.nan_to_num(pair, posinf=0, neginf=0)
    low, high = (0, 1) if 0 <= pair.min() <= pair.max() <= 1 else (pair.min(), pair.max())
    clean, adversarial = (pair - low) / ((high - low) or 1)
    largest = np.abs(change := pair[1] - pair[0]).max()
    change = change / (largest or 1)
    name, difference = f"difference ±{largest:.2g}", (1 + change) / 2
    if change.shape[-1] == 1:
        tint = np.where(change > 0, _RAISED, _LOWERED)
        name, difference = (
            f"{name} (red\N{NO-BREAK SPACE}is\N{NO-BREAK SPACE}up)",
            1 - np.abs(change) * (1 - tint),
        )
    panels = {"clean": clean, "adversarial": adversarial, name: difference}
    return [(name, figures.image_as_png(image)) for name, image in panels.items()]


def _changes(pair: np.ndarray, names: Sequence[str] | None) -> Table:
    with np.errstate(invalid="ignore"):
        change = np.nan_to_num(pair[1] - pair[0])
    count = int(np.count_nonzero(change))
    largest = np.sort(np.argsort(-np.abs(change), kind="stable")[: min(count, _SHOWN_FEATURES)])
    rows = [
        (str(i if names is None else names[i]), *pair[:, i].tolist(), float(change[i]))
        for i in largest
    ]
    title = f"{count:,} of {counted(change.size, 'feature')} changed"
    title += f". These are the {_SHOWN_FEATURES} largest changes" * (count > _SHOWN_FEATURES)
    return Table(title + ".", ("feature", "clean", "adversarial", "change"), rows)


def _plot_sequence(axes: Any, pair: np.ndarray) -> None:
    """The feature that moved the most, above the size of the change at each position."""
    if pair.ndim == 3 and pair.shape[1] <= _MOST_CHANNELS < pair.shape[2]:
        pair = pair.swapaxes(1, 2)
    pair = np.nan_to_num(pair.reshape(2, pair.shape[1], -1), posinf=0, neginf=0)
    change, features = pair[1] - pair[0], pair.shape[2]
    feature, figure = np.abs(change).sum(axis=0).argmax(), axes.figure
    axes.remove()
    above, below = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    above.plot(pair[1, :, feature], color=figures.ATTACKED, lw=1, label="adversarial")
    above.plot(pair[0, :, feature], color=figures.CLEAN, lw=1, label="clean")
    above.set_ylabel("Value" if features == 1 else f"Feature {feature}")
    figures.legend(above)
    moved = change[:, 0] if features == 1 else np.linalg.norm(change, axis=1)
    below.stairs(moved, np.arange(len(moved) + 1) - 0.5, fill=True, color=figures.ATTACKED)
    below.set(xlabel="Position", ylabel="Change" if features == 1 else "L2 change")
    below.locator_params(axis="x", integer=True)
    for each in (above, below):
        each.spines[["top", "right"]].set_visible(False)
