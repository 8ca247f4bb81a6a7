"""Published checkpoints with their products rounded as on an NVIDIA card and on a TPU.

A flip replays if it holds on the rounding model in batches of 7, and in exact float32 too.
"""

from typing import Any

import jax
import numpy as np

import jaxrobust as jrb
from benchmarks import common
from benchmarks.checkpoints import CHECKPOINTS
from jaxrobust.transforms.precision import emulate_matmuls

NAMES = ("mnist_wong_kolter_linf01", "mnist_madry_tiny", "cifar10_resnet2b_linf", "cifar10_wong_l2")
ROWS = 100


def replayed(models: list[jrb.Model], examples: jrb.AttackResult, y: Any) -> str:
    batches = np.array_split(np.asarray(examples.x_adv), len(y) // 7)
    wrong = [
        np.concatenate([jax.jit(lambda m, b: m(b))(m, b) for b in batches]).argmax(1) != y
        for m in models
    ]
    flips = np.asarray(examples.success)
    return f"{np.sum(np.all(wrong, axis=0) & flips)} of {flips.sum()}"


def main() -> None:
    jrb.use_cpu_cores()
    data, key = common.make_parser(__doc__).parse_args().data, jax.random.key(0)
    common.print_hardware()
    titles = "Survivors", "Reportable", "Flips replayed", "FMN's flips replayed"
    common.print_header("Checkpoint", "Products", *titles)
    for name in NAMES:
        (exact, threat), (x, y) = (
            common.load(CHECKPOINTS[name], data),
            CHECKPOINTS[name].images(data, slice(ROWS)),
        )
        for precision in ("tensorfloat32", "bfloat16"):
            model = emulate_matmuls(exact, precision)
            report = jrb.evaluate(model, threat, x, y, key=key)
            nearest = jrb.run(jrb.FMN(200), model, jrb.L2(np.inf), x, y, key=key)
            flips = [replayed([model, exact], found, y) for found in (report.examples, nearest)]
            common.print_row(
                [f"`{name}`", precision, report.counts.n_survivors, report.reportable, *flips]
            )
        plain, fast = (
            jrb.evaluate(exact, threat, x, y, key=key, checks=False, bfloat16_search=narrow)
            for narrow in (False, True)
        )
        left = f"{plain.counts.n_survivors}, and {fast.counts.n_survivors} with `bfloat16_search`"
        common.print_row([f"`{name}`", "float32", left, "", "", ""])


if __name__ == "__main__":
    main()
