"""Whole stages of a model: a head that gives back nearly its input, and a tail after the logits.

A stage lies between two cuts: values through which everything that depends on the input passes.
A head may lie within the body of a loop or a branch, and either stage may hold whole ones.
"""

import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.arrays import widen
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model
from jaxrobust.program import Program, RuleSet, Step, Value, Values, compat
from jaxrobust.program.interpreter import Rule, equations, evaluate
from jaxrobust.transforms.bpda import stand_in
from jaxrobust.transforms.checkpointing import checkpointed
from jaxrobust.transforms.repairs.probes import probe
from jaxrobust.transforms.repairs.sites import read_model

_LINEAR = ("add", "sub", "neg", "copy", "rev")
_RESHAPES = ("reshape", "transpose", "squeeze", "broadcast_in_dim")
_LEAST_CORRELATION = 0.5
_LEAST_AGREEMENT = 0.9
_USUAL_SPREAD = 20.0
_LEAST_STEADINESS, _LEAST_SLOPE = 0.3, 0.1


class Cut(NamedTuple):
    """A cut's name, which is the same in a trace of any batch size."""

    source: str
    operation: str
    shape: tuple[int, ...]
    occurrence: int


class Stage(NamedTuple):
    """A stage, and the straight line `slope * input + offset` that stands in for it.

    A head has a cut at each end, and its line fits it on real inputs. A tail has one, at the logits
    before a softmax or the like, and its slope brings them to a usual size.
    """

    cuts: tuple[Cut, ...]
    slope: float
    offset: float = 0.0

    def surrogate(self, x: Array) -> Array:
        """The line."""
        return self.slope * x + self.offset


class Head(Protocol):
    """A first stage that has a surrogate."""

    @property
    def cuts(self) -> tuple[Cut, ...]:
        """Its ends."""

    def surrogate(self, x: Array) -> Array:
        """What stands in for it."""


def cuts(program: Program) -> dict[Cut, Value]:
    """The float cuts in order, from the input on. A body has some if one varying value enters."""
    steps = [step for step in program.leading_to(program.outputs) if step.varies]
    last_use = {value: place for place, step in enumerate(steps) for value in step.inputs}
    last_use |= dict.fromkeys(program.outputs, len(steps))
    alive = {value for value in last_use if value.varies}.difference(*(s.outputs for s in steps))
    if len(alive) != 1:
        return {}
    (first,), seen = alive, Counter[Any]()
    found = {Cut("", "input", first.aval.shape[1:], 0): first} if first.is_float else {}
    for place, step in enumerate(steps):
        alive = {value for value in (*alive, *step.outputs) if last_use.get(value, -1) > place}
        value, *others = alive
        has_rows = value.is_float and value.aval.shape[:1] in (first.aval.shape[:1], (1,))
        if has_rows and not others and value in step.outputs:
            name = step.source.line, step.name, value.aval.shape[1:]
            found[Cut(*name, seen[name])] = value
            seen[name] += 1
    return found


def locate(program: Program, stage: Head) -> list[tuple[Program, list[Value]]]:
    """The program or bodies that have a stage, each with the values at its cuts."""
    every = [(body, cuts(body)) for body in program.programs()]
    if found := [(body, named) for body, named in every if named.keys() >= set(stage.cuts)]:
        return [(body, [named[cut] for cut in stage.cuts]) for body, named in found]
    raise InputError(
        "The model's program is not the one that was repaired. It needs inputs of the same "
        "shape, and must take the same steps at every batch size."
    )


def bypass(program: Program, head: Head) -> Rule:
    """The rule that gives a head the derivative of its surrogate."""
    ends = {step: pair for body, pair in locate(program, head) for step in between(body, *pair)}

    def apply(step: Step, values: Values) -> list[Any] | None:
        if step not in ends:
            return None
        (start, end), outputs = ends[step], step.bind(lax.stop_gradient(values.read(step.inputs)))
        if end in step.outputs:
            at = step.outputs.index(end)
            with first_bend(list(ends)).in_its_place():
                outputs[at] = stand_in(outputs[at], head.surrogate(values[start]))
        return outputs

    return apply


def find_stages(model: Model, x: Array, key: PRNGKeyArray) -> tuple[Stage | None, Stage | None]:
    """See whether any possible head or tail is one on `x`. The outermost and longest is taken."""
    found = probe(_possible_stages, model, x, key)
    heads, tails = jax.tree.map(lambda array: np.asarray(array, np.float64), found)
    with np.errstate(all="ignore"):
        fits = (fit_head(ends, *values) for ends, values in heads.items())
        reads = (_read_tail(cut, *values) for cut, values in tails.items())
        return next(filter(None, fits), None), next(filter(None, reads), None)


