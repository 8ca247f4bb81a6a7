"""Host memory while `evaluate` streams batches, at two numbers of rows. It needs Linux.

The peak is of the process's own memory. Pages of mapped files are the system's to drop.
"""

import multiprocessing
import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxrobust as jrb
from benchmarks import common

SHAPE, BATCH, ROWS = (64, 64, 3), 256, (4096, 40_960)


def own_memory() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak(rows: int) -> tuple[int, int]:
    rng, seen, done = np.random.default_rng(0), [0], threading.Event()
    weights = rng.normal(size=(np.prod(SHAPE), 10)).astype(np.float32)

    def apply(w: Any, x: Any) -> Any:
        return (x.reshape(len(x), -1) - 0.5) @ w

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for _ in range(rows // BATCH):
            x = rng.random((BATCH, *SHAPE), np.float32)
            yield x, apply(weights, x).argmax(1)

    def watch() -> None:
        while not done.wait(0.02):
            seen[0] = max(seen[0], own_memory())

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        options = {"attacks": jrb.PGD(2), "checks": False, "folder": folder}
        model = jrb.from_function(apply, weights)
        report = jrb.evaluate(model, jrb.Linf(1e-3), batches(), key=jax.random.key(0), **options)
    done.set()
    return seen[0], report.inputs.x.nbytes


def main() -> None:
    common.print_header("Rows", "Size of `x`", "Peak memory")
    for rows in ROWS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            held, size = pool.apply(peak, (rows,))
        common.print_row([f"{rows:,}", f"{size / 1e6:,.0f} MB", f"{held / 1e6:,.0f} MB"])


if __name__ == "__main__":
    main()
