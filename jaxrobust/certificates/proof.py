"""One region's proof, by the cheapest method that gives one."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxrobust.certificates.network import read_network, with_fast_convolutions
from jaxrobust.certificates.propagation import Enclosure
from jaxrobust.certificates.region import Region
from jaxrobust.certificates.slopes import with_optimised_slopes
from jaxrobust.certificates.splitting import split
from jaxrobust.certificates.unsafe import Unsafe, margins
from jaxrobust.models.model import Model
from jaxrobust.program.compat import Jitted
from jaxrobust.reports.certificates import ProofMethod

MOST_WORK = 2e11
"""The multiplications that CROWN may need for a row. A larger model gets intervals alone."""
FEW_DIMENSIONS = 10


class Proof(NamedTuple):
    """What was shown of one region.

    Attributes:
        margin: A lower bound on the margin. The region is safe if it is positive.
        method: The strongest that was tried.
        outputs: The network's, at the region's centre.
        point: An input that seemed unsafe, if splitting met one.
    """

    margin: float
    method: ProofMethod
    outputs: np.ndarray
    point: np.ndarray | None = None


def prove(
    model: Model,
    context: PyTree,
    region: Region,
    unsafe: Unsafe,
    *,
    boxes: float,
    deadline: float = math.inf,
) -> Proof:
    """Try intervals, CROWN, optimised slopes and splitting, in that order.

    Args:
        model: A traced model.
        context: The row's, without a row axis.
        region: The inputs.
        unsafe: The outputs to rule out.
        boxes: How many parts of the region may be bounded.
        deadline: When to stop splitting, by `time.monotonic`.
    """
    margin, outputs, work = jax.device_get(_intervals(model, context, region, unsafe))
    proof = Proof(float(margin), ProofMethod.INTERVAL, outputs)
    if proof.margin > 0 or work > MOST_WORK:
        return proof
    can_split = np.count_nonzero(region.box.width) <= FEW_DIMENSIONS
    is_unlimited = can_split and math.isinf(boxes)
    if not is_unlimited:  # Splitting then proves as much, and one program less is compiled.
        plain, optimised = map(float, jax.device_get(_crown(model, context, region, unsafe)))
        if plain > 0:
            return Proof(plain, ProofMethod.CROWN, outputs)
        proof = Proof(max(proof.margin, optimised), ProofMethod.SLOPES, outputs)
        boxes = min(boxes, MOST_WORK / max(work, 1))
    if proof.margin > 0 or not can_split:
        return proof
    found = split(model, context, region, unsafe, boxes, deadline)
    return Proof(found.margin or proof.margin, ProofMethod.SPLITTING, outputs, found.point)


@with_fast_convolutions
def _by_intervals(model: Model, context: PyTree, region: Region, unsafe: Unsafe) -> list[Array]:
    network = read_network(model, region.box.centre, context)
    if network.crown_work > MOST_WORK:  # Even a ball's first layer would cost too much.
        region = Region(region.box, region.radius)
    enclosure = Enclosure(network, region, "interval")
    margin = unsafe.margin(margins(enclosure, unsafe).least)
    return [margin, enclosure.ranges[network.output].centre, jnp.float32(network.crown_work)]


@with_fast_convolutions
def _by_crown(model: Model, context: PyTree, region: Region, unsafe: Unsafe) -> list[Array]:
    enclosure = Enclosure(read_network(model, region.box.centre, context), region, "crown")
    plain = margins(enclosure, unsafe)
    optimised = with_optimised_slopes(enclosure, unsafe, plain)
    return [unsafe.margin(plain.least), unsafe.margin(optimised.least)]


_intervals = Jitted(_by_intervals, optimised=True)
_crown = Jitted(_by_crown, optimised=True)
