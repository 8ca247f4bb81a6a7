"""A recorded forward pass: a list of steps with no mutation, which JAX replays."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.importers.pytorch.lines import Line, UntranslatableError
from jaxrobust.importers.pytorch.tensors import Spec, leaves, map_leaves
from jaxrobust.storage.tensors import digest

_MISFITS = NotImplementedError, TypeError, ValueError, IndexError, OverflowError
"""What a rule raises for arguments that it cannot take."""


@dataclass(frozen=True, order=True)
class Value:
    """One of a step's results."""

    step: int
    index: int = 0


class Call(NamedTuple):
    """What a rule is told beside the operation's arguments.

    Attributes:
        results: The shape and dtype of each result, or `None` where PyTorch gave no tensor.
        model_key: The key of the whole pass, if the model is stochastic.
        number: The step's number.
    """

    results: Sequence[Any]
    model_key: PRNGKeyArray | None
    number: int

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the first result."""
        return self.results[0].shape

    @property
    def dtype(self) -> Any:
        """That of the first result."""
        return self.results[0].dtype

    @property
    def key(self) -> PRNGKeyArray:
        """The key for this step's draws."""
        assert self.model_key is not None
        return jax.random.fold_in(self.model_key, self.number)


Rule = Callable[..., Any]
"""`rule(call, *args, **kwargs)` gives an array, or several. One that is seldom needed may be given
as a function of no arguments."""


@dataclass
class Step:
    """One operation. Its arguments hold a `Value` for each tensor. An input has no rule."""

    name: str
    rule: Rule | None
    args: tuple[Any, ...]
    results: Sequence[Spec | None]
    line: Line
    kwargs: dict[str, Any] = field(default_factory=dict)
    draws: bool = False

    @property
    def inputs(self) -> list[Value]:
        """The values that it reads."""
        return leaves(Value, (self.args, self.kwargs))


class Graph:
    """The steps that some outputs need, among those from the `first` on.

    Attributes:
        inputs: The values that they need from elsewhere.
    """

    def __init__(
        self, steps: Sequence[Step] | Mapping[int, Step], outputs: Iterable[Value], first: int = 0
    ) -> None:
        self.outputs = list(outputs)
        self.steps: dict[int, Step] = {}
        self._needed, queue = set(self.outputs), list(self.outputs)
        for value in queue:
            if value.step >= first and steps[value.step].rule and value.step not in self.steps:
                self.steps[value.step] = steps[value.step]
                queue += steps[value.step].inputs
        self._needed.update(queue)
        self.steps = dict(sorted(self.steps.items()))
        self.inputs = sorted(value for value in self._needed if value.step not in self.steps)

    @classmethod
    def of_steps(cls, steps: Mapping[int, Step], outputs: Iterable[Value]) -> "Graph":
        """The graph of just these steps."""
        elsewhere = Step("input", None, (), (), Line("", 0))
        return cls(collections.defaultdict(lambda: elsewhere, steps), outputs)

    def __repr__(self) -> str:
        """The same for two graphs that compute the same."""
        steps = [(n, s.name, s.args, s.kwargs, s.results, s.line) for n, s in self.steps.items()]
        return f"Graph({digest((steps, self.outputs))})"

    @property
    def size(self) -> int:
        """How many steps it has, with those of each loop's body."""
        bodies = (step.args[1] for step in self.steps.values() if step.name == "loop")
        return len(self.steps) + sum(body.size for body in bodies)

    def all_steps(self) -> list[Step]:
        """Its steps, with those of the graphs inside them."""
        inner = (graph for step in self.steps.values() for graph in leaves(Graph, step.args))
        return [*self.steps.values(), *(step for graph in inner for step in graph.all_steps())]

    def run(self, given: Mapping[Value, Any], key: PRNGKeyArray | None) -> list[Array]:
        """The outputs, from the value of each input."""
        values = dict(given)
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            for number, step in self.steps.items():
                with step.line.as_source(step.name):
                    try:
                        values |= self._apply(number, step, values, key)
                    except _MISFITS as error:
                        reason = f"this use of {step.name} has no translation ({error})"
                        raise UntranslatableError(reason, step.line) from error
        return [values[output] for output in self.outputs]

    def _apply(
        self, number: int, step: Step, values: Mapping[Value, Any], key: PRNGKeyArray | None
    ) -> dict[Value, Array]:
        assert step.rule is not None
        args, kwargs = map_leaves(values.__getitem__, Value, (step.args, step.kwargs))
        results = step.rule(Call(step.results, key, number), *args, **kwargs)
        found = {}
        for index, result in enumerate(results if isinstance(results, tuple | list) else [results]):
            if (value := Value(number, index)) in self._needed and (
                spec := step.results[index]
            ) is not None:
                found[value] = _conformed(result() if callable(result) else result, spec)
        return found


def _conformed(result: Any, spec: Spec) -> Array:
    if jnp.shape(result) != spec.shape:
        raise ValueError(f"it gave shape {jnp.shape(result)} for PyTorch's {spec.shape}")
    # An array that is already right keeps its identity, by which smoothing knows a ReLU's parts.
    right = isinstance(result, jax.Array) and result.dtype == spec.dtype and not result.weak_type
    return result if right else jnp.asarray(result, spec.dtype)
