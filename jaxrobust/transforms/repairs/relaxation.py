"""The rule set of a repair: exact values, with surrogate derivatives at chosen sites."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrobust.arrays import widen
from jaxrobust.program import Program, RuleSet, Shadowed, Step, Values, interpreter
from jaxrobust.program.interpreter import Rule
from jaxrobust.transforms.repairs.shadows import carry, follow, join, smooth_part
from jaxrobust.transforms.repairs.sites import Site, path, site_of
from jaxrobust.transforms.repairs.surrogates import Softener, Surrogate, surrogate

_UNROLLED = 32
"""How many rounds of a `while_loop` are differentiated. Any later ones count as the identity."""


def relaxation(
    program: Program, gates: Mapping[Site, Any], soften: Softener, bypass: Rule | None = None
) -> RuleSet:
    """Relax each site by its gate, from 0 to 1. `bypass` takes over the steps of a stage."""
    sites = {step: site_of(step) for step in path(program)}

    def apply(step: Step, values: Values) -> Any:
        inputs = values.read(step.inputs)
        if bypass and (outputs := bypass(step, values)):
            return outputs
        if step not in sites:
            return step.bind(inputs)
        gate = gates.get(site) if (site := sites[step]) else None
        if site and gate is not None and site.kind in ("while_loop", "callback"):
            smooth = _unrolled(step, values, rules) if step.bodies else _alike(step, values)
            surrogates = [None if each is None else Surrogate(each) for each in smooth]
            results = step.bind(lax.stop_gradient(inputs))
            with step.in_its_place():
                return list(map(join, step.outputs, results, surrogates))
        if step.bodies:
            return _across_branches(step, values, rules) if step.name == "cond" else None
        exact, *others = step.bind(inputs)
        soft: Array | Surrogate | None
        if gate is not None and (found := surrogate(step, values, exact, soften.at(step))):
            gated = gate * found.smooth + (1 - gate) * jnp.nan_to_num(widen(exact))
            soft = found._replace(smooth=gated)
        else:
            soft = follow(step, values, exact, soften.at(step))
        with step.in_its_place():
            return [join(step.outputs[0], exact, soft), *others]

    rules = RuleSet(apply, carry=carry)
    return rules


def _alike(step: Step, values: Values) -> list[Array | None]:
    """For each result of a callback, the first varying argument of the same size."""
    found = (smooth_part(value, values[value]) for value in step.inputs if value.varies)
    given = [array for array in found if array is not None]
    return [
        next((v.reshape(out.aval.shape) for v in given if v.size == out.aval.size), None)
        for out in step.outputs
    ]


def _unrolled(step: Step, values: Values, rules: RuleSet) -> list[Array | None]:
    """A `while_loop` as a scan, which can be differentiated."""

    def loop(going: Callable[[Any], Array], advance: Callable[[Any], Any], first: Any) -> Any:
        def once(state: Any, _: None) -> tuple[Any, None]:
            more = interpreter.interpret_without_gradient(lambda: going(state))
            return lax.cond(more, advance, lambda same: same, state), None

        return lax.scan(once, first, length=_UNROLLED)[0]

    return list(map(smooth_part, step.outputs, interpreter.enter(step, values, rules, loop)))


def _across_branches(step: Step, values: Values, rules: RuleSet) -> list[Any] | None:
    """A branch's results, plus the jump to the next branches' times the shadow of its index."""
    index = values[step.inputs[0]]
    may_not_end = any(eqn.primitive.name == "while" for eqn in interpreter.equations(step.eqn))
    if not isinstance(index, Shadowed) or step.eqn.effects or may_not_end:
        return None  # A branch that was not chosen is run only where that does no harm.
    operands = lax.stop_gradient(values.read(step.inputs[1:]))
    low, high = (jnp.clip(index.array + move, 0, len(step.bodies) - 1) for move in (-1, 1))
    offset = (index.shadow - index.array) / (high - low)

    def joined(value: Any, held: Any, below: Array, above: Array) -> Any:
        if (smooth := smooth_part(value, held)) is None:
            return held
        jump = jnp.nan_to_num(widen(above) - widen(below), posinf=0, neginf=0)
        return join(value, held if value.is_float else held.array, smooth + offset * jump)

    taken = interpreter.enter(step, values, rules)
    neighbours = (step.bind([other, *operands]) for other in (low, high))
    return list(map(joined, step.outputs, taken, *neighbours))
