"""PGD at its full budget through `from_torch`, beside torchattacks, on four real-size models.

The weights are random, since every step is taken whatever they are. Each row's label is the
model's own prediction. Both libraries attack the same module. A run of no steps warms ours up.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torchattacks
from torch import nn

import jaxrobust as jrb
from benchmarks import common
from benchmarks.large_models import TorchLayers, resnet, wide_resnet

EPS, STEP_SIZE = 4 / 255, 0.25


class VisionTransformer(nn.Module):
    """ViT-S/16 (Dosovitskiy et al. 2021, Touvron et al. 2021)."""

    def __init__(self, width: int = 384, depth: int = 12, heads: int = 6) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, 197, width))
        options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        layers = (
            nn.TransformerEncoderLayer(width, heads, 4 * width, **options) for _ in range(depth)
        )
        self.blocks, self.norm = nn.Sequential(*layers), nn.LayerNorm(width)
        self.head = nn.Linear(width, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.patches(2 * x - 1).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(len(x), -1, -1), x], dim=1) + self.positions
        return self.head(self.norm(self.blocks(x))[:, 0])


MODELS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "ResNet-18": (partial(TorchLayers, partial(resnet, blocks=(2, 2, 2, 2), basic=True)), 224),
    "ResNet-50": (partial(TorchLayers, resnet), 224),
    "WRN-28-10": (partial(TorchLayers, wide_resnet), 32),
    "ViT-S/16": (VisionTransformer, 224),
}


def built(name: str, rows: int) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    """Frozen, so that the peer pays for no gradient of a weight."""
    torch.manual_seed(0)
    make, side = MODELS[name]
    net, x = make(), torch.rand(rows, 3, side, side)
    with torch.no_grad():
        net(x[:2])
        return net.eval().requires_grad_(False), x, net(x).argmax(1)


def measure(name: str, rows: int, steps: int, repeats: int) -> list[str]:
    net, x, y = built(name, rows)
    attack = jrb.PGD(steps, step_size=STEP_SIZE)
    peer = torchattacks.PGD(net, EPS, STEP_SIZE * EPS, steps)

    def ours(model: jrb.Model, attack: jrb.PGD = attack) -> None:
        result = jrb.run(attack, model, jrb.Linf(EPS), x, y, key=0, until="budget")
        flips[model is default] = int(result.success.sum())

    def theirs() -> None:
        flips["theirs"] = int((net(peer(x, y)).argmax(1) != y).sum())

    flips: dict[object, int] = {}
    direct, default = jrb.from_torch(net, compile=False), jrb.from_torch(net)
    warm_up = [common.timed(partial(ours, m, jrb.PGD(0)))[1] for m in (direct, default)]
    runs = {"theirs": theirs, "direct": partial(ours, direct), "default": partial(ours, default)}
    slow, *times = common.in_turn(runs, repeats).values()
    return [
        name,
        f"{statistics.median(slow):.1f} s",
        *(f"{common.median_ratio(slow, each):.2f}" for each in times),
        ", ".join(map(str, flips.values())),
        ", ".join(f"{seconds:.0f} s" for seconds in warm_up),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    jrb.use_cpu_cores()
    common.print_hardware()
    common.print_header(
        "Model",
        "torchattacks",
        "Speed-up: `compile=False`",
        "By default",
        "Flips",
        "Warming up",
    )
    for name in arguments.only:
        common.print_row(measure(name, arguments.rows, arguments.steps, arguments.repeats))


if __name__ == "__main__":
    main()
