"""Rows that AutoAttack leaves standing and a solver breaks, on small networks trained here.

Each row has its own radius: 1% less than the least at which targeted APGD breaks it. The presets
were tuned on the even ones, so the table has the odd ones, and the published `mip_unsafe` rows.
"""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxrobust as jrb
from benchmarks import common, solver, trained
from benchmarks.checkpoints import CHECKPOINTS

NETWORKS = {
    "Trained at Linf 0.2": ((49, 20, 12, 10), 0.2),
    "Deep, trained at Linf 0.08": ((49, 12, 12, 12, 10), 0.08),
    "Trained on clean rows": ((49, 16, 16, 10), 0.0),
}
KEYS = range(3)
_CANDIDATES = 224
_TARGETS = 3
_SOLVER_SECONDS = 2
_LEAST_MARGIN = 1e-3


def small_digits(file: Path) -> tuple[np.ndarray, np.ndarray]:
    """The middle of each digit, at 7 by 7 pixels."""
    x, y = trained.digits(file)
    return x[:, 3:24, 4:25, 0].reshape(-1, 7, 3, 7, 3).mean((2, 4)).reshape(-1, 49), y


def radii_that_apgd_misses(model: jrb.Model, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    low = np.zeros(len(x), np.float32)
    high = low + 0.5
    for key in range(9):
        middle = (low + high) / 2
        threat = jrb.Linf(jrb.PerRow(middle))
        broken = jrb.run(jrb.APGD(targets=9), model, threat, x, y, key=key).success
        low = np.where(broken, low, middle)
        high = np.where(broken, middle, high)
    return 0.99 * low


def solver_breaks(layers: solver.Layers, x: np.ndarray, y: int, eps: float, near: Any) -> bool:
    """Whether it reaches one of the classes that are likeliest at the point `near`."""
    program = solver.Program(layers, (x - eps).clip(min=0), (x + eps).clip(max=1))
    targets = [other for other in np.argsort(-solver.network(layers, near)) if other != y]
    for target in targets[:_TARGETS]:
        margin = np.eye(10)[[target]] - np.eye(10)[y]
        point = program.highest(margin, _SOLVER_SECONDS, _LEAST_MARGIN)
        if point is not None and solver.network(layers, point).argmax() != y:
            return True
    return False


def make(data: Path, name: str) -> tuple[solver.Layers, np.ndarray, np.ndarray, np.ndarray]:
    """A network, and the inputs, labels and radii of its hard rows."""
    widths, eps = NETWORKS[name]
    training = small_digits(data / "mnist_train_20000.npz")
    layers = trained.fit(solver.network, solver.random_layers(*widths), *training, eps, 4000)
    layers = jax.device_get(layers)
    x, y = small_digits(data / "mnist_test.npz")
    correct = np.flatnonzero(solver.network(layers, x).argmax(1) == y)[:_CANDIDATES]
    x, y = x[correct], y[correct]
    model = jrb.from_function(solver.network, layers)
    radii = radii_that_apgd_misses(model, x, y)
    threat = jrb.Linf(jrb.PerRow(radii))
    found = jrb.evaluate(model, threat, x, y, key=0, preset="autoattack", checks=False).examples
    hard = [
        row
        for row in np.flatnonzero(~found.success)
        if solver_breaks(layers, x[row], y[row], radii[row], found.x_adv[row])
    ]
    return layers, x[hard], y[hard], radii[hard]


def print_line(name: str, model: jrb.Model, threat: jrb.Threat, x: Any, y: Any) -> None:
    cells = []
    for preset in ("standard", "thorough"):
        reports = [jrb.evaluate(model, threat, x, y, key=key, preset=preset) for key in KEYS]
        cells.append(", ".join(str(report.counts.n_flipped) for report in reports))
        cells.append(f"{max(report.cost.passes for report in reports):,}")
    common.print_row([name, len(x), *cells])


def main() -> None:
    data = common.make_parser(__doc__).parse_args().data
    jrb.use_cpu_cores()
    common.print_hardware()
    common.print_header("Network", "Rows", "`standard`", "Passes", "`thorough`", "Passes")
    for name in NETWORKS:
        layers, *rows = common.kept(make, data, name)
        x, y, eps = (each[1::2] for each in rows)
        print_line(name, jrb.from_function(solver.network, layers), jrb.Linf(jrb.PerRow(eps)), x, y)
    checkpoint = CHECKPOINTS["mnist_madry_tiny"]
    listed = json.loads((data / "ground_truth.json").read_text())[checkpoint.name]["mip_unsafe"]
    name = f"`{checkpoint.name}`, not held out"
    print_line(name, *common.load(checkpoint, data), *checkpoint.images(data, listed))


if __name__ == "__main__":
    main()
