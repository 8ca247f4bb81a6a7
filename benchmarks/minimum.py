"""`minimum_perturbation` beside adv-lib's attacks, in all four norms, on the first 100 rows.

The peers take 1,000 steps. Our passes and times include compiling, and leave out the checks.
Optimality is AttackBench's (Cinà et al. 2025), against each row's best over the attacks here.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import jaxrobust as jrb
from benchmarks import common
from benchmarks.checkpoints import CHECKPOINTS, Checkpoint
from benchmarks.torch_checkpoints import PassCounter, to_torch, torch_network

ORDERS = {"Linf": np.inf, "L2": 2, "L1": 1, "L0": 0}


def peers(norm: str) -> dict[str, Callable[..., Any]]:
    # adv-lib imports these for a perceptual distance and for live plots, and neither is used here.
    for name in ("torchvision", "visdom"):
        sys.modules.setdefault(name, mock.MagicMock())
    from adv_lib.attacks import ddn, fmn, sigma_zero

    if norm == "L0":
        return {"sigma-zero": sigma_zero}
    step = {"\N{GREEK SMALL LETTER ALPHA}_init": 10 if norm == "Linf" else 1}
    found = {"FMN": partial(fmn, norm=ORDERS[norm], steps=1000, **step)}
    return found | ({"DDN": partial(ddn, steps=1000, levels=None)} if norm == "L2" else {})


def optimality(distances: np.ndarray, best: np.ndarray) -> float:
    largest = best[np.isfinite(best)].max()
    area, least = (np.minimum(each, largest).mean() for each in (distances, best))
    return 1 - (area - least) / (largest - least)


def measure(checkpoint: Checkpoint, data: Path, norm: str, with_peers: bool) -> None:
    model, (x, y) = common.load(checkpoint, data)[0], checkpoint.images(data, slice(100))
    jax.clear_caches()
    threat, key = getattr(jrb, norm)(np.inf), jax.random.key(0)
    report, seconds = common.timed(
        lambda: jrb.minimum_perturbation(model, threat, x, y, key=key, checks=False)
    )
    found, correct = report.examples, report.examples.clean_correct
    results = {
        "ours": (
            np.where(found.success, found.distance, np.inf)[correct],
            report.cost.passes,
            seconds,
        )
    }
    images, labels = to_torch(x[correct], y[correct])
    for name, attack in peers(norm).items() if with_peers else ():
        net = torch_network(checkpoint, data)
        counter = PassCounter(net)
        points, seconds = common.timed(partial(attack, net, images, labels))
        passes, flipped = counter.passes, (net(points).argmax(1) != labels).numpy()
        sizes = np.linalg.norm((points - images).detach().flatten(1).numpy(), ORDERS[norm], axis=1)
        results[name] = np.where(flipped, sizes, np.inf), passes, seconds
    best = np.min([distances for distances, _, _ in results.values()], axis=0)
    for name, (distances, passes, seconds) in results.items():
        flips, median = (
            f"{np.isfinite(distances).sum()} of {len(best)}",
            f"{np.median(distances):.4g}",
        )
        scores = (
            f"{optimality(distances, best):.3f}",
            f"{passes // len(best):,}",
            f"{seconds:.0f} s",
        )
        common.print_row([f"`{checkpoint.name}`", norm, name, flips, median, *scores])


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    jrb.use_cpu_cores()
    common.print_hardware()
    common.print_header(
        "Checkpoint", "Norm", "Attack", "Flipped", "Median", "Optimality", "Passes a row", "Time"
    )
    for name in ("mnist_madry_tiny", "cifar10_resnet2b_linf"):
        for norm in ORDERS:
            measure(CHECKPOINTS[name], arguments.data, norm, not arguments.no_peers)


if __name__ == "__main__":
    main()
