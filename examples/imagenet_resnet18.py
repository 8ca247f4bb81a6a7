"""Load `timm/resnet18.a1_in1k` from Hugging Face into Flax NNX, and evaluate it on photographs.

    python -m examples.imagenet_resnet18 PHOTOGRAPHS.npz

The file holds `x`, as 224 x 224 x 3 bytes, and the ImageNet classes `y`.
"""

import argparse
import functools
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import jaxrobust as jrb

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def conv(inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    return nnx.Conv(
        inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
    )


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        stride = outputs // inputs
        self.conv1, self.bn1 = (
            conv(inputs, outputs, 3, stride, rngs),
            nnx.BatchNorm(outputs, rngs=rngs),
        )
        self.conv2, self.bn2 = conv(outputs, outputs, 3, 1, rngs), nnx.BatchNorm(outputs, rngs=rngs)
        shrink = [conv(inputs, outputs, 1, stride, rngs), nnx.BatchNorm(outputs, rngs=rngs)]
        self.downsample = nnx.List(shrink if stride > 1 else [])

    def __call__(self, x: jax.Array) -> jax.Array:
        skip = functools.reduce(lambda x, layer: layer(x), self.downsample, x)
        return nnx.relu(self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x))))) + skip)


class ResNet18(nnx.Module):
    """It takes images in [0, 1] and standardises them itself, so that eps is in those units."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv1, self.bn1 = conv(3, 64, 7, 2, rngs), nnx.BatchNorm(64, rngs=rngs)
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.blocks = nnx.List([Block(a, b, rngs) for a, b in itertools.pairwise(widths)])
        self.fc = nnx.Linear(512, 1000, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.bn1(self.conv1((x - jnp.array(MEAN)) / jnp.array(STD))))
        x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        return self.fc(x.mean((1, 2)))


def download() -> dict[str, np.ndarray]:
    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def pretrained() -> ResNet18:
    stored = download()
    names = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
    graph, state = nnx.split(nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0))))
    for (*module, leaf), variable in nnx.to_flat_state(state):
        if module[0] == "blocks":
            module[:2] = f"layer{module[1] // 2 + 1}", module[1] % 2
        value = stored[".".join(map(str, [*module, names.get(leaf, leaf)]))]
        variable.set_value(jnp.asarray(value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T))
    return nnx.merge(graph, state)


def photographs(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with np.load(path) as arrays:
        return arrays["x"].astype(np.float32) / 255, arrays["y"].astype(np.int32)


def evaluate(path: Path) -> jrb.EvaluationReport:
    model, threat = jrb.from_nnx(pretrained()), jrb.Linf(4 / 255, levels=256)
    return jrb.evaluate(model, threat, *photographs(path), key=jax.random.key(0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path)
    jrb.use_cpu_cores()
    print(evaluate(parser.parse_args().photographs))
