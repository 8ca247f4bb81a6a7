"""A purifier's iterates, and the derivative of what follows it, averaged over them.

Croce et al. (2022, arXiv 2202.13711) broke purifiers with that average. Here the iterates are the
results of one operation on one line, which a scan or a Python loop repeats, and which on real
inputs lie near the purified input.
"""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.models.model import Model
from jaxrobust.program import Program, RuleSet, Step, Value, Values
from jaxrobust.program.interpreter import call, enter, evaluate
from jaxrobust.transforms.bpda import stand_in, with_derivative
from jaxrobust.transforms.repairs.probes import probe
from jaxrobust.transforms.repairs.sites import read_model
from jaxrobust.transforms.repairs.stages import (
    Cut,
    Stage,
    between,
    cuts,
    first_bend,
    fit_head,
    locate,
)

_FEATURES = 256
"""How many features of each row are compared, so that a long loop's rounds all fit in memory."""
_FEWEST, _MOST = 3, 16
_NEAR = 0.5
"""The furthest that an iterate lies from the purified input, in that input's deviations."""
_DISTINCT = 0.2
"""How far apart two iterates lie, as a share of the usual distance from the purified input."""

Name = tuple[str, str]
"""A source line and an operation."""


class Loop(NamedTuple):
    """A purifier, the operation that gives its iterates, and which of its results to take."""

    stage: Stage
    name: Name
    rounds: tuple[int, ...]


def find_loop(model: Model, x: Array, key: PRNGKeyArray) -> Loop | None:
    """Of the operations that give many iterates on `x`, take the one whose iterates lie nearest."""
    found = []
    for (ends, name), arrays in probe(_possible_loops, model, x, key).items():
        (before,), (after,), results = (np.asarray(array, np.float64) for array in arrays)
        with np.errstate(all="ignore"):
            stage, (rounds, distance) = fit_head(ends, before, after), _iterates(results, after)
        if stage and len(rounds) + 1 >= _FEWEST:
            spaced = np.linspace(0, len(rounds) - 1, min(len(rounds), _MOST - 1)).astype(int)
            found.append((len(rounds), distance, Loop(stage, name, (*rounds[spaced].tolist(),))))
    many = [each for each in found if 2 * each[0] > max(count for count, *_ in found)]
    return min(many, key=lambda each: each[1])[2] if many else None


def over_iterates(program: Program, loop: Loop, x: Array, rules: RuleSet, last: Value) -> Array:
    """The value `last`, with its mean derivative at the iterates and at the purifier's result."""
    start, end = locate(program, loop.stage)[0][1]
    steps = between(program, start, end)
    places = _results(steps, program, end)
    results: Any = [program.expose(body, v) for name, body, v in places if name == loop.name]
    exact = evaluate(program, [lax.stop_gradient(x)], RuleSet())
    stack = jnp.concatenate([exact[value].reshape(-1, *end.aval.shape) for value in results])
    points = jnp.concatenate([stack[np.array(loop.rounds)], exact[end][None]])

    (given,) = call(Program(program.inputs, program.leading_to([start]), [start]), [x], rules)
    line = loop.stage.surrogate(given)
    with first_bend(steps).in_its_place():
        line = stand_in(line, line, (exact[end], line))
    rest = Program([end], program.leading_to([last], lambda s: set(s.inputs) - {end}), [last])
    outputs = lax.map(lambda point: call(rest, [with_derivative(point, line)], rules)[0], points)
    return with_derivative(exact[last], outputs.mean(0))


def _results(
    steps: list[Step], body: Program, like: Value
) -> Iterator[tuple[Name, Program, Value]]:
    """The values that hold one or more batches like `like`, at any depth of scans."""
    for step in (step for step in steps if step.varies):
        if step.name == "scan":
            yield from _results(step.bodies[0].steps, step.bodies[0], like)
        for value in () if step.bodies else step.outputs:
            shape, row = getattr(value.aval, "shape", ()), like.aval.shape[1:]
            fits = shape[len(shape) - len(row) :] == row and value.aval.dtype == like.aval.dtype
            if fits and value.aval.size and not value.aval.size % like.aval.size:
                yield (step.source.line, step.name), body, value


def _repeated(program: Program, x: Array) -> Iterator[tuple[tuple[Cut, Cut], Name, list[Any]]]:
    """Each repeated operation, between the first cut like it and the one after its last result."""
    named = cuts(program)
    sized = [c for c, v in named.items() if v.aval.size == x.size and v is not program.outputs[0]]
    for shape in dict.fromkeys(cut.shape for cut in sized):
        alike, places, ends = [c for c in sized if c.shape == shape], defaultdict(list), {}
        for before, end in itertools.pairwise(alike):
            steps = between(program, named[before], named[end])
            for name, body, value in _results(steps, program, named[end]):
                places[name].append((body, value))
                ends[name] = end
        for name, found in places.items():
            if len(found) > 1 or found[0][0] is not program:
                yield (alike[0], ends[name]), name, found


def _possible_loops(model: Model, x: Array, key: PRNGKeyArray) -> Any:
    """Some features of each possible purifier's input, of its result, and of its iterates."""
    program, size = read_model(model, x, key), x[0].size
    features = np.random.default_rng(0).permutation(size)[:_FEATURES]
    named, repeated = cuts(program), list(_repeated(program, x))
    samples: dict[Value, tuple[Value, Any]] = {}

    def sampled(array: Array) -> Array:
        return array.reshape(-1, len(x), size)[..., features]

    for body, value in dict.fromkeys(place for _, _, places in repeated for place in places):
        shape = value.aval.size // x.size, len(x), len(features)
        sample = Value(value.aval.update(shape=shape), True)
        samples[value] = sample, program.expose(body, sample)

    def apply(step: Step, values: Values) -> list[Any]:
        outputs = enter(step, values, rules) if step.bodies else step.bind(values.read(step.inputs))
        pairs = zip(step.outputs, outputs, strict=True)
        values.update((samples[v][0], sampled(array)) for v, array in pairs if v in samples)
        return outputs

    rules, found = RuleSet(apply), OrderedDict()
    values = evaluate(program, [x], rules) if repeated else Values()
    for ends, name, places in repeated:
        results = [values[samples[v][1]].reshape(-1, len(x), len(features)) for _, v in places]
        found[ends, name] = *(sampled(values[named[cut]]) for cut in ends), jnp.concatenate(results)
    return found


def _iterates(results: np.ndarray, purified: np.ndarray) -> tuple[np.ndarray, float]:
    """The places of the results that are near the purified input and new, and how near they are."""

    def apart(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.sqrt(np.mean((a - b) ** 2, axis=(-2, -1))) / purified.std()

    distances = apart(results, purified)
    near = np.flatnonzero((distances > 0) & (distances < _NEAR))
    least, kept = _DISTINCT * np.median(distances[near]) if near.size else 0, list[int]()
    for place in near[distances[near] > least]:
        if (apart(results[kept[-_MOST:]], results[place]) > least).all():
            kept.append(place)
    return np.array(kept, int), float(distances[kept].mean()) if kept else np.inf
