"""Rolling a recorded Python loop up again, so that its body is compiled once, as a `scan`.

A loop shows as a run of steps that repeats. Its rounds may differ only in their constants and in
Python numbers, such as a step size. Layers that are alike but have weights of their own stay apart.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrobust.importers.pytorch.graph import Call, Graph, Step, Value
from jaxrobust.importers.pytorch.tensors import Spec, map_leaves
from jaxrobust.storage.tensors import digest

_FEWEST_ROUNDS = 4
_FEWEST_STEPS = 64
"""A shorter loop is compiled in no time as it is."""
_MOST_PERIODS = 64
_TAKE_ANY_NUMBER = ("add", "sub", "rsub", "mul", "div", "addcdiv", "addcmul")
"""The operations whose rules take an array in place of a Python number."""

Rounds = list[list[int]]
"""The numbers of each round's steps."""


def rolled(steps: Sequence[Step], output: Value) -> Graph:
    """The graph of an output, with each loop as one step."""
    last = steps[output.step]
    spec = last.results[output.index]
    outputs = [Value(len(steps))]  # This keeps its number, even if a loop gives the output.
    steps = [*steps, Step("output", lambda call, x: x, (output,), [spec], last.line)]
    steps = _with_shared_constants(steps, outputs)
    tried: set[tuple[int, int]] = set()
    while True:
        graph = Graph(steps, outputs)
        candidates = (r for r in _repeats(graph) if (r[0][0], len(r[0])) not in tried)
        if (rounds := next(candidates, None)) is None:
            return graph
        tried.add((rounds[0][0], len(rounds[0])))
        # The first round may read a value where the others read a constant, or the like.
        for attempt in (rounds, rounds[1:]):
            if (shorter := _with_loop(steps, graph, attempt)) is not None:
                steps = shorter
                break


def _with_shared_constants(steps: Sequence[Step], outputs: Sequence[Value]) -> list[Step]:
    first: dict[str, int] = {}
    same = {}
    for number, step in Graph(steps, outputs).steps.items():
        if step.name == "constant":
            same[Value(number)] = Value(first.setdefault(digest((step.args, step.results)), number))
    return [_reading(step, same) for step in steps]


def _reading(step: Step, others: dict[Value, Value]) -> Step:
    """The step with some of its inputs replaced."""
    args, kwargs = map_leaves(lambda v: others.get(v, v), Value, (step.args, step.kwargs))
    return dataclasses.replace(step, args=args, kwargs=kwargs)


def _repeats(graph: Graph) -> Iterator[Rounds]:
    """The runs of steps that repeat, those that would save the most steps first."""
    numbers = [number for number, step in graph.steps.items() if step.name != "constant"]
    kinds: dict[Hashable, int] = {}
    tokens = np.array([kinds.setdefault(_kind(graph.steps[n]), len(kinds)) for n in numbers])
    found = []
    for period in _periods(tokens):
        agrees = np.concatenate([[False], tokens[period:] == tokens[:-period], [False]])
        for start, end in np.flatnonzero(np.diff(agrees)).reshape(-1, 2).tolist():
            count = (end - start) // period + 1
            if count >= _FEWEST_ROUNDS and count * period >= _FEWEST_STEPS:
                found.append(((count - 1) * period, -period, numbers[start : end + period]))
    for _, period, run in sorted(found, reverse=True):
        yield _cut(graph, run, -period)


def _periods(tokens: np.ndarray) -> list[int]:
    """The longest distances that recur from a step to the next of its kind."""
    order = np.argsort(tokens, kind="stable")
    gaps = np.diff(order)[np.diff(tokens[order]) == 0]
    counts = collections.Counter(gaps.tolist())
    likely = [gap for gap, count in counts.items() if count >= _FEWEST_ROUNDS - 1]
    return sorted(likely, reverse=True)[:_MOST_PERIODS]


