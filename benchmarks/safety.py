"""Safety properties of dense networks with five inputs, beside a solver's answers.

Each row has a box of its own. It is unsafe where output 0 leads every other by a threshold, which
is set just under the most that the solver finds, so the unsafe region is tiny.
"""

from typing import Any

import jax
import numpy as np
import optax

import jaxrobust as jrb
from benchmarks import common, solver

NETWORKS = {"Tuned on": (5, 16, 16, 16, 5), "Held out": (5, 12, 12, 12, 12, 5)}
DEPTHS = (1e-2, 1e-3)
"""How far the threshold is under the highest lead, as a share of that lead over the median."""
KEYS = range(3)
_BOXES = 32
LEADS = np.eye(5)[0] - np.eye(5)[1:]


def lead(outputs: Any) -> Any:
    return (outputs[:, :1] - outputs[:, 1:]).min(1)


UNSAFE = jrb.Goal(
    loss=lambda outputs, threshold: lead(outputs) - threshold,
    success=lambda outputs, threshold: lead(outputs) >= threshold,
)


def controller(widths: tuple[int, ...]) -> solver.Layers:
    """A network that is fitted to five waves."""
    rng = np.random.default_rng(len(widths))
    x = rng.uniform(-1, 1, (4096, 5)).astype(np.float32)
    y = np.sin(x @ rng.normal(0, 1.5, (5, 5)) + rng.normal(size=5))
    optimiser = optax.adam(1e-2)

    def step(carry: Any, _: None) -> tuple[Any, None]:
        layers, state = carry
        gradient = jax.grad(lambda w: ((solver.network(w, x) - y) ** 2).mean())(layers)
        updates, state = optimiser.update(gradient, state)
        return (optax.apply_updates(layers, updates), state), None

    layers = solver.random_layers(*widths)
    return jax.device_get(jax.lax.scan(step, (layers, optimiser.init(layers)), length=1500)[0][0])


def make(widths: tuple[int, ...], boxes: int = _BOXES) -> tuple[Any, ...]:
    """A network, each box's corners, and the median and the highest lead in it."""
    layers = controller(widths)
    rng = np.random.default_rng(0)
    lower = rng.uniform(-1, -0.2, (boxes, 5)).astype(np.float32)
    upper = lower + rng.uniform(0.4, 1.2, (boxes, 5)).astype(np.float32)
    median = []
    highest = []
    for low, high in zip(lower, upper, strict=True):
        median.append(np.median(lead(solver.network(layers, rng.uniform(low, high, (256, 5))))))
        point = solver.Program(layers, low, high).highest(LEADS, seconds=10)
        highest.append(lead(solver.network(layers, point[None]))[0])
    return layers, lower, upper, np.float32(median), np.float32(highest)


def problem(solved: tuple[Any, ...], depth: float) -> tuple[Any, ...]:
    """The model, the threat, the middle of each box, and its threshold."""
    layers, lower, upper, median, highest = solved
    threat = jrb.Linf(np.inf, bounds=(jrb.PerRow(lower), jrb.PerRow(upper)))
    threshold = np.float32(highest - depth * (highest - median))
    return jrb.from_function(solver.network, layers), threat, (lower + upper) / 2, threshold


def main() -> None:
    jrb.use_cpu_cores()
    common.print_hardware()
    common.print_header("Network", "Depth", "Unsafe boxes", "`standard` finds", "Passes")
    for name, widths in NETWORKS.items():
        solved = common.kept(make, widths)
        for depth in DEPTHS:
            given = problem(solved, depth)
            reports = [jrb.evaluate(*given, key=key, goal=UNSAFE) for key in KEYS]
            found = ", ".join(str(report.counts.n_flipped) for report in reports)
            passes = max(report.cost.passes for report in reports)
            unsafe = reports[0].counts.n_clean_correct
            common.print_row([f"{name}: {widths}", depth, unsafe, found, f"{passes:,}"])


if __name__ == "__main__":
    main()
