"""Whole stages of a model: a head that gives back nearly its input, and a tail after the logits.

A stage lies between two cuts: values through which everything that depends on the input passes.
"""

import itertools
from collections import Counter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.arrays import widen
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model
from jaxrobust.program import compat
from jaxrobust.program.interpreter import equations
from jaxrobust.transforms.repairs.program import Program, Step, is_float
from jaxrobust.transforms.repairs.relaxation import Relaxation
from jaxrobust.transforms.repairs.surrogates import Softener

_LINEAR = (
    "add",
    "sub",
    "neg",
    "reshape",
    "transpose",
    "squeeze",
    "broadcast_in_dim",
    "rev",
    "copy",
)
_LEAST_CORRELATION = 0.5
_LEAST_AGREEMENT = 0.9
_USUAL_SPREAD = 20.0
_LEAST_STEADINESS, _LEAST_SLOPE = 0.3, 0.1
PLAIN = Relaxation({}, Softener(1.0, 1))


class Cut(NamedTuple):
    """A cut's name, which is the same in a trace of any batch size."""

    source: str
    operation: str
    shape: tuple[int, ...]
    occurrence: int


class Head(NamedTuple):
    """A stage whose output is about `slope * input + offset` on real inputs."""

    start: Cut
    end: Cut
    slope: float
    offset: float


class Tail(NamedTuple):
    """Where the logits are, before a softmax or the like, and what brings them to a usual size."""

    start: Cut
    scale: float


def cuts(program: Program) -> dict[Cut, int]:
    """The float cuts in order, from the input on, each with its value's number."""
    steps = [step for step in program.steps if any(step.varies)]
    last_use = dict.fromkeys(program.outputs, len(steps))
    for place in reversed(range(len(steps))):
        if any(number in last_use for number in steps[place].outputs):
            last_use = dict.fromkeys(steps[place].inputs, place) | last_use
    first = program.inputs[0]
    found, alive = {Cut("", "input", program.avals[first].shape[1:], 0): first}, {first}
    seen: Counter[Any] = Counter()
    for place, step in enumerate(steps):
        alive = {n for n in (*alive, *step.outputs) if last_use.get(n, -1) > place}
        if len(alive) == 1 and (number := min(alive)) in step.outputs:
            aval = program.avals[number]
            if is_float(aval) and aval.shape[:1] == program.avals[first].shape[:1]:
                name = step.source.line, step.name, aval.shape[1:]
                found[Cut(*name, seen[name])] = number
                seen[name] += 1
    return found


def locate(program: Program, *wanted: Cut) -> list[int]:
    """The numbers of some cuts."""
    found = cuts(program)
    if not all(cut in found for cut in wanted):
        raise InputError(
            "The model's program is not the one that was repaired. It needs inputs of the same "
            "shape, and must take the same steps at every batch size."
        )
    return [found[cut] for cut in wanted]


def find_stages(model: Model, x: Array, key: PRNGKeyArray) -> tuple[Head | None, Tail | None]:
    """Run the model on `x` if its program has room for a head or a tail, and see if it has."""
    program = Program.of(model, x, key)
    named = cuts(program)
    heads, tails = _possible_heads(program, named), _possible_tails(program, named)
    if not (heads or tails):
        return None, None
    wanted = list({*(cut for pair in heads for cut in pair), *tails})
    found, logits = jax.jit(lambda m, x: (values_at(m, x, key, *wanted), m(x, key)))(model, x)
    values = {cut: np.asarray(value, np.float64) for cut, value in zip(wanted, found, strict=True)}
    with np.errstate(all="ignore"):
        fits = (_fit_head(start, end, values) for start, end in reversed(heads))
        reads = (_read_tail(cut, values[cut], np.asarray(logits, np.float64)) for cut in tails)
        return next(filter(None, fits), None), next(filter(None, reads), None)


def values_at(model: Model, x: Array, key: PRNGKeyArray | None, *wanted: Cut) -> list[Array]:
    """The model's values at some cuts."""
    program = Program.of(model, x, key)
    values = PLAIN.run(program, [x])
    return [values[number] for number in locate(program, *wanted)]


