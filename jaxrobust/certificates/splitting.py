"""Splitting a box of a few dimensions until CROWN rules out the unsafe outputs in every part."""

import math
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxrobust.certificates.network import read_network, with_fast_convolutions
from jaxrobust.certificates.propagation import Enclosure, at_once
from jaxrobust.certificates.ranges import relative_error
from jaxrobust.certificates.region import Region
from jaxrobust.certificates.unsafe import Unsafe, margins, shaped_directions
from jaxrobust.models.model import Model
from jaxrobust.program.compat import Jitted

_BOXES = 64


class Split(NamedTuple):
    """A positive lower bound on the margin, or else `None` and any unsafe point that was met."""

    margin: float | None
    point: np.ndarray | None = None


def split(
    model: Model, context: PyTree, region: Region, unsafe: Unsafe, most: float, deadline: float
) -> Split:
    """Bound at most so many boxes, depth first. Each is cut across the side that matters most."""
    waiting = np.stack([region.box.low, region.box.high])[None]
    margin = math.inf
    bounded = 0
    while len(waiting):
        if bounded >= most or time.monotonic() > deadline:
            return Split(None)
        waiting, boxes = waiting[:-_BOXES], waiting[-_BOXES:]
        filled = np.resize(boxes, (_BOXES, *boxes.shape[1:]))
        found = jax.device_get(_bound_boxes(model, context, filled, unsafe))
        least, at_centre, sides = (each[: len(boxes)] for each in found)
        bounded += len(boxes)
        centres = boxes.mean(1)
        at_centre = np.where(_meets_ball(centres, centres, region), at_centre, np.inf)
        if not (at_centre > 0).all():
            return Split(None, centres[np.argmin(at_centre)])
        proved = least > 0
        margin = min(margin, float(least[proved].min(initial=math.inf)))
        if (halves := _halves(boxes[~proved], sides[~proved])) is None:
            return Split(None)
        halves = halves[_meets_ball(halves[:, 0], halves[:, 1], region)]
        waiting = np.concatenate([waiting, halves])
    return Split(margin)


def _halves(boxes: np.ndarray, sides: np.ndarray) -> np.ndarray | None:
    """Both halves of each box, or `None` if one is too narrow to cut."""
    flat = boxes.reshape(len(boxes), 2, math.prod(boxes.shape[2:]))
    each = np.arange(len(boxes))
    low, high = flat[each, 0, sides], flat[each, 1, sides]
    middle = (low + high) / 2
    if not ((low < middle) & (middle < high)).all():
        return None
    lower, upper = flat.copy(), flat.copy()
    lower[each, 1, sides] = middle
    upper[each, 0, sides] = middle
    return np.concatenate([lower, upper]).reshape(-1, *boxes.shape[1:])


def _meets_ball(low: np.ndarray, high: np.ndarray, region: Region) -> np.ndarray:
    if region.order == math.inf:
        return np.ones(len(low), bool)
    centre = np.asarray(region.box.centre, np.float64)
    nearest = np.clip(centre, low, high) - centre
    distance = np.linalg.norm(nearest.reshape(len(low), centre.size), region.order, axis=1)
    return distance <= float(region.radius) * (1 + relative_error(1))


@with_fast_convolutions
def _bound(model: Model, context: PyTree, boxes: Array, unsafe: Unsafe) -> tuple[Array, ...]:
    """For each box: a bound on the margin, the margin at its centre, and the side to cut."""
    network = read_network(model, boxes[0, 0], context)

    def one(box: Array) -> tuple[Array, ...]:
        enclosure = Enclosure(network, Region.between(box[0], box[1]), "crown")
        found = margins(enclosure, unsafe)
        by_clause = unsafe.of_clause(found.least)
        deciding = jnp.argmin(jnp.where(found.least == by_clause, by_clause, jnp.inf))
        direction = shaped_directions(enclosure, unsafe)[deciding]
        gain = jnp.abs(enclosure.pull(network.output, direction)[0])
        # A side with no coefficient may still widen the hidden ranges.
        gain = jnp.where(gain.max() > 0, gain + gain.mean(), 1)
        side = jnp.argmax(gain * (box[1] - box[0]))
        outputs = enclosure.ranges[network.output].centre.ravel()
        products = jnp.dot(unsafe.directions, outputs, precision="highest")
        at_centre = jnp.subtract(unsafe.limits, products)
        return unsafe.margin(found.least), unsafe.margin(at_centre), side

    together = max(at_once(network) // (2 * max(network.sizes)), 1)
    return lax.map(one, boxes, batch_size=min(1 << together.bit_length() - 1, len(boxes)))


_bound_boxes = Jitted(_bound, optimised=True)
