"""The defences of `defence_zoo`, in ordinary PyTorch on NCHW batches, with no hints."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

import jaxrobust as jrb
from benchmarks import coarse_zoo, torch_checkpoints, torch_coarse_zoo
from benchmarks.defence_zoo import LEVELS, PURIFIER_STEPS, TEMPERATURE, Defence

Stage = Callable[[Tensor], Tensor]


class Network(nn.Module):
    def __init__(self, weights: dict[str, Any], activation: Stage = torch.relu) -> None:
        super().__init__()
        self.first = nn.Conv2d(weights["first.weight"].shape[1], 8, 4, 2, 1)
        self.second = nn.Conv2d(8, 16, 4, 2, 1)
        self.hidden, self.last = nn.Linear(784, 64), nn.Linear(64, 10)
        self.activation = activation
        self.load_state_dict({name: torch.tensor(np.array(w)) for name, w in weights.items()})

    def forward(self, x: Tensor) -> Tensor:
        x = self.activation(self.second(self.activation(self.first(x))))
        return self.last(self.hidden(x.flatten(1)).relu())


class Defended(nn.Module):
    def __init__(self, stage: Stage, network: Stage) -> None:
        super().__init__()
        self.stage, self.network = stage, network

    def forward(self, x: Tensor) -> Tensor:
        return self.network(self.stage(x))


def reduce_bits(x: Tensor) -> Tensor:
    return (x * 255).to(torch.uint8) // 16 / 15


def thermometer(x: Tensor) -> Tensor:
    level = (x[:, 0] * LEVELS).floor().clamp(max=LEVELS - 1).long()
    return torch.ones(LEVELS, LEVELS).tril()[level].permute(0, 3, 1, 2)


def jpeg(x: Tensor) -> Tensor:
    results = []
    for image in (255 * x.detach()).round().to(torch.uint8).numpy():
        Image.fromarray(image[0]).save(file := io.BytesIO(), "JPEG", quality=50)
        results.append(np.asarray(Image.open(file), np.float32)[None] / 255)
    return torch.from_numpy(np.stack(results))


def median_filter(x: Tensor) -> Tensor:
    windows = functional.pad(x, (1, 1, 1, 1), "replicate").unfold(2, 3, 1).unfold(3, 3, 1)
    return windows.flatten(-2).median(-1).values


def winners(x: Tensor) -> Tensor:
    return x * (x >= x.topk(2, dim=1).values[:, -1:]).float()


def purify(x: Tensor) -> Tensor:
    z = torch.zeros_like(x)
    with torch.no_grad():
        for _ in range(PURIFIER_STEPS):
            pull = sum((z - z.roll(shift, axis)).sign() for shift in (1, -1) for axis in (2, 3))
            z -= 0.3 * (z - x + 0.03 * pull)
    return z


def resize_and_pad(x: Tensor) -> Tensor:
    scale = 0.85 + 0.15 * torch.rand(())
    shift = (2 * torch.rand(2, 1) - 1) * (1 - scale)
    matrix = torch.cat([torch.eye(2), shift], dim=1) / scale
    grid = functional.affine_grid(matrix.expand(len(x), 2, 3), x.shape, align_corners=False)
    return functional.grid_sample(x, grid, align_corners=False)


def prune(x: Tensor) -> Tensor:
    x = x.relu()
    kept = -torch.expm1(-x / (x.mean((1, 2, 3), keepdim=True) + 1e-9))
    return torch.where(torch.rand_like(x) < kept, x / kept.clamp(min=1e-6), 0)


class SqueezingScore(Network):
    def forward(self, x: Tensor) -> Tensor:
        plain, squeezed = super().forward(x), super().forward(torch.round(4 * x) / 4)
        return (plain.softmax(1) - squeezed.softmax(1)).abs().sum(1)


STAGES: dict[str, Stage] = {
    "bit-depth reduction": reduce_bits,
    "thermometer encoding": thermometer,
    "JPEG, through Pillow": jpeg,
    "median filter": median_filter,
    "iterative purifier": purify,
    "input noise": lambda x: x + 0.2 * torch.randn_like(x),
    "random resize and pad": resize_and_pad,
}
ACTIVATIONS: dict[str, Stage] = {
    "k-winners-take-all": winners,
    "stochastic activation pruning": prune,
}


def twin(defence: Defence, data: Path) -> tuple[jrb.Model, jrb.Detector | None]:
    """The defence in PyTorch, with the same weights."""
    if defence.checkpoint is coarse_zoo.CHECKPOINT:
        return jrb.from_torch(torch_coarse_zoo.twin(defence.name, data)), None
    name, weights = defence.name, defence.model.weights
    if name == "input binarisation":
        arrays = {part: np.array(weight) for part, weight in weights.items()}
        module = torch_checkpoints.Network(torch_checkpoints.abs_cnn, arrays)
        module = Defended(lambda x: (x >= 0.5).float(), module)
    else:
        module = Network(weights, ACTIVATIONS.get(name, torch.relu))
    if name in STAGES:
        module = Defended(STAGES[name], module)
    if name == "distillation":
        module = Defended(module, lambda logits: (TEMPERATURE * logits).softmax(1))
    model = jrb.from_torch(module, output=defence.model.output, stochastic=defence.model.stochastic)
    if defence.detector is None:
        return model, None
    return model, jrb.Detector(jrb.from_torch(SqueezingScore(weights)), defence.detector.threshold)
