"""Whether a gradient that is not the model's own predicts what the model does over a step of eps.

The gradient check shows that a gradient belongs to its surrogate. This one shows that the surrogate
belongs to the stage that it stands in for. Both get the same random steps across the threat. Their
changes must point the same way, and the surrogate must show any large jumps on the way, since an
attack that knows of those can choose the ones that help it.
"""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.arrays import take_rows
from jaxrobust.checks import responses
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.checks.responses import Response
from jaxrobust.checks.sample import draw_sample
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.core.problem import Problem
from jaxrobust.core.rows import Rows, row_keys
from jaxrobust.core.state import State
from jaxrobust.models.model import Model
from jaxrobust.objectives.rule import Rule
from jaxrobust.runtime.monitor import announce
from jaxrobust.runtime.placement import Placement
from jaxrobust.runtime.rows import share_out
from jaxrobust.threats import Linf, Threat
from jaxrobust.transforms.fast import plain_layout
from jaxrobust.transforms.repairs.repair import unaveraged
from jaxrobust.transforms.repairs.sites import read_model

_ROWS = 16
_STEPS = 4
_LEAST_COSINE = 0.75
"""Rounding under the identity has this where the moves are about half of its step."""
_MOST_ROUGHNESS = 0.35
"""Rounding has this where the moves are twice its step."""
_LEAST_JUMP_COSINE = 0.6
_LEAST_AT_REST = 0.38
"""If half the features move, half of the values rest, or a quarter if each follows two."""

_NEXT = (
    "If the stage is in JAX or PyTorch, let evaluate adapt, or pass search_model=jrb.repair(model, "
    "x, threat=threat). If not, write a copy of it there, with its real rounding, and use "
    "jrb.bpda(stage, copy). For JPEG that copy is jrb.differentiable_jpeg."
)


class Fit(NamedTuple):
    """How a surrogate's changes compare with the real ones.

    Attributes:
        cosine: Between the two. NaN if the real stage did not change.
        roughness: The size of the real second differences, over that of the first.
        jump_cosine: Between the two second differences.
        is_elementwise: Whether each value follows one feature, under Linf. The furthest move is
            then the best one, wherever the jumps lie.
    """

    cosine: Any
    roughness: Any
    jump_cosine: Any
    is_elementwise: Any

    @property
    def misses_jumps(self) -> bool:
        """Whether there are jumps that matter, and that the surrogate does not show."""
        matter = self.roughness > _MOST_ROUGHNESS and not self.is_elementwise
        return bool(matter and self.jump_cosine < _LEAST_JUMP_COSINE)

    @property
    def is_poor(self) -> bool:
        """Whether a better surrogate could be expected to find more."""
        return bool(self.cosine < _LEAST_COSINE) or self.misses_jumps


class Fits(eqx.Module):
    """The fit of each surrogate, and what each is called."""

    names: tuple[str, ...] = eqx.field(static=True)
    fits: list[Fit]


class _Task(NamedTuple):
    """It compares values within a model, which no kernel gives, so its program holds the model."""

    model: Model
    search_model: Model | None
    threat: Threat
    goal: Rule
    key: PRNGKeyArray


class Surrogates(SanityCheck):
    """Compares each surrogate behind the search's gradient with what it stands in for."""

    tests_search = True

    def measure(self, problem: Problem, state: State, key: PRNGKeyArray) -> tuple[State, Any]:
        """A model that is searched with its own gradient costs nothing, and has no evidence."""
        guide = problem.traced(problem.guide)
        if not problem.survey(guide).bpda_stages and problem.search_model is None:
            return state, None
        announce("checking the surrogates")
        model = guide if problem.search_model is None else problem.model
        task = _Task(model, problem.search_model, problem.threat, problem.goal, key)
        batch = problem.rows, draw_sample(problem, state).place
        found, passes = problem.placement.launch_large(
            _measure, task, batch, hot=not problem.survey(guide).is_small
        )
        return state.charged(passes), found

    def verdicts(self, evidence: Any) -> list[Check]:
        """Go by the worst surrogate, on the device that holds the first row of the sample."""
        if evidence is None:
            return []
        by_shard, places = evidence
        found = take_rows(by_shard, places.argmin())
        pairs = zip(found.names, found.fits, strict=True)
        seen = [(name, fit) for name, fit in pairs if not np.isnan(fit.cosine)]
        if not seen:
            return []
        name, fit = min(seen, key=lambda pair: (not pair[1].is_poor, pair[1].cosine))
        figures = {field: value.item() for field, value in fit._asdict().items()}
        figures |= {"worst": name, "surrogates": len(seen)}
        finding = (
            f"Over random steps across the threat, the changes predicted by {name} have a cosine "
            f"of {fit.cosine:.2f} with the real ones, where {_LEAST_COSINE} is needed."
        )
        if not fit.is_poor:
            return [Check("surrogate", Verdict.PASS, finding, evidence=figures)]
        if fit.cosine >= _LEAST_COSINE:
            finding = (
                "Over random steps across the threat, the real outputs jump by "
                f"{fit.roughness:.0%} of their change, and {name} does not show where."
            )
        finding += " An attack with a better surrogate may flip more rows."
        return [Check("surrogate", Verdict.FAIL, finding, _NEXT, figures)]


