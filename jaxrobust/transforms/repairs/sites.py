"""The operations that can block or spoil a gradient, as they look in a program."""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.models.model import Model
from jaxrobust.program import Program, Step, Value, compat
from jaxrobust.program.interpreter import trace
from jaxrobust.transforms.bpda import is_declared

COMPARISONS = ("gt", "ge", "lt", "le")
_DIVISIONS = ("div", "rem", "shift_right_logical", "shift_right_arithmetic", "and")
_OF_FLOATS = {
    "rounding": ("round", "floor", "ceil", "rem"),
    "sign": ("sign",),
    "comparison": (*COMPARISONS, "eq", "ne"),
    "selection": ("argmax", "argmin", "top_k", "sort"),
    "stop_gradient": ("stop_gradient",),
    "saturation": ("logistic", "tanh", "erf"),
}
_OF_ANYTHING = {
    "while_loop": ("while",),
    "callback": ("pure_callback", "io_callback", "ffi_call"),
    "lookup": ("searchsorted",),
}
_WITHIN_LIBRARY = {
    "saturation": ("sigmoid", "softmax", "softmax_deprecated"),
    "comparison": ("one_hot",),
}
"""All that can be amiss within the functions of `jax.nn`."""


class Site(NamedTuple):
    """Operations of one kind on one line. It names the same ones in every trace of a model."""

    kind: str
    source: str


def read_model(
    model: Model, x: Array, key: PRNGKeyArray | None, *, opened: bool = False
) -> Program:
    """The model's function of `x` alone, before its outputs are read as logits.

    If `opened`, a stage whose derivative the user defined is read as its own steps.
    """

    def opens(eqn: core.JaxprEqn) -> bool:
        if opened and compat.has_users_derivative(eqn):
            return True
        return eqn.primitive.name == "remat2" or compat.calls(eqn, "_softmax")

    return Program.of(trace(lambda x: model.raw(x, key), x)[0], opens)


def path(program: Program) -> Iterator[Step]:
    """The steps, at any depth, that depend on the input and that a derivative could pass."""
    # No derivative passes the first input of a declared stage, which is its exact value.
    steps = program.leading_to(program.outputs, lambda s: s.inputs[int(is_declared(s.eqn)) :])
    for step in (step for step in steps if step.varies):
        yield step
        for body in step.bodies[:1] if step.name == "while" else step.bodies:
            yield from path(body)


def site_of(step: Step) -> Site | None:
    """The site that a step on the path belongs to, if it is suspect."""
    kind, within = _kind(step), step.source.activation.lstrip("_")
    if kind is None or (within and within not in _WITHIN_LIBRARY.get(kind, ())):
        return None
    return Site(kind, step.source.line)


def divides(step: Step) -> bool:
    """Whether a step divides an integer by a constant, or masks its low bits, and so rounds it."""
    if step.name not in _DIVISIONS or step.inputs[1].varies:
        return False
    return jnp.issubdtype(step.inputs[0].aval.dtype, jnp.integer)


def softmax_of(step: Step) -> tuple[Value, tuple[int, ...]] | None:
    """If a step is the division that ends a softmax, the scores that went in, and their axes."""
    if step.name != "div" or not all(value.varies for value in step.inputs):
        return None
    above, below = step.inputs
    if not above.producer or above.producer.name != "exp" or above.aval.ndim != below.aval.ndim:
        return None
    sizes = enumerate(zip(above.aval.shape, below.aval.shape, strict=True))
    axes = tuple(axis for axis, (full, summed) in sizes if full != summed)
    return (above.producer.inputs[0], axes) if axes else None


def chooser_of(index: Value) -> Step | None:
    """The `argmax`, `argmin` or `top_k` that an integer value comes from, if any."""
    queue = [index]
    for value in queue:
        if (step := value.producer) and not value.is_float:
            if step.name in ("argmax", "argmin", "top_k"):
                return step
            queue += [other for other in step.inputs if other.varies and other not in queue]
    return None


def _kind(step: Step) -> str | None:
    name, first, result = step.name, step.inputs[0], step.outputs[0].aval
    if name == "gather":
        return None if first.varies else "lookup"
    if name.startswith("scatter") and (chooser := chooser_of(step.inputs[1])):
        return "selection" if chooser.inputs[0].aval.size == result.size else None
    if name in ("eq", "ne") and first is step.inputs[1]:  # A test for NaN.
        return None
    if name == "convert_element_type" and first.is_float:
        return "integer_cast" if jnp.issubdtype(result.dtype, jnp.integer) else None
    if softmax_of(step):
        return "saturation"
    kinds = _OF_ANYTHING | _OF_FLOATS if first.is_float else _OF_ANYTHING
    return next((kind for kind, names in kinds.items() if name in names), None)
