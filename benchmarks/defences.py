"""`evaluate`, with no hints, beside plain PGD, AutoAttack and a defence-specific attack.

Every column is the accuracy on the first 100 MNIST or 64 CIFAR-10 test rows, scored here on the
real defence. For a random defence it is the expected accuracy, and AutoAttack is its `rand`
version. "Second" is what a different attack leaves of the defence-specific one's survivors.
"""

import logging
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from pyautoattack import AutoAttack

import jaxrobust as jrb
from benchmarks import common
from benchmarks.defence_zoo import Defence, defences
from benchmarks.peer import BATCH, forward, in_torch

DRAWS = 128
TITLES = (
    *("Defence", "eps", "Clean", "PGD-40", "AutoAttack", "Specific", "Second"),
    *("`evaluate`", "Its time", "Specific, at 0.3"),
)


def accuracy(
    defence: Defence, x: np.ndarray, y: np.ndarray, candidates: Sequence[Any], eps: float
) -> float:
    """Choose each row's worst candidate on some draws, and score it on others."""

    def right(points: np.ndarray, seed: int) -> np.ndarray:
        keys = jax.random.split(jax.random.key(seed), DRAWS if defence.model.stochastic else 1)
        share = np.mean([forward(defence.model, points, key).argmax(1) == y for key in keys], 0)
        if (detector := defence.detector) is None:
            return share
        return np.where(detector.score(points) > detector.threshold, 1, share)

    points = np.stack([x, *candidates])
    assert np.abs(points - x).max() <= eps + 1e-6
    worst = points[np.argmin([right(each, 1) for each in points], axis=0), np.arange(len(x))]
    clean = (
        1
        if defence.model.stochastic
        else forward(defence.model, x, jax.random.key(0)).argmax(1) == y
    )
    return 100 * float(np.mean(right(worst, 2) * clean))


def as_given(model: jrb.Model, x: np.ndarray) -> jrb.Model:
    """Where JAX cannot differentiate, other libraries see a gradient of zero."""
    if not {"while_loop", "callback"} & {
        obstacle.kind for obstacle in jrb.find_obstacles(model, x)
    }:
        return model
    return jrb.from_function(lambda model, x: model(jax.lax.stop_gradient(x)), model)


def autoattack(defence: Defence, given: jrb.Model, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    version = "rand" if given.stochastic else "standard"
    attack = AutoAttack(
        in_torch(given), norm="Linf", eps=defence.eps, seed=0, version=version, device="cpu"
    )
    images, labels = torch.tensor(x).permute(0, 3, 1, 2).contiguous(), torch.tensor(y).long()
    x_adv = attack.run_standard_evaluation(images, labels, batch_size=BATCH)[0]
    return x_adv.permute(0, 2, 3, 1).numpy()


def measure(defence: Defence, x: np.ndarray, y: np.ndarray, columns: Sequence[str]) -> None:
    threat, key, given = jrb.Linf(defence.eps), jax.random.key(0), as_given(defence.model, x)

    def scored(candidates: Sequence[Any], eps: float = defence.eps) -> str:
        return f"{accuracy(defence, x, y, candidates, eps):.1f}"

    cells = {"Defence": defence.name, "eps": f"{defence.eps:.3g}", "Clean": scored([])}
    if "peers" in columns:
        cells["PGD-40"] = scored([jrb.run(jrb.PGD(), given, threat, x, y, key=key).x_adv])
        cells["AutoAttack"] = scored([autoattack(defence, given, x, y)])
    if "specific" in columns:
        found = defence.attacks.specific(threat, x, y)
        cells["Specific"] = scored(found)
        cells["Second"] = scored([*found, *defence.attacks.second(threat, x, y)])
    if "wide" in columns and defence.breakable:
        cells["Specific, at 0.3"] = scored(defence.attacks.specific(jrb.Linf(0.3), x, y), 0.3)
    if "evaluate" in columns:
        start = time.perf_counter()
        report = jrb.evaluate(defence.model, threat, x, y, key=key, detector=defence.detector)
        cells["`evaluate`"] = figure(report)
        cells["Its time"] = f"{time.perf_counter() - start:.0f} s"
        if "reports" in columns:
            print(report.details())
    common.print_row([cells.get(title, "") for title in TITLES])


def figure(report: jrb.EvaluationReport) -> str:
    if withheld := [name for name, check in report.checks.items() if check.withholds]:
        return f"withheld: {', '.join(withheld)}"
    return f"{100 * report.robust_accuracy:.1f}"


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the defences' names")
    usual = ["peers", "specific", "wide", "evaluate"]
    parser.add_argument("--columns", nargs="*", default=usual, choices=[*usual, "reports"])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # AutoAttack warns of zero gradients at every run.
    jrb.use_cpu_cores()
    torch.set_num_threads(1)  # Its threads would spin while JAX's run the model.
    common.print_hardware()
    common.print_header(*TITLES)
    for defence in defences(arguments.data):
        if any(part in defence.name for part in arguments.only):
            measure(defence, *defence.images(arguments.data), arguments.columns)


if __name__ == "__main__":
    main()
