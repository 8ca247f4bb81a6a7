"""`evaluate`, with its checks, beside AutoAttack's standard version, on five checkpoints.

Key 0 is the first call of a new process, with no persistent cache. Each later key is a further
call there, with the weights loaded anew. AutoAttack runs once. With `--ensemble`, so does
`jaxrobust.autoattack.AutoAttack`, on the same module, in a new process and with its checks.

It exits with an error if a row that a solver proved robust is flipped.
"""

import json
import multiprocessing
import statistics
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxrobust as jrb
from benchmarks import common
from benchmarks.checkpoints import CHECKPOINTS
from benchmarks.common import Result

ROWS = {
    "mnist_wong_kolter_linf01": 500,
    "mnist_madry_tiny": 500,
    "mnist_trades_linf": 200,
    "cifar10_resnet2b_linf": 500,
    "cifar10_wong_l2": 500,
}
KEYS = range(3)


def images(name: str, data: Path) -> tuple[np.ndarray, np.ndarray]:
    return CHECKPOINTS[name].images(data, slice(ROWS[name]))


def run_ours(name: str, data: Path) -> list[Result]:
    jax.config.update("jax_enable_compilation_cache", False)
    x, y = images(name, data)
    truth = json.loads((data / "ground_truth.json").read_text())
    breakable = truth.get(name, {}).get("not_robust", range(len(x)))

    def once(key: int) -> Result:
        model, threat = common.load(CHECKPOINTS[name], data)
        report, seconds = common.timed(lambda: jrb.evaluate(model, threat, x, y, key=key))
        if proved := set(np.flatnonzero(report.examples.success)) - set(breakable):
            raise RuntimeError(f"{name}: rows {proved} are proved robust, but were flipped.")
        return Result.of(report, seconds)

    return [once(key) for key in KEYS]


def run_peer(name: str, data: Path) -> Result:
    from benchmarks import peer, torch_checkpoints  # So that our own process has no PyTorch.

    checkpoint = CHECKPOINTS[name]
    net = torch_checkpoints.torch_network(checkpoint, data)
    return peer.autoattack(net, common.load(checkpoint, data)[1], *images(name, data))


def run_ensemble(name: str, data: Path) -> Result:
    from benchmarks.torch_checkpoints import to_torch, torch_network
    from jaxrobust.autoattack import AutoAttack

    checkpoint = CHECKPOINTS[name]
    net = torch_network(checkpoint, data)
    attack = AutoAttack(net, checkpoint.norm, checkpoint.eps, seed=0, verbose=False)
    x, y = to_torch(*images(name, data))
    _, seconds = common.timed(lambda: attack.run_standard_evaluation(x, y))
    return Result.of(attack.report, seconds)


def in_a_new_process(function: Any, *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1, jrb.use_cpu_cores) as pool:
        return pool.apply(function, arguments)


def plot(results: dict[str, tuple[Result, Result]], path: Path) -> None:
    """Accuracy after each stage against the passes so far, with a panel for each checkpoint."""
    from matplotlib import pyplot, ticker

    pyplot.rcParams.update({"font.size": 9, "svg.fonttype": "none"})
    figure, panels = pyplot.subplots(1, len(results), figsize=(12, 2.8), layout="constrained")
    for axes, (name, both) in zip(np.atleast_1d(panels), results.items(), strict=True):
        lines = zip(both, ("jaxrobust, with its checks", "AutoAttack"), ("C0", "C1"), strict=True)
        for result, label, colour in lines:
            passes, survivors = np.transpose(result.curve)
            accuracy = survivors / ROWS[name]
            axes.step(passes, accuracy, where="post", label=label, color=colour)
            axes.plot(passes[-1], accuracy[-1], "o", color=colour)
        axes.set(title=name, xscale="log", xlabel="Passes")
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5]))
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("Accuracy under attack", fontsize=9)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--only", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--ensemble", action="store_true", help="run our copy of AutoAttack too")
    parser.add_argument("--plot", type=Path, help="where to draw accuracy against passes")
    arguments = parser.parse_args()
    jrb.use_cpu_cores()
    common.print_hardware()
    titles = "Survivors: AutoAttack", "Ours", "Fewer passes", "Time: AutoAttack"
    further = ["Our ensemble"] if arguments.ensemble else []
    common.print_header("Checkpoint, rows", *titles, "Our first call", "A later call", *further)
    results = {}
    ratios = []
    for name in arguments.only:
        ours = in_a_new_process(run_ours, name, arguments.data)
        peer = in_a_new_process(run_peer, name, arguments.data)
        results[name] = ours[0], peer
        fewer = peer.passes / max(result.passes for result in ours)
        times = [ours[0].seconds, statistics.median(result.seconds for result in ours[1:])]
        ratios.append([fewer, *(peer.seconds / seconds for seconds in times)])
        cells = [f"{seconds:.1f} s, {peer.seconds / seconds:.1f}x" for seconds in times]
        if arguments.ensemble:
            same = in_a_new_process(run_ensemble, name, arguments.data)
            cells.append(f"{same}, {peer.seconds / same.seconds:.1f}x")
        counts = peer, ", ".join(map(str, ours)), f"{fewer:.1f}x"
        common.print_row([f"`{name}`, {ROWS[name]}", *counts, f"{peer.seconds:.0f} s", *cells])
    fewer, *faster = (f"{statistics.geometric_mean(each):.1f}x" for each in np.transpose(ratios))
    common.print_row(["Geometric mean", "", "", fewer, "", *faster])
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
