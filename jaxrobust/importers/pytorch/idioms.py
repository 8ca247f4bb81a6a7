"""Patterns of several steps that are better said in one."""

import dataclasses

from jaxrobust.importers.pytorch.graph import Value
from jaxrobust.importers.pytorch.memory import Memory

Term = tuple[int, Value]
"""A sign, and the value that is added with it."""


def without_expansion(memory: Memory, value: Value) -> Value:
    """Multiply a batch by one matrix. PyTorch expands it for nothing, but XLA would copy it."""
    step = memory.steps[value.step]
    if step.name != "bmm":
        return value
    left, right = (_unexpanded(memory, operand) for operand in step.args)
    args = (left, step.args[1]) if right == step.args[1] else (step.args[0], right)
    return value if args == step.args else memory.add(dataclasses.replace(step, args=args))[0]


def _unexpanded(memory: Memory, value: Value) -> Value:
    source, shape = value, memory.spec(value).shape
    while memory.steps[source.step].name in ("expand", "view", "_unsafe_view", "clone"):
        source = memory.steps[source.step].args[0]
        if memory.spec(source).shape == shape[1:]:
            return source
        if memory.spec(source).shape != shape:
            break
    return value


def with_declared_surrogate(memory: Memory, value: Value) -> Value:
    """Mark `x + (f(x) - x).detach()`, in any order, as `bpda` would. No number changes."""
    if value not in memory.live or len(outer := _terms(memory, (1, value))) == 1:
        return value
    terms = [part for term in outer for part in _opened(memory, term)]
    live = [term for term in terms if term[1] in memory.live]
    if len(live) != 1 or live[0][0] != 1 or memory.spec(live[0][1]) != memory.spec(value):
        return value
    held = [(sign, _undetached(memory, each)) for sign, each in terms if each not in memory.live]
    inner = [
        (sign, _undetached(memory, each)) for term in held for sign, each in _terms(memory, term)
    ]
    cancels = (-1, _undetached(memory, smooth := live[0][1]))
    if cancels in [*held, *inner] and held != [cancels]:
        return memory.straight_through(value, smooth)
    return value


def _opened(memory: Memory, term: Term) -> list[Term]:
    """The terms of a sum that is detached in part, or else the term itself."""
    parts = _terms(memory, term)
    detached = (each not in memory.live and _undetached(memory, each) != each for _, each in parts)
    return parts if term[1] in memory.live and any(detached) else [term]


def _terms(memory: Memory, term: Term) -> list[Term]:
    sign, step = term[0], memory.steps[term[1].step]
    if step.name not in ("add", "sub") or step.kwargs or list(step.args) != step.inputs:
        return [term]
    return [(sign, step.args[0]), (sign if step.name == "add" else -sign, step.args[1])]


def _undetached(memory: Memory, value: Value) -> Value:
    while memory.steps[value.step].name == "detach":
        value = memory.steps[value.step].args[0]
    return value
