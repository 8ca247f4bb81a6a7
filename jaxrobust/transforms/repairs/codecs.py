"""Knowing JPEG, and its settings, by what a stage that cannot be read does to real images."""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.arrays import widen
from jaxrobust.models.model import Model
from jaxrobust.program import Program, RuleSet, Value
from jaxrobust.program.compat import Jitted
from jaxrobust.program.interpreter import equations, evaluate
from jaxrobust.transforms.jpeg import SUBSAMPLINGS, Subsampling, differentiable_jpeg
from jaxrobust.transforms.repairs.probes import probe
from jaxrobust.transforms.repairs.sites import read_model
from jaxrobust.transforms.repairs.stages import Cut, between, cuts

_IMAGES, _CROP = 4, 48
"""The settings are read from the middles of a few images. The side is a whole number of blocks."""
_SHORTEST_SIDE = 8
_QUALITIES = np.arange(1, 101, dtype=np.float32)
_MOST_UNEXPLAINED = 0.25
"""Of what the stage changes in an image, the share of the variance that JPEG may leave."""


class Codec(NamedTuple):
    """A stage that behaves as JPEG, between two cuts.

    Attributes:
        cuts: Its ends.
        quality: As in `differentiable_jpeg`.
        subsampling: Likewise.
        channel_axis: Likewise, or `None` for grey images that have no such axis.
        is_bgr: Whether blue comes first, as it does for OpenCV.
        white: The value of a white pixel in its input.
        gains: What each channel of the output, from 0 to 1, is then multiplied by.
        offsets: What is then added.
        reach: How far a step of the attack moves a pixel, on the scale from 0 to 1.
    """

    cuts: tuple[Cut, ...]
    quality: int
    subsampling: Subsampling
    channel_axis: int | None
    is_bgr: bool
    white: float
    gains: tuple[float, ...]
    offsets: tuple[float, ...]
    reach: float

    def __str__(self) -> str:
        return f"JPEG at quality {self.quality}"

    def surrogate(self, x: Array) -> Array:
        """The stage, with a derivative."""
        order = slice(None, None, -1 if self.is_bgr else 1)
        images = _channels_last(widen(x), self.channel_axis)[..., order] / self.white
        settings: dict[str, Any] = {"subsampling": self.subsampling, "reach": self.reach}
        decoded = differentiable_jpeg(images, self.quality, **settings)[..., order]
        decoded = decoded * jnp.array(self.gains) + jnp.array(self.offsets)
        if self.channel_axis is None:
            return decoded[..., 0]
        return jnp.moveaxis(decoded, -1, self.channel_axis)


def find_codec(model: Model, x: np.ndarray, moved: np.ndarray, key: PRNGKeyArray) -> Codec | None:
    """The first stage around a call of the host that behaves as JPEG on `x`."""
    stages = probe(_opaque_stages, model, x, key)
    for ends, (before, after) in jax.device_get(stages).items():
        move = np.asarray(probe(_opaque_stages, model, moved, key)[ends][0]) - before
        if codec := _recognised(ends, before, after, move):
            return codec
    return None


def _opaque_stages(model: Model, x: Array, key: PRNGKeyArray) -> Any:
    """What enters and what leaves each, by its cuts."""
    program = read_model(model, x, key)
    found = list(_around_callbacks(program))
    values = evaluate(program, [x], RuleSet()) if found else {}
    return OrderedDict((ends, [widen(values[v]) for v in pair]) for ends, pair in found)


def _around_callbacks(program: Program) -> Iterator[tuple[tuple[Cut, Cut], tuple[Value, Value]]]:
    """The neighbours among the cuts of one image's shape that have a callback between them."""
    named = cuts(program)
    for shape in dict.fromkeys(cut.shape for cut in named if _channel_axes(cut.shape)):
        for start, end in itertools.pairwise(cut for cut in named if cut.shape == shape):
            steps = between(program, named[start], named[end])
            names = (eqn.primitive.name for step in steps for eqn in equations(step.eqn))
            if any(name.endswith(("_callback", "ffi_call")) for name in names):
                yield (start, end), (named[start], named[end])


def _channel_axes(shape: tuple[int, ...]) -> list[int | None]:
    """Where an image of this shape may have its channels."""
    if sum(size >= _SHORTEST_SIDE for size in shape) != 2:
        return []
    if len(shape) == 2:
        return [None]
    return [axis for axis in (-1, -3) if len(shape) == 3 and shape[axis] in (1, 3)]


def _recognised(
    ends: tuple[Cut, Cut], before: np.ndarray, after: np.ndarray, move: np.ndarray
) -> Codec | None:
    """Try every setting, and take the nearest if it explains most of what the stage does."""
    (axis,) = _channel_axes(before.shape[1:])
    white = 255.0 if before.max() > 2 else 1.0
    images = _middles(_channels_last(before, axis)) / white
    outputs = _middles(_channels_last(after, axis))
    is_grey = images.shape[-1] == 1
    reach = float(np.sqrt(np.sum(move**2) / max(np.count_nonzero(move), 1))) / white
    least = _MOST_UNEXPLAINED * _fit(images[None], outputs)[0][0]
    best = None
    settings = list(itertools.product(SUBSAMPLINGS, (False, True)))
    for subsampling, is_bgr in settings[:1] if is_grey else settings:
        order = slice(None, None, -1 if is_bgr else 1)
        decoded = np.asarray(_at_each_quality(subsampling, images[..., order]))[..., order]
        errors, gains, offsets = _fit(decoded, outputs)
        if errors[at := errors.argmin()] < least:
            least = errors[at]
            line = tuple(gains[at].tolist()), tuple(offsets[at].tolist())
            best = Codec(ends, int(_QUALITIES[at]), subsampling, axis, is_bgr, white, *line, reach)
    return best


@functools.partial(Jitted, static=(0,))
def _at_each_quality(subsampling: Subsampling, images: Array) -> Array:
    compress = functools.partial(differentiable_jpeg, images, subsampling=subsampling)
    return jax.vmap(compress)(_QUALITIES)


def _fit(tried: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each of some batches, the error left by a line for each channel, and those lines."""
    a = tried.reshape(len(tried), -1, tried.shape[-1]).astype(np.float64)
    b = outputs.reshape(-1, outputs.shape[-1]).astype(np.float64)
    covariance = (a * b).mean(1) - a.mean(1) * b.mean(0)
    gains = covariance / np.maximum(a.var(1), np.finfo(np.float32).tiny)
    errors = (b.var(0) - gains * covariance).sum(1)
    return errors, gains, b.mean(0) - gains * a.mean(1)


def _middles(images: Any) -> np.ndarray:
    top, left = (max(side - _CROP, 0) // 32 * 16 for side in images.shape[1:3])
    return np.asarray(images[:_IMAGES, top : top + _CROP, left : left + _CROP])


def _channels_last(images: Any, axis: int | None) -> Any:
    if axis is None:
        return images[..., None]
    return images if axis == -1 else images.transpose(0, 2, 3, 1)
