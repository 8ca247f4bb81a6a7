"""`evaluate` on ResNet-18 and ImageNet photographs, beside AutoAttack's two APGD stages.

The default radius leaves about half of the rows standing.
"""

from functools import partial

import jax
from pyautoattack import AutoAttack

import jaxrobust as jrb
from benchmarks import common
from benchmarks.torch_checkpoints import Network, PassCounter, resnet18, to_torch
from examples import imagenet_resnet18 as example


def run_peer(x: jax.Array, y: jax.Array, eps: float) -> tuple[int, int]:
    weights = {name: value for name, value in example.download().items() if value.dtype.kind == "f"}
    net = Network(partial(resnet18, mean=example.MEAN, std=example.STD), weights).eval()
    attack = AutoAttack(net, norm="Linf", eps=eps, seed=0, device="cpu")
    attack.attacks_to_run = ["apgd-ce", "apgd-t"]
    counter, (images, labels) = PassCounter(net), to_torch(x, y)
    found, _ = attack.run_standard_evaluation(images, labels, batch_size=16)
    passes = counter.passes
    return int(((net(images).argmax(1) == labels) & (net(found).argmax(1) == labels)).sum()), passes


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--eps", type=float, default=0.1, help="in 255ths")
    arguments = parser.parse_args()
    jrb.use_cpu_cores()
    x, y = (a[: arguments.rows] for a in example.photographs(arguments.data / "imagenet_64.npz"))
    model, eps = jrb.from_nnx(example.pretrained()), arguments.eps / 255
    common.print_hardware()
    common.print_header("Search", "Survivors", "Passes", "Time")
    search = partial(jrb.evaluate, model, jrb.Linf(eps), x, y, key=jax.random.key(0), checks=False)
    for preset in ("quick", "standard"):
        report, seconds = common.timed(partial(search, preset=preset))
        left, passes = report.counts.n_survivors, report.cost.passes
        common.print_row([f"`{preset}`", left, f"{passes:,}", f"{seconds:.0f} s"])
    (left, passes), seconds = common.timed(lambda: run_peer(x, y, eps))
    common.print_row(["APGD-CE and APGD-T", left, f"{passes:,}", f"{seconds:.0f} s"])


if __name__ == "__main__":
    main()
