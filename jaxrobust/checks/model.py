"""Checks of the model: its clean outputs, its gradient, and the fast form of that gradient."""

from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.arrays import take_rows, widen
from jaxrobust.attacks import PGD
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.checks.gradient.measurement import GradientEvidence, measure_gradient
from jaxrobust.checks.gradient.points import choose_points
from jaxrobust.checks.gradient.subject import Subject
from jaxrobust.checks.gradient.verdict import gradient_verdict
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.core.kernel import Query
from jaxrobust.core.problem import Problem
from jaxrobust.core.records import charged
from jaxrobust.core.rows import Rows, row_keys
from jaxrobust.core.state import State
from jaxrobust.objectives.losses import Loss
from jaxrobust.runtime.monitor import announce
from jaxrobust.threats.base import Threat
from jaxrobust.transforms.precision import in_float32

_TOO_ROUGH = "The loss is too rough for finite differences, so the attacks average its gradient."
_INPUTS = 4
_COORDINATES = 12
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


class _Gradients(NamedTuple):
    """The evidence on each loss, and whose gradient it is.

    Attributes:
        each: The evidence.
        is_average: Whether a repair averages the gradient over nearby points.
        of_search_model: Whether it is that of the user's search model.
    """

    each: list[GradientEvidence]
    is_average: bool
    of_search_model: bool


class Gradient(SanityCheck):
    """Compares the gradient that guides the search with differences, for each of some losses."""

    losses: tuple[Loss, ...] = eqx.field(static=True)

    tests_search = True

    def measure(
        self, problem: Problem, state: State, key: PRNGKeyArray
    ) -> tuple[State, _Gradients]:
        """A model that holds half-precision values is measured on a float32 copy."""
        announce("checking the gradient")
        model = problem.guide
        widened = problem.survey(model).half_precision and not model.on_host
        if widened:
            model = in_float32(model, problem.rows.x.dtype)
            problem = replace(problem, rows=problem.rows._replace(x=widen(problem.rows.x)))
        placement = problem.placement
        bounds = problem.threat.lower, problem.threat.upper
        each = []
        for loss in self.losses:
            subject = Subject.of(problem, model, loss, key)
            points = choose_points(
                placement, subject, problem.rows, state.clean.valid, bounds, _INPUTS
            )
            evidence = measure_gradient(placement, subject, points, _COORDINATES)
            state = charged(problem, state, evidence.passes)
            each.append(replace(evidence, widened=widened))
        is_average = problem.repaired is not None and problem.repaired.nearby_points > 0
        return state, _Gradients(each, is_average, problem.search_model is not None)

    def verdicts(self, evidence: _Gradients) -> list[Check]:
        """Each loss after the first has its name in that of its check."""
        checks: list[Check] = []
        for seen in evidence.each:
            check = gradient_verdict(seen)
            if evidence.is_average and check.verdict == Verdict.INCONCLUSIVE:
                check = replace(skipped("gradient", _TOO_ROUGH), evidence=check.evidence)
            if evidence.of_search_model:
                finding = f"{check.finding} The gradient was that of the search model."
                figures = {**check.evidence, "of_search_model": True}
                check = replace(check, finding=finding, evidence=figures)
            checks.append(replace(check, name=f"gradient ({seen.loss})") if checks else check)
        return checks


class FastGradient(SanityCheck):
    """Compares the rewritten gradient that a CPU's search uses with `jax.grad`, on a few rows."""

    tests_search = True

    def measure(
        self, problem: Problem, state: State, key: PRNGKeyArray
    ) -> tuple[State, tuple[Array, bool]]:
        """The errors are NaN where nothing is rewritten."""
        placement = problem.placement
        plain = problem.gradient(problem.guide, problem.loss)
        if placement.on_cpu is False or not placement.fast_gradient or plain.model.on_host:
            return state, (jnp.full(1, jnp.nan, jnp.float32), False)
        query = placement.compute_whole(_random_starts, problem.threat, problem.rows, problem.key)
        expected, passes = plain.on_few(placement, query)
        found, _ = replace(plain, fast=True).on_few(placement, query, hot=False)
        errors = placement.compute_whole(_relative_errors, found.gradient, expected.gradient)
        return charged(problem, state, 2 * passes), (errors, plain.survey.half_precision)

    def verdicts(self, evidence: tuple[np.ndarray, bool]) -> list[Check]:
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


def _random_starts(threat: Threat, every: Rows, key: PRNGKeyArray) -> Query:
    """Real inputs are full of exact ties, which two orders of summation may break differently."""
    rows = take_rows(every, slice(_FAST_ROWS))
    keys = row_keys(key, rows.ids)
    starts = threat.map(PGD().init, rows.limits, widen(rows.x), keys)
    return Query(starts.x.astype(rows.x.dtype), rows.context, keys, rows.aim)


def _relative_errors(found: Array, expected: Array) -> Array:
    both = jnp.nan_to_num(jnp.stack([found, expected]), posinf=0, neginf=0)
    found, expected = both.reshape(2, len(found), -1)
    size = jnp.abs(expected).max(1)
    return (jnp.abs(found - expected).max(1) / jnp.where(size > 0, size, 1)).astype(jnp.float32)
