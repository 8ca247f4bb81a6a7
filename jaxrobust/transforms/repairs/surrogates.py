"""Smooth stand-ins for single operations. Widths are fractions of a row's RMS, or of a move."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrobust.arrays import widen
from jaxrobust.program import Shadowed, Step, Values
from jaxrobust.transforms.bpda import held_constant, with_derivative
from jaxrobust.transforms.edges import ripple, truncating_ripple
from jaxrobust.transforms.repairs.sites import COMPARISONS, chooser_of, softmax_of

_HUGE = 1e15
_SATURATED_SQUASH, _SATURATED_GAP, _MASKED_GAP = 10.0, 14.0, 1e6
_LOWEST = {"logistic": 0.0, "tanh": -1.0, "erf": -1.0}
_LONGEST_SOFT_SORT = 32
_MOST_SOFT_EDGES = 64


class Surrogate(NamedTuple):
    """A smooth version of a step's result.

    Attributes:
        smooth: What has the derivative.
        claim: A real array and a predicted one, whose changes should agree. By default they are
            the result and `smooth`.
        is_checked: False where the two differ by design.
    """

    smooth: Array
    claim: tuple[Array, Array] | None = None
    is_checked: bool = True


class Softener(NamedTuple):
    """The widths of the surrogates.

    Attributes:
        width: As a fraction of a row's RMS.
        rows: The batch size, so that no RMS mixes rows.
        edges: The widths of the steps whose moves were measured, in the units of their inputs.
        edge: That of the step at hand, if it has one. It then takes the place of `width`.
    """

    width: Array | float
    rows: int
    edges: Mapping[Step, Array] = MappingProxyType({})
    edge: Array | None = None

    def at(self, step: Step) -> "Softener":
        """The same, for one step."""
        return self._replace(edge=self.edges.get(step))

    def scale(self, values: Array) -> Array:
        """The width, in the units of `values`."""
        return self.width * self.rms(values) if self.edge is None else self.edge

    def rounding(self, x: Array, name: str) -> Array:
        """What puts the edges of one of JAX's roundings into the line `x`, if a move is known."""
        if self.edge is None:
            return jnp.zeros_like(x)
        if name == "floor":
            return self.flooring(x, 1)
        if name == "convert_element_type":
            return truncating_ripple(x, self.edge)
        return ripple(x + 0.5 if name == "round" else x, self.edge)

    def flooring(self, x: Array, size: Any) -> Array:
        """The same for `x // size`. Pixels and magnitudes never cross the edge at zero."""
        if self.edge is None:
            return jnp.zeros_like(x)
        position, width = x / size, self.edge / abs(size)
        crosses_zero = held_constant(jnp.any(x < 0, self._row_axes(x), keepdims=True) * 1.0)
        signed = ripple(position, width)
        return crosses_zero * signed + (1 - crosses_zero) * truncating_ripple(position, width)

    def rms(self, values: Array) -> Array:
        """Each row's RMS, without derivative. Infinite entries, as from a mask, are left out."""
        axes = self._row_axes(values)
        finite = jnp.where(jnp.abs(values) < _HUGE, values, 0)
        return held_constant(jnp.sqrt(jnp.mean(finite**2, axes, keepdims=True) + 1e-30))

    def step(self, distance: Array) -> Array:
        """From 0 to 1 as `distance` passes zero. Its tails are heavy, so far entries count too."""
        distance = jnp.clip(jnp.nan_to_num(widen(distance)), -_HUGE, _HUGE)
        return 0.5 + 0.5 * distance / (jnp.abs(distance) + self.scale(distance))

    def bump(self, gap: Array) -> Array:
        """1 where `gap` is zero. It reaches the nearest other value, in a row that has a zero."""
        gap = jnp.clip(jnp.nan_to_num(widen(gap)), -_HUGE, _HUGE)
        axes = self._row_axes(gap)
        nearest = jnp.min(jnp.where(gap == 0, _HUGE, jnp.abs(gap)), axes, keepdims=True)
        width = held_constant(jnp.maximum(nearest, self.scale(gap)))
        return jnp.any(gap == 0, axes, keepdims=True) / (1 + (gap / width) ** 2)

    def choice(self, chooser: Step, values: Values) -> Array:
        """A soft `argmax` or `argmin`, as weights along a last axis."""
        scores, (axis,) = widen(values[chooser.inputs[0]]), chooser.params["axes"]
        scores = jnp.clip(scores if chooser.name == "argmax" else -scores, -_HUGE, _HUGE)
        width = self.width * self.rms(scores - jnp.max(scores, axis, keepdims=True))
        if chooser in self.edges:  # The gap between two close rivals moves less than most scores.
            width = self.edges[chooser] / 2
        return jax.nn.softmax(jnp.moveaxis(scores / width, axis, -1))

    def ranks(self, x: Array, ordered: Array, axis: int) -> Array:
        """Each sorted entry as a mean of the entries that are nearly tied with it."""
        x, ordered = (jnp.moveaxis(widen(values), axis, -1) for values in (x, ordered))
        gaps = ordered[..., :, None] - x[..., None, :]
        weights = 1 / (1 + (gaps / self.scale(gaps)) ** 2)
        weights = held_constant(weights / jnp.sum(weights, -1, keepdims=True))
        return jnp.moveaxis(jnp.sum(weights * x[..., None, :], -1), -1, axis)

    def _row_axes(self, values: Array) -> tuple[int, ...]:
        return tuple(range(values.shape[:1] == (self.rows,), values.ndim))


