"""`evaluate`, with no hints, on each defence in JAX and on its twin in PyTorch.

The figures are robust accuracies on the rows of `benchmarks.defences`. Each time includes
compiling. The JPEG of CIFAR-10 is torchvision's, so those cases need that package.
"""

from typing import Any

import jax

import jaxrobust as jrb
from benchmarks import common
from benchmarks.defence_zoo import defences
from benchmarks.defences import figure
from benchmarks.torch_defence_zoo import twin


def evaluated(model: jrb.Model, eps: float, x: Any, y: Any, detector: Any) -> list[str]:
    jax.clear_caches()
    report, seconds = common.timed(
        lambda: jrb.evaluate(model, jrb.Linf(eps), x, y, key=jax.random.key(0), detector=detector)
    )
    return [figure(report), f"{seconds:.0f} s"]


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the defences' names")
    parser.add_argument("--torch-only", action="store_true", help="leave out the runs in JAX")
    arguments = parser.parse_args()
    jrb.use_cpu_cores()
    common.print_hardware()
    common.print_header("Defence", "JAX", "Its time", "PyTorch", "Its time", "How it runs")
    for defence in defences(arguments.data):
        if any(part in defence.name for part in arguments.only):
            x, y = defence.images(arguments.data)
            model, detector = twin(defence, arguments.data)
            ours = ["", ""]
            if not arguments.torch_only:
                ours = evaluated(defence.model, defence.eps, x, y, defence.detector)
            theirs = evaluated(model, defence.eps, x.transpose(0, 3, 1, 2), y, detector)
            common.print_row([defence.name, *ours, *theirs, model.note])


if __name__ == "__main__":
    main()
