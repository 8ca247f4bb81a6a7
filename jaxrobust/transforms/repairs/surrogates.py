"""Smooth stand-ins for single operations. Widths are fractions of a row's RMS."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrobust.arrays import widen
from jaxrobust.program import Shadowed, Step, Values
from jaxrobust.transforms.bpda import held_constant, with_derivative
from jaxrobust.transforms.repairs.sites import COMPARISONS, chooser_of, softmax_of

_HUGE = 1e15
_SATURATED_SQUASH, _SATURATED_GAP, _MASKED_GAP = 10.0, 14.0, 1e6
_LOWEST = {"logistic": 0.0, "tanh": -1.0, "erf": -1.0}
_LONGEST_SOFT_SORT = 32


class Softener(NamedTuple):
    """The width of every surrogate, and the batch size, so that no RMS mixes rows."""

    width: Array | float
    rows: int

    def rms(self, values: Array) -> Array:
        """Each row's RMS, without derivative. Infinite entries, as from a mask, are left out."""
        axes = tuple(range(values.shape[:1] == (self.rows,), values.ndim))
        finite = jnp.where(jnp.abs(values) < _HUGE, values, 0)
        return held_constant(jnp.sqrt(jnp.mean(finite**2, axes, keepdims=True) + 1e-30))

    def step(self, distance: Array) -> Array:
        """From 0 to 1 as `distance` passes zero. Its tails are heavy, so far entries count too."""
        distance = jnp.clip(jnp.nan_to_num(widen(distance)), -_HUGE, _HUGE)
        return 0.5 + 0.5 * distance / (jnp.abs(distance) + self.width * self.rms(distance))

    def bump(self, gap: Array) -> Array:
        """1 where `gap` is zero. It reaches the nearest other value, in a row that has a zero."""
        gap = jnp.clip(jnp.nan_to_num(widen(gap)), -_HUGE, _HUGE)
        axes = tuple(range(gap.shape[:1] == (self.rows,), gap.ndim))
        nearest = jnp.min(jnp.where(gap == 0, _HUGE, jnp.abs(gap)), axes, keepdims=True)
        width = held_constant(jnp.maximum(nearest, self.width * self.rms(gap)))
        return jnp.any(gap == 0, axes, keepdims=True) / (1 + (gap / width) ** 2)

    def choice(self, chooser: Step, values: Values) -> Array:
        """A soft `argmax` or `argmin`, as weights along a last axis."""
        scores, (axis,) = widen(values[chooser.inputs[0]]), chooser.params["axes"]
        scores = jnp.clip(scores if chooser.name == "argmax" else -scores, -_HUGE, _HUGE)
        spread = self.rms(scores - jnp.max(scores, axis, keepdims=True))
        return jax.nn.softmax(jnp.moveaxis(scores / (self.width * spread), axis, -1))

    def ranks(self, x: Array, ordered: Array, axis: int) -> Array:
        """Each sorted entry as a mean of the entries that are nearly tied with it."""
        x, ordered = (jnp.moveaxis(widen(values), axis, -1) for values in (x, ordered))
        gaps = ordered[..., :, None] - x[..., None, :]
        weights = 1 / (1 + (gaps / (self.width * self.rms(gaps))) ** 2)
        weights = held_constant(weights / jnp.sum(weights, -1, keepdims=True))
        return jnp.moveaxis(jnp.sum(weights * x[..., None, :], -1), -1, axis)