def surrogate(step: Step, values: Values, exact: Array, soften: Softener) -> Surrogate | None:
    """A smooth version of the result of a step at a site, if there is one."""
    name, x, last = step.name, values.read(step.inputs)[0], values[step.inputs[-1]]
    if name in ("round", "floor", "ceil", "convert_element_type"):
        x = widen(x)
        return Surrogate(x + soften.rounding(x, name))
    if name == "stop_gradient":
        return Surrogate(widen(x), is_checked=False)
    if name == "rem":
        return remainder(widen(x), lax.stop_gradient(widen(last)), exact, soften)
    if name == "sign":
        return Surrogate(2 * soften.step(x) - 1)
    if name in COMPARISONS:
        soft = soften.step(x - last if name in ("gt", "ge") else last - x)
        # An entry that is compared with itself, as the k-th largest is, lies on the edge for good.
        return Surrogate(soft, (exact, jnp.where(x == last, exact, soft)))
    if name in ("eq", "ne"):
        soft = soften.bump(x - last)
        return Surrogate(soft if name == "eq" else 1 - soft, is_checked=False)
    if name in _LOWEST:  # Only a sigmoid whose inputs are so large that it is a step is softened.
        soft = _LOWEST[name] + (1 - _LOWEST[name]) * soften.step(x)
        is_step = soften.rms(widen(x)) > _SATURATED_SQUASH
        return Surrogate(jnp.where(is_step, soft, exact), is_checked=False)
    if softmax := softmax_of(step):
        return Surrogate(_cooled_softmax(values[softmax[0]], softmax[1]), is_checked=False)
    if name in ("argmax", "argmin"):
        weights = soften.choice(step, values)
        return Surrogate(weights @ jnp.arange(weights.shape[-1], dtype=weights.dtype))
    if name.startswith("scatter"):
        return _scattered(step, values, exact, soften)
    if name == "sort" and x.shape[step.params["dimension"]] <= _LONGEST_SOFT_SORT:
        return Surrogate(soften.ranks(x, exact, step.params["dimension"]))
    if name == "searchsorted":
        return Surrogate(_bin(x, last.shadow if isinstance(last, Shadowed) else last, soften))
    if name == "gather" and isinstance(last, Shadowed):
        return _looked_up(step, values, exact, soften)
    return None


def remainder(x: Array, size: Array, exact: Array, soften: Softener) -> Surrogate:
    """So that `x - x % size` has the derivative of a rounding, which is what is checked."""
    soft = -size * soften.flooring(x, size)
    return Surrogate(soft, (x - exact, x - soft))


def _scattered(step: Step, values: Values, exact: Array, soften: Softener) -> Surrogate | None:
    """The chosen entries, or a mask of them, put back in place: a soft step at the last one."""
    chooser = chooser_of(step.inputs[1])
    if chooser is None or chooser.name == "argmin" or step.inputs[0].varies:
        return None
    x, top = values.read([chooser.inputs[0], chooser.outputs[0]])
    if chooser.name == "top_k":
        last = jnp.min(top, chooser.params.get("axis", -1), keepdims=True)
    else:
        last = jnp.max(x, chooser.params["axes"], keepdims=True)
    soft = soften.at(chooser).step(x - last)
    mask = with_derivative(x >= last, soft).reshape(exact.shape)
    claim = x >= last, jnp.where(x == last, 1, soft)
    if step.inputs[2].varies:
        return Surrogate(mask * x.reshape(exact.shape), claim)
    background, _, updates = map(widen, values.read(step.inputs))
    return Surrogate(background + (jnp.mean(updates) - jnp.mean(background)) * mask, claim)


