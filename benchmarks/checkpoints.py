"""Published checkpoints and their test images, as ordinary JAX functions on NHWC batches.

The weights are stored in PyTorch's layout, and flattening is in C, H, W order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from safetensors.numpy import load_file

Weights = dict[str, Array]

RESNET_MEAN, RESNET_STD = (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)
WONG_MEAN, WONG_STD = (0.485, 0.456, 0.406), (0.225, 0.225, 0.225)


def conv(w: Weights, name: str, x: Array, stride: int = 1, pad: int = 0) -> Array:
    y = lax.conv_general_dilated(
        x,
        w[f"{name}.weight"],
        (stride, stride),
        [(pad, pad)] * 2,
        dimension_numbers=("NHWC", "OIHW", "NHWC"),
    )
    return y + w[f"{name}.bias"] if f"{name}.bias" in w else y


def dense(w: Weights, name: str, x: Array) -> Array:
    return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]


def batch_norm(w: Weights, name: str, x: Array) -> Array:
    scale = w[f"{name}.weight"] * lax.rsqrt(w[f"{name}.running_var"] + 1e-5)
    return (x - w[f"{name}.running_mean"]) * scale + w[f"{name}.bias"]


def flatten(x: Array) -> Array:
    return x.transpose(0, 3, 1, 2).reshape(len(x), -1)


def standardise(x: Array, mean: tuple[float, ...], std: tuple[float, ...]) -> Array:
    return (x - jnp.array(mean)) / jnp.array(std)


def small(w: Weights, x: Array) -> Array:
    for i in (1, 2, 3, 4):
        x = jax.nn.relu(conv(w, f"feature_extractor.conv{i}", x))
        if i % 2 == 0:
            x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = jax.nn.relu(dense(w, "classifier.fc1", flatten(x)))
    return dense(w, "classifier.fc3", jax.nn.relu(dense(w, "classifier.fc2", x)))


def strided(w: Weights, x: Array, pad: int = 1) -> Array:
    x = jax.nn.relu(conv(w, "0", x, 2, pad))
    x = jax.nn.relu(conv(w, "2", x, 2, pad))
    return dense(w, "7", jax.nn.relu(dense(w, "5", flatten(x))))


def wong_l2(w: Weights, x: Array) -> Array:
    return strided(w, standardise(x, WONG_MEAN, WONG_STD))


def abs_cnn(w: Weights, x: Array) -> Array:
    for i, stride in enumerate((1, 2, 2)):
        x = jax.nn.elu(batch_norm(w, f"bn_{i}", conv(w, f"conv_{i}", x, stride)))
    return flatten(conv(w, "conv_3", x))


def abs_binary_cnn(w: Weights, x: Array) -> Array:
    return abs_cnn(w, (x >= 0.5).astype(x.dtype))


def resnet2b(w: Weights, x: Array, activation: Callable[[Array], Array] = jax.nn.relu) -> Array:
    x = activation(conv(w, "conv1", standardise(x, RESNET_MEAN, RESNET_STD), 2, 1))
    for block, stride in (("layer1.0", 2), ("layer1.1", 1)):
        skip = conv(w, f"{block}.shortcut.0", x, 2) if stride == 2 else x
        x = activation(conv(w, f"{block}.conv1", x, stride, 1))
        x = activation(conv(w, f"{block}.conv2", x, 1, 1) + skip)
    return dense(w, "linear2", jax.nn.relu(dense(w, "linear1", flatten(x))))


@dataclass(frozen=True)
class Checkpoint:
    """A published network, and the threat that it is usually evaluated under."""

    name: str
    apply: Callable[[Weights, Array], Array]
    norm: str
    eps: float
    weights_of: str | None = None

    def weights(self, data: Path) -> dict[str, np.ndarray]:
        stored = load_file(data / f"{self.weights_of or self.name}.safetensors")
        return {name: value for name, value in stored.items() if value.dtype.kind == "f"}

    def images(self, data: Path, rows: slice | list[int]) -> tuple[np.ndarray, np.ndarray]:
        file = "mnist_test.npz" if self.name.startswith("mnist") else "cifar10_test_1000.npz"
        with np.load(data / file) as arrays:
            return arrays["x"][rows].astype(np.float32) / 255, arrays["y"][rows].astype(np.int32)


CHECKPOINTS = {
    checkpoint.name: checkpoint
    for checkpoint in (
        Checkpoint("mnist_trades_linf", small, "Linf", 0.3),
        Checkpoint("mnist_wong_kolter_linf01", strided, "Linf", 0.1),
        Checkpoint("mnist_madry_tiny", partial(strided, pad=2), "Linf", 0.3),
        Checkpoint("cifar10_resnet2b_linf", resnet2b, "Linf", 2 / 255),
        Checkpoint("cifar10_wong_l2", wong_l2, "L2", 0.5),
        Checkpoint("mnist_abs_cnn", abs_cnn, "Linf", 0.3),
        Checkpoint("mnist_abs_binary_cnn", abs_binary_cnn, "Linf", 0.3, "mnist_abs_cnn"),
    )
}
