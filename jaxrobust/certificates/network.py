"""A model's program for one row, read into layers that can be bounded, or else refused."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array, PyTree

from jaxrobust.certificates.curves import is_softplus, read_curve
from jaxrobust.certificates.linear import Linear, is_linear
from jaxrobust.certificates.maxima import Extreme, is_extreme
from jaxrobust.certificates.ranges import Layer
from jaxrobust.errors import CannotBoundError
from jaxrobust.models.model import Model
from jaxrobust.program import Program, RuleSet, Step, Value, Values, compat, rewritten
from jaxrobust.program.interpreter import evaluate, trace
from jaxrobust.transforms.convolution import without_winograd

T = TypeVar("T")

_SMOOTHING = "jrb.certify_smoothed takes any model."
_NO_SOFTMAX = "A final softmax or sigmoid changes no prediction, so give the model without it."


class Network(NamedTuple):
    """The layers that lead from one row to its outputs, in order."""

    input: Value
    layers: list[Layer]
    output: Value

    @property
    def sizes(self) -> list[int]:
        """The number of entries of each value."""
        return [self.input.aval.size, *(layer.output.aval.size for layer in self.layers)]

    @property
    def crown_work(self) -> float:
        """The multiplications that CROWN takes for a row, if every unit is unstable."""
        total = one_pass = 0.0
        for layer in self.layers:
            if isinstance(layer, Linear):
                one_pass += layer.work
            else:
                total += 2 * one_pass * sum(value.aval.size for value in layer.inputs)
        return total + 2 * one_pass * self.output.aval.size


def read_network(model: Model, x: Array, context: PyTree) -> Network:
    """Trace the model on one row, alone in its batch.

    Custom derivatives are opened, so that only what the model computes is read.
    """
    require_plain(model)
    jaxpr, _ = trace(lambda x: model.given_row(context)(x[None])[0], x)
    program = Program.of(jaxpr, _opens)
    (output,) = program.outputs
    steps = program.leading_to([output])
    if not output.varies:
        raise CannotBoundError("The model's outputs do not depend on its input.")
    fixed = Program([], [step for step in steps if not step.varies], [])
    with jax.default_matmul_precision("highest"):
        constants = evaluate(fixed, [], RuleSet())
    layers: list[Layer] = []
    needed = {output}
    for step in reversed(steps):
        for value in filter(needed.__contains__, step.outputs):
            layers.append(_read_layer(step, value, constants))
            needed.update(layers[-1].inputs)
    return Network(program.inputs[0], layers[::-1], output)


def with_fast_convolutions(fn: Callable[..., T]) -> Callable[..., T]:
    """On a CPU, `fn` in the forms that XLA runs well inside a loop."""

    def faster(*arguments: Any) -> T:
        on_cpu = jax.default_backend() == "cpu"
        return (rewritten(fn, RuleSet(without_winograd)) if on_cpu else fn)(*arguments)

    return faster


def _opens(eqn: core.JaxprEqn) -> bool:
    return compat.callee(eqn) is not None and not is_softplus(eqn)


def require_plain(model: Model) -> None:
    """Refuse a model that has no one program from inputs to logits."""
    if model.stochastic:
        raise CannotBoundError(f"A stochastic model has no bounds that always hold. {_SMOOTHING}")
    if model.on_host:
        raise CannotBoundError(
            f"Bounds need the model's program, and it runs outside JAX. {model.note} {_SMOOTHING}"
        )
    if model.output == "probabilities":
        raise CannotBoundError(f"Bounds need logits, and it gives probabilities. {_NO_SOFTMAX}")


def _read_layer(step: Step, output: Value, constants: Values) -> Layer:
    wide = {jnp.dtype("float32"), jax.dtypes.canonicalize_dtype(float)}
    floats = {v.aval.dtype for v in (*step.inputs, output) if v.varies and v.is_float}
    if others := floats - wide:
        raise _refusal(step, f" in {others.pop()}", "Give the model and x in float32.")
    if output.is_float:
        if is_linear(step):
            return Linear(step, output, constants)
        if is_extreme(step):
            return Extreme(step)
        if curve := read_curve(step, constants):
            return curve
    if "softmax" in step.source.activation or step.name in ("exp", "log", "log1p"):
        raise _refusal(step, "", f"{_NO_SOFTMAX} {_SMOOTHING}")
    if step.name == "convert_element_type":
        raise _refusal(step, f" from {step.inputs[0].aval.dtype}", _SMOOTHING)
    if sum(value.varies for value in step.inputs) > 1:
        raise _refusal(step, " of several values that depend on the input", _SMOOTHING)
    raise _refusal(step, "", _SMOOTHING)


def _refusal(step: Step, detail: str, advice: str) -> CannotBoundError:
    source = step.source
    within = f", in {source.activation}," if source.activation.isidentifier() else ""
    return CannotBoundError(
        f"There is no rule to bound '{step.name}'{detail}{within} at {source.line}. {advice}"
    )
