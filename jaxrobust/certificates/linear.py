"""Steps that are affine in the values that vary: products with weights, sums and moves."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrobust.certificates.ranges import UNDERFLOW, Range, Relaxation, inner, relative_error
from jaxrobust.program import Step, Value, Values

_IDENTITIES = {"copy", "name", "sharding_constraint", "stop_gradient"}
_MOVES = _IDENTITIES | {
    "broadcast_in_dim",
    "concatenate",
    "dynamic_slice",
    "pad",
    "reshape",
    "rev",
    "select_n",
    "slice",
    "split",
    "squeeze",
    "stack",
    "transpose",
    "unstack",
}
_ADDITIONS = {"add", "add_any", "sub"}
_CONTRACTIONS = {"conv_general_dilated", "dot_general"}
_PRODUCTS = _CONTRACTIONS | {"div", "mul"}
_OTHERS = {"convert_element_type", "gather", "neg", "reduce_sum", "reduce_window_sum", "tile"}


def is_linear(step: Step) -> bool:
    """Whether a step is one of those that are known to be affine, with these operands."""
    varies = [value.varies for value in step.inputs]
    if not all(value.is_float for value in step.inputs if value.varies):
        return False
    if step.name in _CONTRACTIONS and not isinstance(step.params["precision"], tuple | None):
        return False  # It names an algorithm, which may round its operands.
    if step.name in ("conv_general_dilated", "div"):
        return varies == [True, False]
    if step.name == "pad":
        return not varies[1]
    if step.name in _PRODUCTS:
        return sum(varies) == 1
    return step.name in _MOVES | _ADDITIONS | _OTHERS


@dataclass(frozen=True, eq=False)
class Linear:
    """One output of an affine step."""

    step: Step
    output: Value
    constants: Values

    @property
    def inputs(self) -> list[Value]:
        """The operands that vary."""
        return [value for value in self.step.inputs if value.varies]

    @property
    def work(self) -> int:
        """The multiplications and additions of one pass."""
        return _terms(self.step) * self.output.aval.size

    def forward(self, ranges: Sequence[Range]) -> Range:
        """The image of the midpoint, give or take the image of the radius under absolute values."""
        lows, highs, centres = zip(*ranges, strict=True)
        centre = self._apply(*centres)
        if self._only_moves:
            return Range(self._apply(*lows), self._apply(*highs), centre)
        middle = self._apply(*((each.low + each.high) / 2 for each in ranges))
        radius = self._width(ranges) / 2 + self._error(ranges)
        return Range(middle - radius, middle + radius, centre)

    def relax(self, ranges: Sequence[Range]) -> Relaxation:
        """The transpose, which is exact but for rounding."""
        transpose = jax.vjp(self._apply, *(each.centre for each in ranges))[1]
        if self._only_moves:
            return Relaxation(lambda direction, _: (transpose(direction), 0.0))
        error = self._error(ranges) + relative_error(self._uses) * self._width(ranges)
        return Relaxation(lambda direction, _: (transpose(direction), inner(abs(direction), error)))

    def unstable(self, given: Range) -> None:
        """None is."""

    def _error(self, ranges: Sequence[Range]) -> Array:
        """How far rounding may move the output: once in the model, and once in these bounds."""
        magnitudes = self._absolute([each.magnitude for each in ranges], addend=jnp.abs)
        return relative_error(2 * _roundings(self.step)) * magnitudes + UNDERFLOW

    def _width(self, ranges: Sequence[Range]) -> Array:
        return self._absolute([each.width for each in ranges], addend=jnp.zeros_like)

    @property
    def _only_moves(self) -> bool:
        """Whether neither it nor its transpose does any arithmetic."""
        grows = self.step.name == "broadcast_in_dim" and self._uses > 1
        return self.step.name in _MOVES and not grows

    @property
    def _uses(self) -> int:
        """At most so many terms have the same entry of an input, and the transpose adds them up."""
        step = self.step
        if step.name == "conv_general_dilated":
            kernel = step.inputs[1].aval
            return kernel.size // kernel.shape[step.params["dimension_numbers"].rhs_spec[1]]
        if step.name in ("dot_general", "gather"):
            return self.output.aval.size
        if step.name == "reduce_window_sum":
            return _terms(step)
        smallest = min(value.aval.size for value in self.inputs)
        return math.ceil(self.output.aval.size / max(smallest, 1))

    def _apply(self, *arrays: Array) -> Array:
        return self._bind(self._operands(arrays, lambda constant: constant))

    def _absolute(self, arrays: Sequence[Array], addend: Callable[[Any], Array]) -> Array:
        """The step with the absolute value of each coefficient, and `addend` of what it adds."""
        name = self.step.name
        operands = self._operands(arrays, jnp.abs if name in _PRODUCTS else addend)
        if name in ("neg", "sub"):
            return sum(operands[1:], operands[0])
        return jnp.abs(self._bind(operands)) if name == "gather" else self._bind(operands)

    def _operands(self, arrays: Sequence[Array], change: Callable[[Any], Any]) -> list[Any]:
        """With `change` applied to the constants, other than indices and predicates."""
        varying = iter(arrays)

        def operand(value: Value) -> Any:
            if value.varies:
                return next(varying)
            constant = self.constants[value]
            if self.step.name in _PRODUCTS:  # A matrix of weights may hold integers.
                return change(jnp.asarray(constant).astype(self.output.aval.dtype))
            return change(constant) if value.is_float else constant

        return list(map(operand, self.step.inputs))

    def _bind(self, operands: Sequence[Any]) -> Array:
        step = self.step
        if step.name in _IDENTITIES:
            return operands[0]
        changes = {"precision": (lax.Precision.HIGHEST,) * 2} if step.name in _CONTRACTIONS else {}
        return step.bind(operands, **changes)[step.outputs.index(self.output)]


def _terms(step: Step) -> int:
    """The length of the sum behind each entry of the output."""
    params = step.params
    shape = step.inputs[0].aval.shape
    match step.name:
        case "dot_general":
            return math.prod(shape[axis] for axis in params["dimension_numbers"][0][0])
        case "conv_general_dilated":
            kernel = step.inputs[1].aval
            return kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        case "reduce_sum":
            return math.prod(shape[axis] for axis in params["axes"])
        case "reduce_window_sum":
            return math.prod(params["window_dimensions"])
    return 1


def _roundings(step: Step) -> int:
    """A kernel may start a long sum from its bias, so an addition counts as a part of that sum."""
    if step.name not in _ADDITIONS:
        return _terms(step)
    longest = 1
    seen, waiting = {step}, [step]
    while waiting:
        for value in waiting.pop().inputs:
            earlier = value.producer
            if value.varies and earlier and earlier not in seen and is_linear(earlier):
                seen.add(earlier)
                longest = max(longest, _terms(earlier))
                if _terms(earlier) == 1:
                    waiting.append(earlier)
    return longest
