"""The interpreter: it runs a program under a rule set, inside loops and branches too."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxrobust.arrays import where_rows
from jaxrobust.program import compat
from jaxrobust.program.graph import Program, Step, Value

T = TypeVar("T")


class Shadowed(NamedTuple):
    """An array, and another that a rule set keeps beside it."""

    array: Any
    shadow: Any


class Values(dict[Value, Any]):
    """What each value of a program holds: an array, or a `Shadowed` one."""

    def __missing__(self, value: Value) -> Any:
        return value.constant

    def read(self, values: Sequence[Value]) -> list[Any]:
        """The arrays, without their shadows."""
        held = (self[value] for value in values)
        return [each.array if isinstance(each, Shadowed) else each for each in held]


Rule = Callable[[Step, Values], Sequence[Any] | None]
"""Gives a step's outputs, or `None` to leave the step as it is."""


class RuleSet(NamedTuple):
    """A way to run a program.

    Attributes:
        apply: The rule that every step is offered to.
        opens: Picks what to inline besides plain calls. A custom derivative that is opened is lost.
        carry: Gives what a value holds its one form, as it leaves a body or is carried by a loop.
    """

    apply: Rule = lambda step, values: None
    opens: Callable[[core.JaxprEqn], bool] = lambda eqn: False
    carry: Callable[[Value, Any], Any] = lambda value, held: held


def rewritten(fn: Callable[..., T], rules: RuleSet) -> Callable[..., T]:
    """`fn`, run under the rules."""

    def apply(*args: Any) -> T:
        jaxpr, structure = trace(fn, *args)
        program = Program.of(jaxpr, rules.opens)
        return jax.tree.unflatten(structure, call(program, jax.tree.leaves(args), rules))

    return apply


def evaluate(program: Program, inputs: Sequence[Any], rules: RuleSet, outer: Any = ()) -> Values:
    """Every value of a program. A body also needs the values around it."""
    values = Values(outer)
    values.update(zip(program.inputs, inputs, strict=True))
    for step in program.steps:
        outputs = rules.apply(step, values)
        if outputs is None and step.bodies:
            outputs = enter(step, values, rules)
        elif outputs is None:
            outputs = step.bind(values.read(step.inputs))
        values.update(zip(step.outputs, outputs, strict=True))
    return values


def call(
    program: Program, inputs: Sequence[Any], rules: RuleSet, outer: Any = (), like: Any = ()
) -> list[Any]:
    """A program's outputs. The first few take the form of the values in `like`."""
    values = evaluate(program, inputs, rules, outer)
    forms = [*like, *program.outputs[len(like) :]]
    return [rules.carry(a, values[b]) for a, b in zip(forms, program.outputs, strict=True)]


def enter(
    step: Step, values: Values, rules: RuleSet, loop: Any = lax.while_loop, scan: Any = lax.scan
) -> list[Any]:
    """Run a step that has bodies. `loop` is what runs a `while`, and `scan` a scan."""
    body, params = step.bodies[0], step.params
    run = functools.partial(call, rules=rules, outer=values)
    if step.name == "remat2":
        return jax.checkpoint(lambda: run(body, []), policy=params["policy"])()
    if step.name == "cond":
        branches = [functools.partial(run, each, [], like=step.outputs) for each in step.bodies]
        return lax.switch(values.read(step.inputs)[0], branches)

    given = [values[value] for value in step.inputs[len(step.inputs) - len(body.inputs) :]]
    carried = body.inputs[: compat.scan_arity(params)[1]] if step.name == "scan" else body.inputs
    first, n = list(map(rules.carry, carried, given)), len(carried)

    def scanned(carry: list[Any], sliced: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = run(body, carry + sliced, like=carried)
        return outputs[:n], outputs[n:]

    if step.name == "scan":
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        last, stacked = scan(scanned, first, given[n:], **options)
        return last + stacked

    def going(carry: list[Any]) -> Any:
        condition = step.bodies[1]
        return evaluate(condition, carry[:n], rules, values).read(condition.outputs)[0]

    def advance(carry: list[Any]) -> list[Any]:
        outputs = run(body, carry[:n], like=carried)
        vmapped = step.bodies[1].outputs[0].aval.ndim
        return where_rows(going(carry), outputs, carry) if vmapped else outputs

    exposed = [jnp.zeros(value.aval.shape, value.aval.dtype) for value in body.outputs[n:]]
    return loop(lambda carry: jnp.any(going(carry)), advance, first + exposed)


def trace(fn: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    """The jaxpr of `fn`, traced afresh, and the structure of its result."""
    # JAX caches traces by function, which would bring back arrays that have been rebound since.
    jaxpr, shapes = jax.make_jaxpr(lambda *values: fn(*values), return_shape=True)(*args)
    return jaxpr, jax.tree.structure(shapes)


def interpret_without_gradient(fn: Callable[[], T]) -> T:
    """Call `fn` with the gradient stopped on every array that it closes over, however deeply."""
    closed, structure = trace(fn)
    jaxpr, consts = compat.open_jaxpr(closed)
    return jax.tree.unflatten(structure, jax.core.eval_jaxpr(jaxpr, lax.stop_gradient(consts)))


def equations(root: Any) -> Iterator[core.JaxprEqn]:
    """Every equation of a jaxpr, or an equation and all within it, custom derivatives included."""
    for eqn in [root] if isinstance(root, core.JaxprEqn) else compat.open_jaxpr(root)[0].eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)
