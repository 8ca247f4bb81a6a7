"""`evaluate` on 1,000 and on all 10,000 MNIST test rows, each in a process of its own."""

import multiprocessing
from pathlib import Path

import jax

import jaxrobust as jrb
from benchmarks import common
from benchmarks.checkpoints import CHECKPOINTS

CHECKPOINT = CHECKPOINTS["mnist_wong_kolter_linf01"]


def measure(data: Path, rows: int) -> tuple[str, float, float, float]:
    jrb.use_cpu_cores()
    (model, threat), (x, y) = common.load(CHECKPOINT, data), CHECKPOINT.images(data, slice(rows))
    report, seconds = common.timed(lambda: jrb.evaluate(model, threat, x, y, key=jax.random.key(0)))
    stored = sum(leaf.nbytes for leaf in jax.tree.leaves((report.examples, report.inputs.x)))
    return f"{report.robust_accuracy:.2%}", seconds, common.peak_bytes() / 1e6, stored / 1e6


def main() -> None:
    data = common.make_parser(__doc__).parse_args().data
    common.print_hardware()
    common.print_header("Rows", "Robust accuracy", "Time", "Peak memory", "Stored arrays")
    for rows in (1000, 10_000):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            accuracy, seconds, peak, stored = pool.apply(measure, (data, rows))
        common.print_row(
            [f"{rows:,}", accuracy, f"{seconds:.0f} s", f"{peak:,.0f} MB", f"{stored:.0f} MB"]
        )


if __name__ == "__main__":
    main()
