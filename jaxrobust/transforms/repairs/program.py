"""A jaxpr as one flat list of steps, each of which knows whether it links input to output."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.models.model import Model
from jaxrobust.program import compat
from jaxrobust.program.interpreter import is_container, trace
from jaxrobust.transforms.bpda import is_declared
from jaxrobust.transforms.repairs.sources import Source, calls_jax, source_of

_CALLS = ("jit", "closed_call", "remat2")


@dataclass(eq=False)
class Step:
    """One equation, with its values by number.

    Attributes:
        cached: Whether it lies within one of JAX's own functions.
        varies: Which of its inputs depend on the model's.
        on_path: Whether it depends on the input, and a derivative of the output could pass it.
    """

    eqn: core.JaxprEqn
    inputs: list[int]
    outputs: list[int]
    source: Source
    cached: bool
    varies: tuple[bool, ...] = ()
    on_path: bool = False

    @property
    def name(self) -> str:
        """The primitive's name. A sorted search counts as one, however JAX implements it."""
        return "searchsorted" if _is_search(self.eqn) else self.eqn.primitive.name

    def body(self, jaxpr: Any) -> "Program":
        """One of the jaxprs inside a loop or a branch."""
        taken = len(compat.open_jaxpr(jaxpr)[0].invars)
        varies, params = list(self.varies[len(self.varies) - taken :]), self.eqn.params
        # What a loop carries may come to depend on the input in a later round.
        if self.name == "scan":
            first, carried = compat.scan_arity(params)
            varies[first : first + carried] = [True] * carried
        elif self.name == "while":
            varies[params["body_nconsts"] :] = [True] * max(taken - params["body_nconsts"], 0)
        return Program(jaxpr, self.source, self.cached, varies)


class Program:
    """A jaxpr with its calls inlined. Loops and branches stay single steps.

    Attributes:
        inputs: The numbers of the values that it takes.
        outputs: Those that it gives.
        constants: The values that it holds, by number.
        avals: The shape and dtype of every value.
        varying: The values that depend on the input.
        producer: The step that gives each value.
    """

    def __init__(
        self,
        closed: Any,
        enclosing: Source | None = None,
        cached: bool = False,
        varies: Sequence[bool] = (True,),
    ) -> None:
        self.steps: list[Step] = []
        self.avals: list[Any] = []
        self.constants: dict[int, Any] = {}
        self.inputs = [self._new(var.aval) for var in compat.open_jaxpr(closed)[0].invars]
        self.outputs = self._inline(closed, self.inputs, enclosing, cached)
        self.producer = {number: step for step in self.steps for number in step.outputs}
        self.varying = set(itertools.compress(self.inputs, varies))
        for step in self.steps:
            step.varies = tuple(number in self.varying for number in step.inputs)
            if any(step.varies):
                self.varying.update(step.outputs)
        needed = set(self.outputs)
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                step.on_path = step.outputs[0] in self.varying
                needed.update(step.inputs[1:] if is_declared(step.eqn) else step.inputs)

    @classmethod
    def of(cls, model: Model, x: Array, key: PRNGKeyArray | None) -> "Program":
        """The model's function of `x` alone, before its outputs are read as logits."""
        return cls(trace(lambda x: model.raw(x, key), x)[0])

    def path(self) -> Iterator[tuple["Program", Step]]:
        """Every step on the path, at any depth, with the program that it is in."""
        for step in self.steps:
            if step.on_path:
                yield self, step
                if is_container(step.eqn) and step.name != "searchsorted":
                    inner = step.eqn.params | {"cond_jaxpr": None}
                    for jaxpr in core.jaxprs_in_params(inner):
                        yield from step.body(jaxpr).path()

    def chooser(self, index: int) -> Step | None:
        """The `argmax`, `argmin` or `top_k` that an integer value comes from, if any."""
        queue = [index]
        for number in queue:
            if (step := self.producer.get(number)) and not is_float(self.avals[number]):
                if step.name in ("argmax", "argmin", "top_k"):
                    return step
                queue += [n for n in step.inputs if n in self.varying and n not in queue]
        return None

    def _new(self, aval: Any, *value: Any) -> int:
        self.avals.append(aval)
        if value:
            self.constants[len(self.avals) - 1] = value[0]
        return len(self.avals) - 1

    def _inline(
        self, closed: Any, inputs: Sequence[int], enclosing: Source | None, cached: bool
    ) -> list[int]:
        jaxpr, consts = compat.open_jaxpr(closed)
        numbers = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(
            jaxpr.constvars, consts or [None] * len(jaxpr.constvars), strict=True
        ):
            numbers[var] = self._new(var.aval, value)

        def read(atoms: Sequence[Any]) -> list[int]:
            return [
                self._new(a.aval, a.val) if isinstance(a, core.Literal) else numbers[a]
                for a in atoms
            ]

        for eqn in jaxpr.eqns:
            source, taken = source_of(eqn, enclosing, cached), read(eqn.invars)
            if _is_inlined(eqn):
                inner = eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))
                given = self._inline(inner, taken, source, cached or calls_jax(eqn))
            else:
                given = [self._new(var.aval) for var in eqn.outvars]
                self.steps.append(Step(eqn, taken, given, source, cached))
            numbers.update(zip(eqn.outvars, given, strict=True))
        return read(jaxpr.outvars)


def is_float(aval: Any) -> bool:
    """Whether a value can have a derivative."""
    return jax.numpy.issubdtype(getattr(aval, "dtype", bool), jax.numpy.floating)


def _is_search(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name != "jit" or eqn.params["name"] != "searchsorted":
        return False
    return len(eqn.invars) == 2 and eqn.invars[0].aval.ndim == 1


def _is_inlined(eqn: core.JaxprEqn) -> bool:
    if compat.custom_derivative_source(eqn).startswith("_softmax at "):
        return calls_jax(eqn)
    return eqn.primitive.name in _CALLS and not _is_search(eqn)
