"""A grid of an attack's settings, and the record of which rows each has been run on."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrobust.arrays import setting
from jaxrobust.attacks.base import Attack, require_attack
from jaxrobust.attacks.grid import combinations
from jaxrobust.checks.check import skipped
from jaxrobust.core.judge import Judgement
from jaxrobust.core.problem import Problem, Purpose
from jaxrobust.core.records import Record, effort_between
from jaxrobust.core.search import add_findings, search_together
from jaxrobust.core.state import Effort, State
from jaxrobust.errors import InputError
from jaxrobust.host.opening import ReportingSession
from jaxrobust.protocol.preflight import refuse_misfits
from jaxrobust.reports.sweep import SweepReport
from jaxrobust.runtime.monitor import announce
from jaxrobust.stages.stage import RunAttack
from jaxrobust.threats.base import Threat


class Grid:
    """Every combination of some fields' values. All draw the same starts, so they compare fairly.

    Attributes:
        settings: Each combination, in plain values.
        attacks: The attack of each.
        threats: The threat of each.
    """

    def __init__(self, attack: Any, grid: Any, threat: Threat) -> None:
        require_attack(attack)
        if not isinstance(grid, Mapping) or not grid:
            raise InputError(
                f'grid must map fields to values, as in {{"steps": [10, 40]}}: got {grid!r}.'
            )
        self.settings: list[dict[str, Any]] = []
        self.attacks: list[Attack] = []
        self.threats: list[Threat] = []
        for chosen in combinations(grid):
            eps = None if "eps" not in chosen else setting(chosen["eps"], "eps")
            changed = attack.replace(**{n: v for n, v in chosen.items() if n != "eps"})
            plain = changed.settings() | {"eps": eps if eps is None else float(f"{eps:.6g}")}
            self.settings.append({name: plain.get(name) for name in grid})
            self.attacks.append(changed)
            self.threats.append(threat if eps is None else threat.with_eps(eps))


class Trials:
    """Runs a grid's settings in a session.

    Attributes:
        tried: Which rows each setting has been run on, of shape (settings, rows).
        flipped: Which it flipped.
        loss: The loss that it reached.
        harm: With a metric, its value there, signed so that higher is worse.
    """

    def __init__(self, grid: Grid, session: ReportingSession) -> None:
        self.grid, self.session = grid, session
        self.names = [f"setting {number}" for number in range(1, len(grid.attacks) + 1)]
        stages = list(map(RunAttack, self.names, grid.attacks))
        refuse_misfits(session.problem, stages)
        shape = len(stages), len(session.problem.rows.x)
        self.tried, self.flipped = np.zeros((2, *shape), bool)
        self.loss, self.harm = np.full(shape, -np.inf), np.full(shape, np.nan)

    def run(self, numbers: Sequence[int], rows: np.ndarray, chunk: int = 1) -> None:
        """Run some settings on the same rows, with up to `chunk` of them vmapped together."""
        session = self.session
        programs: dict[Any, list[int]] = {}
        for number in numbers:
            programs.setdefault(jax.tree.structure(self.grid.attacks[number]), []).append(number)
        for alike in programs.values():
            width = -(-len(alike) // -(-len(alike) // chunk))
            for group in (alike[start : start + width] for start in range(0, len(alike), width)):
                step = functools.partial(self._attack_together, group, width)
                like = [(session.state.best, session.state.effort)] * len(group)
                results = session.on_every_row(
                    f"settings {group}", step, session.flags(rows), like=like
                )
                for number, (judged, effort) in zip(group, results, strict=True):
                    self._note(number, rows, judged, effort)

    def _attack_together(
        self, group: list[int], width: int, problem: Problem, state: State, rows: Any
    ) -> tuple[State, list[Any]]:
        key = problem.key_for(Purpose.TRIALS)
        results: list[tuple[Judgement, Effort]] = []
        announce(self.names[group[0]])
        # A short group is filled up, so that it shares the others' program.
        settings = [(self.grid.attacks[n], self.grid.threats[n]) for n in np.resize(group, width)]
        for found in search_together(problem, state, settings, key, rows)[: len(group)]:
            before = state
            state = add_findings(problem, before, found, settings[len(results)][0])
            results.append((found.judged, effort_between(problem, before, state)))
        return state, results

    def _note(self, number: int, rows: np.ndarray, judged: Any, effort: Effort) -> None:
        self.tried[number, rows], self.flipped[number, rows] = True, judged.met[rows]
        self.loss[number, rows] = np.nan_to_num(judged.loss[rows], nan=-np.inf, neginf=-np.inf)
        if judged.harm is not None:
            self.harm[number, rows] = judged.harm[rows]
        problem, attack = self.session.problem, self.grid.attacks[number]
        self.session.note([Record.of(problem, self.names[number], attack, effort)])

    def report(self, best: int, budget: str) -> SweepReport:
        """The worst case of each row, and all that was tried."""
        unchecked = skipped(
            "all",
            "A sweep runs no checks.",
            required=True,
            next_step="Give its best attack to evaluate.",
        )
        fields: dict[str, Any] = {
            "settings": tuple(self.grid.settings),
            "tried": self.tried,
            "flipped": self.flipped,
        }
        if (goal := self.session.problem.goal).has_metric:
            fields["metrics"] = self.harm if goal.higher_is_worse else -self.harm
        self.session.records.sort(key=lambda record: self.names.index(record.name))
        report = self.session.report(SweepReport, [unchecked], budget, best=int(best), **fields)
        return self.session.folder.close_run(report)