def _kind(step: Step) -> Hashable:
    """The same for two steps that differ only in what they read."""
    blank = map_leaves(lambda _: None, Value, _with_numbers(step, lambda _: None))
    rule = getattr(step.rule, "__code__", step.rule)
    return step.name, rule, step.line, repr(blank), tuple(step.results)


def _with_numbers(step: Step, change: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A step's arguments, with a change to each Python number that may differ by round."""
    arguments = step.args, step.kwargs
    spec = step.results[0]
    if step.name not in _TAKE_ANY_NUMBER or spec is None or spec.dtype not in ("f4", "f8"):
        return arguments
    return map_leaves(change, int | float, arguments)


def _cut(graph: Graph, run: list[int], period: int) -> Rounds:
    """Cut a run into rounds, at the place where the least passes from one to the next."""
    places = {number: place for place, number in enumerate(run[: 3 * period])}
    last_read = {
        value: place
        for number, place in places.items()
        for value in graph.steps[number].inputs
        if value.step in places
    }
    change = np.zeros(3 * period + 1, np.int64)
    for value, place in last_read.items():
        size = math.prod(getattr(graph.steps[value.step].results[value.index], "shape", ()))
        change[places[value.step] + 1] += size
        change[place + 1] -= size
    start = int(np.cumsum(change)[period : 2 * period].argmin())
    return [run[at : at + period] for at in range(start, len(run) - period + 1, period)]


class _Sliced(NamedTuple):
    """An input of the body that has another value in each round: of the graph, or a number."""

    value: Value
    each: list[Any]


@dataclass
class _Wiring:
    """How the first round, which serves as the body, is joined to the rest of the graph.

    Attributes:
        carried: For each input of the body that is carried, its first value and its next.
        sliced: The inputs that differ by round.
    """

    spare: Iterator[Value]
    carried: dict[Value, tuple[Value, Value]] = field(default_factory=dict)
    sliced: list[_Sliced] = field(default_factory=list)

    def carry(self, first: Value, following: Value) -> Value:
        known = (value for value, ends in self.carried.items() if ends == (first, following))
        value = next(known, None) or next(self.spare)
        self.carried[value] = first, following
        return value

    def slice(self, each: list[Any]) -> Value:
        self.sliced.append(_Sliced(next(self.spare), each))
        return self.sliced[-1].value


def _with_loop(steps: list[Step], graph: Graph, rounds: Rounds) -> list[Step] | None:
    """The steps with these rounds as one, or `None` if they do not read alike."""
    places = {n: (turn, at) for turn, each in enumerate(rounds) for at, n in enumerate(each)}
    wiring = _Wiring(Value(-1, index) for index in itertools.count())

    def spec(value: Value) -> Spec | None:
        return steps[value.step].results[value.index]

    def in_body(value: Value) -> Value:
        return Value(rounds[0][places[value.step][1]], value.index)

    def source(column: Sequence[Value]) -> Value | None:
        """What the body reads, where the rounds read these."""
        first = column[0]
        if all(value.step not in places for value in column):
            if len(set(column)) == 1:
                return first
            are_constants = all(steps[value.step].name == "constant" for value in column)
            are_parts = all(value.step == first.step for value in column)
            alike = (are_constants or are_parts) and len(set(map(spec, column))) == 1
            return wiring.slice(list(column)) if alike else None
        lag = int(first.step not in places)
        turns = [places.get(value.step, (None,))[0] for value in column[lag:]]
        if turns != list(range(len(turns))) or len(set(map(in_body, column[lag:]))) > 1:
            return None
        if lag and spec(first) != spec(column[1]):
            return None
        return wiring.carry(first, in_body(column[1])) if lag else first

    body = {}
    for numbers in zip(*rounds, strict=True):
        alike = [steps[number] for number in numbers]
        sources = list(map(source, zip(*(step.inputs for step in alike), strict=True)))
        if None in sources:
            return None
        body[numbers[0]] = _in_every_round(alike, sources, wiring)

    later = (step for number, step in graph.steps.items() if number not in places)
    read = [value for step in later for value in step.inputs]
    results = [value for value in dict.fromkeys(read) if value.step in places]
    taken = [(in_body(value), places[value.step][0]) for value in results]
    loop = _Loop(body, wiring, taken, len(rounds), list(map(spec, results)))
    last = rounds[-1][-1]
    moved = {value: Value(last, index) for index, value in enumerate(results)}
    shorter = [step if n <= last else _reading(step, moved) for n, step in enumerate(steps)]
    args = loop, loop.body, *loop.read
    shorter[last] = Step("loop", _Loop.rule, args, loop.results, steps[last].line)
    return shorter


def _in_every_round(alike: Sequence[Step], sources: Sequence[Any], wiring: _Wiring) -> Step:
    """The body's step for some that are alike."""
    numbers: list[list[Any]] = [[] for _ in alike]
    for step, own in zip(alike, numbers, strict=True):
        _with_numbers(step, own.append)
    columns = zip(*numbers, strict=True)
    shared = iter([c[0] if len(set(c)) == 1 else wiring.slice(list(c)) for c in columns])
    given = iter(sources)
    step = alike[0]
    args, kwargs = map_leaves(lambda _: next(given), Value, (step.args, step.kwargs))
    step = dataclasses.replace(step, args=args, kwargs=kwargs)
    args, kwargs = _with_numbers(step, lambda _: next(shared))
    return dataclasses.replace(step, args=args, kwargs=kwargs)


class _Loop:
    """Rounds that are replayed by a `scan`.

    Args:
        body: The steps of one round.
        wiring: Where they get their inputs.
        taken: For each result, the body's value, and the round that it is taken from.
        length: How many rounds there are.
        results: The results' shapes and dtypes.
    """

    def __init__(
        self,
        body: dict[int, Step],
        wiring: _Wiring,
        taken: list[tuple[Value, int]],
        length: int,
        results: list[Any],
    ) -> None:
        self.results = results
        self._carried = wiring.carried
        self._sliced = wiring.sliced
        self._taken = taken
        self._length = length
        self._following = [following for _, following in self._carried.values()]
        kept = [v for v, turn in taken if turn < length - 1 or v not in self._following]
        self._kept = list(dict.fromkeys(kept))
        self.body = Graph.of_steps(body, [*self._following, *self._kept])
        sliced = [each for part in self._sliced for each in part.each if isinstance(each, Value)]
        firsts = [first for first, _ in self._carried.values()]
        fixed = [value for value in self.body.inputs if value.step >= 0]
        self.read = list(dict.fromkeys([*fixed, *firsts, *sliced]))

    def __repr__(self) -> str:
        return f"Loop({self._carried}, {self._sliced}, {self._taken}, {self._length})"

    @staticmethod
    def rule(call: Call, loop: "_Loop", body: Graph, *read: Array) -> list[Array]:
        """The rule of a graph's step whose first argument is a `_Loop`."""
        given = dict(zip(loop.read, read, strict=True))
        count = len(loop._carried)

        def one_round(carry: list[Array], own: Any) -> tuple[list[Array], list[Array]]:
            parts, turn = own
            values = given | dict(zip(loop._carried, carry, strict=True))
            values |= zip((part.value for part in loop._sliced), parts, strict=True)
            key = None if call.model_key is None else jax.random.fold_in(call.key, turn)
            outputs = body.run(values, key)
            return outputs[:count], outputs[count:]

        parts = [
            jnp.stack([given[value] for value in each])
            if isinstance(each[0], Value)
            else jnp.asarray(each, float)
            for _, each in loop._sliced
        ]
        first = [given[value] for value, _ in loop._carried.values()]
        last, kept = jax.lax.scan(one_round, first, (parts, jnp.arange(loop._length)))
        stacks = dict(zip(loop._kept, kept, strict=True))
        return [
            stacks[value][turn] if value in stacks else last[loop._following.index(value)]
            for value, turn in loop._taken
        ]
