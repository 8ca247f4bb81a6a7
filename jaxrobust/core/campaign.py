"""Many attacks on one data set, from the host: the worst case of each row, and what it cost."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.attacks.base import Attack
from jaxrobust.core.dispatch import Dispatcher
from jaxrobust.core.judge import Judgement
from jaxrobust.core.pool import Best, Found
from jaxrobust.core.records import Attempt, Cost
from jaxrobust.core.result import AttackResult
from jaxrobust.core.run import assemble
from jaxrobust.core.screening import SOFTMAX_MESSAGE, differs, looks_like_probabilities, screen
from jaxrobust.core.standings import Standings
from jaxrobust.core.task import VERDICT_STREAM, Rows, Task, sample_order
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import Rule
from jaxrobust.objectives.losses import loss_name
from jaxrobust.storage.journal import Journal
from jaxrobust.storage.tensors import Arrays, digest
from jaxrobust.threats.base import Threat

Progress = Callable[[str, int, int], None]
"""Told a stage's name, how many of its jobs are done, and how many it has."""

_ALWAYS = 0.98
"""A row of a stochastic model is attacked until it fails on this share of the draws."""


class Stage(NamedTuple):
    """One attack on some rows, with one job for each entry of `rows`.

    Attributes:
        name: Stages that share it share an `Attempt`.
        attack: What each job runs.
        rows: Row indices, which may repeat.
        targets: A class for each job to steer towards, or -1. Any flip still counts.
        variants: Tells apart the draws of jobs on the same row.
        threat: Another threat to search and judge in. A wider one's points are not kept.
        model: What a gradient attack runs on, in place of the campaign's `stand_in`.
        goal: Another goal to search for. Points are still judged by the campaign's.
        retire: Whether a job ends at its first success.
        warm: Whether to start from each row's worst point so far.
        seed: What the draws come from, in place of the name.
    """

    name: str
    attack: Attack
    rows: np.ndarray
    targets: np.ndarray | None = None
    variants: np.ndarray | int = 0
    threat: Threat | None = None
    model: Model | None = None
    goal: Rule | None = None
    retire: bool = True
    warm: bool = False
    seed: str = ""


