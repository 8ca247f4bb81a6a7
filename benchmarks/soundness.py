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
    "mnist_trades_linf": 200,
    "mnist_abs_binary_cnn": 16,
}


def main() -> None:
    data = common.make_parser(__doc__).parse_args().data
    jrb.use_cpu_cores()
    proofs = json.loads((data / "ground_truth.json").read_text())
    common.print_hardware()
    common.print_header("Checkpoint", "Rows", "Correct", "Survivors", "Verdict")
    problems = []
    for name, rows in ROWS.items():
        (model, threat), masked = common.load(CHECKPOINTS[name], data), "binary" in name
        x, y = CHECKPOINTS[name].images(data, slice(rows))
        report = jrb.evaluate(model, threat, x, y, key=jax.random.key(0), adapt=not masked)
        counts = report.counts
        common.print_row(
            [f"`{name}`", rows, counts.n_clean_correct, counts.n_survivors, report.verdict]
        )
        if report.reportable == masked:
            problems.append(f"{name} has the wrong verdict:\n{report}")
        if breakable := proofs.get(name, {}).get("not_robust"):
            impossible = set(np.flatnonzero(report.examples.success).tolist()) - set(breakable)
            problems += [f"{name}: row {row} is proved robust, but flipped" for row in impossible]
    if problems:
        raise SystemExit("\n".join(problems))
    print("\nNo row that the solver proved robust was flipped.")


if __name__ == "__main__":
    main()
