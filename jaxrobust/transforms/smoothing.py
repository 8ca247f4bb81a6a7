"""Softened derivatives for ReLU, max, clip and max-pool, found in any model's jaxpr.

The forward pass stays exact. Only the derivative changes, so that a unit that is just off, or an
entry that just lost a pool, still tells the search that it is about to matter.

A kink's derivative becomes 1/2 + u / (2 (1 + |u|)), where u is the distance from the kink over
the temperature times that distance's RMS in the layer. At a temperature of zero it is exact.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jaxtyping import Array

from jaxrobust.arrays import widen
from jaxrobust.models.model import Model
from jaxrobust.program import compat
from jaxrobust.program.interpreter import Rewrite, interpret, rewritten
from jaxrobust.transforms.pooling import pooling_window
from jaxrobust.transforms.survey import survey
from jaxrobust.transforms.windows import Window, paired

Outputs = list[Array] | None

_HUGE = 1e15
"""Distances are capped, since a maximum with minus infinity is common."""


def smoothed(fn: Callable[..., Array], temperature: Array) -> Callable[..., Array]:
    """`fn` with softened derivatives. Give it one example, so that no RMS mixes rows."""
    return rewritten(fn, _Smoother(temperature).rules)


def can_be_smoothed(model: Model, x: Any) -> bool:
    """Whether a model takes one row, and can be vmapped, which a hidden callback may prevent."""
    if model.on_host:
        return False

    def one(row: Array) -> Array:
        return model(row, jax.random.key(0))

    try:
        jax.eval_shape(one, x[:1])
        if survey(model, x).has_callback:
            jax.eval_shape(jax.vmap(smoothed(one, jnp.float32(0))), x[None, :1])
    except (NotImplementedError, TypeError, ValueError):
        return False
    return True


class _Smoother:
    def __init__(self, temperature: Array) -> None:
        self.temperature = temperature
        # By the id of a comparison's result: that result, its greater side, and its lesser side.
        self.comparisons: dict[int, tuple[Any, Any, Any]] = {}
        self.rules: dict[str, Rewrite] = {
            "custom_jvp_call": self.library_activation,
            "max": lambda eqn, xs: self.kink(eqn, xs, *xs, *xs),
            "min": lambda eqn, xs: self.kink(eqn, xs, *xs[::-1], *xs),
            "clamp": self.clamp,
            "select_n": self.select,
            "mul": self.gate,
            "convert_element_type": self.cast,
            "reduce_max": self.reduce_max,
            "reduce_window_max": self.max_pool,
            "pure_callback": _row_by_row,
        } | dict.fromkeys(("gt", "ge", "lt", "le"), self.compare)

    def library_activation(self, eqn: core.JaxprEqn, inputs: Sequence[Any]) -> Outputs:
        """Open JAX's own ReLUs. A derivative that the user defined stays."""
        if compat.is_library_relu(eqn):
            return interpret(eqn.params["call_jaxpr"], inputs, self.rules)
        return None

    def kink(
        self,
        eqn: core.JaxprEqn,
        inputs: Sequence[Any],
        greater: Any,
        lesser: Any,
        on: Any,
        off: Any,
    ) -> Outputs:
        """An equation whose result is `on` where `greater > lesser`, and `off` elsewhere."""
        if not _is_activation(eqn):
            return None
        (exact,) = compat.bind(eqn, [lax.stop_gradient(value) for value in inputs])
        return [self.blend(exact, greater, lesser, on, off)]

    def blend(self, exact: Array, greater: Any, lesser: Any, on: Any, off: Any) -> Array:
        distance = jnp.clip(widen(lax.stop_gradient(greater - lesser)), -_HUGE, _HUGE)
        share = 0.5 + 0.5 * distance / (jnp.abs(distance) + self.width(distance))
        return _blended(exact, share.astype(exact.dtype), *jnp.broadcast_arrays(on, off))

    def width(self, values: Array) -> Array:
        flat = values.ravel()
        rms = jnp.sqrt(flat @ flat / flat.size)
        return (self.temperature * rms).astype(values.dtype) + jnp.finfo(values.dtype).tiny

    def clamp(self, eqn: core.JaxprEqn, inputs: Sequence[Any]) -> Outputs:
        if not _is_activation(eqn):
            return None
        low, x, high = inputs
        raised = self.blend(lax.stop_gradient(jnp.maximum(x, low)), x, low, x, low)
        return self.kink(eqn, inputs, high, raised, raised, high)

    def compare(self, eqn: core.JaxprEqn, inputs: Sequence[Any]) -> Outputs:
        (result,) = compat.bind(eqn, inputs)
        if jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.floating):
            sides = inputs if eqn.primitive.name in ("gt", "ge") else inputs[::-1]
            self.comparisons[id(result)] = (result, sides[0], sides[1])
        return [result]

    def cast(self, eqn: core.JaxprEqn, inputs: Sequence[Any]) -> Outputs:
        if (known := self.comparisons.get(id(inputs[0]))) is None:
            return None
        (result,) = compat.bind(eqn, inputs)
        self.comparisons[id(result)] = (result, known[1], known[2])
        return [result]

    def select(self, eqn: core.JaxprEqn, inputs: Sequence[Any]) -> Outputs:
        """`where(x > 0, x, ...)`: a comparison that chooses the very value that it compared."""
        _, *sides = self.comparisons.get(id(inputs[0]), (None,))
        if len(inputs) != 3 or not any(side is case for side in sides for case in inputs[1:]):
            return None
        return self.kink(eqn, inputs, sides[0], sides[1], inputs[2], inputs[1])

    def gate(self, eqn: core.JaxprEqn, inputs: Sequence[Any]) -> Outputs:
        """`x * (x > 0)`."""
        for mask, x in (inputs, inputs[::-1]):
            _, *sides = self.comparisons.get(id(mask), (None,))
            if any(side is x for side in sides):
                return self.kink(eqn, inputs, sides[0], sides[1], x, jnp.zeros_like(x))
        return None

    def reduce_max(self, eqn: core.JaxprEqn, inputs: Sequence[Any]) -> Outputs:
        if not _is_activation(eqn):
            return None
        x, axes = inputs[0], tuple(eqn.params["axes"])
        frozen = lax.stop_gradient(x)
        top = jnp.max(frozen, axes, keepdims=True)
        weights = _closeness(top, frozen, self.width(_finite(top)))
        weights = (weights / jnp.sum(weights, axes, keepdims=True)).astype(x.dtype)
        return [_weighted(axes, jnp.squeeze(top, axes), weights, x)]

    def max_pool(self, eqn: core.JaxprEqn, inputs: Sequence[Any]) -> Outputs:
        if (window := pooling_window(eqn)) is None:
            return None
        (x,) = inputs
        taps = window.taps(lax.stop_gradient(x), -jnp.inf)
        top = functools.reduce(jnp.maximum, taps)
        weights = [_closeness(top, tap, self.width(_finite(top))) for tap in taps]
        weights = [(weight / sum(weights)).astype(x.dtype) for weight in weights]
        return [_pooled(window, x.shape, top, weights, x)]


