"""`evaluate`, with no hints, on each defence in JAX and on its twin in PyTorch.

The figures are robust accuracies on the rows of `benchmarks.defences`. Each time includes
compiling. The JPEG of CIFAR-10 is torchvision's, so those cases need that package.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

import jaxrobust as jrb
from benchmarks import common, costly_zoo
from benchmarks.checkpoints import CHECKPOINTS
from benchmarks.defence_zoo import defences
from benchmarks.defences import figure
from benchmarks.torch_defence_zoo import twin


class Twins(NamedTuple):
    """Each side is a model and any detector. The images have their channels last."""

    name: str
    in_jax: tuple[jrb.Model, Any]
    in_torch: tuple[jrb.Model, Any]
    eps: float
    rows: tuple[Any, Any]


def all_twins(data: Path) -> Iterator[Twins]:
    rows = CHECKPOINTS["mnist_abs_cnn"].images(data, slice(costly_zoo.ROWS))
    for name, in_jax, in_torch in costly_zoo.twins(data):
        yield Twins(name, (in_jax, None), (in_torch, None), costly_zoo.EPS, rows)
    for each in defences(data):
        in_jax = each.model, each.detector
        yield Twins(each.name, in_jax, twin(each, data), each.eps, each.images(data))


def evaluated(model: jrb.Model, detector: Any, eps: float, x: Any, y: Any) -> tuple[Any, float]:
    jax.clear_caches()
    return common.timed(lambda: jrb.evaluate(model, jrb.Linf(eps), x, y, key=0, detector=detector))


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the defences' names")
    arguments = parser.parse_args()
    jrb.use_cpu_cores()
    common.print_hardware()
    common.print_header("Defence", "JAX", "PyTorch", "Their times", "Ratio", "How it runs")
    for name, in_jax, in_torch, eps, (x, y) in all_twins(arguments.data):
        if any(part in name for part in arguments.only):
            ours, fast = evaluated(*in_jax, eps, x, y)
            theirs, slow = evaluated(*in_torch, eps, x.transpose(0, 3, 1, 2), y)
            times = f"{fast:.0f} s, {slow:.0f} s"
            path = theirs.checks["translation"].evidence["ran"]
            common.print_row(
                [name, figure(ours), figure(theirs), times, f"{slow / fast:.2f}", path]
            )


if __name__ == "__main__":
    main()
