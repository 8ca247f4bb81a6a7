"""`estimate` beside the time and passes that `evaluate` then takes, and how `time_limit` is kept.

Each case has a process of its own, so that no program is compiled beforehand. The overshoot is
that of a run whose limit is half of the time that the whole one took.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax

import jaxrobust as jrb
from benchmarks import common
from benchmarks.checkpoints import CHECKPOINTS


class Case(NamedTuple):
    """Makes a model, a threat and some rows from the data folder, and how many rows by default."""

    make: Callable[[Path, int], tuple[Any, ...]]
    rows: int


def checkpoint(name: str, eps: float | None, first: int, data: Path, rows: int) -> tuple[Any, ...]:
    model, threat = common.load(CHECKPOINTS[name], data)
    images = CHECKPOINTS[name].images(data, slice(first, first + rows))
    return model, threat if eps is None else threat.with_eps(eps), *images, None


def resnet18(eps: float, data: Path, rows: int) -> tuple[Any, ...]:
    from examples import imagenet_resnet18 as example

    x, y = (array[:rows] for array in example.photographs(data / "imagenet_64.npz"))
    return jrb.from_nnx(example.pretrained()), jrb.Linf(eps), x, y, None


def vision_transformer(data: Path, rows: int) -> tuple[Any, ...]:
    from benchmarks import trained

    images = CHECKPOINTS["mnist_abs_cnn"].images(data, slice(5000, 5000 + rows))
    return trained.trained(trained.Transformer(), data, 0.1), jrb.Linf(0.1), *images, None


def defended(name: str, data: Path, rows: int) -> tuple[Any, ...]:
    from benchmarks.defence_zoo import defences

    defence = next((each for each in defences(data) if name in each.name), None)
    if defence is None:
        raise SystemExit(f"{name!r} is neither one of {list(CASES)}, nor in a defence's name.")
    images = defence.checkpoint.images(data, slice(rows))
    return defence.model, jrb.Linf(defence.eps), *images, defence.detector


def published(name: str, rows: int, eps: float | None = None, first: int = 0) -> Case:
    return Case(partial(checkpoint, name, eps, first), rows)


CASES = {
    "wong_kolter": published("mnist_wong_kolter_linf01", 500),
    "madry": published("mnist_madry_tiny", 500),
    "resnet2b": published("cifar10_resnet2b_linf", 500),
    "wong_l2": published("cifar10_wong_l2", 500),
    "trades": published("mnist_trades_linf", 200),
    "resnet2b_4": published("cifar10_resnet2b_linf", 300, 4 / 255, 500),
    "resnet2b_8": published("cifar10_resnet2b_linf", 300, 8 / 255, 500),
    "wong_l2_1": published("cifar10_wong_l2", 300, 1.0, 500),
    "wong_kolter_0.16": published("mnist_wong_kolter_linf01", 200, 0.16, 5000),
    "abs_cnn_0.12": published("mnist_abs_cnn", 48, 0.12, 5000),
    "abs_cnn": published("mnist_abs_cnn", 200),
    "abs_binary_cnn": published("mnist_abs_binary_cnn", 64),
    "transformer": Case(vision_transformer, 200),
    "resnet18_0.25": Case(partial(resnet18, 0.25 / 255), 4),
    "resnet18_0.07": Case(partial(resnet18, 0.07 / 255), 4),
}


def measure(name: str, arguments: argparse.Namespace) -> list[str]:
    jrb.use_cpu_cores()
    case = CASES.get(name) or Case(partial(defended, name), 64)
    *problem, detector = case.make(arguments.data, arguments.rows or case.rows)
    options = {"key": jax.random.key(0), "preset": arguments.preset, "detector": detector}
    estimate, took = common.timed(lambda: jrb.estimate(*problem, **options, progress=False))
    evaluate = partial(jrb.evaluate, *problem, **options, progress=False)
    report, seconds = common.timed(evaluate)
    (soonest, latest), (fewest, most), passes = (
        estimate.seconds,
        estimate.passes,
        report.cost.passes,
    )
    within = soonest <= seconds <= latest, fewest <= passes <= most
    limit, start = min(seconds / 2, arguments.longest_limit), time.perf_counter()
    capped = evaluate(time_limit=limit)
    over = time.perf_counter() - start - limit
    return [
        f"{name}, {len(problem[2])}",
        f"{report.counts.n_survivors}",
        f"{took:.0f} s",
        f"{soonest:.1f} to {latest:.1f} s",
        f"{seconds:.1f} s" + " (outside)" * (not within[0]),
        f"{fewest:,} to {most:,}",
        f"{passes:,}" + " (outside)" * (not within[1]),
        f"{over:+.1f} s on {limit:.1f} s" if capped.unfinished else "It finished",
    ]


def main() -> None:
    parser = common.make_parser(__doc__)
    names = f"of {', '.join(CASES)}, or parts of the names in benchmarks.defences"
    parser.add_argument("--only", nargs="*", default=list(CASES), help=names)
    parser.add_argument("--rows", type=int, help="in place of each case's own")
    parser.add_argument("--preset", default="standard")
    parser.add_argument("--longest-limit", type=float, default=30, metavar="SECONDS")
    arguments = parser.parse_args()
    jrb.use_cpu_cores()
    common.print_hardware()
    titles = "The trial", "Estimate", "`evaluate`", "Estimated passes", "Passes", "Overshoot"
    common.print_header("Case, rows", "Survivors", *titles)
    fresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        for row in pool.map(partial(measure, arguments=arguments), arguments.only):
            common.print_row(row)


if __name__ == "__main__":
    main()