def surrogate(step: Step, values: Values, exact: Array, soften: Softener) -> Array | None:
    """A smooth version of the result of a step at a site, if there is one."""
    name, x, last = step.name, values.read(step.inputs)[0], values[step.inputs[-1]]
    if name in ("round", "floor", "ceil", "convert_element_type", "stop_gradient"):
        return widen(x)
    if name == "rem":  # So that x - x % step has the derivative of x.
        return widen(jnp.zeros_like(exact))
    if name == "sign":
        return 2 * soften.step(x) - 1
    if name in COMPARISONS:
        return soften.step(x - last if name in ("gt", "ge") else last - x)
    if name in ("eq", "ne"):
        return soften.bump(x - last) if name == "eq" else 1 - soften.bump(x - last)
    if name in _LOWEST:  # Only a sigmoid whose inputs are so large that it is a step is softened.
        soft = _LOWEST[name] + (1 - _LOWEST[name]) * soften.step(x)
        return jnp.where(soften.rms(widen(x)) > _SATURATED_SQUASH, soft, exact)
    if softmax := softmax_of(step):
        return _cooled_softmax(values[softmax[0]], softmax[1])
    if name in ("argmax", "argmin"):
        weights = soften.choice(step, values)
        return weights @ jnp.arange(weights.shape[-1], dtype=weights.dtype)
    if name.startswith("scatter"):
        return _scattered(step, values, exact, soften)
    if name == "sort" and x.shape[step.params["dimension"]] <= _LONGEST_SOFT_SORT:
        return soften.ranks(x, exact, step.params["dimension"])
    if name == "searchsorted":
        return _bin_position(x, last.shadow if isinstance(last, Shadowed) else last)
    if name == "gather" and isinstance(last, Shadowed):
        return _looked_up(step, values, exact, soften)
    return None


def _scattered(step: Step, values: Values, exact: Array, soften: Softener) -> Array | None:
    """The chosen entries, or a mask of them, put back in place: a soft step at the last one."""
    chooser = chooser_of(step.inputs[1])
    if chooser is None or chooser.name == "argmin" or step.inputs[0].varies:
        return None
    x, top = values.read([chooser.inputs[0], chooser.outputs[0]])
    if chooser.name == "top_k":
        last = jnp.min(top, chooser.params.get("axis", -1), keepdims=True)
    else:
        last = jnp.max(x, chooser.params["axes"], keepdims=True)
    mask = with_derivative(x >= last, soften.step(x - last)).reshape(exact.shape)
    if step.inputs[2].varies:
        return mask * x.reshape(exact.shape)
    background, _, updates = map(widen, values.read(step.inputs))
    return background + (jnp.mean(updates) - jnp.mean(background)) * mask


def _looked_up(step: Step, values: Values, exact: Array, soften: Softener) -> Array:
    """The entry, plus the table's slope along each index times that index's shadow."""
    (table, index), shadow = values.read(step.inputs), values[step.inputs[1]].shadow
    chooser = chooser_of(step.inputs[1])
    if chooser is not None and chooser.name != "top_k":  # A codebook's rows have no order.
        weights = soften.choice(chooser, values)
        if weights.shape[-1] == len(table) and weights[..., 0].size * table[0].size == exact.size:
            return jnp.tensordot(weights, widen(table), 1).reshape(exact.shape)
    layout, smooth = step.params["dimension_numbers"], widen(exact)
    for part, axis in enumerate(layout.start_index_map):
        at, size = index[..., part].astype(jnp.int32), jnp.shape(table)[axis]
        # The slope is taken over a stretch that is long enough to span the steps of a staircase.
        reach = jnp.maximum(jnp.round(jnp.maximum(soften.width, 0.1) * size / 2), 1).astype(int)
        ends = (jnp.clip(at + move, 0, size - 1).astype(index.dtype) for move in (reach, -reach))
        high, low = (widen(step.bind([table, index.at[..., part].set(end)])[0]) for end in ends)
        offset = jnp.expand_dims(shadow[..., part] - at, layout.offset_dims)
        smooth += (high - low) / (2 * reach) * offset
    return smooth


def _cooled_softmax(scores: Array, axes: tuple[int, ...]) -> Array:
    """A softmax whose scores are scaled down wherever one of them has taken all the weight."""
    scores = jnp.maximum(widen(scores), -_HUGE)
    top = jnp.max(scores, axes, keepdims=True)
    gap = top - jnp.max(jnp.where(scores < top, scores, -_HUGE), axes, keepdims=True)
    scale = jnp.where((gap > _SATURATED_GAP) & (gap < _MASKED_GAP), gap / 2, 1)
    return jax.nn.softmax(scores / held_constant(scale), axes)


def _bin_position(edges: Array, x: Array) -> Array:
    """Where `x` lies among sorted edges, on a straight line from the first to the last."""
    span = widen(edges[-1] - edges[0])
    return 0.5 + (widen(x) - edges[0]) * max(len(edges) - 1, 1) / jnp.where(span > 0, span, 1)