def is_misleading(model: Model, head: Head, x: Array, key: PRNGKeyArray, reach: Any) -> bool:
    """Whether a head's derivative says little of what it does over the length of an attack step."""
    program = Program.of(model, x, key)
    if any(map(_has_own_derivative, _between(program, *locate(program, head.start, head.end)))):
        return False

    @jax.jit
    def measure(model: Model, x: Array) -> tuple[Array, Array]:
        def stage(points: Array) -> Array:
            return widen(values_at(model, points.astype(x.dtype), key, head.end)[0])

        signs = jax.random.rademacher(jax.random.key(0), x.shape, jnp.float32)
        move = jnp.clip(x + reach * signs, x.min(0), x.max(0)) - x
        secant = stage(x + move) - stage(x)
        near, far = lax.map(
            lambda share: jax.vjp(stage, x + share * move)[1](secant)[0], jnp.array([0.37, 0.71])
        )
        steadiness = jnp.vdot(near, far) / (
            jnp.linalg.norm(near.ravel()) * jnp.linalg.norm(far.ravel())
        )
        return steadiness, jnp.vdot(near + far, move) / (2 * jnp.vdot(secant, secant))

    steadiness, slope = measure(model, x)
    return bool(
        np.ptp(x, axis=0).any() and not (steadiness > _LEAST_STEADINESS and slope > _LEAST_SLOPE)
    )


def _between(program: Program, start: int, end: int) -> list[Step]:
    return [step for step in program.steps if step.on_path and start < step.outputs[0] <= end]


def _is_linear(step: Step) -> bool:
    if step.name in ("mul", "div"):
        return step.varies == (True, False) or (step.name == "mul" and not all(step.varies))
    cast = step.name == "convert_element_type" and is_float(step.eqn.outvars[0].aval)
    return cast or step.name in _LINEAR


def _bends(program: Program, start: int, end: int) -> bool:
    return not all(_is_linear(step) for step in _between(program, start, end))


def _has_own_derivative(step: Step) -> bool:
    inner = (e for jaxpr in core.jaxprs_in_params(step.eqn.params) for e in equations(jaxpr))
    return any(map(compat.has_users_derivative, (step.eqn, *inner)))


def _possible_heads(program: Program, named: dict[Cut, int]) -> list[tuple[Cut, Cut]]:
    size = np.prod(next(iter(named)).shape)
    starts: dict[tuple[int, ...], Cut] = {}
    pairs = [
        (starts.setdefault(cut.shape, cut), cut) for cut in named if np.prod(cut.shape) == size
    ]
    return [(a, b) for a, b in pairs if _bends(program, named[a], named[b])]


def _possible_tails(program: Program, named: dict[Cut, int]) -> list[Cut]:
    """The cuts shaped like the output that the next step bends."""
    last, numbers = program.outputs[0], list(named.values())
    shape, nexts = program.avals[last].shape[1:], dict(itertools.pairwise(numbers))
    return [
        cut
        for cut, number in named.items()
        if cut.operation != "input"
        and len(shape) < 2
        and cut.shape == shape
        and _bends(program, number, nexts.get(number, last))
    ]


def _fit_head(start: Cut, end: Cut, values: dict[Cut, np.ndarray]) -> Head | None:
    before, after = values[start].ravel(), values[end].ravel()
    if not np.corrcoef(before, after)[0, 1] > _LEAST_CORRELATION:
        return None
    slope = after.std() / before.std()
    return Head(start, end, float(slope), float(after.mean() - slope * before.mean()))


def _read_tail(cut: Cut, inner: np.ndarray, logits: np.ndarray) -> Tail | None:
    if inner.size == len(inner):
        inner = np.stack([0 * inner.ravel(), inner.ravel()], axis=1)
    if (
        inner.shape != logits.shape
        or np.mean(inner.argmax(1) == logits.argmax(1)) < _LEAST_AGREEMENT
    ):
        return None
    spread = float(np.median(np.ptp(inner, axis=1)))
    # A tail that only shifts each row, as an unsaturated softmax does, hides nothing.
    if not np.ptp(logits - inner, axis=1).max() > 0.01 * spread > 0:
        return None
    return Tail(cut, min(_USUAL_SPREAD / spread, 1.0))
