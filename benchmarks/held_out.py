"""The standard preset on models, rows and radii that played no part in choosing its settings.

The yardstick is AutoAttack's gradient stages, APGD on cross-entropy and then on 9 targets, run by
this library. On ResNet-18 it is the first stage alone, which keeps the run short.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

import jaxrobust as jrb
from benchmarks import common, purifier_zoo, transformer
from benchmarks.checkpoints import CHECKPOINTS
from examples import imagenet_resnet18 as resnet18

BOTH_STAGES = (jrb.APGD(), jrb.APGD(targets=9))


def cases(data: Path) -> Iterator[tuple[str, jrb.Model, jrb.Threat, Any, Any]]:
    for name, threat, label, rows in (
        ("cifar10_resnet2b_linf", jrb.Linf(4 / 255), "Linf 4/255", slice(500, 800)),
        ("cifar10_resnet2b_linf", jrb.Linf(8 / 255), "Linf 8/255", slice(500, 800)),
        ("cifar10_wong_l2", jrb.L2(1.0), "L2 1", slice(500, 800)),
        ("mnist_wong_kolter_linf01", jrb.Linf(0.16), "Linf 0.16", slice(5000, 5200)),
        ("mnist_abs_cnn", jrb.Linf(0.12), "ELU, Linf 0.12", slice(5000, 5048)),
    ):
        model, images = (
            common.load(CHECKPOINTS[name], data)[0],
            CHECKPOINTS[name].images(data, rows),
        )
        yield f"`{name}`, {label}", model, threat, images, BOTH_STAGES
    soap = purifier_zoo.CHECKPOINT
    model, images = common.load(soap, data)[0], soap.images(data, slice(100, 132))
    yield f"`{soap.name}`, unpurified, Linf 1/255", model, jrb.Linf(1 / 255), images, BOTH_STAGES
    threat, images = jrb.Linf(0.1), CHECKPOINTS["mnist_abs_cnn"].images(data, slice(5000, 5200))
    model = transformer.trained(data, threat=threat)
    yield "`transformer`, trained with PGD, Linf 0.1", model, threat, images, BOTH_STAGES
    model = jrb.from_nnx(resnet18.pretrained())
    images = [array[:4] for array in resnet18.photographs(data / "imagenet_64.npz")]
    yield "`resnet18.a1_in1k`, Linf 0.25/255", model, jrb.Linf(0.25 / 255), images, BOTH_STAGES[:1]


def main() -> None:
    data = common.make_parser(__doc__).parse_args().data
    jrb.use_cpu_cores()
    common.print_hardware()
    common.print_header(
        "Case", "Correct", "`standard`: survivors", "Passes", "APGD: survivors", "Passes"
    )
    for label, model, threat, (x, y), yardstick in cases(data):
        cells = []
        for attacks in (None, yardstick):
            report = jrb.evaluate(
                model, threat, x, y, key=jax.random.key(0), attacks=attacks, checks=False
            )
            cells += [
                report.counts.n_survivors,
                f"{report.cost.forwards + report.cost.backwards:,}",
            ]
        common.print_row([label, f"{report.counts.n_clean_correct} of {len(x)}", *cells])


if __name__ == "__main__":
    main()
