"""Activations: functions of one unit, each held between two lines.

A line of any slope is sound once it is moved far enough, and the curve is furthest from it at an
end of the range, at a corner, or where the two are parallel. Only those points are tried.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jaxtyping import Array

from jaxrobust.certificates.ranges import ROUNDOFF, UNDERFLOW, Range, Relaxation, Slopes, by_sign
from jaxrobust.program import Program, RuleSet, Step, Value, Values, compat
from jaxrobust.program.interpreter import call

_ERROR = 64 * ROUNDOFF
"""Libraries compute these functions to a few roundings. This is for the model's, and ours."""
_COMPARISONS = ("ge", "gt", "le", "lt")


def _both(point: Array) -> list[Array]:
    return [-point, point]


_TURNS: dict[str, Callable[[Array], list[Array]]] = {
    "expm1": lambda slope: [jnp.log(slope)],
    "logistic": lambda slope: _both(2 * jnp.arccosh(jnp.maximum(lax.rsqrt(4 * slope), 1))),
    "tanh": lambda slope: _both(jnp.arccosh(jnp.maximum(lax.rsqrt(slope), 1))),
}
"""For each smooth function, the points at which its derivative is the given one. All rise."""


class _Piece(NamedTuple):
    """`gain * g(rate * x)`, for a smooth g with these `turns`. Without them it is straight."""

    gain: Any = 1.0
    rate: Any = 1.0
    turns: Callable[[Array], list[Array]] | None = None


def is_softplus(eqn: core.JaxprEqn) -> bool:
    """Whether it calls JAX's `logaddexp`, which is read whole."""
    return compat.has_custom_derivative(eqn) and compat.calls(eqn, "logaddexp", "_logaddexp")


@dataclass(eq=False)
class Curve:
    """Steps that make a function of one value, entry by entry.

    Attributes:
        corners: Where it may bend or jump.
        pieces: The forms that it can take between those.
    """

    root: Value
    output: Value
    constants: Values
    steps: list[Step] = field(default_factory=list)
    corners: list[Any] = field(default_factory=list)
    pieces: list[_Piece] = field(default_factory=list)

    @property
    def inputs(self) -> list[Value]:
        """The one value."""
        return [self.root]

    def forward(self, ranges: Sequence[Range]) -> Range:
        """Each piece is monotone, so the extremes are at the ends and the corners."""
        (given,) = ranges
        values = [self._apply(point) for point in self._points(given)]
        error = self._error(given)
        low = functools.reduce(jnp.minimum, values) - error
        high = functools.reduce(jnp.maximum, values) + error
        return Range(low, high, self._apply(given.centre))

    def relax(self, ranges: Sequence[Range]) -> Relaxation:
        """Of the chord and three tangents, each side takes the slope that leaves the least area.

        For a ReLU those are the lines of CROWN (Zhang et al. 2018, arXiv 1811.00866).
        """
        (given,) = ranges
        middle = (given.low + given.high) / 2
        rise = self._apply(given.high) - self._apply(given.low)
        chord = rise / jnp.maximum(given.width, UNDERFLOW)
        tangents = jax.vmap(self._derivative)(jnp.stack([given.low, given.high, middle]))
        tried = jnp.concatenate([tangents, chord[None]])
        tilt = tried * (middle - given.centre)
        gaps = jax.vmap(lambda slope: self._gaps(given, slope), out_axes=1)(tried)
        best = jnp.argmin(gaps + jnp.stack([tilt, -tilt]), axis=1)
        start = jnp.take_along_axis(tried, best, axis=0)
        is_chord = best == len(tangents)
        least = jnp.where(is_chord, start, tangents.min(0))
        most = jnp.where(is_chord, start, tangents.max(0))
        error = self._error(given)

        def offsets(slopes: Array) -> tuple[Array, Array]:
            errors = error + _ERROR * jnp.abs(slopes) * given.width
            above = self._gaps(given, slopes[0])[0] + errors[0]
            below = self._gaps(given, slopes[1])[1] + errors[1]
            return above, below

        usual = offsets(start)

        def pull(direction: Array, other: Array | None) -> tuple[list[Array], Array]:
            slopes = start if other is None else other
            offset = by_sign(direction, *(usual if other is None else offsets(other)))
            return [direction * jnp.where(direction > 0, slopes[0], slopes[1])], offset

        return Relaxation(pull, Slopes(start, least, most))

    def unstable(self, given: Range) -> Array:
        """The units that may not be straight."""
        flags = jnp.full(given.low.shape, bool(self._smooth))
        for corner in self.corners:
            flags |= (given.low < corner) & (corner < given.high)
        return flags

    @property
    def _smooth(self) -> list[_Piece]:
        return [piece for piece in self.pieces if piece.turns]

    def _apply(self, x: Array) -> Array:
        program = Program([self.root], self.steps, [self.output])
        return call(program, [x], RuleSet(), self.constants)[0]

    def _derivative(self, x: Array) -> Array:
        return jax.jvp(self._apply, (x,), (jnp.ones_like(x),))[1]

    def _points(self, given: Range, others: Sequence[Array] = ()) -> list[Array]:
        """The ends of the range, and the corners and other points, moved into it."""
        inside = (jnp.clip(point, given.low, given.high) for point in (*self.corners, *others))
        return [given.low, given.high, *(point.astype(given.low.dtype) for point in inside)]

    def _gaps(self, given: Range, slope: Array) -> Array:
        """How far the curve gets above, and below, the line of that slope through its centre."""
        parallel = [
            jnp.nan_to_num(lax.stop_gradient(point / rate))
            for gain, rate, turns in self._smooth
            if turns
            for point in turns(lax.stop_gradient(slope / (gain * rate)))
        ]
        centre = self._apply(given.centre)
        gaps = [
            self._apply(point) - centre - slope * (point - given.centre)
            for point in self._points(given, parallel)
        ]
        both = jnp.stack([jnp.stack([gap, -gap]) for gap in (*gaps, jnp.zeros_like(slope))])
        # A chord's two ends tie but for rounding, where the derivative of `max` can miscount them.
        return jnp.take_along_axis(both, both.argmax(0)[None], axis=0)[0]

    def _error(self, given: Range) -> Array:
        """Rounding in the result and in the argument. A smooth piece's error need not vanish."""
        sizes = (
            jnp.abs(self._apply(point)) + jnp.abs(self._derivative(point) * point)
            for point in self._points(given)
        )
        floor = sum(jnp.abs(piece.gain) for piece in self._smooth)
        error = _ERROR * (functools.reduce(jnp.maximum, sizes) + floor) + UNDERFLOW
        return error.astype(given.low.dtype)


