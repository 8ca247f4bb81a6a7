"""The classes of an evaluation: their names, and the figures for each."""

import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrobust.core.result import AttackResult
from jaxrobust.errors import InputError
from jaxrobust.reports.document import Table
from jaxrobust.reports.figures import ATTACKED, CLEAN, legend, literal
from jaxrobust.reports.parts import Counts

_MOST_SHOWN = 20


@dataclass(frozen=True)
class ClassFigures:
    """The rows of one label.

    Attributes:
        counts: How many were evaluated, right and flipped.
        clean_accuracy: As for the whole report.
        robust_accuracy: As for the whole report, or `None` where that would raise.
        interval: Its exact 95% interval, or `None`.
        mistaken_for: The commonest prediction on the flipped rows, or `None`.
    """

    counts: Counts
    clean_accuracy: float
    robust_accuracy: float | None
    interval: tuple[float, float] | None
    mistaken_for: int | None


def read_class_names(names: Any) -> tuple[str, ...]:
    """Accept a sequence, or a mapping such as a Hugging Face model's `id2label`."""
    if isinstance(names, Mapping) and set(names) == set(range(len(names))):
        names = [names[label] for label in range(len(names))]
    if isinstance(names, str | Mapping | Set) or not isinstance(names, Iterable):
        raise InputError(
            "class_names must be a list with a name for each class, or a dict whose keys are "
            f"0, 1, 2 and so on: got {reprlib.repr(names)}."
        )
    return tuple(map(str, names))


def commonest_mistake(examples: AttackResult) -> int | None:
    """The class that the flipped rows were most often given."""
    if examples.prediction is None or not examples.success.any():
        return None
    return int(Counter(examples.prediction[examples.success].tolist()).most_common(1)[0][0])


def weakest_first(classes: Mapping[int, ClassFigures]) -> list[int]:
    """The labels by the share of their rows that held, and among equals the larger first."""

    def held(label: int) -> tuple[float, int]:
        figures = classes[label]
        counts, share = figures.counts, figures.robust_accuracy
        standing = (counts.n_clean_correct - counts.n_flipped) / counts.n_evaluated
        return standing if share is None else share, -counts.n_evaluated

    return sorted(classes, key=held)


def class_table(classes: Mapping[int, ClassFigures], name: Callable[[int], Any]) -> Table:
    """Counts for each class, with accuracies if the report gives any."""
    title, shown = _shown(classes)
    columns: dict[str, list[Any]] = {
        "class": [str(name(label)) for label in shown],
        "rows": [each.counts.n_evaluated for each in shown.values()],
        "correct": [each.counts.n_clean_correct for each in shown.values()],
        "flipped": [each.counts.n_flipped for each in shown.values()],
    }
    if _has_accuracies(classes):
        columns["clean accuracy"] = [f"{each.clean_accuracy:.1%}" for each in shown.values()]
        columns["robust accuracy (95% interval)"] = [
            f"{each.robust_accuracy:.1%} " + "({:.1%} to {:.1%})".format(*each.interval or ())
            for each in shown.values()
        ]
    mistakes = [each.mistaken_for for each in shown.values()]
    if any(label is not None for label in mistakes):
        columns["most often flipped to"] = ["" if m is None else str(name(m)) for m in mistakes]
    return Table(title, list(columns), list(zip(*columns.values(), strict=True)))


def plot_classes(axes: Any, classes: Mapping[int, ClassFigures], name: Callable[[int], Any]) -> Any:
    """A bar for each class when clean, and one under attack. They are counts if withheld."""
    title, shown = _shown(classes)
    places, figures = np.arange(len(shown)), list(shown.values())
    if _has_accuracies(classes):
        clean = 100 * np.array([each.clean_accuracy for each in figures])
        held = 100 * np.array([each.robust_accuracy for each in figures])
        ends = 100 * np.array([each.interval for each in figures]).T
        axes.errorbar(held, places, xerr=np.abs(ends - held), fmt="none", color="black", lw=0.8)
        axes.set(xlabel="Accuracy (%), with its 95% interval under attack", xlim=(0, 100))
    else:
        clean = np.array([each.counts.n_clean_correct for each in figures])
        held = clean - [each.counts.n_flipped for each in figures]
        axes.set_xlabel("Rows that are correct, and not flipped")
        axes.locator_params(axis="x", integer=True)
    axes.barh(places, clean, color=CLEAN, alpha=0.45, label="clean")
    axes.barh(places, held, height=0.5, color=ATTACKED, label="under attack")
    axes.set_yticks(places, [literal(name(label), most=24) for label in shown])
    axes.set(title=title, ylim=(len(shown) - 0.4, -0.6))
    return legend(axes)


def _has_accuracies(classes: Mapping[int, ClassFigures]) -> bool:
    return all(each.robust_accuracy is not None for each in classes.values())


def _shown(classes: Mapping[int, ClassFigures]) -> tuple[str, Mapping[int, ClassFigures]]:
    if len(classes) <= _MOST_SHOWN:
        return "Classes", classes
    weakest = {label: classes[label] for label in weakest_first(classes)[:_MOST_SHOWN]}
    return f"The weakest {_MOST_SHOWN} of {len(classes):,} classes", weakest
