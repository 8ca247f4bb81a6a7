"""`evaluate`, with no hints, beside defence-specific attacks on SOAP and a diffusion purifier.

Every figure is the accuracy on the first CIFAR-10 test rows under Linf, and for the diffusion
purifier the expected accuracy. Times are the process's CPU seconds.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

import jaxrobust as jrb
from benchmarks import common
from benchmarks import purifier_zoo as zoo
from jaxrobust.transforms.fast import plain_layout

T = TypeVar("T")
DRAWS, EOT_SAMPLES = 128, 16
SOAPS = (("SOAP, one radius", zoo.ONE_RADIUS, 32), ("SOAP, all radii", zoo.ALL_RADII, 8))
pgd = partial(jrb.PGD, 40, step_size=2, decay=1, momentum=0.5, smoothing=0.1, loss=jrb.log_odds)


class Purifier(NamedTuple):
    name: str
    rows: int
    model: jrb.Model
    specific: list[tuple[jrb.Model, jrb.PGD]]  # BPDA comes first.
    in_torch: Callable[[], jrb.Model] | None = None


def purifiers(data: Path, wanted: Callable[[str], bool]) -> Iterator[Purifier]:
    def in_torch(radii: tuple[float, ...]) -> jrb.Model:
        from benchmarks.torch_purifier_zoo import torch_soap

        return torch_soap(radii, data)

    w = jax.device_put(zoo.CHECKPOINT.weights(data))
    for name, radii, rows in (each for each in SOAPS if wanted(each[0])):
        model = jrb.from_function(partial(zoo.soap, radii), w)
        bpda, mean = (jrb.from_function(partial(zoo.soap_by_hand, radii, a), w) for a in (0, 1))
        specific = [(bpda, pgd()), (mean, pgd(2))]
        yield Purifier(name, rows, model, specific, partial(in_torch, radii))
    if wanted("diffusion"):
        both = w, zoo.train_denoiser(data)
        bpda, model = (
            jrb.from_function(apply, both, stochastic=True)
            for apply in (zoo.diffusion_by_bpda, zoo.diffusion)
        )
        attack = pgd(eot_samples=EOT_SAMPLES)
        yield Purifier("diffusion", 16, model, [(bpda, attack), (model, attack)])


@jax.jit
def predict(model: jrb.Model, x: jax.Array, key: jax.Array) -> jax.Array:
    return plain_layout(model.predict_rows)(x, jax.random.split(key, len(x))).argmax(1)


def accuracy(model: jrb.Model, points: list[np.ndarray], y: np.ndarray) -> str:
    """Choose each row's worst point on some draws, and score it on others."""

    def right(x: np.ndarray, seed: int) -> np.ndarray:
        keys = jax.random.split(jax.random.key(seed), DRAWS if model.stochastic else 1)
        return np.mean([predict(model, x, key) == y for key in keys], 0)

    worst = np.argmin([right(x, 1) for x in points], axis=0) if points[1:] else 0
    return f"{100 * right(np.stack(points)[worst, np.arange(len(y))], 2).mean():.1f}"


def specific_points(purifier: Purifier, threat: jrb.Threat, x: np.ndarray, y: np.ndarray) -> Any:
    """Each defence-specific attack's points. Unless draws decide, a fallen row is left alone."""
    found = []
    for guide, attack in purifier.specific:
        result = jrb.run(attack, guide, threat, x, y, key=jax.random.key(1), tile=2)
        found.append(np.asarray(result.x_adv))
        if guide.stochastic:
            continue
        if not (result.clean_correct & ~result.success).any():
            break
        x = np.where(result.success[:, None, None, None], result.x_adv, x)
    return found


def spent(function: Callable[[], T], again: bool) -> tuple[T, str]:
    """The result, and the time of the first call, or else of a second, which compiles nothing."""
    for _ in range(1 + again):
        start = time.process_time()
        result = function()
    return result, f"{time.process_time() - start:.1f} s"


def figure(report: jrb.EvaluationReport, checked: bool) -> str:
    if checked and not report.reportable:
        return f"withheld: {', '.join(n for n, c in report.checks.items() if c.withholds)}"
    examples = report.examples
    if examples.failure_probability is not None:
        return f"{100 * (1 - examples.failure_probability.mean()):.1f}"
    return f"{100 * np.mean(examples.clean_correct & ~examples.success):.1f}"


def measure(purifier: Purifier, eps: int, arguments: argparse.Namespace) -> None:
    x, y = zoo.CHECKPOINT.images(arguments.data, slice(arguments.rows or purifier.rows))
    threat, checks = jrb.Linf(eps / 255), not arguments.unchecked
    cells = [purifier.name, f"{eps}/255", len(x), accuracy(purifier.model, [x], y), *[""] * 7]

    def evaluated(model: jrb.Model, x: np.ndarray) -> tuple[str, str]:
        options = {"key": jax.random.key(0), "preset": arguments.preset, "draws": DRAWS}
        run = partial(jrb.evaluate, model, threat, x, y, checks=checks, **options)
        report, seconds = spent(run, arguments.warm)
        if "reports" in arguments.columns:
            print(report)
        return figure(report, checks), seconds

    if "specific" in arguments.columns:
        found, cells[6] = spent(partial(specific_points, purifier, threat, x, y), arguments.warm)
        cells[4:6] = (accuracy(purifier.model, [x, *each], y) for each in (found[:1], found))
    if "jax" in arguments.columns:
        cells[7:9] = evaluated(purifier.model, x)
    if "torch" in arguments.columns and purifier.in_torch:
        cells[9:] = evaluated(purifier.in_torch(), x.transpose(0, 3, 1, 2))
    common.print_row(cells)


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the purifiers' names")
    parser.add_argument("--eps", nargs="*", type=int, default=[8, 2], help="in 255ths")
    parser.add_argument(
        "--rows", type=int, choices=range(1, zoo.TRAINING_ROWS.start + 1), metavar="N"
    )
    parser.add_argument("--preset", default="quick")
    parser.add_argument("--unchecked", action="store_true", help="pass checks=False")
    parser.add_argument("--warm", action="store_true", help="time a second call, without compiling")
    usual = ["specific", "jax", "torch"]
    parser.add_argument("--columns", nargs="*", default=usual, choices=[*usual, "reports"])
    arguments = parser.parse_args()
    common.print_hardware()
    attacks = "BPDA", "Specific", "Its time", "`evaluate`", "Its time", "In PyTorch", "Its time"
    common.print_header("Purifier", "eps", "Rows", "Clean", *attacks)
    for purifier in purifiers(arguments.data, lambda name: any(p in name for p in arguments.only)):
        for eps in arguments.eps:
            measure(purifier, eps, arguments)


if __name__ == "__main__":
    main()
