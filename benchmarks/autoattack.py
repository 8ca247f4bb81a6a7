"""`evaluate`, with its checks, beside AutoAttack's standard version, on five checkpoints.

Key 0 is the first call of a new process, with no persistent cache. Each later key is a further
call there, with the weights loaded anew. AutoAttack runs once. With `--ensemble`, so does
`jaxrobust.autoattack.AutoAttack`, on the same module, in a new process and with its checks.
"""

import json
import multiprocessing
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import jax

import jaxrobust as jrb
from benchmarks import common
from benchmarks.checkpoints import CHECKPOINTS, Checkpoint

KEYS = range(3)


class Result(NamedTuple):
    survivors: int
    passes: int
    seconds: float
    withheld: bool = False

    def __str__(self) -> str:
        return f"{self.survivors}" + " (withheld)" * self.withheld


def run_peer(checkpoint: Checkpoint, data: Path, rows: Any) -> Result:
    from pyautoattack import AutoAttack  # Only here, so that our own process has no PyTorch.

    from benchmarks.torch_checkpoints import PassCounter, to_torch, torch_network

    net, (x, y) = torch_network(checkpoint, data), to_torch(*checkpoint.images(data, rows))
    attack = AutoAttack(net, norm=checkpoint.norm, eps=checkpoint.eps, seed=0, device="cpu")
    counter = PassCounter(net)
    (x_adv, _), seconds = common.timed(lambda: attack.run_standard_evaluation(x, y, batch_size=250))
    passes, standing = counter.passes, (net(x).argmax(1) == y) & (net(x_adv).argmax(1) == y)
    return Result(int(standing.sum()), passes, seconds)


def run_ensemble(name: str, data: Path, rows: Any) -> Result:
    from benchmarks.torch_checkpoints import to_torch, torch_network
    from jaxrobust.autoattack import AutoAttack

    jrb.use_cpu_cores()
    checkpoint = CHECKPOINTS[name]
    net, (x, y) = torch_network(checkpoint, data), to_torch(*checkpoint.images(data, rows))
    attack = AutoAttack(net, checkpoint.norm, checkpoint.eps, seed=0, verbose=False)
    x_adv, seconds = common.timed(lambda: attack.run_standard_evaluation(x, y))
    standing = (net(x).argmax(1) == y) & (net(x_adv).argmax(1) == y)
    report = attack.report
    return Result(int(standing.sum()), report.cost.passes, seconds, not report.reportable)


def run_ours(name: str, data: Path, rows: Any, preset: str = "standard") -> list[Result]:
    jrb.use_cpu_cores()
    jax.config.update("jax_enable_compilation_cache", False)
    x, y = CHECKPOINTS[name].images(data, rows)

    def once(seed: int) -> Result:
        model, threat = common.load(CHECKPOINTS[name], data)
        report, seconds = common.timed(
            lambda: jrb.evaluate(model, threat, x, y, key=jax.random.key(seed), preset=preset)
        )
        return Result(report.counts.n_survivors, report.cost.passes, seconds, not report.reportable)

    return [once(seed) for seed in KEYS]


def in_a_new_process(function: Any, *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def measure(
    case: dict[str, Any], rows: Any, data: Path, recorded: bool, ensemble: bool
) -> tuple[float, float]:
    ours = in_a_new_process(run_ours, case["model"], data, rows)
    peer = Result(case["survivors"], case["forwards"] + case["backwards"], case["seconds"])
    peer = peer if recorded else run_peer(CHECKPOINTS[case["model"]], data, rows)
    times = ours[0].seconds, statistics.median(result.seconds for result in ours[1:])
    same = []
    if ensemble:
        result = in_a_new_process(run_ensemble, case["model"], data, rows)
        same = [f"{result}, {result.seconds:.0f} s, {peer.seconds / result.seconds:.1f}x"]
    common.print_row(
        [
            f"`{case['model']}`, {case['rows']}",
            peer,
            ", ".join(map(str, ours)),
            f"{peer.passes / statistics.median(result.passes for result in ours):.1f}x",
            f"{peer.seconds:.0f} s",
            *(f"{seconds:.1f} s, {peer.seconds / seconds:.1f}x" for seconds in times),
            *same,
        ]
    )
    return peer.seconds / times[0], peer.seconds / times[1]


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--recorded", action="store_true", help="use AutoAttack's stored figures")
    parser.add_argument("--ensemble", action="store_true", help="run our copy of AutoAttack too")
    parser.add_argument("--hard", action="store_true", help="take the 20 rows that a solver breaks")
    parser.add_argument("--skip", nargs="*", default=[], help="checkpoints to leave out")
    arguments = parser.parse_args()
    data, recorded = arguments.data, arguments.recorded
    cases = json.loads((data / "autoattack.json").read_text())
    jrb.use_cpu_cores()
    common.print_hardware()
    titles = "AutoAttack's survivors", "Ours", "Fewer passes", "AutoAttack"
    common.print_header(
        "Case", *titles, "Our first call", "A later call", *["Our ensemble"] * arguments.ensemble
    )
    if arguments.hard:
        (case,) = (case for case in cases if case["rows"] == "mip_unsafe")
        rows = json.loads((data / "ground_truth.json").read_text())[case["model"]]["mip_unsafe"]
        measure(case, rows, data, recorded, arguments.ensemble)
        print(
            "\n`thorough` leaves",
            *in_a_new_process(run_ours, case["model"], data, rows, "thorough"),
        )
        return
    skipped = {"mnist_abs_binary_cnn", *arguments.skip}  # That one has no gradient to compare.
    ratios = [
        measure(case, slice(case["rows"]), data, recorded, arguments.ensemble)
        for case in cases
        if case["rows"] != "mip_unsafe" and case["model"] not in skipped
    ]
    means = (f"{statistics.geometric_mean(each):.1f}x" for each in zip(*ratios, strict=True))
    common.print_row(["Geometric mean", "", "", "", "", *means])


if __name__ == "__main__":
    main()
