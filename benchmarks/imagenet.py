"""ResNet-18 in Flax NNX on the ImageNet photographs: `evaluate`, and PGD-10 beside torchattacks."""

from functools import partial
from pathlib import Path

import jax

import jaxrobust as jrb
from benchmarks import common
from examples import imagenet_resnet18 as example

STEPS, STEP_SIZE, EPS = 10, 0.25, 4 / 255


def beside_torchattacks(path: Path) -> None:
    import torch  # Only now, so that it has no part in the peak memory.
    import torchattacks

    from benchmarks.torch_checkpoints import Network, resnet18, to_torch

    weights = {name: value for name, value in example.download().items() if value.dtype.kind == "f"}
    net, (x, y) = (
        Network(partial(resnet18, mean=example.MEAN, std=example.STD), weights).eval(),
        example.photographs(path),
    )
    (images, labels), model = to_torch(x, y), jrb.from_nnx(example.pretrained())
    correct, peer = (
        net(images).argmax(1) == labels,
        torchattacks.PGD(net, EPS, STEP_SIZE * EPS, STEPS),
    )

    def ours(until: str) -> int:
        attack = jrb.PGD(STEPS, step_size=STEP_SIZE)
        return int(
            jrb.run(
                attack, model, jrb.Linf(EPS), x, y, key=jax.random.key(0), until=until
            ).success.sum()
        )

    def theirs() -> int:
        found = torch.cat(list(map(peer, images.split(8), labels.split(8))))
        return int((correct & (net(found).argmax(1) != labels)).sum())

    ours("success")
    runs = {
        "torchattacks, batch 8": theirs,
        "`run`": partial(ours, "success"),
        '`run`, `until="budget"`': partial(ours, "budget"),
    }
    common.print_header("PGD-10", "Flips", "Warm time")
    for name, run in runs.items():
        flips, seconds = common.timed(run)
        common.print_row([name, flips, f"{seconds:.1f} s"])


def main() -> None:
    path = common.make_parser(__doc__).parse_args().data / "imagenet_64.npz"
    jrb.use_cpu_cores()
    common.print_hardware()
    report, seconds = common.timed(lambda: example.evaluate(path))
    print(f"{report.verdict}\n{report.counts}, {report.cost}")
    print(f"`evaluate` took {seconds:.0f} s, with a peak of {common.peak_bytes() / 1e9:.2f} GB\n")
    beside_torchattacks(path)


if __name__ == "__main__":
    main()
