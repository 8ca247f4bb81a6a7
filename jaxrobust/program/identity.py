"""What a jaxpr computes, as a value that can be hashed and compared.

JAX finds a compiled program by the identity of its function, and so misses any change to what the
function closes over. Looking it up by a fresh jaxpr misses none.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxrobust.program import compat
from jaxrobust.program.interpreter import equations
from jaxrobust.program.sources import source_of
from jaxrobust.storage.tensors import digest


@dataclasses.dataclass(frozen=True, eq=False)
class _ByIdentity:
    """Holds an object that cannot be hashed, so that its id is not used again."""

    value: object

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self.value is other.value


def identify_steps(jaxpr: Any) -> Hashable:
    """Equal for two jaxprs that compute the same function of their inputs and their constants.

    It covers custom derivatives, and source lines, by which repairs name the steps that they mend.
    """
    return _Reader(in_derivative=False).steps(compat.open_jaxpr(jaxpr)[0])


def identify(value: Any) -> Hashable:
    """Equal for equal arrays, and for jaxprs whose steps and constants are equal."""
    return _Reader(in_derivative=False).value(value)


def digest_of_values(jaxpr: Any) -> str:
    """Covers the operations' names and every constant, and not the settings that JAX traced in."""
    values = list(compat.open_jaxpr(jaxpr)[1])
    for eqn in equations(jaxpr):
        inner = (param for param in jax.tree.leaves(eqn.params) if hasattr(param, "consts"))
        values += [eqn.primitive.name, *(param.consts for param in inner)]
        values += [atom.val for atom in eqn.invars if isinstance(atom, core.Literal)]
    return digest([identify(value) for value in values])


class _Reader:
    """Reads a jaxpr once, however often it is called."""

    def __init__(self, *, in_derivative: bool) -> None:
        self._in_derivative = in_derivative
        self._seen: dict[core.Jaxpr, Hashable] = {}

    def steps(self, jaxpr: core.Jaxpr) -> Hashable:
        if jaxpr not in self._seen:
            self._seen[jaxpr] = self._read(jaxpr)
        return self._seen[jaxpr]

    def value(self, value: Any) -> Hashable:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            jaxpr, constants = compat.open_jaxpr(value)
            return self.steps(jaxpr), self.value(list(constants))
        if isinstance(value, jax.core.Tracer):
            return _ByIdentity(value)
        if isinstance(value, jax.Array):
            return digest(value)
        if hasattr(value, "__array__") and not isinstance(value, type):
            return digest(np.asarray(value))
        if isinstance(value, tuple | list):
            return tuple(map(self.value, value))
        if isinstance(value, dict):
            return self.value(list(value.items()))
        if isinstance(value, functools.partial):
            return self.value([value.func, value.args, value.keywords])
        if compat.is_callback_wrapper(value):
            return self.value([value.callback_func, value.in_tree])
        try:
            hash(value)
        except TypeError:
            return _ByIdentity(value)
        return value

    def _read(self, jaxpr: core.Jaxpr) -> Hashable:
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        numbers = {var: (0, place) for place, var in enumerate(inputs)}

        def operand(atom: Any) -> Hashable:
            if isinstance(atom, core.Literal):
                return atom.aval, self.value(np.asarray(atom.val))
            return numbers[atom]

        steps = []
        for eqn in jaxpr.eqns:
            steps.append((eqn.primitive, tuple(map(operand, eqn.invars)), self._settings(eqn)))
            numbers |= {var: (len(steps), place) for place, var in enumerate(eqn.outvars)}
        return tuple(var.aval for var in inputs), tuple(steps), tuple(map(operand, jaxpr.outvars))

    def _settings(self, eqn: core.JaxprEqn) -> Hashable:
        if not compat.has_custom_derivative(eqn):
            params = self.value(eqn.params)
        elif self._in_derivative:
            params = self.value(compat.callee(eqn))
        else:
            params = self.value(compat.callee(eqn)), self._derivative(eqn)
        return params if self._in_derivative else (params, source_of(eqn, None).line)

    def _derivative(self, eqn: core.JaxprEqn) -> Hashable:
        """A custom rule is a Python function, which says what it does only when it is traced."""
        avals = [atom.aval for atom in eqn.invars]
        moving = [
            position
            for position in range(eqn.params.get("num_consts", 0), len(avals))
            if jnp.issubdtype(avals[position].dtype, jnp.inexact)
        ]

        def total(*inputs: jax.Array) -> jax.Array:
            outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
            inexact = [y for y in outputs if jnp.issubdtype(y.dtype, jnp.inexact)]
            return sum((y.real.sum() for y in inexact), jnp.float32(0))

        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        try:
            gradient = jax.make_jaxpr(jax.grad(total, moving))(*shapes)
        except Exception:  # The rule is the user's, and nothing may ever call it.
            return self.value(eqn.params)
        return compat.name_of_callee(eqn), _Reader(in_derivative=True).value(gradient)
