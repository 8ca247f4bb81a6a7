"""`timm/resnet18.a1_in1k` (Wightman et al. 2021) as a JAX function, and photographs for it."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import Array, lax
from safetensors.numpy import load_file

from benchmarks.checkpoints import Weights, batch_norm, conv, dense, standardise

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def resnet18(w: Weights, x: Array) -> Array:
    x = jax.nn.relu(batch_norm(w, "bn1", conv(w, "conv1", standardise(x, MEAN, STD), 2, 3)))
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for layer, block in np.ndindex(4, 2):
        name, stride = f"layer{layer + 1}.{block}", 2 if layer and not block else 1
        skip = x
        if stride == 2:
            skip = batch_norm(w, f"{name}.downsample.1", conv(w, f"{name}.downsample.0", x, 2))
        x = jax.nn.relu(batch_norm(w, f"{name}.bn1", conv(w, f"{name}.conv1", x, stride, 1)))
        x = jax.nn.relu(batch_norm(w, f"{name}.bn2", conv(w, f"{name}.conv2", x, 1, 1)) + skip)
    return dense(w, "fc", x.mean((1, 2)))


def weights() -> dict[str, np.ndarray]:
    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    return {name: value for name, value in stored.items() if value.dtype.kind == "f"}


def photographs(data: Path) -> tuple[np.ndarray, np.ndarray]:
    with np.load(data / "imagenet_64.npz") as arrays:
        return arrays["x"].astype(np.float32) / 255, arrays["y"].astype(np.int32)
