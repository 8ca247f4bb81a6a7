"""Bound propagation: intervals go forwards, and linear bounds go backwards.

Intervals are those of Gowal et al. 2018 (arXiv 1810.12715), and linear bounds those of CROWN
(Zhang et al. 2018, arXiv 1811.00866). Here each is of the change from the region's centre. So it
is a sum of terms that are never negative, and rounding moves that sum by only a small share.
"""

import math
from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxrobust.certificates.linear import Linear
from jaxrobust.certificates.network import Network
from jaxrobust.certificates.ranges import (
    LARGEST,
    UNDERFLOW,
    Layer,
    Range,
    Relaxation,
    inner,
    relative_error,
)
from jaxrobust.certificates.region import Region
from jaxrobust.program import Value

Method = Literal["interval", "crown"]
Tuning = Mapping[Value, Array]
"""Other slopes for some activations, under their outputs."""

_UNKNOWN = 4 * LARGEST
"""A rise that narrows no range. An infinite one would make derivatives NaN."""
_ENTRIES = 1 << 21
"""The coefficients that a CPU works on at once. An accelerator takes `_WIDER` times as many."""
_WIDER = 32
_MOST_UNITS = 64


def at_once(network: Network) -> int:
    """How many directions are carried back together. This is what bounds the memory."""
    entries = _ENTRIES if jax.default_backend() == "cpu" else _WIDER * _ENTRIES
    return max(entries // sum(network.sizes), 1)


class Enclosure:
    """The range of each of a network's values over a region, and each layer's relaxation.

    With intervals, only affine layers are relaxed, so a direction is carried back as far as the
    nearest activation.
    """

    def __init__(self, network: Network, region: Region, method: Method) -> None:
        self.network = network
        self.region = region
        self.ranges: dict[Value, Range] = {network.input: region.box}
        self.relaxations: dict[Value, Relaxation] = {}
        self.affine = {network.input}
        for layer in network.layers:
            for value in layer.inputs:
                unstable = layer.unstable(self.ranges[value])
                if unstable is None or value is network.input:
                    continue
                if method == "crown":
                    self.tighten(value, unstable)
                elif value in self.affine and region.order != math.inf:
                    self.tighten(value)  # An interval would take the ball for the box around it.
            self.propagate(layer, relaxed=method == "crown" or isinstance(layer, Linear))
            if isinstance(layer, Linear) and self.affine.issuperset(layer.inputs):
                self.affine.add(layer.output)

    def propagate(self, layer: Layer, *, relaxed: bool) -> None:
        """Bound a layer from the present ranges of its inputs."""
        given = [self.ranges[value] for value in layer.inputs]
        self.ranges[layer.output] = layer.forward(given)
        if relaxed:
            self.relaxations[layer.output] = layer.relax(given)

    @property
    def holds(self) -> Bool[Array, ""]:
        """Whether no value can be NaN or come near to overflow. If not, no range means anything."""
        magnitudes = [each.magnitude.ravel() for each in self.ranges.values()]
        return jnp.all(jnp.concatenate(magnitudes) < LARGEST)

    def rise(self, value: Value, direction: Array, tuning: Tuning | None = None) -> Array:
        """The most that `direction . (value - its centre)` can be."""
        at_input, offset = self.pull(value, direction, tuning)
        terms = max(self.network.sizes) + 4 * len(self.network.layers)
        return (self.region.rise(at_input) + offset) * (1 + relative_error(terms)) + UNDERFLOW

    def pull(
        self, value: Value, direction: Array, tuning: Tuning | None = None
    ) -> tuple[Array, Array]:
        """Carry a direction back to the input. Also give the offsets that it met on the way."""
        directions = {value: direction}
        offset = jnp.zeros((), direction.dtype)
        for layer in reversed(self.network.layers):
            output = layer.output
            if output not in directions:
                continue
            if output not in self.relaxations:
                offset += self.ranges[output].rise(directions.pop(output))
                continue
            slopes = (tuning or {}).get(output)
            pulled, more = self.relaxations[output].pull(directions.pop(output), slopes)
            offset += more
            for source, part in zip(layer.inputs, pulled, strict=True):
                if source in directions:
                    part = part + directions[source]
                    offset += inner(jnp.abs(part), relative_error(1) * self.ranges[source].width)
                directions[source] = part
        return directions.get(self.network.input, jnp.zeros_like(self.region.box.low)), offset

    def tighten(self, value: Value, wanted: Array | None = None) -> None:
        """Narrow a value's range by linear bounds, for the wanted units or for all."""
        wanted = jnp.ones(value.aval.shape, bool) if wanted is None else wanted
        self.ranges[value] = self.ranges[value].narrowed(*self._rises(value, wanted))

    def _rises(self, value: Value, wanted: Array) -> Array:
        """How far each unit can go up and down. Groups in which none is wanted are passed over."""
        size = wanted.size
        group = max(min(at_once(self.network) // 2, _MOST_UNITS), 1)

        def bounded(units: Array) -> Array:
            rises = jax.vmap(lambda axis: self.rise(value, axis))(both_ways(value, units))
            return rises.reshape(2, -1).T.astype(value.aval.dtype)

        def passed_over(units: Array) -> Array:
            return jnp.full((len(units), 2), _UNKNOWN, value.aval.dtype)

        @jax.checkpoint
        def if_wanted(units: Array) -> Array:
            return lax.cond(wanted.ravel()[units[0]], bounded, passed_over, units)

        if size <= group:
            return bounded(jnp.arange(size)).T.reshape(2, *wanted.shape)
        order = jnp.argsort(~wanted.ravel())
        groups = jnp.pad(order, (0, -size % group), mode="edge").reshape(-1, group)
        found = lax.map(if_wanted, groups).reshape(-1, 2)[:size]
        return jnp.zeros_like(found).at[order].set(found).T.reshape(2, *wanted.shape)


def both_ways(value: Value, units: Array) -> Array:
    """The directions in which some of a value's units rise, and then those in which they fall."""
    axes = jax.nn.one_hot(units, value.aval.size, dtype=value.aval.dtype)
    return jnp.concatenate([axes, -axes]).reshape(-1, *value.aval.shape)


def output_range(network: Network, region: Region, method: Method) -> tuple[Array, Array]:
    """The least and the most of each output. They are infinite if nothing is known."""
    enclosure = Enclosure(network, region, method)
    if method == "crown" or network.output in enclosure.affine:
        enclosure.tighten(network.output)
    low, high, _ = enclosure.ranges[network.output]
    holds = enclosure.holds
    return jnp.where(holds, low, -jnp.inf), jnp.where(holds, high, jnp.inf)
