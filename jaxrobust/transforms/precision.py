"""A float32 copy of a half-precision model, made by rewriting its program."""

from typing import Any

import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.models.model import Model
from jaxrobust.program import RuleSet, Step, Value, Values, compat, rewritten
from jaxrobust.program.interpreter import equations, trace

_HALVES = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16))
_NEED_THEIR_DTYPES = ("bitcast_convert_type", "pure_callback")


def uses_half_precision(model: Model, x: Array, key: PRNGKeyArray) -> bool:
    """Whether any value in a JAX model is bfloat16 or float16."""
    found = equations(trace(lambda x: model(x, key), x)[0])
    avals = (var.aval for eqn in found for var in (*eqn.invars, *eqn.outvars))
    return any(_is_half(getattr(aval, "dtype", None)) for aval in avals)


def in_float32(model: Model, dtype: Any) -> Model:
    """The same weights and steps, with no rounding to half precision. `dtype` is the input's."""
    return Model(_widened, (model, jnp.dtype(dtype).name), stochastic=model.stochastic)


def _widened(params: tuple[Model, str], x: Array, key: PRNGKeyArray | None = None) -> Array:
    model, dtype = params
    rules = RuleSet(_in_float32, compat.calls, _as_float32)
    return rewritten(lambda x: model(x.astype(dtype), key), rules)(x)


def _in_float32(step: Step, values: Values) -> list[Any] | None:
    if step.bodies:
        return None
    if step.name in _NEED_THEIR_DTYPES or any(core.jaxprs_in_params(step.params)):
        return step.bind([_as_traced(value, values[value]) for value in step.inputs])
    dtypes = {k: jnp.dtype(jnp.float32) for k, v in step.params.items() if _is_half(v)}
    return step.bind([_as_float32(value, values[value]) for value in step.inputs], **dtypes)


def _as_float32(value: Value, array: Any) -> Any:
    return jnp.asarray(array, jnp.float32) if _is_half(value.aval.dtype) else array


def _as_traced(value: Value, array: Any) -> Any:
    return jnp.asarray(array, value.aval.dtype) if value.is_float else array


def _is_half(value: Any) -> bool:
    return isinstance(value, jnp.dtype) and value in _HALVES
