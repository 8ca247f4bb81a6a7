"""`evaluate`, without its checks, on ResNet-18 beside AutoAttack's two APGD stages.

The default radius leaves about a third of the rows standing.
"""

from functools import partial

import jaxrobust as jrb
from benchmarks import common, peer
from benchmarks.torch_checkpoints import Network, resnet18
from examples import imagenet_resnet18 as example


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--eps", type=float, default=0.07, help="in 255ths")
    arguments = parser.parse_args()
    jrb.use_cpu_cores()
    x, y = (a[: arguments.rows] for a in example.photographs(arguments.data / "imagenet_64.npz"))
    model = jrb.from_nnx(example.pretrained())
    threat = jrb.Linf(arguments.eps / 255)
    common.print_hardware()
    common.print_header("Search", "Survivors", "Passes", "Time")

    def print_line(name: str, result: common.Result) -> None:
        common.print_row([name, result.survivors, f"{result.passes:,}", f"{result.seconds:.0f} s"])

    for preset in ("standard", "quick"):
        search = partial(jrb.evaluate, model, threat, x, y, key=0, checks=False, preset=preset)
        print_line(f"`{preset}`", common.Result.of(*common.timed(search)))
    weights = {name: value for name, value in example.download().items() if value.dtype.kind == "f"}
    net = Network(partial(resnet18, mean=example.MEAN, std=example.STD), weights).eval()
    print_line("APGD-CE and APGD-T", peer.autoattack(net, threat, x, y, 16, ["apgd-ce", "apgd-t"]))


if __name__ == "__main__":
    main()
