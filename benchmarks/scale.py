"""`evaluate` on many rows, each case in a process of its own.

First MNIST's test rows, and then the demo's digits with noise, with `folder=`.
"""

import multiprocessing
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxrobust as jrb
from benchmarks import common
from benchmarks.checkpoints import CHECKPOINTS
from jaxrobust import demo

CHECKPOINT = CHECKPOINTS["mnist_wong_kolter_linf01"]


def measure(data: Path, rows: int) -> tuple[str, float, float, float]:
    jrb.use_cpu_cores()
    (model, threat), (x, y) = common.load(CHECKPOINT, data), CHECKPOINT.images(data, slice(rows))
    report, seconds = common.timed(lambda: jrb.evaluate(model, threat, x, y, key=jax.random.key(0)))
    stored = sum(leaf.nbytes for leaf in jax.tree.leaves((report.examples, report.inputs.x)))
    return f"{report.robust_accuracy:.2%}", seconds, common.peak_bytes() / 1e6, stored / 1e6


def seconds_with_folder(rows: int) -> float:
    jrb.use_cpu_cores()
    params, digits, labels = demo.trained()
    index = np.arange(rows) % len(digits)
    noise = np.random.default_rng(0).normal(0, 0.02, digits[index].shape)
    x = (digits[index] + noise).clip(0, 1).astype(np.float32)
    model = jrb.from_function(demo.network, params)
    with tempfile.TemporaryDirectory() as folder:
        options = {"key": jax.random.key(0), "folder": folder}
        report, seconds = common.timed(
            lambda: jrb.evaluate(model, jrb.Linf(0.1), x, labels[index], **options)
        )
    assert report.reportable, report.verdict
    return seconds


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
    common.print_header("Rows", "Time with `folder=`")
    for rows in (20_000, 200_000):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            common.print_row([f"{rows:,}", f"{pool.apply(seconds_with_folder, (rows,)):.0f} s"])


if __name__ == "__main__":
    main()
