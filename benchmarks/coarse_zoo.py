"""Defences whose steps are much wider than eps, before or within a robust CIFAR-10 network.

Each takes a width, which only its defence-specific attack gives it: see `sharpening`.
"""

import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from PIL import Image
from scipy import fft, linalg
from scipy.cluster.vq import kmeans2

from benchmarks.checkpoints import CHECKPOINTS, resnet2b
from benchmarks.sharpening import backwards_as, soft_round

CHECKPOINT = CHECKPOINTS["cifar10_resnet2b_linf"]
HADAMARD = np.float32(linalg.hadamard(8) / 8**0.5)
HAAR = np.float32(linalg.hadamard(4) / 2)
DCT = np.float32(fft.dct(np.eye(8), axis=0, norm="ortho"))
CODEC_STEP, HAAR_STEP, ACTIVATION_STEP, GATE = 0.4, 0.2, 0.25, 0.3
POSTERISED = np.float32(np.round((np.arange(256) / 255) ** 0.6 * 5) / 5) ** (1 / 0.6)
YCBCR = np.float32([[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]])


def rounded(x: Array, width: Any) -> Array:
    return jnp.round(x) if width is None else soft_round(x, width)


def in_blocks(x: Array, basis: np.ndarray, steps: Any, width: Any) -> Array:
    """Round the coefficients of each 8 by 8 block of each channel."""
    rows, height, breadth, channels = x.shape
    blocks = jnp.pad(x, ((0, 0), (0, -height % 8), (0, -breadth % 8), (0, 0)), "edge")
    blocks = blocks.reshape(rows, -1, 8, blocks.shape[2] // 8, 8, channels)
    coefficients = jnp.einsum("ui,naibjc,vj->nabcuv", basis, blocks, basis)
    coefficients = rounded(coefficients / steps, width) * steps
    blocks = jnp.einsum("ui,nabcuv,vj->naibjc", basis, coefficients, basis)
    return blocks.reshape(rows, 8 * blocks.shape[1], -1, channels)[:, :height, :breadth]


def pillow(images: np.ndarray, quality: int) -> np.ndarray:
    results = []
    for image in np.round(255 * np.asarray(images)).astype(np.uint8):
        Image.fromarray(image.squeeze()).save(file := io.BytesIO(), "JPEG", quality=quality)
        results.append(np.asarray(Image.open(file), np.float32).reshape(image.shape) / 255)
    return np.stack(results)


def on_host(stage: Callable[[np.ndarray], Any], x: Array) -> Array:
    return jax.pure_callback(stage, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def soft_clip(x: Array) -> Array:
    return jax.nn.softplus(20 * x) / 20 - jax.nn.softplus(20 * (x - 1)) / 20


def jpeg(quality: int) -> Callable[..., Array]:
    """Pillow's. Backwards it is a copy of the codec, with the tables that Pillow wrote."""
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG", quality=quality)
    luma, chroma = (np.reshape(t, (8, 8)) / 255 for t in Image.open(file).quantization.values())
    real = partial(on_host, partial(pillow, quality=quality))

    def copy(x: Array, width: Array) -> Array:
        if x.shape[-1] == 1:
            return in_blocks(x - 128 / 255, DCT, luma, width) + 128 / 255
        planes = x @ YCBCR.T
        colours = jax.image.resize(planes[..., 1:], (len(x), 16, 16, 2), "linear", antialias=False)
        colours = in_blocks(colours, DCT, chroma, width)
        colours = jax.image.resize(colours, (len(x), 32, 32, 2), "linear")
        grey = in_blocks(planes[..., :1] - 128 / 255, DCT, luma, width) + 128 / 255
        return jnp.concatenate([grey, colours], axis=-1) @ np.linalg.inv(YCBCR).T

    def stage(x: Array, width: Any = None) -> Array:
        if width is None:
            return real(x)
        soft = copy(x, width)
        return backwards_as(real(lax.stop_gradient(x)), soft_clip(soft))

    return stage


def hadamard(x: Array, width: Any = None) -> Array:
    return jnp.clip(in_blocks(x - 0.5, HADAMARD, CODEC_STEP, width) + 0.5, 0, 1)


def hadamard_in_numpy(x: np.ndarray) -> np.ndarray:
    blocks = (np.asarray(x) - 0.5).reshape(len(x), 4, 8, 4, 8, 3).transpose(0, 1, 3, 5, 2, 4)
    levels = np.round(HADAMARD @ blocks @ HADAMARD.T / CODEC_STEP)
    blocks = (HADAMARD.T @ (levels * CODEC_STEP) @ HADAMARD).transpose(0, 1, 4, 2, 5, 3)
    return np.clip(blocks.reshape(x.shape) + 0.5, 0, 1).astype(np.float32)


def haar(x: Array, width: Any = None, levels: int = 3) -> Array:
    """A wavelet codec that truncates its details, and so has a dead zone, as JPEG 2000 does."""
    if not levels:
        return x
    rows, side, _, channels = x.shape
    pixels = x.reshape(rows, side // 2, 2, side // 2, 2, channels).transpose(0, 1, 3, 5, 2, 4)
    bands = pixels.reshape(*pixels.shape[:4], 4) @ HAAR
    size = jnp.abs(bands[..., 1:]) / HAAR_STEP
    soft = 0 if width is None else soft_round(jnp.maximum(size, 0.5) - 0.5, width)
    size = jnp.floor(size) if width is None else backwards_as(jnp.floor(size), soft)
    details = jnp.sign(bands[..., 1:]) * size * HAAR_STEP
    bands = jnp.concatenate([haar(bands[..., 0], width, levels - 1)[..., None], details], axis=-1)
    return (bands @ HAAR).reshape(pixels.shape).transpose(0, 1, 4, 2, 5, 3).reshape(x.shape)


def posterise(x: Array, width: Any = None) -> Array:
    """A look-up table with six levels, unevenly spaced."""
    exact = jnp.asarray(POSTERISED)[jnp.round(255 * x).astype(int)]
    if width is None:
        return exact
    (edges,) = np.nonzero(np.diff(POSTERISED))
    steps = jax.nn.sigmoid((x[..., None] - (edges + 0.5) / 255) / (0.2 * width))
    return backwards_as(exact, steps @ np.diff(POSTERISED)[edges])


def palette_of(data: Path) -> np.ndarray:
    pixels = CHECKPOINT.images(data, slice(900, 1000))[0].reshape(-1, 3)
    return kmeans2(pixels, 32, minit="++", seed=0)[0]


def nearest_colour(palette: np.ndarray, x: Array, width: Any = None) -> Array:
    distances = jnp.sum((x[..., None, :] - palette) ** 2, axis=-1)
    exact = jnp.asarray(palette)[distances.argmin(-1)]
    if width is None:
        return exact
    return backwards_as(exact, jax.nn.softmax(-distances / (0.05 * width)) @ palette)


def quantised(x: Array, width: Any = None) -> Array:
    return rounded(jnp.maximum(x, 0) / ACTIVATION_STEP, width) * ACTIVATION_STEP


def gated(statistics: tuple[np.ndarray, np.ndarray], x: Array, width: Any = None) -> Array:
    """As in MeanSparse (Amini et al. 2024), a feature near its channel's mean becomes that mean."""
    mean, deviation = statistics
    distance = jnp.abs(x - mean) / (GATE * deviation) - 1
    exact = jnp.where(distance < 0, mean, x)
    if width is not None:
        exact = backwards_as(exact, mean + (x - mean) * jax.nn.sigmoid(distance / (2 * width)))
    return jax.nn.relu(exact)


def statistics_of(data: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """The mean and deviation of each channel that enters each of the network's activations."""
    found = []

    def note(x: Array) -> Array:
        found.append((np.mean(x, (0, 1, 2)), np.std(x, (0, 1, 2))))
        return jax.nn.relu(x)

    resnet2b(CHECKPOINT.weights(data), CHECKPOINT.images(data, slice(900, 1000))[0], note)
    return found


def coarse_defences(data: Path) -> Iterator[tuple[str, float, Callable[..., Array]]]:
    """Each defence's name, its radius, and its logits for some weights, a batch and any width."""

    def behind(stage: Callable[..., Array]) -> Callable[..., Array]:
        return lambda w, x, width=None: resnet2b(w, stage(x, width))

    def with_gates(w: Any, x: Array, width: Any = None) -> Array:
        layers = iter(statistics)
        return resnet2b(w, x, lambda x: gated(next(layers), x, width))

    def opaque(x: Array, width: Any) -> Array:
        return on_host(hadamard_in_numpy, x) if width is None else hadamard(x, width)

    def with_levels(w: Any, x: Array, width: Any = None) -> Array:
        return resnet2b(w, x, partial(quantised, width=width))

    statistics = statistics_of(data)
    yield "JPEG at quality 10", 4 / 255, behind(jpeg(10))
    yield "JPEG at quality 30", 2 / 255, behind(jpeg(30))
    yield "JPEG at quality 75", 2 / 255, behind(jpeg(75))
    yield "Hadamard codec", 1 / 255, behind(hadamard)
    yield "Hadamard codec, opaque", 1 / 255, behind(opaque)
    yield "Haar codec", 2 / 255, behind(haar)
    yield "posterisation", 2 / 255, behind(posterise)
    yield "32-colour palette", 2 / 255, behind(partial(nearest_colour, palette_of(data)))
    yield "quantised activations", 2 / 255, with_levels
    yield "mean gate", 2 / 255, with_gates
