"""A WRN-28-10 and a ResNet-50, each written once and run by both PyTorch and JAX.

They need no download: each is trained for a few seconds on synthetic images. That gives the cost
of the real architecture, and margins that an attack can close on some rows and not on others.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from torch import nn
from torch.nn import functional

import jaxrobust as jrb
from benchmarks import checkpoints

_PATTERNS, _BATCH = 10, 64
Architecture = Callable[[Any, Any], Any]


def wide_resnet(net: Any, x: Any, blocks: int = 4, width: int = 10) -> Any:
    """Zagoruyko and Komodakis 2016, of depth 6 * blocks + 4."""
    x = net.conv("stem", x, 16, 3)
    for group, block in itertools.product(range(3), range(blocks)):
        name, channels = f"{group}_{block}", 16 * width << group
        stride, active = 2 if group and not block else 1, net.relu(net.norm(f"{name}_norm1", x))
        skip = x if block else net.conv(f"{name}_skip", active, channels, 1, stride)
        x = net.relu(net.norm(f"{name}_norm2", net.conv(f"{name}_1", active, channels, 3, stride)))
        x = net.conv(f"{name}_2", x, channels, 3) + skip
    return net.head(net.relu(net.norm("last_norm", x)), 10)


def resnet(
    net: Any, x: Any, blocks: tuple[int, ...] = (3, 4, 6, 3), width: int = 64, basic: bool = False
) -> Any:
    """He et al. 2016, with basic blocks, or bottlenecks that stride in their 3x3 convolution."""

    def layer(name: str, x: Any, channels: int, size: int, stride: int = 1) -> Any:
        return net.norm(f"{name}_norm", net.conv(name, x, channels, size, stride))

    x = net.max_pool(net.relu(layer("stem", x, width, 7, 2)))
    for group, count in enumerate(blocks):
        for block in range(count):
            name, channels = f"{group}_{block}", width << group
            stride = 2 if group and not block else 1
            if basic:
                skip = x if stride == 1 else layer(f"{name}_skip", x, channels, 1, stride)
                x = net.relu(layer(f"{name}_1", x, channels, 3, stride))
                x = net.relu(layer(f"{name}_2", x, channels, 3) + skip)
                continue
            skip = x if block else layer(f"{name}_skip", x, 4 * channels, 1, stride)
            x = net.relu(layer(f"{name}_1", x, channels, 1))
            x = net.relu(layer(f"{name}_2", x, channels, 3, stride))
            x = net.relu(layer(f"{name}_3", x, 4 * channels, 1) + skip)
    return net.head(x, 1000)


class TorchLayers(nn.ModuleDict):
    """An architecture on NCHW batches. Each layer is made when it is first called."""

    relu = staticmethod(torch.relu_)
    max_pool = staticmethod(partial(functional.max_pool2d, kernel_size=3, stride=2, padding=1))

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.architecture(self, 2 * x - 1)

    def conv(self, name: str, x: Any, channels: int, size: int, stride: int = 1) -> Any:
        make = partial(nn.Conv2d, x.shape[1], channels, size, stride, size // 2, bias=False)
        return self._layer(name, make, x)

    def norm(self, name: str, x: Any) -> Any:
        return self._layer(name, partial(nn.BatchNorm2d, x.shape[1]), x)

    def head(self, x: Any, classes: int) -> Any:
        return self._layer("dense", partial(nn.Linear, x.shape[1], classes), x.mean((2, 3)))

    def _layer(self, name: str, make: Callable[..., nn.Module], x: Any) -> Any:
        if name not in self:
            self[name] = make(device=x.device)
        return self[name](x)


@dataclass(frozen=True)
class JaxLayers:
    """The same layers on NHWC batches, from PyTorch's state dict."""

    weights: checkpoints.Weights
    relu = staticmethod(jax.nn.relu)

    def conv(self, name: str, x: Any, channels: int, size: int, stride: int = 1) -> Any:
        return checkpoints.conv(self.weights, name, x, stride, size // 2)

    def norm(self, name: str, x: Any) -> Any:
        return checkpoints.batch_norm(self.weights, name, x)

    def max_pool(self, x: Any) -> Any:
        padding = ((0, 0), (1, 1), (1, 1), (0, 0))
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)

    def head(self, x: Any, classes: int) -> Any:
        return checkpoints.dense(self.weights, "dense", x.mean((1, 2)))


@dataclass(frozen=True)
class Network:
    """An architecture, the side of its images, and its steps of training."""

    architecture: Architecture
    side: int
    training_steps: int = 120

    def images(self, rows: int, seed: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Each is its class's pattern, at a random strength, over a smooth random background."""
        patterns = np.random.default_rng(0).normal(size=(_PATTERNS, 3, 4, 4))
        rng = np.random.default_rng([1, seed])
        y, strength = rng.integers(_PATTERNS, size=rows), rng.uniform(0.03, 0.2, (rows, 1, 1, 1))
        coarse = 0.5 + strength * patterns[y] + 0.05 * rng.normal(size=(rows, 3, 4, 4))
        coarse = torch.tensor(coarse, dtype=torch.float32, device=device)
        x = functional.interpolate(coarse, self.side, mode="bilinear")
        return x.clamp(0, 1), torch.tensor(y, device=device)

    def trained(self, device: str) -> TorchLayers:
        """Frozen and in inference mode, so that no peer pays for the weights' gradients."""
        torch.manual_seed(0)
        net = TorchLayers(self.architecture)
        net(self.images(2, 0, device)[0])
        optimiser = torch.optim.Adam(net.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-3, self.training_steps)
        for step in range(self.training_steps):
            x, y = self.images(_BATCH, 1 + step, device)
            optimiser.zero_grad()
            functional.cross_entropy(net(x + 0.03 * torch.randn_like(x)), y).backward()
            optimiser.step()
            schedule.step()
        optimiser.zero_grad()
        return net.eval().requires_grad_(False)

    def apply(self, weights: checkpoints.Weights, x: jax.Array) -> jax.Array:
        return self.architecture(JaxLayers(weights), 2 * x - 1)

    def in_jax(self, net: TorchLayers) -> jrb.Model:
        state = {k: v.cpu().numpy() for k, v in net.state_dict().items() if v.is_floating_point()}
        return jrb.from_function(self.apply, jax.device_put(state))


LARGE = {"WRN-28-10": Network(wide_resnet, 32), "ResNet-50": Network(resnet, 224)}
SMALL = {
    "WRN-10-1": Network(partial(wide_resnet, blocks=1, width=1), 8, 40),
    "ResNet-8": Network(partial(resnet, blocks=(1, 1), width=4), 16, 40),
}
