"""Keeping autograd's derivative, which the operations alone do not show.

The recorder sits below autograd, but each tensor that it reads carries autograd's node. A tensor
with no node has no derivative, whether from `detach`, `no_grad` or `.data`. A node of a custom
`autograd.Function` has a `backward`, which is recorded too, once the forward pass is over.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import torch
from jaxtyping import Array, PRNGKeyArray
from torch.autograd.function import BackwardCFunction

from jaxrobust.importers.pytorch.graph import Call, Graph, Step, Value
from jaxrobust.importers.pytorch.lines import UntranslatableError, current_line, line_of_definition
from jaxrobust.importers.pytorch.memory import Memory, Slot
from jaxrobust.importers.pytorch.surrogates import Declared

if TYPE_CHECKING:
    from jaxrobust.importers.pytorch.recorder import Recorder

Edge = tuple[Any, int]
"""An autograd node, and which of its forward pass's results."""


class HostResults(torch.autograd.Function):
    """Gives a history to the results of a step that runs on the host."""

    @staticmethod
    def forward(context: Any, results: list[torch.Tensor], *inputs: torch.Tensor) -> Any:
        """The results, as they are."""
        return tuple(results)

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor) -> Any:
        """Only a gradient that is taken within the forward pass comes here."""
        raise UntranslatableError("a gradient is taken through a step that runs on the host")


class Derivatives:
    """Reads tensors with the derivatives that autograd gives them."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._edges: dict[Edge, Value] = {}
        self._waiting: dict[int, tuple[Edge, list[Value | None]]] = {}

    def operand(self, slot: Slot) -> Value:
        """A tensor as the argument of an operation, in the current grad mode."""
        value = self.value(slot)
        has_history = slot.is_resolved or slot.history()
        if value not in self._memory.live or (torch.is_grad_enabled() and has_history):
            return value
        return self._memory.stopped(value, slot.detached_at or current_line())

    def value(self, slot: Slot) -> Value:
        """What a tensor holds. If a custom function gave it, it has that function's derivative."""
        value = self._memory.read(slot)
        if (node := slot.history()) is None:
            return value
        if slot.tensor._backward_hooks:
            raise UntranslatableError("a hook on a tensor may change its gradient")
        if slot.born_at != slot.storage.writes and slot.tensor._is_view():
            return value
        edge = node, slot.tensor.output_nr
        if edge not in self._edges and isinstance(node, BackwardCFunction):
            slot.value = value = self._after_function(edge, value)
        self._edges.setdefault(edge, value)
        return value

    def record_backwards(self, output: Value, recorder: "Recorder") -> None:
        """Record the `backward` of each custom function that the output needs."""
        steps = self._memory.steps
        needed = [n for n in Graph(steps, [output]).steps if n in self._waiting]
        # A backward pass may read any function's result, which it must see as a plain value.
        finished = [self._with_backward(number, recorder) for number in needed]
        for number, step in zip(needed, finished, strict=True):
            steps[number] = step

    def _with_backward(self, number: int, recorder: "Recorder") -> Step:
        memory, ((node, index), inputs) = self._memory, self._waiting[number]
        pulls = [
            (recorder.blank if at == index else torch.zeros)(meta.shape, dtype=meta.dtype)
            for at, meta in enumerate(node._input_metadata)
        ]
        cotangent = recorder.operand(pulls[index])
        with torch.no_grad():
            try:
                given = node.apply(*pulls)
            except NotImplementedError:  # It has no `backward`, so its result has no derivative.
                return memory.steps[number]
            given = given if isinstance(given, tuple) else (given,)
            asked = itertools.compress(given, node.needs_input_grad)
            pushes = [
                (value, recorder.operand(push.sum_to_size(memory.spec(value).shape)))
                for value, push in zip(inputs, asked, strict=True)
                if value is not None and push is not None
            ]
        step = memory.steps[number]
        first = max(step.args[1:]).step + 1
        forward = Graph(memory.steps, step.args[:1], first)
        backward = Graph(memory.steps, [push for _, push in pushes], first)
        targets = [value for value, _ in pushes]
        read = sorted({*forward.inputs, *backward.inputs, *targets} - {cotangent})
        layout = _Layout(tuple(read), tuple(targets), cotangent)
        return dataclasses.replace(step, rule=_custom, args=(forward, backward, layout, *read))

    def _after_function(self, edge: Edge, exact: Value) -> Value:
        function = edge[0]._forward_cls
        if function is HostResults:
            return exact
        inputs = [self._at(source) for source in edge[0].next_functions if source[0] is not None]
        if not (live := [value for value in inputs if value is not None]):
            return exact
        if function is Declared:
            return self._memory.straight_through(exact, live[-1])
        line = line_of_definition(function)
        if function.__module__ == torch.nn.modules._functions.__name__:
            raise UntranslatableError("a backward hook on a module may change its gradient")
        step = Step(function.__name__, _first, (exact, *live), [self._memory.spec(exact)], line)
        (value,) = self._memory.add(step)
        self._waiting[value.step] = edge, inputs
        return value

    def _at(self, edge: Edge) -> Value | None:
        """The live value that an edge of the autograd graph stands for."""
        if hasattr(edge[0], "variable"):  # A leaf.
            return None
        if edge not in self._edges:  # The function has not read this input.
            for slot in reversed(list(self._memory.slots.values())):
                if slot.history() is edge[0]:
                    self.value(slot)
        if edge not in self._edges:
            raise UntranslatableError("an input of a custom autograd.Function cannot be followed")
        return self._edges[edge] if self._edges[edge] in self._memory.live else None


@dataclasses.dataclass(frozen=True)
class _Layout:
    """What a custom function's two passes read, and what its backward pass gives cotangents for."""

    read: tuple[Value, ...]
    targets: tuple[Value, ...]
    cotangent: Value


def _first(call: Call, exact: Array, *inputs: Array) -> Array:
    return exact


def _custom(call: Call, forward: Graph, backward: Graph, layout: _Layout, *read: Array) -> Array:
    def apply(read: Sequence[Array], key: PRNGKeyArray | None) -> Array:
        return forward.run(dict(zip(layout.read, read, strict=True)), key)[0]

    def pull_back(kept: Any, cotangent: Array) -> tuple[list[Array | None], None]:
        given = dict(zip(layout.read, kept[0], strict=True))
        found: dict[Value, Array] = {}
        pushes = backward.run(given | {layout.cotangent: cotangent}, kept[1])
        for target, push in zip(layout.targets, pushes, strict=True):
            push = push.astype(given[target].dtype)
            found[target] = found[target] + push if target in found else push
        return [found.get(value) for value in layout.read], None

    function = jax.custom_vjp(apply)
    function.defvjp(lambda *arguments: (apply(*arguments), arguments), pull_back)
    return function(list(read), call.model_key)
