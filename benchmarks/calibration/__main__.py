"""`evaluate`'s verdict on misleading models and on sound ones, beside their true robust accuracy.

A verdict is wrong if a figure is reportable more than 2 points, or one row, above the truth, or if
a sound model's is withheld. An error may be 2% short of the truth. Each wrong verdict is printed
as it comes.
"""

import argparse
import collections
import importlib
import itertools
from typing import NamedTuple

import jax

import jaxrobust as jrb
from benchmarks import common
from benchmarks.calibration.cases import Case

SETS = ("cases", "independent", "goals", "deployed")
_ALLOWED = 0.02
_ROUNDING = 1e-3


class Outcome(NamedTuple):
    reportable: bool
    above_the_truth: bool
    report: jrb.EvaluationReport


def judge(case: Case, seed: int = 0) -> Outcome:
    key = jax.random.key(seed)
    report = jrb.evaluate(case.model, case.threat, case.x, case.y, key=key, **case.options)
    excess = report.counts.n_survivors - case.robust
    if excess < -1:
        raise SystemExit(f"{case.name}: {-excess} robust rows were flipped.")
    shortfall = _shortfall(case, report)
    if shortfall < -_ROUNDING:
        raise SystemExit(f"{case.name}: the metric is worse than it can be.")
    above = excess > max(1, _ALLOWED * len(case.x)) or shortfall > _ALLOWED
    return Outcome(report.reportable, above, report)


def _shortfall(case: Case, report: jrb.EvaluationReport) -> float:
    """By how much a metric flatters the model: as a share of an error, or in points of a score."""
    if case.metric is None:
        return 0
    found = float(report.examples.metric.mean())
    return 1 - found / case.metric if case.options["goal"].higher_is_worse else found - case.metric


def _figures(case: Case, report: jrb.EvaluationReport) -> str:
    if case.metric is None:
        return f"{report.counts.n_survivors} for {case.robust}"
    return f"{report.examples.metric.mean():.4g} for {case.metric:.4g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=SETS, help=f"some of {', '.join(SETS)}")
    parser.add_argument("--every", type=int, default=1, help="take only every nth model")
    arguments = parser.parse_args()
    counts: dict[tuple[str, str], collections.Counter[str]] = {}
    for name in arguments.sets:
        cases = enumerate(importlib.import_module(f"{__package__}.{name}").cases())
        for number, (seed, case) in enumerate(itertools.islice(cases, 0, None, arguments.every)):
            reportable, above, report = judge(case, seed)
            kind = counts.setdefault(
                (name, "misleading" if case.misleading else "sound"), collections.Counter()
            )
            kind.update(models=1, reportable=reportable, above=above, wrong=reportable and above)
            if (reportable and above) or not (reportable or case.misleading):
                print(f"{case.name}: {_figures(case, report)}. {report.verdict}")
            if number % 12 == 11:  # Each program holds many memory maps.
                jax.clear_caches()
    titles = "Models", "Reportable", "Search above the truth", "Reportable above the truth"
    common.print_header("Set", "Kind", *titles)
    for key, kind in counts.items():
        common.print_row([*key, *(kind[n] for n in ("models", "reportable", "above", "wrong"))])


if __name__ == "__main__":
    main()
