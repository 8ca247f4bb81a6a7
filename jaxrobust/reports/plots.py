"""Plots of what an attack did to each row. None shows a mean, so a withheld report has them too."""

from typing import Any

import numpy as np

from jaxrobust.core.result import AttackResult
from jaxrobust.reports.figures import ATTACKED, CLEAN, legend, literal

_BINS, _MOST_POINTS = 40, 5000


def plot_margins(axes: Any, examples: AttackResult) -> Any:
    """The label's lead over the best other class, before and after, on the attacked rows."""
    leads = -np.array([examples.clean_margin, examples.margin], np.float64)[:, examples.eligible]
    leads = leads[:, np.isfinite(leads).all(axis=0)]
    reach = np.abs(leads).max(initial=0) or 1
    low, high = leads.min(initial=0), leads.max(initial=reach / _BINS)
    width = (high - low) / _BINS  # Zero is an edge, so that no bar mixes right rows with wrong.
    bins = width * np.arange(np.floor(low / width), np.floor(high / width) + 2)
    axes.hist(leads[0], bins, color=CLEAN, alpha=0.6, label="clean")
    axes.hist(
        leads[1], bins, color=ATTACKED, alpha=0.6, label="under attack, which may stop at the flip"
    )
    axes.axvline(0, color="black", lw=0.8)
    axes.locator_params(axis="y", integer=True)
    axes.set(
        title="Margins before and after",
        xlabel="The label's logit minus the best other. Below 0 is wrong",
        ylabel="Rows that were correct",
    )
    return legend(axes)


def plot_metric(axes: Any, examples: AttackResult, name: str) -> Any:
    """Each row's metric at its worst point, against its clean value."""
    values = np.array([examples.clean_metric, examples.metric], np.float64)
    values = values[:, np.isfinite(values).all(axis=0)]
    clean, worst = values[:, :: 1 + values.shape[1] // _MOST_POINTS]
    axes.scatter(clean, worst, s=14, color=ATTACKED, alpha=0.7, linewidths=0, label="a row")
    ends = [clean.min(), clean.max()] if clean.size else []
    axes.plot(ends, ends, color=CLEAN, lw=1, label="unchanged")
    name = literal(name, most=40)
    axes.set(title="Each row before and after", xlabel=f"Clean {name}", ylabel=f"Worst {name}")
    return legend(axes)
