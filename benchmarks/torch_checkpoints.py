"""The same checkpoints as PyTorch modules on NCHW batches, for the peers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.checkpoints import RESNET_MEAN, RESNET_STD, WONG_MEAN, WONG_STD, Checkpoint


class Network(nn.Module):
    """A forward function over frozen weights, so that no peer pays for their gradients."""

    def __init__(self, forward: "Forward", weights: dict[str, np.ndarray]) -> None:
        super().__init__()
        self.function = forward
        self.weights = nn.ParameterDict(
            {
                name.replace(".", "/"): nn.Parameter(torch.tensor(value), requires_grad=False)
                for name, value in weights.items()
            }
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.function(self, x)

    def layer(self, name: str, *parts: str) -> list[Tensor | None]:
        prefix = name.replace(".", "/")
        return [self.weights.get(f"{prefix}/{part}") for part in parts or ("weight", "bias")]

    def conv(self, name: str, x: Tensor, stride: int = 1, pad: int = 0) -> Tensor:
        return functional.conv2d(x, *self.layer(name), stride, pad)

    def dense(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x.flatten(1), *self.layer(name))

    def batch_norm(self, name: str, x: Tensor) -> Tensor:
        statistics = self.layer(name, "running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *statistics)


Forward = Callable[[Network, Tensor], Tensor]


def standardise(x: Tensor, mean: tuple[float, ...], std: tuple[float, ...]) -> Tensor:
    return (x - x.new_tensor(mean)[:, None, None]) / x.new_tensor(std)[:, None, None]


def small(net: Network, x: Tensor) -> Tensor:
    for i in (1, 2, 3, 4):
        x = net.conv(f"feature_extractor.conv{i}", x).relu_()
        if i % 2 == 0:
            x = functional.max_pool2d(x, 2)
    x = net.dense("classifier.fc1", x).relu_()
    return net.dense("classifier.fc3", net.dense("classifier.fc2", x).relu_())


def strided(net: Network, x: Tensor, pad: int = 1) -> Tensor:
    x = net.conv("2", net.conv("0", x, 2, pad).relu_(), 2, pad).relu_()
    return net.dense("7", net.dense("5", x).relu_())


def abs_cnn(net: Network, x: Tensor) -> Tensor:
    for i, stride in enumerate((1, 2, 2)):
        x = functional.elu(net.batch_norm(f"bn_{i}", net.conv(f"conv_{i}", x, stride)))
    return net.conv("conv_3", x).flatten(1)


def resnet2b(net: Network, x: Tensor, activation: Callable[..., Tensor] = torch.relu_) -> Tensor:
    x = activation(net.conv("conv1", standardise(x, RESNET_MEAN, RESNET_STD), 2, 1))
    for block, stride in (("layer1.0", 2), ("layer1.1", 1)):
        skip = net.conv(f"{block}.shortcut.0", x, 2) if stride == 2 else x
        x = activation(net.conv(f"{block}.conv1", x, stride, 1))
        x = activation(net.conv(f"{block}.conv2", x, 1, 1) + skip)
    return net.dense("linear2", net.dense("linear1", x).relu_())


def resnet18(net: Network, x: Tensor, mean: tuple[float, ...], std: tuple[float, ...]) -> Tensor:
    x = net.batch_norm("bn1", net.conv("conv1", standardise(x, mean, std), 2, 3)).relu_()
    x = functional.max_pool2d(x, 3, 2, 1)
    for layer, block in np.ndindex(4, 2):
        name, skip, stride = f"layer{layer + 1}.{block}", x, 2 if layer and not block else 1
        if stride == 2:
            skip = net.batch_norm(f"{name}.downsample.1", net.conv(f"{name}.downsample.0", x, 2))
        x = net.batch_norm(f"{name}.bn1", net.conv(f"{name}.conv1", x, stride, 1)).relu_()
        x = (net.batch_norm(f"{name}.bn2", net.conv(f"{name}.conv2", x, 1, 1)) + skip).relu_()
    return net.dense("fc", x.mean((2, 3)))


FORWARD: dict[str, Forward] = {
    "mnist_trades_linf": small,
    "mnist_wong_kolter_linf01": strided,
    "mnist_madry_tiny": partial(strided, pad=2),
    "cifar10_resnet2b_linf": resnet2b,
    "cifar10_wong_l2": lambda net, x: strided(net, standardise(x, WONG_MEAN, WONG_STD)),
    "mnist_abs_cnn": abs_cnn,
}


def torch_network(checkpoint: Checkpoint, data: Path, device: str = "cpu") -> Network:
    return Network(FORWARD[checkpoint.name], checkpoint.weights(data)).to(device).eval()


def to_torch(x: np.ndarray, y: np.ndarray, device: str = "cpu") -> tuple[Tensor, Tensor]:
    """Turn NHWC images and labels into what the peers take."""
    images = torch.tensor(x).permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)
    return images.to(device), torch.tensor(y).long().to(device)


class PassCounter:
    """Counts the rows that go forwards and backwards through a network."""

    def __init__(self, net: nn.Module) -> None:
        self.passes = 0
        net.register_forward_hook(self._forward)

    def _forward(self, net: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        self._count(output)
        if output.requires_grad:
            output.register_hook(self._count)

    def _count(self, rows: Tensor) -> None:
        self.passes += len(rows)
