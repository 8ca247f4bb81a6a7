"""The defences of `coarse_zoo`, in ordinary PyTorch on NCHW batches, with no hints."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import coarse_zoo as zoo
from benchmarks.torch_checkpoints import Network, resnet2b

Stage = Callable[[Tensor], Tensor]


class Preprocessing(nn.Module):
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, x: Tensor) -> Tensor:
        return self.stage(x)


def jpeg(quality: int, x: Tensor) -> Tensor:
    from torchvision.transforms import v2  # Only these three need it.

    return v2.JPEG((quality, quality))((255 * x).round().to(torch.uint8)) / 255


def hadamard(x: Tensor) -> Tensor:
    basis = torch.tensor(zoo.HADAMARD)
    blocks = (x - 0.5).reshape(-1, 3, 4, 8, 4, 8).transpose(3, 4)
    levels = torch.round(basis @ blocks @ basis.T / zoo.CODEC_STEP)
    blocks = basis.T @ (levels * zoo.CODEC_STEP) @ basis
    return (blocks.transpose(3, 4).reshape(x.shape) + 0.5).clamp(0, 1)


def opaque_hadamard(x: Tensor) -> Tensor:
    images = zoo.hadamard_in_numpy(x.detach().permute(0, 2, 3, 1).numpy())
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def haar(x: Tensor, levels: int = 3) -> Tensor:
    if not levels:
        return x
    mix = torch.tensor(zoo.HAAR)
    bands = functional.pixel_unshuffle(x, 2).unflatten(1, (3, 4)).movedim(2, -1) @ mix
    details = torch.trunc(bands[..., 1:] / zoo.HAAR_STEP) * zoo.HAAR_STEP
    bands = torch.cat([haar(bands[..., 0], levels - 1)[..., None], details], dim=-1)
    return functional.pixel_shuffle((bands @ mix).movedim(-1, 2).flatten(1, 2), 2)


def posterise(x: Tensor) -> Tensor:
    return torch.tensor(zoo.POSTERISED)[(255 * x).round().long()]


def nearest_colour(palette: Tensor, x: Tensor) -> Tensor:
    distances = (x.movedim(1, -1)[..., None, :] - palette).square().sum(-1)
    return palette[distances.argmin(-1)].movedim(-1, 1)


def quantised(x: Tensor) -> Tensor:
    return torch.round(x.relu() / zoo.ACTIVATION_STEP) * zoo.ACTIVATION_STEP


def twin(name: str, data: Path) -> nn.Module:
    weights = zoo.CHECKPOINT.weights(data)
    statistics = [
        [torch.tensor(each)[:, None, None] for each in pair] for pair in zoo.statistics_of(data)
    ]

    def with_gates(net: Network, x: Tensor) -> Tensor:
        layers = iter(statistics)

        def gated(x: Tensor) -> Tensor:
            mean, deviation = next(layers)
            return torch.where((x - mean).abs() < zoo.GATE * deviation, mean, x).relu()

        return resnet2b(net, x, gated)

    if name == "mean gate":
        return Network(with_gates, weights).eval()
    if name == "quantised activations":
        return Network(partial(resnet2b, activation=quantised), weights).eval()
    stages: dict[str, Stage] = {
        **{f"JPEG at quality {quality}": partial(jpeg, quality) for quality in (10, 30, 75)},
        "Hadamard codec": hadamard,
        "Hadamard codec, opaque": opaque_hadamard,
        "Haar codec": haar,
        "posterisation": posterise,
        "32-colour palette": partial(nearest_colour, torch.tensor(zoo.palette_of(data))),
    }
    return nn.Sequential(Preprocessing(stages[name]), Network(resnet2b, weights)).eval()
