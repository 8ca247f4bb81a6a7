"""Opening a session with its folder and its display, and closing it with a report."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from jaxrobust.checks.check import Check
from jaxrobust.core.problem import Problem
from jaxrobust.core.result import AttackResult
from jaxrobust.core.screening import SOFTMAX_MESSAGE, refuse_faults
from jaxrobust.core.search import finish
from jaxrobust.core.state import State
from jaxrobust.errors import InputError
from jaxrobust.host import provenance
from jaxrobust.host.confirmation import confirm, with_margin
from jaxrobust.host.folder import shared_folder
from jaxrobust.host.forecast import figure_so_far
from jaxrobust.host.progress import Display, Standing, open_display
from jaxrobust.host.reference import reference_of
from jaxrobust.host.reporting import report_fields
from jaxrobust.host.session import Session, on_host
from jaxrobust.host.witness import Witness
from jaxrobust.reports.parts import Provenance
from jaxrobust.reports.report import Report
from jaxrobust.runtime.monitor import Monitor, announce
from jaxrobust.stages.stage import Stage
from jaxrobust.storage.copies import private

R = TypeVar("R", bound=Report)


class ReportingSession(Session):
    """A session that `open_session` has made, and that ends in a report.

    Attributes:
        provenance: What the report will say of the run.
    """

    provenance: Provenance

    def screen(self) -> None:
        """Refuse labels and models that would make every verdict meaningless."""
        goal = self.problem.goal
        goal.check_labels(self.problem.rows.aim, goal.logits(self.state.clean.outputs).shape[-1])
        if self.visit(self.blocks.indices[0], refuse_faults):
            raise InputError(SOFTMAX_MESSAGE)

    def widen_margin(self, margin: float) -> None:
        """From now on, search a row until its success leads by at least `margin`."""
        for index in self.blocks.indices if margin else ():
            self.visit(index, lambda problem, state: (with_margin(state, margin), None))

    def report(
        self,
        kind: type[R],
        checks: Iterable[Check],
        budget: str,
        rule: str = "",
        retry: Sequence[Stage] = (),
        **fields: Any,
    ) -> R:
        """Verify the best points once more, and write the report. It is not saved.

        Args:
            kind: The report's class.
            checks: Its checks.
            budget: The search's effort, in words.
            rule: What a success is, in words, if the goal does not say.
            retry: The stages that search a row again if the model as given puts it in doubt.
            **fields: Those that only `kind` has.
        """
        announce("verifying the examples")
        problem = self.problem
        examples = self.on_every_row("verification", _finish_without_points)
        examples = replace(examples, x_adv=self.blocks.state(points=True).points)
        confirmed = confirm(problem, reference_of(problem.model), examples, retry)
        self.charge(confirmed.cost)
        shared = report_fields(
            problem, confirmed.examples, confirmed.noted(checks), self.records, budget, rule
        )
        seconds = self.monitor.elapsed
        return kind(**shared, **fields, cost=self.cost, provenance=self.provenance, seconds=seconds)


def _finish_without_points(problem: Problem, state: State) -> tuple[State, AttackResult]:
    state, examples = finish(problem, state)
    return state, replace(examples, x_adv=None)  # type: ignore[arg-type]


@contextlib.contextmanager
def open_session(
    problem: Problem,
    settings: Mapping[str, Any],
    folder: str | Path | None = None,
    progress: bool | Display | None = False,
    monitor: Monitor | None = None,
    weaker: Iterable[Mapping[str, Any]] = (),
) -> Iterator[ReportingSession]:
    """Begin a run, or go on with the one in the folder.

    Args:
        problem: What is attacked.
        settings: All else that decides the run.
        folder: Where it is kept.
        progress: Whether to show it, or where.
        monitor: Holds its time limit. The clean pass is always made.
        weaker: The settings of other runs whose folder this one may take over.
    """
    problem = on_host(problem)
    placement = problem.placement
    digests = provenance.of_problem(problem, settings)
    follows = (provenance.of_problem(problem, other) for other in weaker)
    with (
        (monitor or Monitor()).installed() as monitor,
        shared_folder(folder, digests, placement, follows) as kept,
        open_display(progress) as display,
    ):
        if kept.path is not None:  # Every report on the way shares this one copy.
            problem = replace(problem, rows=private(problem.rows, kept.path))
        monitor.on_tick = lambda: display.update(Standing("scoring the clean rows"))
        with monitor.without_deadline():
            session = ReportingSession(problem, kept)
            devices = list(placement.mesh.devices.flat)
            session.provenance = provenance.record(digests, problem.key, problem.draws, devices)
            session.screen()
            witness = Witness(session)
            witness.confirm()
        session.after_attack.append(witness.update)

        def tick() -> None:
            session.steps.save_position_if_due()
            if display.is_due:
                display.update(session.forecast.standing(session.problem, session.state))

        monitor.on_tick = tick
        if placement.spans_hosts:  # Fetching takes every host, and they would not be due at once.
            monitor.on_tick = lambda: display.update(Standing(monitor.stage))
            session.after_attack.append(session.steps.save_position)
        yield session
        outcome = "out of time" if monitor.ran_out else "finished"
        display.end_part(outcome, figure_so_far(session.problem, session.state))
