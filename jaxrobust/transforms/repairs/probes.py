"""How a defence is run on real inputs while it is read."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrobust.models.model import Model
from jaxrobust.program import Program, RuleSet, Step, Value, Values
from jaxrobust.program.compat import Jitted
from jaxrobust.program.interpreter import Rule, evaluate
from jaxrobust.transforms.fast import plain_layout

T = TypeVar("T")

_SAMPLED = 1 << 16
"""How many entries of a value are compared, so that those of a whole network fit in memory."""


def probe(fn: Callable[..., T], model: Model, x: Any, *arrays: Any, **settings: Any) -> T:
    """`fn(model, x, *arrays, **settings)`, compiled once, with convolutions that suit loops."""
    return _compiled(fn, tuple(settings.items()), model.traced(x), x, *arrays)


@functools.partial(Jitted, static=(0, 1))
def _compiled(fn: Callable[..., T], settings: Any, *args: Any) -> T:
    return plain_layout(functools.partial(fn, **dict(settings)))(*args)


def sampler(
    program: Program, wanted: Mapping[Step, list[Value]], rule: Rule | None = None
) -> Callable[[Array], list[list[Array]]]:
    """A function of the program's input that gives some entries of some inputs of some steps.

    The steps may lie at any depth, and one in a scan gives those of every round. The entries are
    the same in every call, and are flat floats. `rule` may change what a step does.
    """
    bodies = {step: body for body in program.programs() for step in body.steps}
    samples = {step: list(map(_sample_of, values)) for step, values in wanted.items()}
    exposed: Any = [[program.expose(bodies[s], v) for v in samples[s]] for s in samples]

    def apply(step: Step, values: Values) -> Any:
        for value, sample in zip(wanted.get(step, ()), samples.get(step, ()), strict=True):
            values[sample] = _sampled(values[value])
        return rule and rule(step, values)

    def run(x: Array) -> list[list[Array]]:
        values = evaluate(program, [x], RuleSet(apply))
        return [[values[sample].ravel() for sample in each] for each in exposed]

    return run


def _sample_of(value: Value) -> Value:
    return Value(jax.core.ShapedArray((min(value.aval.size, _SAMPLED),), np.float32), True)


def _sampled(array: Any) -> Array:
    flat = jnp.ravel(array).astype(jnp.float32)
    if flat.size <= _SAMPLED:
        return flat
    return flat[np.random.default_rng(0).integers(flat.size, size=_SAMPLED)]
