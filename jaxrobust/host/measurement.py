"""The result of `measure`, and the report that is drawn from it on the host."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.arrays import is_traced, take_rows, where_rows
from jaxrobust.checks.check import Check
from jaxrobust.checks.model import check_model
from jaxrobust.checks.suite import Measured
from jaxrobust.core.problem import Problem
from jaxrobust.core.records import Cost, Record
from jaxrobust.core.result import AttackResult, Status
from jaxrobust.core.rows import Rows
from jaxrobust.core.screening import SOFTMAX_MESSAGE, Screening
from jaxrobust.core.state import Effort
from jaxrobust.errors import InputError
from jaxrobust.host import provenance
from jaxrobust.host.confirmation import Confirmation, confirm
from jaxrobust.host.reference import reference_of
from jaxrobust.host.reporting import budget_in_words, randomness_of, report_fields
from jaxrobust.host.source import Source, require_same_outputs
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.classification import Targeted
from jaxrobust.objectives.losses import log_odds
from jaxrobust.objectives.rule import Rule
from jaxrobust.protocol.protocol import conclude
from jaxrobust.reports.evaluation import EvaluationReport
from jaxrobust.reports.union import UnionReport, is_worse, merge, on_survivors
from jaxrobust.runtime import hosts
from jaxrobust.runtime.placement import Where, choose_placement
from jaxrobust.stages.presets import PRESETS
from jaxrobust.threats.base import Threat


class Measurement(eqx.Module):
    """All that an evaluation found, as a pytree of arrays. After `vmap`, index it for one.

    Attributes:
        examples: Each row's outcome and its best point. These are counts of one search, and only
            the report says whether they can be trusted.
    """

    examples: AttackResult
    rows: Rows
    outputs: Array
    screening: Screening
    frozen: tuple[Array, Array] | None
    records: list[Record]
    measured: list[Measured]
    effort: Effort
    exact: Array
    draws_and_noise: tuple[Array, Array]
    least_steps: Array
    threat: Threat
    goal: Rule
    key: PRNGKeyArray
    search: str = eqx.field(static=True)
    draws: int = eqx.field(static=True)
    source_of_gradients: str = eqx.field(static=True)
    source: Source = eqx.field(static=True)

    def __getitem__(self, index: Any) -> "Measurement":
        """One of those that `vmap` made."""
        return take_rows(self, index)

    def report(self, model: Model | None = None) -> EvaluationReport:
        """Draw the verdicts.

        Args:
            model: The model that was measured. With it the report has the fingerprint of its
                weights, and a JAX function scores every row again, as a module or a file always
                does.

        Raises:
            InputError: If the model is no longer the one that was measured.
        """
        self._require_one()
        devices = sorted(jnp.asarray(self.examples.status).devices(), key=lambda device: device.id)
        found = hosts.gather(self)._real_rows()
        rows = found.rows
        model = None if model is None else require_model(model, "model", rows.x, rows.first_context)
        budget = budget_in_words(self.search, found.least_steps)
        settings = {"protocol": "measure", "key": self.key, "search": budget}
        digests = provenance.fingerprint(
            model, found.threat, rows.x, rows.aim, settings, rows.context, rows.limits
        )
        confirmed = found._confirmed(model)
        checks = confirmed.noted(found._checks())
        return EvaluationReport(
            **report_fields(found, confirmed.examples, checks, found.records, budget),
            cost=Cost.of(found.effort) + confirmed.cost,
            provenance=provenance.record(digests, found.key, self.draws, devices),
            targeted=isinstance(self.goal, Targeted),
            obstacles=(),
            adaptations=(),
            randomness=found.frozen and randomness_of(*found.draws_and_noise, found.frozen),
            detection=None,
        )

    def _confirmed(self, model: Model | None) -> Confirmation:
        if model is None:
            self.source.require_unchanged(self.rows)
        reference = self.source.original if model is None else reference_of(model)
        if reference is None:
            return Confirmation(self.examples, Cost())
        model = model or reference
        bound = model.given(self.rows.first_context).current(self.rows.x)
        problem = Problem(
            model=model,
            threat=self.threat,
            goal=self.goal,
            key=self.key,
            search_model=None,
            loss=self.goal.choose_loss(None, log_odds),
            rows=self.rows,
            eot_samples=self.draws_and_noise[0],
            draws=self.draws,
            placement=choose_placement([bound], self.rows.x, Where(devices=1)),
        )
        cost = require_same_outputs(problem, reference, np.asarray(self.outputs))
        found = confirm(problem, reference, self.examples, PRESETS["standard"])
        return found._replace(cost=found.cost + cost)

    def _require_one(self) -> None:
        if is_traced(self):
            raise InputError("report() runs on the host. Return the measurement from jit first.")
        if self.key.ndim:
            raise InputError(
                f"These are {self.key.shape} measurements, from vmap. Take one, as in measured[0]."
            )

    def _real_rows(self) -> "Measurement":
        """Without the rows that an earlier threat of a union had settled."""
        if (real := np.asarray(self.rows.real)).all():
            return self
        names = "examples", "rows", "outputs", "frozen"
        return replace(self, **{name: take_rows(getattr(self, name), real) for name in names})

    def _checks(self) -> list[Check]:
        fault = self.screening.fault() or (SOFTMAX_MESSAGE if self.screening.softmax else "")
        if invalid := int(np.sum(self.examples.status == Status.INVALID_INPUT)):
            fault = f"{invalid} row(s) are not valid. {Status.INVALID_INPUT.message}"
        model = check_model(np.asarray(self.outputs), np.asarray(self.rows.x), fault)
        any_correct = bool(self.examples.eligible.any())
        return conclude(model, self.measured, any_correct=any_correct, exact=bool(self.exact))


class UnionMeasurement(eqx.Module):
    """What `measure` found under several threats, as a pytree of arrays.

    Attributes:
        examples: Each row's worst case over the threats.
        worst_threat: The index of the threat that it is from.
        parts: What was found under each threat, among the rows that it was given.
    """

    examples: AttackResult
    worst_threat: Array
    parts: tuple[Measurement, ...]

    @classmethod
    def of(cls, first: Measurement) -> "UnionMeasurement":
        """The union of one threat."""
        return cls(first.examples, jnp.zeros_like(first.examples.status), (first,))

    def add(self, part: Measurement) -> "UnionMeasurement":
        """With one more threat."""
        worse = part.rows.real & is_worse(part.examples, self.examples, part.goal.higher_is_worse)
        return UnionMeasurement(
            where_rows(worse, part.examples, self.examples),
            jnp.where(worse, len(self.parts), self.worst_threat),
            (*self.parts, part),
        )

    def __getitem__(self, index: Any) -> "UnionMeasurement":
        """One of those that `vmap` made."""
        return take_rows(self, index)

    def report(self, model: Model | None = None) -> UnionReport:
        """Draw the verdicts, as `Measurement.report` does."""
        self.parts[0]._require_one()
        given = hosts.gather(
            [(part.threat, part.rows.limits, part.rows.real) for part in self.parts]
        )
        reports: list[EvaluationReport | None] = []
        for part, (_, _, rows) in zip(self.parts, given, strict=True):
            report = part.report(model) if rows.any() else None
            reports.append(
                report if report is None or rows.all() else on_survivors(report, len(rows))
            )
        threats = [threat.with_rows(limits) for threat, limits, _ in given]
        return merge(reports, np.stack([rows for *_, rows in given]), threats)