def _measure(
    placement: Placement, task: _Task, batch: tuple[Rows, Array]
) -> tuple[tuple[Fits, Array], Array]:
    every, place = batch
    rows = take_rows(every, jnp.argsort(place)[:_ROWS])
    task = task._replace(
        model=task.model.given(rows.context),
        search_model=task.search_model and task.search_model.given(rows.context),
    )
    compare = partial(_compare, task, rows)
    fits, passes = plain_layout(compare)() if placement.on_cpu else compare()
    found = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], (fits, place.min()))
    return found, share_out(len(rows.x) * jnp.array(passes), place == place.min())


def _compare(task: _Task, rows: Rows) -> tuple[Fits, tuple[int, int]]:
    """The fits, and the forward and backward passes that they take for each row."""
    averaged = task.search_model or task.model
    guide = unaveraged(averaged)  # The noise of the nearby points would hide a stage's jumps.
    points = _points(task, rows)
    program = read_model(guide, rows.x, task.key)
    found = responses.of_stages(program, points)
    forwards = len(points) if found else 0
    backwards = 0
    if responses.has_unread_backward(averaged, program):
        found.append(responses.of_backward(guide, points, task.key))
        backwards = len(points) * responses.GRADIENTS
        forwards += len(points) + backwards
    fits = [_fit(response, isinstance(task.threat, Linf)) for response in found]
    names = [response.name for response in found]
    if task.search_model is not None:
        name, fit, passes = _fit_of_search_model(task, guide, points)
        names.append(name)
        fits.append(fit)
        forwards += passes
    return Fits(tuple(names), fits), (forwards, backwards)


def _fit_of_search_model(task: _Task, guide: Model, points: Array) -> tuple[str, Fit, int]:
    """A guide that has the model's own decisions fits, whatever the model's scores say."""
    classifies = task.goal.classifies
    response = responses.of_search_model(task.model, guide, points, task.key, classifies=classifies)
    fit = _fit(response, is_linf=False)
    if not classifies:
        return response.name, fit, 2 * len(points)
    same = responses.has_same_decisions(task.model, guide, points[0], task.key)
    # Scores that do not move, such as votes, are no sign of a fit.
    fit = fit._replace(
        cosine=jnp.where(same, 1, jnp.nan_to_num(fit.cosine)),
        jump_cosine=jnp.where(same, 1, fit.jump_cosine),
    )
    return response.name, fit, 2 * len(points) + responses.BISECTIONS + 4


def _points(task: _Task, rows: Rows) -> Array:
    """The clean rows, the steps' ends, their middles, and the first step on half the features."""

    def step(number: Array) -> Array:
        keys = row_keys(task.key, rows.ids, number)
        return task.threat.map(type(task.threat).random_step, rows.limits, rows.x, keys)

    ends = lax.map(step, jnp.arange(_STEPS))
    half = jnp.where(jax.random.bernoulli(task.key, shape=rows.x.shape), ends[0], rows.x)
    return jnp.concatenate([rows.x[None], ends, (rows.x + ends) / 2, half[None]])


def _fit(response: Response, is_linf: bool) -> Fit:
    both = jnp.stack([response.real, response.predicted]).astype(jnp.float32)
    both = both.reshape(2, len(response.real), -1)
    changes = jnp.nan_to_num(both[:, 1:] - both[:, :1], posinf=0, neginf=0)
    largest = jnp.max(jnp.abs(changes), axis=(1, 2), keepdims=True)
    changes /= jnp.where(largest > 0, largest, 1)
    first = changes[:, :_STEPS]
    second = first - 2 * changes[:, _STEPS:-1]
    size = jnp.linalg.norm(first[0])
    return Fit(
        cosine=jnp.where(size > 0, _cosine(*first), jnp.nan),
        roughness=jnp.linalg.norm(second[0]) / jnp.where(size > 0, size, 1),
        jump_cosine=_cosine(*second),
        is_elementwise=is_linf & _is_elementwise(changes[:, 0], changes[:, -1]),
    )


def _is_elementwise(whole: Array, half: Array) -> Array:
    """From the real and predicted changes under one step, and under half of its features."""
    moves = whole[1] != 0
    rests = moves & (half[1] == 0)
    leaks = rests & (half[0] != 0)
    return (rests.sum() >= _LEAST_AT_REST * moves.sum()) & ~leaks.any()


def _cosine(a: Array, b: Array) -> Array:
    lengths = jnp.linalg.norm(a) * jnp.linalg.norm(b)
    return jnp.sum(a * b) / jnp.where(lengths > 0, lengths, 1)
