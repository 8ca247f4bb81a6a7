"""One small jaxpr interpreter, which swaps chosen operations and passes the rest through."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend import core

from jaxrobust.program import compat

T = TypeVar("T")

Rewrite = Callable[[core.JaxprEqn, Sequence[Any]], list[Any] | None]
"""Gives an equation's outputs from its inputs, or `None` to leave the equation as it is."""

Evaluator = Callable[[Any, Sequence[Any]], list[Any]]
"""Gives a jaxpr's outputs from its inputs."""
Rules = Mapping[str, Rewrite]
"""A rewrite for each primitive, by name."""


def rewritten(fn: Callable[..., T], rules: Rules) -> Callable[..., T]:
    """`fn`, with the rules applied, inside `jit`, `remat`, `scan`, `cond` and `while` too.

    A custom derivative stays as its author defined it, unless a rule asks for it.
    """

    def apply(*args: Any) -> T:
        jaxpr, structure = trace(fn, *args)
        return jax.tree.unflatten(structure, interpret(jaxpr, jax.tree.leaves(args), rules))

    return apply


def trace(fn: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    """The jaxpr of `fn`, traced afresh, and the structure of its result."""
    # JAX caches traces by function, which would bring back arrays that have been rebound since.
    jaxpr, shapes = jax.make_jaxpr(lambda *values: fn(*values), return_shape=True)(*args)
    return jaxpr, jax.tree.structure(shapes)


def interpret(closed: Any, inputs: Sequence[Any], rules: Rules) -> list[Any]:
    """Evaluate a jaxpr under the rules."""
    jaxpr, consts = compat.open_jaxpr(closed)
    return _evaluate(jaxpr, [*consts, *inputs], rules)


def interpret_without_gradient(fn: Callable[[], T]) -> T:
    """Call `fn` with the gradient stopped on every array that it closes over, however deeply."""
    closed, structure = trace(fn)
    jaxpr, consts = compat.open_jaxpr(closed)
    outputs = _evaluate(jaxpr, [lax.stop_gradient(const) for const in consts], {})
    return jax.tree.unflatten(structure, outputs)


def equations(closed: Any) -> Iterator[core.JaxprEqn]:
    """Every equation of a jaxpr, at any depth."""
    for eqn in compat.open_jaxpr(closed)[0].eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def is_container(eqn: core.JaxprEqn) -> bool:
    """Whether `descend` can open the equation. Only the lowering can choose a platform's branch."""
    return eqn.primitive.name in _CONTAINERS and eqn.params.get("branches_platforms") is None


def descend(eqn: core.JaxprEqn, inputs: Sequence[Any], run: Evaluator) -> list[Any]:
    """Apply a call, a loop or a branch, with `run` evaluating the jaxprs inside it."""
    return list(_CONTAINERS[eqn.primitive.name](eqn.params, inputs, run))


class Values(dict[Any, Any]):
    """The value of each variable of a jaxpr."""

    def read(self, atoms: Sequence[Any]) -> list[Any]:
        """The values of variables and literals."""
        return [atom.val if isinstance(atom, core.Literal) else self[atom] for atom in atoms]

    def knows(self, atom: Any) -> bool:
        """Whether `read` has a value for it."""
        return isinstance(atom, core.Literal) or atom in self


def _evaluate(jaxpr: core.Jaxpr, inputs: Sequence[Any], rules: Rules) -> list[Any]:
    values = Values(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, _apply(eqn, values.read(eqn.invars), rules), strict=True))
    return values.read(jaxpr.outvars)


def _apply(eqn: core.JaxprEqn, inputs: Sequence[Any], rules: Rules) -> list[Any]:
    name = eqn.primitive.name
    if name in rules and (outputs := rules[name](eqn, inputs)) is not None:
        return outputs
    if is_container(eqn) and _holds_any(eqn, rules):
        return descend(eqn, inputs, lambda jaxpr, values: interpret(jaxpr, values, rules))
    return compat.bind(eqn, inputs)


def _holds_any(eqn: core.JaxprEqn, rules: Rules) -> bool:
    inner = (e for jaxpr in core.jaxprs_in_params(eqn.params) for e in equations(jaxpr))
    return any(e.primitive.name in rules for e in inner)


def _call(params: dict[str, Any], inputs: Sequence[Any], run: Evaluator) -> Sequence[Any]:
    return run(params.get("jaxpr", params.get("call_jaxpr")), inputs)


def _remat(params: dict[str, Any], inputs: Sequence[Any], run: Evaluator) -> Sequence[Any]:
    def body(*values: Any) -> list[Any]:
        return run(params["jaxpr"], values)

    return jax.checkpoint(body, policy=params["policy"])(*inputs)


def _scan(params: dict[str, Any], inputs: Sequence[Any], run: Evaluator) -> Sequence[Any]:
    n_consts, n_carry = compat.scan_arity(params)
    consts, rest = list(inputs[:n_consts]), list(inputs[n_consts:])

    def body(carry: list[Any], sliced: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = run(params["jaxpr"], consts + carry + sliced)
        return outputs[:n_carry], outputs[n_carry:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(body, rest[:n_carry], rest[n_carry:], **options)
    return carry + stacked


def _cond(params: dict[str, Any], inputs: Sequence[Any], run: Evaluator) -> Sequence[Any]:
    branches = [lambda values, branch=branch: run(branch, values) for branch in params["branches"]]
    return lax.switch(inputs[0], branches, list(inputs[1:]))


def _while(params: dict[str, Any], inputs: Sequence[Any], run: Evaluator) -> Sequence[Any]:
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return lax.while_loop(
        lambda carry: run(params["cond_jaxpr"], [*inputs[:first], *carry])[0],
        lambda carry: run(params["body_jaxpr"], [*inputs[first:second], *carry]),
        list(inputs[second:]),
    )


_CONTAINERS = {
    "jit": _call,
    "closed_call": _call,
    "remat2": _remat,
    "scan": _scan,
    "cond": _cond,
    "while": _while,
}
