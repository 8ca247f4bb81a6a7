"""What a gradient costs, counted from its program: unlike a time, it is the same on every run."""

import functools
import math
from typing import Any

import jax
from jaxtyping import Array

from jaxrobust.models.model import Model
from jaxrobust.program import Program, Step, compat
from jaxrobust.program.interpreter import trace
from jaxrobust.transforms.survey import without_values

_PRODUCTS_PER_VALUE = 16
"""How many multiply-adds of a matmul or a convolution cost as much as writing one value."""


def gradient_work(model: Model, x: Array) -> float:
    """The values that one row's outputs and gradient take. A `while_loop` counts as one round."""
    return _gradient_work(*without_values(model, x, 1))


@functools.lru_cache(maxsize=64)
def _gradient_work(structure: Any, weights: Any, x: jax.ShapeDtypeStruct) -> float:
    def both_passes(weights: Any, x: Array) -> Any:
        model, key = jax.tree.unflatten(structure, weights), jax.random.key(0, impl="threefry2x32")
        outputs, pull = jax.vjp(lambda x: model(x, key), x)
        return outputs, pull(outputs)

    return _work(Program.of(trace(both_passes, weights, x)[0], compat.has_custom_derivative))


def _work(program: Program) -> float:
    return sum(map(_work_of_step, program.leading_to(program.outputs)))


def _work_of_step(step: Step) -> float:
    if step.bodies:
        return step.params.get("length", 1) * max(map(_work, step.bodies))
    terms = 0.0
    if step.name == "dot_general":
        (summed, _), _ = step.params["dimension_numbers"]
        terms = math.prod(step.inputs[0].aval.shape[axis] for axis in summed)
    elif step.name == "conv_general_dilated":
        kernel, outputs = step.inputs[1].aval, step.params["dimension_numbers"].rhs_spec[0]
        terms = kernel.size / kernel.shape[outputs] / math.prod(step.params["lhs_dilation"])
    written = sum(getattr(value.aval, "size", 0) for value in step.outputs)
    return written * (1 + terms / _PRODUCTS_PER_VALUE)