class _NoCurveError(Exception):
    """The steps are not of a known form."""


def read_curve(step: Step, constants: Values) -> Curve | None:
    """The activation that ends in a step, if there is one."""
    deciding = step.inputs[0].producer if step.name == "select_n" else step
    varying = [value for value in (deciding or step).inputs if value.varies]
    if len(varying) != 1 or not varying[0].is_float:
        return None
    (root,), output = varying, step.outputs[0]
    if root.aval.shape != output.aval.shape:
        return None
    curve = Curve(root, output, constants, [step])
    others = [constants[value] for value in step.inputs if not value.varies]
    if step.name in ("max", "min") or (step.name == "clamp" and step.inputs[1].varies):
        curve.corners = others
    elif step.name == "abs":
        curve.corners = [0.0]
    elif is_softplus(step.eqn):
        curve.pieces = [_Piece(turns=lambda slope: [others[0] + jax.scipy.special.logit(slope)])]
    elif step.name == "select_n" or step.name in _TURNS:
        curve.steps = []
        try:
            curve.pieces = _pieces(output, curve)
        except _NoCurveError:
            return None
    else:
        return None
    return curve


def _pieces(value: Value, curve: Curve) -> list[_Piece]:
    """Follow a value back to the curve's root, and note the steps and the corners on the way.

    Additions are left out, since the error of one that cancels is not relative to its result.
    """
    if value is curve.root:
        return [_Piece()]
    if not value.varies:
        return []
    if (step := value.producer) is None:
        raise _NoCurveError
    varying = [each for each in step.inputs if each.varies]
    others = [curve.constants[each] for each in step.inputs if not each.varies]
    if step.name in _COMPARISONS and varying == [curve.root]:
        beside = 4 * ROUNDOFF * jnp.abs(others[0]) + jnp.finfo(jnp.float32).tiny
        curve.corners += [others[0] - beside, others[0], others[0] + beside]
        found = []
    elif step.name == "select_n":
        found = [piece for each in varying for piece in _pieces(each, curve)]
    elif step.name == "mul" and others:
        found = [p._replace(gain=p.gain * others[0]) for p in _pieces(varying[0], curve)]
    elif step.name in _TURNS:
        within = _pieces(varying[0], curve)
        if any(piece.turns for piece in within):
            raise _NoCurveError
        found = [_Piece(rate=piece.gain, turns=_TURNS[step.name]) for piece in within]
        found = found or [_Piece(turns=_TURNS[step.name])]
    else:
        raise _NoCurveError
    if step not in curve.steps:
        curve.steps.append(step)
    return found
