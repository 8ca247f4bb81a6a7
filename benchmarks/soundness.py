"""`evaluate` with its checks on each published checkpoint, and against a solver's proofs.

It exits with an error if a defended model is withheld, the binarised one is not, or a row that the
solver proved robust is flipped.
"""

import json

import jax
import numpy as np

import jaxrobust as jrb
from benchmarks import common
from benchmarks.checkpoints import CHECKPOINTS

ROWS = {
    "mnist_wong_kolter_linf01": 500,
    "mnist_madry_tiny": 500,
    "cifar10_resnet2b_linf": 500,
    "cifar10_wong_l2": 500,
    "mnist_trades_linf": 32,
    "mnist_abs_binary_cnn": 16,
}


def passes(report: jrb.EvaluationReport) -> tuple[int, int]:
    """Those of the search, and those of the checks, the clean rows and the last verification."""
    search = sum(a.cost.passes for a in report.attacks if not a.name.startswith("check:"))
    return search, report.cost.passes - search


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--keys", type=int, nargs="+", default=range(5))
    parser.add_argument("--only", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--rows", type=int, help="in place of each checkpoint's own number")
    arguments = parser.parse_args()
    data = arguments.data
    jrb.use_cpu_cores()
    proofs = json.loads((data / "ground_truth.json").read_text())
    common.print_hardware()
    titles = "Survivors, by key", "Reportable", "Passes: search", "All else"
    common.print_header("Checkpoint", "Rows", "Correct", *titles)
    problems = []
    for name, rows in ((name, arguments.rows or ROWS[name]) for name in arguments.only):
        (model, threat), masked = common.load(CHECKPOINTS[name], data), "binary" in name
        x, y = CHECKPOINTS[name].images(data, slice(rows))
        reports = [
            jrb.evaluate(model, threat, x, y, key=jax.random.key(seed), adapt=not masked)
            for seed in arguments.keys[: 1 if masked else None]
        ]
        survivors = ", ".join(str(report.counts.n_survivors) for report in reports)
        passed = f"{sum(report.reportable for report in reports)} of {len(reports)}"
        dearest = max(map(passes, reports), key=lambda spent: spent[1])
        cells = reports[0].counts.n_clean_correct, survivors, passed, *(f"{n:,}" for n in dearest)
        common.print_row([f"`{name}`", rows, *cells])
        problems += [
            f"{name} has the wrong verdict:\n{r}" for r in reports if r.reportable == masked
        ]
        if breakable := proofs.get(name, {}).get("not_robust"):
            flipped = np.any([report.examples.success for report in reports], axis=0)
            impossible = set(np.flatnonzero(flipped).tolist()) - set(breakable)
            problems += [f"{name}: row {row} is proved robust, but flipped" for row in impossible]
    if problems:
        raise SystemExit("\n".join(problems))
    print("\nNo row that the solver proved robust was flipped.")


if __name__ == "__main__":
    main()
