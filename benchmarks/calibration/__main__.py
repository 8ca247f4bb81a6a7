"""`evaluate`'s verdict on misleading models and on sound ones, beside their true robust accuracy.

A verdict is wrong if a figure is reportable more than 2 points, or one row, above the truth, or if
a sound model's is withheld. Each wrong one is printed as it comes.
"""

import argparse
import collections
import importlib
from typing import NamedTuple

import jax

import jaxrobust as jrb
from benchmarks import common
from benchmarks.calibration.cases import Case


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
    return Outcome(report.reportable, excess > max(1, 0.02 * len(case.x)), report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=["cases", "independent"], help="module names")
    names = parser.parse_args().sets
    counts: dict[tuple[str, str], collections.Counter[str]] = {}
    for name in names:
        for seed, case in enumerate(importlib.import_module(f"{__package__}.{name}").cases()):
            reportable, above, report = judge(case, seed)
            kind = counts.setdefault(
                (name, "misleading" if case.misleading else "sound"), collections.Counter()
            )
            kind.update(models=1, reportable=reportable, above=above, wrong=reportable and above)
            if (reportable and above) or not (reportable or case.misleading):
                print(
                    f"{case.name}: {report.counts.n_survivors} for {case.robust}. {report.verdict}"
                )
            if seed % 12 == 11:  # Each program holds many memory maps.
                jax.clear_caches()
    titles = "Models", "Reportable", "Search above the truth", "Reportable above the truth"
    common.print_header("Set", "Kind", *titles)
    for key, kind in counts.items():
        common.print_row([*key, *(kind[n] for n in ("models", "reportable", "above", "wrong"))])


if __name__ == "__main__":
    main()