def _row_by_row(eqn: core.JaxprEqn, inputs: Sequence[Any]) -> Outputs:
    """Rows are smoothed under vmap, whose extra axis a callback does not expect."""
    return compat.bind(eqn.replace(params=eqn.params | {"vmap_method": "sequential"}), inputs)


def _is_activation(eqn: core.JaxprEqn) -> bool:
    result = eqn.outvars[0].aval
    return jnp.issubdtype(result.dtype, jnp.floating) and result.size > 1


def _finite(values: Array) -> Array:
    return jnp.clip(widen(values), -_HUGE, _HUGE)


def _closeness(top: Array, values: Array, width: Array) -> Array:
    """1 for the winner, and falling as a kink's derivative does for the others."""
    return width / (width + (_finite(top) - _finite(values)))


@jax.custom_jvp
def _blended(exact: Array, share: Array, on: Array, off: Array) -> Array:
    return exact


@_blended.defjvp
def _blended_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    exact, share, _, _ = primals
    return exact, (share * tangents[2] + (1 - share) * tangents[3]).astype(exact.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _weighted(axes: tuple[int, ...], exact: Array, weights: Array, x: Array) -> Array:
    return exact


@_weighted.defjvp
def _weighted_jvp(
    axes: tuple[int, ...], primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    return primals[0], jnp.sum(primals[1] * tangents[2], axes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _pooled(window: Window, shape: Any, exact: Array, weights: list[Array], x: Array) -> Array:
    return exact


def _pooled_backward(window: Window, shape: Any, weights: list[Array], cotangent: Array) -> Any:
    shares = [paired(weight * cotangent) for weight in weights]

    def share(numbers: Array) -> Array:
        return functools.reduce(
            jnp.add, (jnp.where(numbers == n, s, 0) for n, s in enumerate(shares))
        )

    return None, [None] * len(weights), window.scatter(share, shape)


_pooled.defvjp(lambda window, shape, exact, weights, x: (exact, weights), _pooled_backward)