def is_misleading(model: Model, head: Stage, x: Array, key: PRNGKeyArray, reach: Any) -> bool:
    """Whether a head's derivative says little of what it does over the length of an attack step."""
    body, ends = locate(read_model(model, x, key), head)[0]
    inside = (eqn for step in between(body, *ends) for eqn in equations(step.eqn))
    if any(map(compat.has_users_derivative, inside)) or not np.ptp(x, axis=0).any():
        return False
    return not probe(_is_faithful, model, x, key, reach, ends=head.cuts)


def _is_faithful(model: Model, x: Array, key: PRNGKeyArray, reach: Array, ends: Any) -> Array:
    @checkpointed
    def stage(points: Array) -> Array:
        heads, _ = _possible_stages(model, points.astype(x.dtype), key)
        return widen(heads[ends][1])

    signs = jax.random.rademacher(jax.random.key(0), x.shape, jnp.float32)
    move = jnp.clip(x + reach * signs, x.min(0), x.max(0)) - x
    secant = stage(x + move) - stage(x)
    points = jnp.stack([x + 0.37 * move, x + 0.71 * move])
    near, far = lax.map(lambda point: jax.vjp(stage, point)[1](secant)[0].ravel(), points)
    steadiness = near @ far / (jnp.linalg.norm(near) * jnp.linalg.norm(far))
    slope = jnp.vdot(near + far, move) / (2 * jnp.vdot(secant, secant))
    return (steadiness > _LEAST_STEADINESS) & (slope > _LEAST_SLOPE)


def _possible_stages(model: Model, x: Array, key: PRNGKeyArray) -> tuple[Any, Any]:
    """What enters and what leaves each possible head and tail, in order, by its cuts."""
    program = read_model(model, x, key)
    tails, size = _possible_tails(program), x[0].size
    found = [(body, *head) for body in program.programs() for head in _possible_heads(body, size)]
    if not (found or tails):
        return {}, {}
    heads = OrderedDict((name, [program.expose(b, v) for v in ends]) for b, name, ends in found)
    values, logits = evaluate(program, [x], RuleSet()), model(x, key)
    reached = OrderedDict((cut, (values[value], logits)) for cut, value in tails.items())
    return jax.tree.map(values.get, heads), reached


def between(body: Program, start: Value, end: Value) -> list[Step]:
    """The steps that lead from one cut to another."""
    found = body.leading_to({end} - {start}, lambda step: set(step.inputs) - {start})
    return [step for step in found if step.varies]


def first_bend(steps: list[Step]) -> Step:
    """The step that a stage is named after: the first that is not linear."""
    return next((step for step in steps if not _is_linear(step)), steps[0])


def _is_linear(step: Step) -> bool:
    varies = [value.varies for value in step.inputs]
    if step.name in ("mul", "div"):
        return varies == [True, False] or (step.name == "mul" and not all(varies))
    cast = step.name == "convert_element_type" and step.outputs[0].is_float
    return cast or step.name in _LINEAR + _RESHAPES


def _possible_heads(body: Program, size: int) -> Iterator[tuple[Any, Any]]:
    """The longest first, between cuts of one shape that are of the size of some rows, or of one."""
    named = cuts(body)
    sized = [c for c, value in named.items() if size in (math.prod(c.shape), value.aval.size)]
    for end in reversed(sized):
        start = next(cut for cut in sized if cut.shape == end.shape)
        if not all(map(_is_linear, between(body, named[start], named[end]))):
            yield (start, end), (named[start], named[end])


def _possible_tails(program: Program) -> dict[Cut, Value]:
    """The cuts shaped like the output that the next step bends."""
    last, named = program.outputs[0], cuts(program)
    shape, nexts = last.aval.shape[1:], dict(itertools.pairwise([*named.values(), last]))
    alike = [cut for cut in list(named)[1:] if cut.shape == shape and len(shape) < 2]
    steps = {cut: between(program, named[cut], nexts[named[cut]]) for cut in alike}
    return {cut: named[cut] for cut in alike if not all(map(_is_linear, steps[cut]))}


def fit_head(ends: tuple[Cut, Cut], before: np.ndarray, after: np.ndarray) -> Stage | None:
    """The stage between two cuts, if what leaves it is like what enters."""
    if not np.corrcoef(before.ravel(), after.ravel())[0, 1] > _LEAST_CORRELATION:
        return None
    slope = after.std() / before.std()
    return Stage(ends, float(slope), float(after.mean() - slope * before.mean()))


def _read_tail(cut: Cut, inner: np.ndarray, logits: np.ndarray) -> Stage | None:
    if inner.size == len(inner):
        inner = np.stack([0 * inner.ravel(), inner.ravel()], axis=1)
    agreement = np.mean(inner.argmax(1) == logits.argmax(1)) if inner.shape == logits.shape else 0
    if agreement < _LEAST_AGREEMENT:
        return None
    spread = float(np.median(np.ptp(inner, axis=1)))
    # A tail that only shifts each row, as an unsaturated softmax does, hides nothing.
    if not np.ptp(logits - inner, axis=1).max() > 0.01 * spread > 0:
        return None
    return Stage((cut,), min(_USUAL_SPREAD / spread, 1.0))