class Campaign:
    """Runs stages, judges their points on the model as given, and keeps each row's worst.

    Attributes:
        clean: The verdict on the clean inputs.
        stand_in: What gradient attacks run on, such as a repaired model, or `None` for the model.
        observers: Each is told the rows and verdicts of every batch that is within the threat.
        attempts: Every attack tried, in order.
    """

    def __init__(
        self,
        task: Task,
        rows: Rows,
        dispatch: Dispatcher,
        *,
        draws: int = 1,
        nearest: bool = False,
        journal: Journal | None = None,
        progress: Progress = lambda stage, done, total: None,
    ) -> None:
        self.task, self.dispatch, self.draws, self.progress = task, dispatch, draws, progress
        self.journal = journal or Journal()
        self.rows: Any = jax.device_get(rows)
        self.stand_in: Model | None = None
        self.observers: list[Callable[[np.ndarray, Any], None]] = []
        self.attempts: list[Attempt] = []
        self.clean: Any = jax.tree.map(np.array, self._score_clean())
        self.rows = self.rows._replace(lead=self.clean.lead)
        self.standings = Standings(self.rows.x, self.clean, task.model.stochastic, nearest)
        n = len(self.rows.x)
        self._hit, self._tally = np.zeros(n, bool), np.zeros((n, 3), np.int32)
        self._by_gradients, self._limit = np.full(n, np.nan), np.inf
        self._ranker: Model | None = None
        self._seen: dict[str, tuple[set[int], set[int]]] = {}

    @property
    def cost(self) -> Cost:
        """All passes so far."""
        return self.dispatch.cost

    def charge(self, cost: Cost) -> None:
        """Count passes that were made elsewhere."""
        self.dispatch.cost += cost

    @property
    def guide(self) -> Model:
        """The model whose gradients the search follows."""
        return self.stand_in or self.task.search_model or self.task.model

    @property
    def worst(self) -> Any:
        """The verdict on each row's worst point so far."""
        return self.standings.worst

    @property
    def flipped(self) -> np.ndarray:
        """Whether each row was right when clean, and has been flipped."""
        return self.clean.correct & self.worst.met & (self.worst.distance <= self._limit)

    @property
    def flipped_by_gradients(self) -> np.ndarray:
        """Whether a white-box attack flipped each row."""
        return self._by_gradients <= self._limit

    @property
    def survivors(self) -> np.ndarray:
        """The indices of the rows that an attack can still make worse."""
        if self.task.model.stochastic:
            return np.flatnonzero(self.clean.valid & (self.worst.failure < _ALWAYS))
        return np.flatnonzero(self.clean.correct & ~self.flipped)

    def sample(self) -> np.ndarray:
        """The correct rows, in a seeded order."""
        order = sample_order(self.task.key, self.rows.ids)
        return order[self.clean.correct[order]]

    @contextlib.contextmanager
    def within(self, radius: float) -> Iterator[None]:
        """For a while, search and count only within a smaller radius."""
        task, self._limit = self.task, radius * (1 + 1e-5)
        self.task = replace(task, threat=task.threat.with_eps(np.minimum(task.threat.eps, radius)))
        yield
        self.task, self._limit = task, np.inf

    def change_goal(self, goal: Rule) -> None:
        """Go on with a goal that has another loss, and the same successes."""
        self.task = replace(self.task, goal=goal)
        self.rank_by(self._ranker)

    def rank_by(self, model: Model | None) -> None:
        """Take outputs and losses from `model`, as the real ones say too little. Not verdicts."""
        self._ranker = model
        for kept, points in ((self.clean, self.rows.x), (self.worst, self.standings.points)):
            scored = self.judge(
                self.rows, points, replace(self.task, model=model or self.task.model)
            )
            kept.outputs[:], kept.loss[:] = scored.outputs, scored.loss

    def judge(self, rows: Rows, points: Any, task: Task) -> Any:
        """Score points, and count the passes."""

        def score() -> Arrays:
            return self.dispatch.judge(task, rows, points, self.draws)._asdict()

        return Judgement(**self._remembered(f"judge {digest((rows.ids, rows.stream))}", score))

    def attack(self, name: str, attack: Attack, rows: np.ndarray, **options: Any) -> Any:
        """Run a `Stage` with these fields, and give the verdict on each job's best point."""
        return self._run(Stage(name, attack, rows, **options))

    def attack_together(self, stages: Sequence[Stage], width: int = 1) -> list[Any]:
        """Run stages that differ only in their numbers, on the same rows, vmapped `width` wide."""
        first = stages[0]
        if width == 1 or not len(first.rows):
            return [self._run(stage) for stage in stages]

        @functools.cache
        def together() -> tuple[list[Best], Cost]:
            padded, before = [*stages, *[first] * (width - len(stages))], self.cost
            attacks, threats = (
                [s.attack for s in padded],
                [s.threat or self.task.threat for s in padded],
            )
            task, jobs = self._search_task(first), self._jobs(first, slice(None))
            found = self.dispatch.search_together(task, attacks, threats, jobs)
            spent, self.dispatch.cost = self.cost - before, before
            return found, spent

        def share(number: int, part: slice) -> Best:
            found, spent = together()
            if not part.start:
                self.charge(Cost(*((passes + number) // len(stages) for passes in astuple(spent))))
            return take_rows(found[number], part)

        return [self._run(s, functools.partial(share, number)) for number, s in enumerate(stages)]

    def finish(self) -> AttackResult:
        """Verify every row's worst point once more, on draws that played no part in choosing it."""
        points, stochastic = self.standings.points, self.task.model.stochastic
        final = self.judge(self.rows._replace(stream=self.rows.stream + 1), points, self.task)
        # A stochastic model's verdict may differ on fresh draws, with nothing amiss.
        hit = (self._hit | self.worst.met) & (not stochastic)
        best: Any = Best(points, self.worst.loss, hit, self.rows.stream, self._tally)
        found: Any = Found(best, None, self._tally)
        return assemble(self.clean, found, final, stochastic)

    def _score_clean(self) -> Any:
        task, dispatch = self.task, self.dispatch
        clean: Any = dispatch.judge(task, self.rows, self.rows.x, self.draws)
        self.charge(Cost(screen(dispatch.launch, task, self.rows, clean, dispatch.chunk)))
        if looks_like_probabilities(task, clean.outputs):
            raise InputError(SOFTMAX_MESSAGE)
        # No fingerprint reaches weights behind a callback, but their outputs tell.
        stored = Judgement(**self._remembered("clean", clean._asdict))
        tolerance = 1e-3 if task.model.on_host else 0.05  # Half precision varies with the tile.
        if stored.outputs.shape != clean.outputs.shape or differs(
            stored.outputs, clean.outputs, tolerance
        ):
            raise InputError(
                "The folder holds another run. What changed: weights, since the clean outputs "
                "differ. Undo that to go on with it, or name a new folder."
            )
        return stored

    def _remembered(self, label: str, call: Callable[[], Arrays]) -> Any:
        def with_cost() -> Arrays:
            return call() | {"cost": np.array(astuple(self.cost - before))}

        before = self.cost
        arrays = dict(self.journal.remember(label, with_cost))
        self.dispatch.cost = before + Cost(*arrays.pop("cost").tolist())
        return arrays

    def _run(self, stage: Stage, found: Callable[[slice], Best] | None = None) -> Any:
        before, broken = self.cost, int(self.flipped.sum())
        label = f"{stage.name} {digest((stage.rows, stage.targets, stage.variants))}"
        parts, done = [take_rows(self.worst, slice(0))], 0
        while done < len(stage.rows):
            self.progress(stage.name, done, len(stage.rows))
            part = slice(done, done + self.dispatch.capacity)
            batch = self._remembered(
                f"{label} {done}", functools.partial(self._work, stage, part, found)
            )
            parts.append(Judgement(*(batch[name] for name in Judgement._fields)))
            rows = stage.rows[done : done + len(batch["loss"])]
            if self._counts(stage):
                self._keep(stage, rows, batch, parts[-1])
            done += len(rows)
        judged = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
        self._log(stage, judged.met, int(self.flipped.sum()) - broken, self.cost - before)
        return judged

    def _work(self, stage: Stage, part: slice, found: Callable[[slice], Best] | None) -> Arrays:
        """Search and judge one batch. Of its points, only the new records are handed on."""
        rows = stage.rows[part]
        if found is None:
            jobs = self._jobs(stage, part)
            best = self.dispatch.search(self._search_task(stage), stage.attack, jobs, stage.retire)
        else:
            best = found(part)
        task, clean = (
            replace(self.task, threat=stage.threat or self.task.threat),
            take_rows(self.rows, rows),
        )
        judged = self.dispatch.judge(task, clean, best.x, self.draws)
        if self._ranker is not None:
            ranked = self.dispatch.judge(
                replace(task, model=self._ranker), clean, best.x, self.draws
            )
            judged = judged._replace(outputs=ranked.outputs, loss=ranked.loss)
        winners = self.standings.winners(rows, judged)[: len(rows) * self._counts(stage)]
        kept = {"winners": winners, "points": best.x[winners], "hit": best.hit, "tally": best.tally}
        return judged._asdict() | kept

    def _search_task(self, stage: Stage) -> Task:
        attack, goal = stage.attack, stage.goal or self.task.goal
        loss = goal.choose_loss(attack.loss, attack.default_loss)
        task = replace(self.task, threat=stage.threat or self.task.threat, goal=goal, loss=loss)
        model = (stage.model or self.stand_in) if attack.uses_gradient else None
        if model is not None and self._ranker is not None and stage.retire:
            return replace(task, search_model=model, search_model_scores=True)
        return task if model is None else replace(task, model=model, search_model=None)

    def _jobs(self, stage: Stage, part: slice) -> Rows:
        """Targets and starts are always filled in, so that one program serves every stage."""
        rows, goal = stage.rows[part], self.task.goal
        streams = (
            zlib.crc32((stage.seed or stage.name).encode())
            + np.zeros(len(stage.rows), int)
            + stage.variants
        )
        jobs = take_rows(self.rows, rows)
        jobs = jobs._replace(
            stream=(streams[part] % VERDICT_STREAM).astype(np.int32),
            start=self.standings.points[rows] if stage.warm else np.full_like(jobs.x, np.nan),
        )
        if goal.steerable and self._search_task(stage).loss is self.task.loss:
            steer = np.full(len(rows), -1) if stage.targets is None else stage.targets[part]
            jobs = jobs._replace(aim=jobs.aim._replace(target=steer.astype(np.int32)))
        return jobs.with_rivals(stage.attack, goal.logits(self.clean.outputs[rows]))

    def _counts(self, stage: Stage) -> bool:
        return stage.threat is None or bool(np.all(stage.threat.eps <= self.task.threat.eps))

    def _keep(self, stage: Stage, rows: np.ndarray, batch: Arrays, judged: Any) -> None:
        winners = batch["winners"]
        self.standings.replace(rows[winners], batch["points"], take_rows(judged, winners))
        np.add.at(self._tally, rows, batch["tally"])
        if stage.model is None and stage.goal is None:
            np.logical_or.at(self._hit, rows, batch["hit"])
        if stage.attack.uses_gradient and stage.retire:
            np.fmin.at(self._by_gradients, rows[judged.met], judged.distance[judged.met])
        for observe in self.observers:
            observe(rows, judged)

    def _log(self, stage: Stage, met: np.ndarray, new_flips: int, cost: Cost) -> None:
        tried, flipped = self._seen.setdefault(stage.name, (set(), set()))
        tried.update(stage.rows.tolist())
        flipped.update(stage.rows[met & self.clean.correct[stage.rows]].tolist())
        settings = stage.attack.settings() | {"loss": loss_name(self._search_task(stage).loss)}
        attempt = Attempt(
            stage.name, stage.attack.name, settings, len(tried), len(flipped), new_flips, cost
        )
        for i, old in enumerate(self.attempts):
            if old.name == stage.name:
                totals: dict[str, Any] = {
                    "new_flips": old.new_flips + new_flips,
                    "cost": old.cost + cost,
                }
                self.attempts[i] = replace(attempt, **totals)
                return
        self.attempts.append(attempt)
