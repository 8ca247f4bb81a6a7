"""The operations that can block or spoil a gradient, as they look in a program."""

from typing import Literal, NamedTuple

import jax.numpy as jnp

from jaxrobust.transforms.repairs.program import Program, Step, is_float

Kind = Literal[
    "rounding",
    "sign",
    "comparison",
    "integer_cast",
    "lookup",
    "selection",
    "stop_gradient",
    "saturation",
    "while_loop",
    "callback",
    "random",
    "stage",
]

COMPARISONS = ("gt", "ge", "lt", "le")
_OF_FLOATS: dict[Kind, tuple[str, ...]] = {
    "rounding": ("round", "floor", "ceil", "rem"),
    "sign": ("sign",),
    "comparison": (*COMPARISONS, "eq", "ne"),
    "selection": ("argmax", "argmin", "top_k", "sort"),
    "stop_gradient": ("stop_gradient",),
    "saturation": ("logistic", "tanh", "erf"),
}
_OF_ANYTHING: dict[str, Kind] = {
    "while": "while_loop",
    "pure_callback": "callback",
    "io_callback": "callback",
    "ffi_call": "callback",
    "searchsorted": "lookup",
}


_WITHIN_LIBRARY: dict[str, Kind] = {
    "sigmoid": "saturation",
    "softmax": "saturation",
    "softmax_deprecated": "saturation",
    "one_hot": "comparison",
}
"""All that can be amiss within the functions of `jax.nn`."""


class Site(NamedTuple):
    """Operations of one kind on one line. It names the same ones in every trace of a model."""

    kind: Kind
    source: str


def site_of(program: Program, step: Step) -> Site | None:
    """The site that a step belongs to, if it is suspect."""
    kind, within = _kind(program, step) if step.on_path else None, step.source.activation
    if kind is None or (within and _WITHIN_LIBRARY.get(within.lstrip("_")) != kind):
        return None
    return Site(kind, step.source.line)


def softmax_of(program: Program, step: Step) -> tuple[int, tuple[int, ...]] | None:
    """If a step is the division that ends a softmax, the scores that went in, and their axes."""
    if step.name != "div" or not all(step.varies):
        return None
    top, (above, below) = program.producer.get(step.inputs[0]), step.eqn.invars
    if top is None or top.name != "exp" or above.aval.ndim != below.aval.ndim:
        return None
    sizes = enumerate(zip(above.aval.shape, below.aval.shape, strict=True))
    axes = tuple(axis for axis, (full, summed) in sizes if full != summed)
    return (top.inputs[0], axes) if axes else None


def _kind(program: Program, step: Step) -> Kind | None:
    name, first, result = step.name, step.eqn.invars[0].aval, step.eqn.outvars[0].aval
    if name in _OF_ANYTHING:
        return _OF_ANYTHING[name]
    if name == "gather":
        return None if step.varies[0] else "lookup"
    if name.startswith("scatter") and (chooser := program.chooser(step.inputs[1])):
        return "selection" if chooser.eqn.invars[0].aval.size == result.size else None
    if not is_float(first) or (name in ("eq", "ne") and step.inputs[0] == step.inputs[1]):
        return None
    if name == "convert_element_type":
        return "integer_cast" if jnp.issubdtype(result.dtype, jnp.integer) else None
    if softmax_of(program, step):
        return "saturation"
    return next((kind for kind, names in _OF_FLOATS.items() if name in names), None)