def _looked_up(step: Step, values: Values, exact: Array, soften: Softener) -> Surrogate:
    """The table's running mean, plus its slope along each index times that index's shadow."""
    (table, index), shadow = values.read(step.inputs), values[step.inputs[1]].shadow
    chooser = chooser_of(step.inputs[1])
    if chooser is not None and chooser.name != "top_k":  # A codebook's rows have no order.
        weights = soften.choice(chooser, values)
        if weights.shape[-1] == len(table) and weights[..., 0].size * table[0].size == exact.size:
            return Surrogate(jnp.tensordot(weights, widen(table), 1).reshape(exact.shape))
    layout = step.params["dimension_numbers"]
    smooth = predicted = widen(exact)
    for part, axis in enumerate(layout.start_index_map):
        mean, slope, reach = _smoothed_table(table, axis, soften)
        mean, slope = (step.bind([each, index], fill_value=0.0)[0] for each in (mean, slope))
        offset = shadow[..., part] - index[..., part]
        smooth += mean - widen(exact) + slope * jnp.expand_dims(offset, layout.offset_dims)
        predicted += jnp.where(reach > 1, mean - widen(exact), 0)  # Neighbours hide no edge.
    return Surrogate(smooth, (exact, predicted))


def _smoothed_table(table: Array, axis: int, soften: Softener) -> tuple[Array, Array, Array]:
    """A table's running mean and its slope along an axis, and how far that mean mostly reaches."""
    table = jnp.moveaxis(jnp.asarray(table, jnp.float32), axis, -1)
    size = table.shape[-1]
    # It reaches across the steps of a staircase, or as far as the index moves.
    reach = jnp.maximum(soften.width, 0.1) * size / 2 if soften.edge is None else soften.edge
    reach = jnp.maximum(jnp.round(reach), 1).astype(int)
    found = _running_mean(table, reach)
    if soften.edge is not None:  # Far edges count too, as they do for a rounding.
        far = jnp.maximum(size // 4, reach)
        found += reach / far * (_running_mean(table, far) - found)
    return jnp.moveaxis(found[0], -1, axis), jnp.moveaxis(found[1], -1, axis), reach


def _running_mean(table: Array, reach: Array) -> Array:
    """The mean from `-reach` to `reach` by the trapezoid rule, stacked on its slope."""
    areas = jnp.cumsum(table, axis=-1) - table / 2

    def area_and_entry(place: Array) -> Array:
        inside = jnp.clip(place, 0, table.shape[-1] - 1)
        entry = table[..., inside]
        return jnp.stack([areas[..., inside] + (place - inside) * entry, entry])

    places = jnp.arange(table.shape[-1])
    return (area_and_entry(places + reach) - area_and_entry(places - reach)) / (2 * reach)


def _cooled_softmax(scores: Array, axes: tuple[int, ...]) -> Array:
    """A softmax whose scores are scaled down wherever one of them has taken all the weight."""
    scores = jnp.maximum(widen(scores), -_HUGE)
    top = jnp.max(scores, axes, keepdims=True)
    gap = top - jnp.max(jnp.where(scores < top, scores, -_HUGE), axes, keepdims=True)
    scale = jnp.where((gap > _SATURATED_GAP) & (gap < _MASKED_GAP), gap / 2, 1)
    return jax.nn.softmax(scores / held_constant(scale), axes)


def _bin(edges: Array, x: Array, soften: Softener) -> Array:
    """Where `x` lies among sorted edges: past a soft step at each, or on a line through them."""
    if soften.edge is not None and len(edges) <= _MOST_SOFT_EDGES:
        return jnp.sum(soften.step(widen(x)[..., None] - edges), axis=-1)
    span = widen(edges[-1] - edges[0])
    return 0.5 + (widen(x) - edges[0]) * max(len(edges) - 1, 1) / jnp.where(span > 0, span, 1)
