"""Checks of the model: its clean outputs, its gradient, and the fast form of that gradient."""

from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.arrays import take_rows, widen
from jaxrobust.attacks import FGSM, PGD
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.checks.gradient import gradient_verdict, measure_gradient
from jaxrobust.checks.sample import draw_sample
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.core.problem import Problem, Rows, Task, row_keys
from jaxrobust.core.scorer import Tile, make_scorer
from jaxrobust.core.state import State
from jaxrobust.objectives.losses import Loss
from jaxrobust.runtime.loops import share_out
from jaxrobust.runtime.tiles import Backend
from jaxrobust.transforms.fast import plain_layout
from jaxrobust.transforms.precision import uses_half_precision

_FAST_ROWS = 8
_FAST_TOLERANCE = 1e-3


def check_model(outputs: np.ndarray, x: np.ndarray, fault: str = "") -> Check:
    """Fail a model with a known fault, or whose clean outputs are not numbers, or never change."""
    n = len(outputs)
    broken = np.flatnonzero(~(outputs < np.inf).reshape(n, -1).all(1))
    if broken.size:
        return Check(
            "model",
            Verdict.FAIL,
            f"The outputs are NaN or infinite on {broken.size} of {n} clean inputs, first on "
            f"row {broken[0]}. They count as errors.",
            "Check the weights, the scale of the inputs, and any log or division in the model.",
            {"non_finite_rows": broken[:20].tolist()},
        )
    if fault:
        finding, _, next_step = fault.partition(". ")
        return Check("model", Verdict.FAIL, f"{finding}.", next_step)
    if (outputs == outputs[0]).all() and any((row != x[0]).any() for row in x):
        return Check(
            "model",
            Verdict.FAIL,
            f"The model gives the same outputs for all {n} inputs.",
            "Check that the weights were loaded, and that the inputs have the training scale.",
        )
    finding = "The clean outputs are finite, and do not depend on the rest of the batch."
    return Check("model", Verdict.PASS, finding)


class Gradient(SanityCheck):
    """Compares the gradient that guides the search with differences, for each of some losses."""

    losses: tuple[Loss, ...] = eqx.field(static=True)

    def measure(self, problem: Problem, state: State, key: PRNGKeyArray) -> tuple[State, Any]:
        """Each device measures rows of its own, so that none has to move."""
        problem.driver.announce("checking the gradient")
        rows, evidence = (state.clean.valid, draw_sample(problem, state).place), []
        for loss in self.losses:
            task = problem.task(model=problem.guide, search_model=None, loss=loss, key=key)
            found, passes = problem.launch(_gradient, task, rows=rows, few=True)
            state = problem.driver.compute(State.charged, state, passes)
            evidence.append(found)
        return state, evidence

    def verdicts(self, evidence: Any) -> list[Check]:
        """Go by the device that holds the first row of the sample."""
        checks: list[Check] = []
        for by_shard, places in evidence:
            check = gradient_verdict(take_rows(by_shard, places.argmin()))
            checks.append(replace(check, name=f"gradient ({by_shard.loss})") if checks else check)
        return checks


def _gradient(backend: Backend, shared: tuple[Task], batch: tuple[Rows, Array, Array]) -> Any:
    (task,), (rows, valid, place) = shared, batch
    bounds = task.threat.lower, task.threat.upper
    subject = task.model, task.goal, task.loss, rows.x, rows.aim
    options: dict[str, Any] = {"key": task.key, "bounds": bounds, "usable": valid}
    measure = partial(measure_gradient, *subject, context=rows.context, widen_half=True, **options)
    found = plain_layout(measure)() if backend.on_cpu else measure()
    found = eqx.tree_at(lambda found: found.inputs.rows, found, rows.ids[found.inputs.rows])
    passes = share_out(jnp.stack([found.forwards, found.backwards]), place == place.min())
    return take_rows((found, place.min()), None), passes


class FastGradient(SanityCheck):
    """Compares the rewritten gradient that a CPU's search uses with `jax.grad`, on a few rows."""

    def measure(self, problem: Problem, state: State, key: PRNGKeyArray) -> tuple[State, Any]:
        """The errors are NaN where nothing is rewritten."""
        task = problem.task(model=problem.guide, search_model=None)
        errors, passes = problem.launch(_fast_errors, task, few=True)
        half = uses_half_precision(
            task.model.given(problem.rows.first_context), problem.rows.x, key
        )
        return problem.driver.compute(State.charged, state, passes), (errors, half)

    def verdicts(self, evidence: Any) -> list[Check]:
        """A row on a ReLU kink or a pooling tie may round to its other side, so take the median."""
        errors, half_precision = evidence
        if np.isnan(errors).all():
            return [skipped("fast_gradient", "The gradient was not rewritten for speed.")]
        error = float(np.nanmedian(errors))
        finding = (
            f"The gradient as rewritten for speed on a CPU differs from jax.grad by {error:.1e} of "
            f"its largest entry, where {_FAST_TOLERANCE:g} is allowed."
        )
        if error <= _FAST_TOLERANCE:
            return [Check("fast_gradient", Verdict.PASS, finding, evidence={"error": error})]
        if half_precision:
            why = (
                "In half precision, rounding hides whether the rewritten gradient equals jax.grad."
            )
            return [skipped("fast_gradient", why)]
        fix = "Pass fast_gradient=False, and report this as a bug."
        return [Check("fast_gradient", Verdict.FAIL, finding, fix, {"error": error})]


def _fast_errors(backend: Backend, shared: tuple[Task], batch: tuple[Rows]) -> tuple[Array, Array]:
    (task,), (every,) = shared, batch
    rows = take_rows(every, slice(_FAST_ROWS))
    n, first = len(rows.x), jnp.arange(len(every.x)) < _FAST_ROWS
    if not (backend.on_cpu and backend.fast_gradient) or task.model.on_host:
        return jnp.full(n, jnp.nan, jnp.float32), share_out(jnp.zeros(2), first)
    # Real inputs are full of exact ties, which two orders of summation may break differently.
    keys, zeros = row_keys(task.key, rows.ids), jnp.zeros_like(rows.ids)
    starts = task.threat.map(PGD().init, rows.limits, widen(rows.x), keys)
    tile = Tile(starts.x.astype(rows.x.dtype), rows, zeros, zeros, keys)
    scorers = (
        make_scorer(backend._replace(fast_gradient=f), task, FGSM(), tile) for f in (True, False)
    )
    fast, plain = (scorer(tile).gradient.reshape(n, -1) for scorer in scorers)
    largest = jnp.abs(plain).max(1)
    errors = jnp.abs(fast - plain).max(1) / jnp.where(largest > 0, largest, 1)
    return errors.astype(jnp.float32), share_out(jnp.full(2, 2 * n), first)
