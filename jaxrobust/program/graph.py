"""A jaxpr as a graph of steps and values, with its calls inlined."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from jaxrobust.program import compat
from jaxrobust.program.sources import Source, source_of


@dataclass(eq=False)
class Value:
    """An input, a step's result, or a constant. It `varies` if it depends on an input."""

    aval: Any
    varies: bool = False
    producer: "Step | None" = None
    constant: Any = None

    @property
    def is_float(self) -> bool:
        """Whether it can have a derivative."""
        return jnp.issubdtype(getattr(self.aval, "dtype", bool), jnp.floating)


@dataclass(eq=False)
class Step:
    """One equation.

    Attributes:
        enclosing: The call, loop or branch that it was written in.
        bodies: The programs within a `scan`, a `cond` or a `remat`. A `while` has its body, and
            then its condition. They read enclosing values directly, so their only inputs are what
            a loop carries or scans over.
    """

    eqn: core.JaxprEqn
    inputs: list[Value]
    enclosing: "Step | None"
    outputs: list[Value] = field(default_factory=list)
    bodies: list["Program"] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The primitive's name. A sorted search counts as one, however JAX implements it."""
        name, inputs = self.eqn.primitive.name, self.inputs
        is_search = name == "jit" and self.params["name"] == "searchsorted" and len(inputs) == 2
        return "searchsorted" if is_search and inputs[0].aval.ndim == 1 else name

    @property
    def params(self) -> dict[str, Any]:
        """The primitive's parameters."""
        return self.eqn.params

    @property
    def varies(self) -> bool:
        """Whether it depends on an input of the program."""
        return any(value.varies for value in self.inputs)

    @functools.cached_property
    def source(self) -> Source:
        """Where it was written."""
        return source_of(self.eqn, self.enclosing.source if self.enclosing else None)

    def in_its_place(self) -> AbstractContextManager[None]:
        """A context in which whatever is traced has this step's source."""
        if self.enclosing and self.enclosing.source.cached:
            return self.enclosing.in_its_place()
        return source_info_util.user_context(self.eqn.source_info.traceback)

    def bind(self, inputs: Sequence[Any], **changes: Any) -> list[Any]:
        """Apply the primitive itself, with any changes to its parameters."""
        primitive = self.eqn.primitive
        with self.eqn.ctx.manager:
            outputs = primitive.bind(*inputs, **primitive.get_bind_params(self.params | changes))
        return list(outputs) if primitive.multiple_results else [outputs]


@dataclass(eq=False)
class Program:
    """Steps in order, from some inputs to some outputs."""

    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]

    @staticmethod
    def of(jaxpr: Any, opens: Callable[[core.JaxprEqn], bool] = lambda eqn: False) -> "Program":
        """Read a jaxpr. `opens` picks what to inline besides plain calls, such as a `remat`."""

        def read(closed: Any, given: list[Value], within: Any, inputs: Any = ()) -> Program:
            (jaxpr, consts), steps = compat.open_jaxpr(closed), []
            known = dict(zip(jaxpr.invars, [*given, *inputs], strict=True))
            for var, const in zip(jaxpr.constvars, consts, strict=True):
                known[var] = Value(var.aval, constant=const)

            def value(atom: Any) -> Value:
                is_literal = isinstance(atom, core.Literal)
                return Value(atom.aval, constant=atom.val) if is_literal else known[atom]

            for eqn in jaxpr.eqns:
                step = Step(eqn, list(map(value, eqn.invars)), within)
                if step.name in ("jit", "closed_call") or opens(eqn):
                    called = read(compat.callee(eqn), step.inputs, step)
                    steps += called.steps
                    step.outputs = called.outputs
                else:
                    step.outputs = [Value(var.aval, step.varies, step) for var in eqn.outvars]
                    step.bodies = _bodies(step, read)
                    steps.append(step)
                known.update(zip(eqn.outvars, step.outputs, strict=True))
            return Program(list(inputs), steps, list(map(value, jaxpr.outvars)))

        return read(jaxpr, [], None, [Value(aval, True) for aval in jaxpr.in_avals])

    def programs(self) -> Iterator["Program"]:
        """This program, and then every body within it."""
        yield self
        for body in (body for step in self.steps for body in step.bodies):
            yield from body.programs()

    def leading_to(
        self, ends: Iterable[Value], follows: Callable[[Step], Iterable[Value]] = lambda s: s.inputs
    ) -> list[Step]:
        """The steps, in order, that some values come from, by the inputs that `follows` picks."""
        needed, found = set(ends), []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                found.append(step)
                needed.update(follows(step))
        return found[::-1]

    def expose(self, body: "Program", value: Value) -> Value | None:
        """Add outputs to the steps around a body, until this program holds a value of that body's.

        A scan gives it for every round, a `while` for its last, and another branch gives zeros.
        """
        if body is self:
            return value
        for step, inner in ((each, inner) for each in self.steps for inner in each.bodies):
            if found := inner.expose(body, value):
                zeros = Value(found.aval, constant=np.zeros(found.aval.shape, found.aval.dtype))
                for other in step.bodies:
                    other.outputs.append(found if other is inner else zeros)
                rounds = (step.params["length"],) if step.name == "scan" else ()
                step.outputs.append(Value(found.aval.update(shape=rounds + found.aval.shape), True))
                return step.outputs[-1]
        return None


def _bodies(step: Step, read: Callable[..., Program]) -> list[Program]:
    params, operands = step.params, step.inputs

    def loop(jaxpr: Any, start: int, end: int, carried: int | None = None) -> Program:
        pairs = zip(jaxpr.in_avals[end - start :], operands[end:], strict=True)
        inputs = [Value(aval, operand.varies) for aval, operand in pairs]
        while True:  # What is carried may come to depend on the input only in a later round.
            body = read(jaxpr, operands[start:end], step, inputs)
            carry = zip(inputs[:carried], body.outputs, strict=False)
            if not (late := [old for old, new in carry if new.varies and not old.varies]):
                return body
            for value in late:
                value.varies = True

    match step.name:
        case "scan":
            return [loop(params["jaxpr"], 0, *compat.scan_arity(params))]
        case "while":
            start = params["cond_nconsts"]
            body = loop(params["body_jaxpr"], start, start + params["body_nconsts"])
            return [body, read(params["cond_jaxpr"], operands[:start], step, body.inputs)]
        # Only the lowering can choose among the branches for different platforms.
        case "cond" if params.get("branches_platforms") is None:
            return [read(branch, operands[1:], step) for branch in params["branches"]]
        case "remat2":
            return [read(params["jaxpr"], operands, step)]
    return []
