"""Several models on one set of axes. Nothing is drawn of a withheld figure."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.reports.comparison.lineup import Lineup
from jaxrobust.reports.comparison.outcomes import attacked, clean, has_metric, why_missing
from jaxrobust.reports.comparison.table import Figures
from jaxrobust.reports.evaluation import EvaluationReport
from jaxrobust.reports.figures import axes_or_new, legend, literal
from jaxrobust.reports.minimum import DistanceReport
from jaxrobust.reports.report import Report
from jaxrobust.reports.sweep import SweepReport

_MARKERS = "osD^vP*X"
_LONGEST_NAME = 32


class Curve(NamedTuple):
    """One model's figure against the radius."""

    radii: Sequence[float] | np.ndarray
    values: Sequence[float] | np.ndarray
    missing: str = ""


def draw_figures(figures: Figures, axes: Any) -> Any:
    """A point and an interval for each cell, with the columns side by side."""
    axes, by_model = axes_or_new(axes), figures.by_model
    start = 0 if figures.share_a_scale else 1
    scale = 100 if figures.are_shares else 1
    for number, (name, cells) in enumerate(by_model.items()):
        style = {"color": f"C{number}", "marker": _MARKERS[number % len(_MARKERS)]}
        axes.plot([], [], linestyle="", label=literal(name, _LONGEST_NAME), **style)
        for column, cell in enumerate(cells[start:]):
            at = column + 0.7 * ((number + 0.5) / len(by_model) - 0.5)
            if cell.value is None or cell.interval is None or math.isinf(cell.value):
                place = {"transform": axes.get_xaxis_transform(), "ha": "center", "rotation": 90}
                axes.text(at, 0.03, cell.missing or "unbounded", color=style["color"], **place)
                continue
            axes.plot(at, scale * cell.value, clip_on=False, **style)
            if np.isfinite(cell.interval).all():
                axes.vlines(at, *np.multiply(scale, cell.interval), color=style["color"])
    columns = figures.columns[start:]
    axes.set_xticks(range(len(columns)), map(literal, columns))
    measure = figures.measure.partition(" ")[2] if figures.share_a_scale else figures.measure
    unit = " (%)" * figures.are_shares
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylabel=_label(f"{measure}{unit}, with 95% interval"))
    if figures.are_shares:
        axes.set_ylim(0, 100)
    axes.grid(axis="y", alpha=0.3)
    return legend(axes)


def norms_with_curves(lineup: Lineup) -> list[str]:
    """The norms in which every model's reports span more than one radius."""
    norms = dict.fromkeys(threat.norm for threat in lineup.threats.values())
    return [norm for norm in norms if all(map(_spans_radii, _in_norm(lineup, norm).values()))]


def draw_curves(lineup: Lineup, axes: Any, norm: str | None) -> Any:
    """A line for each model."""
    norms = norms_with_curves(lineup)
    if not norms:
        raise InputError(
            "A curve needs more than one radius. Compare reports of minimum_perturbation, sweeps "
            "over eps, or each model's evaluations under threats that differ in eps alone."
        )
    if norm not in norms and (norm is not None or len(norms) > 1):
        raise InputError(f"norm is {norm!r}, and it must be one of {norms}.")
    norm = norm or norms[0]
    first, axes = lineup.first, axes_or_new(axes)
    style: dict[str, Any]
    if isinstance(first, SweepReport):
        survivors = f"Survivors of {first.counts.n_evaluated:,} rows"
        label = f"{first.threat_model.metric or survivors} (no checks were run)"
        curve, style = _of_sweep, {"linestyle": "--", "marker": "."}
    elif isinstance(first, DistanceReport):
        label, curve, style = "Accuracy (%)", _of_distances, {"drawstyle": "steps-post"}
    else:
        label = first.threat_model.metric or "Accuracy (%)"
        curve, style = _of_evaluations, {"marker": "o"}
    for name, own in _in_norm(lineup, norm).items():
        radii, values, missing = curve(own)
        axes.plot(
            radii,
            values,
            label=literal(name, _LONGEST_NAME) + f" ({missing})" * bool(missing),
            **style,
        )
    axes.set(xlabel=f"{literal(norm)} radius", ylabel=_label(label))
    axes.set_xlim(left=0)
    if not has_metric(first):
        axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    return legend(axes)


def _label(text: str) -> str:
    return literal(text[0].upper() + text[1:])


def _in_norm(lineup: Lineup, norm: str) -> dict[str, list[Report]]:
    return {
        model: [report for report in own.values() if report.threat_model.norm == norm]
        for model, own in lineup.reports.items()
    }


def _spans_radii(reports: Sequence[Report]) -> bool:
    if not reports:
        return False
    first = reports[0]
    if isinstance(first, SweepReport):
        return len(reports) == 1 and "eps" in first.settings[0]
    if isinstance(first, DistanceReport):
        return len(reports) == 1 and not has_metric(first)
    if not isinstance(first, EvaluationReport) or first.targeted or len(reports) == 1:
        return False
    return all(
        np.ndim(report.threat_model.eps) == 0
        and not report.inputs.limits
        and report.threat_model.bounds == first.threat_model.bounds
        and report.threat_model.levels == first.threat_model.levels
        and np.array_equal(np.asarray(report.inputs.mask), np.asarray(first.inputs.mask))
        for report in reports
    )


def _of_distances(reports: Sequence[Any]) -> Curve:
    (report,) = reports
    if missing := why_missing(report):
        return Curve([], [], missing)
    distances, cap = report.examples.distance[report.examples.success], report.threat_model.eps
    # Survivors were searched as far as the cap, so the line goes on to it.
    end = [cap] if np.ndim(cap) == 0 and math.isfinite(cap) and report.counts.n_survivors else []
    radii = np.unique([0, *distances, *end])
    return Curve(radii, 100 * report.accuracy_at(radii))


def _of_sweep(reports: Sequence[Any]) -> Curve:
    (report,) = reports
    if report.unfinished:
        return Curve([], [], why_missing(report))
    radii = sorted({setting["eps"] for setting in report.settings})
    # An example found within one radius lies within every larger one.
    if has_metric(report):
        worst = np.fmax if report.threat_model.higher_is_worse else np.fmin
        eps = np.array([setting["eps"] for setting in report.settings])
        means = [np.nanmean(worst.reduce(report.metrics[eps <= radius])) for radius in radii]
        return Curve([0, *radii], np.array([np.nanmean(report.examples.clean_metric), *means]))
    flipped = np.logical_or.accumulate([report.worst_case(eps=eps) for eps in radii])
    return Curve([0, *radii], report.counts.n_eligible - np.array([0, *flipped.sum(1)]))


def _of_evaluations(reports: Sequence[Any]) -> Curve:
    ordered = sorted(reports, key=lambda report: report.threat_model.eps)
    outcomes = [clean(ordered[0]), *map(attacked, ordered)]
    values = np.array([outcome.cell("", "").value for outcome in outcomes], float)  # None is NaN.
    missing = next((f"partly {outcome.missing}" for outcome in outcomes if outcome.missing), "")
    radii = [0, *(report.threat_model.eps for report in ordered)]
    return Curve(radii, values * (1 if has_metric(ordered[0]) else 100), missing)
