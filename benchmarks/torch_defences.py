"""`evaluate`, with no hints, on each defence in JAX and on its twin in PyTorch.

The figures are robust accuracies on the first 100 MNIST test rows. Each time includes compiling.
"""

from typing import Any

import jax

import jaxrobust as jrb
from benchmarks import common
from benchmarks.checkpoints import CHECKPOINTS
from benchmarks.defence_zoo import defences
from benchmarks.torch_defence_zoo import twin

ROWS = 100


def evaluated(model: jrb.Model, eps: float, x: Any, y: Any, detector: Any) -> tuple[str, float]:
    jax.clear_caches()
    report, seconds = common.timed(
        lambda: jrb.evaluate(model, jrb.Linf(eps), x, y, key=jax.random.key(0), detector=detector)
    )
    if withheld := [name for name, check in report.checks.items() if check.withholds]:
        return f"withheld: {', '.join(withheld)}", seconds
    return f"{100 * report.robust_accuracy:.1f}", seconds


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the defences' names")
    arguments = parser.parse_args()
    jrb.use_cpu_cores()
    x, y = CHECKPOINTS["mnist_abs_cnn"].images(arguments.data, slice(ROWS))
    common.print_hardware()
    common.print_header("Defence", "JAX", "PyTorch", "Ratio of times", "How it runs")
    for defence in defences(arguments.data):
        if any(part in defence.name for part in arguments.only):
            model, detector = twin(defence)
            ours, fast = evaluated(defence.model, defence.eps, x, y, defence.detector)
            theirs, slow = evaluated(model, defence.eps, x.transpose(0, 3, 1, 2), y, detector)
            common.print_row([defence.name, ours, theirs, f"{slow / fast:.2f}", model.note])


if __name__ == "__main__":
    main()
