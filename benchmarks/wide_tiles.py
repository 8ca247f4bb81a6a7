"""What `evaluate` spends with an accelerator's wide tiles, forced on a CPU, beside a CPU's own.

The model is the demo's, and further rows are its 360 digits with noise. The bytes are those that
are sent to the devices and fetched back.
"""

from dataclasses import replace
from typing import Any
from unittest import mock

import jax
import numpy as np

import jaxrobust as jrb
from benchmarks import common
from jaxrobust import demo
from jaxrobust.core import problem
from jaxrobust.runtime.placement import Placement, choose_placement

ROWS = 360, 10_000
COPIES = 12
"""Of each pixel, which makes a row about as large as one of MNIST."""


def spent(model: jrb.Model, x: np.ndarray, y: np.ndarray, on_cpu: bool) -> tuple[Any, int]:
    moved, put, fetch = [], Placement._put, Placement.fetch

    def counted(tree: Any, kind: type) -> Any:
        moved.extend(leaf.nbytes for leaf in jax.tree.leaves(tree) if isinstance(leaf, kind))
        return tree

    with (
        mock.patch.object(
            problem, "choose_placement", lambda *a: replace(choose_placement(*a), on_cpu=on_cpu)
        ),
        mock.patch.object(Placement, "_put", lambda p, t, s: put(p, counted(t, np.ndarray), s)),
        mock.patch.object(Placement, "fetch", lambda p, t: fetch(p, counted(t, jax.Array))),
    ):
        return jrb.evaluate(model, jrb.Linf(0.07), x, y, key=jax.random.key(0)), sum(moved)


def network(params: Any, x: Any) -> Any:
    return demo.network(params, x.reshape(len(x), -1, COPIES).mean(2))


def main() -> None:
    params, digits, labels = demo.trained()
    model, rng = jrb.from_function(network, params), np.random.default_rng(0)
    titles = "Passes: narrow", "Wide", "Ratio", "Survivors", "Bytes, over those of `x`"
    common.print_header("Rows", *titles)
    for rows in ROWS:
        index = np.arange(rows) % len(digits)
        noisy = digits[index] + rng.normal(0, 0.02, digits[index].shape)
        x = np.repeat(noisy.clip(0, 1), COPIES, axis=1).astype(np.float32)
        (narrow, _), (wide, moved) = (spent(model, x, labels[index], cpu) for cpu in (True, False))
        passes = narrow.cost.passes, wide.cost.passes
        left = f"{narrow.counts.n_survivors:,} and {wide.counts.n_survivors:,}"
        ratios = f"{passes[1] / passes[0]:.2f}", left, f"{moved / x.nbytes:.1f}"
        common.print_row([f"{rows:,}", *(f"{count:,}" for count in passes), *ratios])


if __name__ == "__main__":
    main()
