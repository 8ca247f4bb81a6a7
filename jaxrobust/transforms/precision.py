"""A float32 copy of a half-precision model, made by rewriting its program."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.models.model import Model
from jaxrobust.program import compat
from jaxrobust.program.interpreter import Values, descend, equations, is_container, trace

_HALVES = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16))
_AS_THEY_ARE = ("bitcast_convert_type", "custom_jvp_call", "custom_vjp_call", "pure_callback")


def uses_half_precision(model: Model, x: Array, key: PRNGKeyArray) -> bool:
    """Whether any value in a JAX model is bfloat16 or float16."""
    found = equations(trace(lambda x: model(x, key), x)[0])
    return any(_is_half(var.aval) for eqn in found for var in (*eqn.invars, *eqn.outvars))


def in_float32(model: Model, dtype: Any) -> Model:
    """The same weights and steps, with no rounding to half precision. `dtype` is the input's."""
    return Model(_widened, (model, jnp.dtype(dtype).name), stochastic=model.stochastic)


def _widened(params: tuple[Model, str], x: Array, key: PRNGKeyArray | None = None) -> Array:
    model, dtype = params
    closed, _ = trace(lambda x: model(x, key), jax.ShapeDtypeStruct(x.shape, jnp.dtype(dtype)))
    return _evaluate(closed, [x])[0]


def _evaluate(closed: Any, inputs: Sequence[Any]) -> list[Any]:
    jaxpr, consts = compat.open_jaxpr(closed)
    values = Values(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        pairs = zip(atoms, values.read(atoms), strict=True)
        return [
            jnp.asarray(value, jnp.float32) if _is_half(a.aval) else value for a, value in pairs
        ]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, _apply(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def _apply(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
    if is_container(eqn):
        return descend(eqn, inputs, _evaluate)
    if compat.custom_derivative_source(eqn) and not compat.has_users_derivative(eqn):
        return _evaluate(eqn.params["call_jaxpr"], inputs)
    if eqn.primitive.name in _AS_THEY_ARE or any(core.jaxprs_in_params(eqn.params)):
        pairs = zip(eqn.invars, inputs, strict=True)
        return compat.bind(
            eqn, [x.astype(v.aval.dtype) if _is_half(v.aval) else x for v, x in pairs]
        )
    dtypes = {k: jnp.dtype(jnp.float32) for k, v in eqn.params.items() if _names_half(v)}
    return compat.bind(eqn.replace(params=eqn.params | dtypes), inputs)


def _is_half(aval: Any) -> bool:
    return _names_half(getattr(aval, "dtype", None))


def _names_half(value: Any) -> bool:
    return isinstance(value, jnp.dtype) and value in _HALVES
