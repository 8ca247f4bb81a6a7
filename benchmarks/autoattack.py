"""`evaluate` beside AutoAttack's standard version, on the cases of `autoattack.json`.

Our times include compiling. Our figures are medians over three keys, and AutoAttack runs once.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import jax
import numpy as np
from pyautoattack import AutoAttack

import jaxrobust as jrb
from benchmarks import common
from benchmarks.checkpoints import CHECKPOINTS, Checkpoint
from benchmarks.torch_checkpoints import PassCounter, to_torch, torch_network


def run_peer(checkpoint: Checkpoint, data: Path, rows: Any) -> tuple[int, int, float]:
    net, (x, y) = torch_network(checkpoint, data), to_torch(*checkpoint.images(data, rows))
    attack = AutoAttack(net, norm=checkpoint.norm, eps=checkpoint.eps, seed=0, device="cpu")
    counter = PassCounter(net)
    (x_adv, _), seconds = common.timed(lambda: attack.run_standard_evaluation(x, y, batch_size=250))
    passes = counter.passes
    return int(((net(x).argmax(1) == y) & (net(x_adv).argmax(1) == y)).sum()), passes, seconds


def run_ours(
    checkpoint: Checkpoint, data: Path, rows: Any, keys: int, **options: Any
) -> list[tuple[Any, float]]:
    (model, threat), (x, y) = common.load(checkpoint, data), checkpoint.images(data, rows)

    def cold(seed: int) -> tuple[Any, float]:
        jax.clear_caches()
        return common.timed(
            lambda: jrb.evaluate(model, threat, x, y, key=jax.random.key(seed), **options)
        )

    return [cold(seed) for seed in range(keys)]


def survivors(runs: list[tuple[Any, float]]) -> str:
    return ", ".join(str(report.counts.n_survivors) for report, _ in runs)


def measure(case: dict[str, Any], rows: Any, arguments: argparse.Namespace) -> float:
    checkpoint, data, keys = CHECKPOINTS[case["model"]], arguments.data, arguments.keys
    runs = run_ours(checkpoint, data, rows, keys, checks=False)
    theirs = case["survivors"], case["forwards"] + case["backwards"], case["seconds"]
    left, passes, seconds = theirs if arguments.recorded else run_peer(checkpoint, data, rows)
    our_passes = statistics.median(r.cost.forwards + r.cost.backwards for r, _ in runs)
    our_seconds, checked = statistics.median(elapsed for _, elapsed in runs), ""
    if case["rows"] == 500:
        full = run_ours(checkpoint, data, rows, keys)
        elapsed = statistics.median(elapsed for _, elapsed in full)
        passed = sum(report.reportable for report, _ in full)
        checked = f"{elapsed:.1f} s, {seconds / elapsed:.1f}x, {passed} of {len(full)} reportable"
    common.print_row(
        [
            f"`{checkpoint.name}`, {case['rows']}",
            left,
            survivors(runs),
            f"{passes / our_passes:.1f}x",
            f"{seconds:.0f} s",
            f"{our_seconds:.1f} s, {seconds / our_seconds:.1f}x",
            checked,
        ]
    )
    return seconds / our_seconds


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--recorded", action="store_true", help="use AutoAttack's stored figures")
    parser.add_argument("--headline", action="store_true", help="only the cases of 500 rows")
    parser.add_argument("--keys", type=int, default=3, help="how many")
    arguments = parser.parse_args()
    jrb.use_cpu_cores()
    data = arguments.data
    hard = json.loads((data / "ground_truth.json").read_text())["mnist_madry_tiny"]["mip_unsafe"]
    common.print_hardware()
    common.print_header(
        "Case",
        "AutoAttack's survivors",
        "Ours",
        "Fewer passes",
        "AutoAttack",
        "`checks=False`",
        "With checks",
    )
    ratios = []
    for case in json.loads((data / "autoattack.json").read_text()):
        if arguments.headline and case["rows"] != 500:
            continue
        if case["rows"] == "mip_unsafe":
            measure(case, hard, arguments)
        elif case["model"] != "mnist_abs_binary_cnn":  # It has no gradient to compare.
            ratios.append(measure(case, slice(case["rows"]), arguments))
    print(f"\nGeometric mean without the 20-row case: {np.exp(np.log(ratios).mean()):.1f}x faster")
    if arguments.headline:
        return
    runs = run_ours(
        CHECKPOINTS["mnist_madry_tiny"], data, hard, arguments.keys, preset="thorough", checks=False
    )
    print(f"`thorough` on the {len(hard)} `mip_unsafe` rows leaves {survivors(runs)}")


if __name__ == "__main__":
    main()
