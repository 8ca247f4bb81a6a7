"""Many attacks on one data set, from the host: the worst case of each row, and what it cost."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.attacks.base import Attack, GradientAttack
from jaxrobust.attacks.query import QueryAttack
from jaxrobust.engine.devices import make_launcher
from jaxrobust.engine.judge import Judgement, judge
from jaxrobust.engine.pool import Best, Found, search
from jaxrobust.engine.result import AttackResult
from jaxrobust.engine.run import assemble
from jaxrobust.engine.screening import SOFTMAX_MESSAGE, looks_like_probabilities, screen
from jaxrobust.engine.task import VERDICT_STREAM, Rows, Task
from jaxrobust.errors import InputError
from jaxrobust.models.captured import Captured
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import Misclassify
from jaxrobust.objectives.losses import loss_name
from jaxrobust.threats.base import Threat

Progress = Callable[[str, int, int], None]
"""Told a stage's name, how many of its jobs are done, and how many it has."""

_SHARD_BYTES = 32 << 20
_TILES_PER_CALL = 32
_CPU_NARROWING, _ACCELERATOR_NARROWING = (12, 2), (1, 64)
"""A tile holds at most one in so many of a device's rows, and at least so many."""


@dataclass(frozen=True)
class Cost:
    """Rows that really went through a model, padding and idle slots included."""

    forwards: int = 0
    backwards: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.forwards + other.forwards, self.backwards + other.backwards)


@dataclass(frozen=True)
class Attempt:
    """One attack that was tried.

    Attributes:
        name: The stage that it belongs to.
        attack: The attack's name.
        settings: Its settings.
        rows: How many rows it was run on.
        flips: How many of them it flipped, verified.
        new_flips: How many of those count in the result, and no earlier attack had flipped.
        cost: Its passes, with verification.
    """

    name: str
    attack: str
    settings: dict[str, Any]
    rows: int
    flips: int
    new_flips: int
    cost: Cost


class Outcome(NamedTuple):
    """What each job of a stage found, as judged by the real model."""

    success: np.ndarray
    loss: np.ndarray
    outputs: np.ndarray


class Campaign:
    """Runs attacks on chosen rows, and keeps the worst verified point of each row.

    Jobs go to the devices in batches of one shape, so a kind of attack compiles once, and device
    memory does not grow with the data.

    Attributes:
        clean: The verdict on the clean inputs.
        worst: The verdict on each row's worst point so far.
        flipped_by_gradients: The rows that a white-box attack flipped.
        attempts: Every attack tried, in order.
        cost: All passes so far.
    """

    def __init__(
        self,
        task: Task,
        rows: Rows,
        *,
        draws: int,
        devices: Sequence[jax.Device] | int | None,
        tile: int | None,
        fast_gradient: bool,
        progress: Progress,
    ) -> None:
        self.launch = make_launcher(task, rows.x, devices, tile, fast_gradient)
        if self.launch.traced:
            raise InputError("This runs on the host. Under jit or vmap, use jrb.run.")
        n = len(rows.x)
        self._chunk, self.cost = self.launch.chunk(n), Cost()
        if tile is None:  # Late stages have few jobs, and would leave wide tiles mostly idle.
            parts, fewest = _CPU_NARROWING if self.launch.on_cpu else _ACCELERATOR_NARROWING
            self.launch = self.launch.narrowed(max(n // (parts * self.launch.shards), fewest))
        self.task, self.draws, self.progress = task, draws, progress
        self.rows: Any = jax.device_get(rows)
        self.attempts: list[Attempt] = []
        self._seen: dict[str, tuple[set[int], set[int]]] = {}

        self.clean: Any = self.judge(self.rows, self.rows.x)
        self.cost += Cost(screen(self.launch, task, self.rows, self.clean, self._chunk))
        if looks_like_probabilities(task, self.clean.outputs):
            raise InputError(SOFTMAX_MESSAGE)
        self.rows = self.rows._replace(lead=self.clean.lead)
        self.worst: Any = jax.tree.map(np.copy, self.clean._replace(failure=0 * self.clean.failure))
        self.flipped_by_gradients = np.zeros(n, bool)
        self._points = np.array(self.rows.x)
        self._hit, self._tally = np.zeros(n, bool), np.zeros((n, 3), np.int32)

    @property
    def survivors(self) -> np.ndarray:
        """The indices of the correct rows that nothing has flipped yet."""
        return np.flatnonzero(self.clean.correct & ~self.worst.met)

    def judge(self, rows: Rows, points: Any, task: Task | None = None) -> Judgement:
        """Score points on the model as given, and count the passes."""
        judged, passes = judge(
            self.launch, task or self.task, rows, points, self.draws, self._chunk
        )
        self.cost += Cost(passes)
        return judged

    def attack(
        self,
        name: str,
        attack: Attack,
        rows: np.ndarray,
        *,
        targets: np.ndarray | None = None,
        variants: np.ndarray | int = 0,
        threat: Threat | None = None,
        surrogate: Model | None = None,
        warm: bool = False,
    ) -> Outcome:
        """Run one job for each entry of `rows`, and keep what is within the campaign's threat.

        Args:
            name: The stage's name. It seeds the draws, and calls that share it share an `Attempt`.
            attack: What each job runs.
            rows: Row indices, which may repeat.
            targets: A class for each job to steer towards, or -1. Any flip still counts.
            variants: Tells apart the draws of jobs on the same row.
            threat: Another threat to search in. The outcome is then judged under that one.
            surrogate: A model to attack in place of the real one, for the whole budget.
            warm: Whether to start from each row's worst point so far.
        """
        before, broken = self.cost, int(self.worst.met.sum())
        loss = self.task.goal.choose_loss(attack.loss, attack.default_loss)
        judged_as = replace(self.task, threat=self.task.threat if threat is None else threat)
        task = replace(judged_as, loss=loss)
        if surrogate is not None:
            task = replace(task, model=surrogate, search_model=None)
        streams = (zlib.crc32(name.encode()) + np.zeros(len(rows), int) + variants) % VERDICT_STREAM

        outcomes, size = [], self._capacity()
        for start in range(0, len(rows), size):
            self.progress(name, start, len(rows))
            part = slice(start, start + size)
            clean = take_rows(self.rows, rows[part])
            jobs = clean._replace(stream=streams[part].astype(np.int32))
            # One program serves a preset's stages, with and without targets.
            if isinstance(task.goal, Misclassify) and loss is self.task.loss:
                steer = np.full(len(jobs.x), -1) if targets is None else targets[part]
                jobs = jobs._replace(aim=jobs.aim._replace(target=steer.astype(np.int32)))
            jobs = jobs.with_rivals(attack, self.clean.outputs[rows[part]])
            if warm or isinstance(attack, QueryAttack):  # And one serves warm and cold starts.
                points = self._points[rows[part]]
                jobs = jobs._replace(start=points if warm else np.full_like(points, np.nan))
            best = self._search(task, attack, jobs, retire=surrogate is None)
            judged: Any = self.judge(clean, best.x, judged_as)
            if threat is None:
                self._keep(rows[part], best, judged)
                if surrogate is None and isinstance(attack, GradientAttack):
                    self.flipped_by_gradients[rows[part][judged.met]] = True
            outcomes.append(Outcome(judged.met, judged.loss, judged.outputs))

        empty = Outcome(self.worst.met[:0], self.worst.loss[:0], self.worst.outputs[:0])
        outcome = jax.tree.map(lambda *parts: np.concatenate(parts), empty, *outcomes)
        spent = Cost(self.cost.forwards - before.forwards, self.cost.backwards - before.backwards)
        settings = attack.settings() | {"loss": loss_name(loss)}
        new = int(self.worst.met.sum()) - broken
        self._log(Attempt(name, attack.name, settings, 0, 0, new, spent), rows, outcome.success)
        return outcome

    def finish(self) -> AttackResult:
        """Verify every row's worst point once more, on draws that played no part in choosing it."""
        fresh = self.rows._replace(stream=self.rows.stream + 1)
        final = self.judge(fresh, self._points)
        # A stochastic model's verdict may differ on fresh draws, with nothing amiss.
        hit = (self._hit | self.worst.met) & (not self.task.model.stochastic)
        best: Any = Best(self._points, self.worst.loss, hit, self.rows.stream, self._tally)
        found: Any = Found(best, None, self._tally)
        return assemble(self.clean, found, final, self.task.model.stochastic)

    def _capacity(self) -> int:
        """The jobs in one call: enough to keep the pools full, within a bound on memory."""
        tile = self.launch.tile
        tiles = np.clip(_SHARD_BYTES // (tile * self.rows.x[0].nbytes), 2, _TILES_PER_CALL)
        return self.launch.shards * tile * int(tiles)

    def _search(self, task: Task, attack: Attack, jobs: Rows, retire: bool) -> Best:
        """Deal the jobs out to the devices in turn, so that each gets as many."""
        n, size = len(jobs.x), self._capacity()
        dealt = np.arange(size).reshape(-1, self.launch.shards).T.ravel()
        batch = take_rows(jobs, np.minimum(dealt, n - 1))._replace(active=dealt < n)
        launch = replace(self.launch, captured=Captured(task.functions()))
        found = jax.device_get(launch(search, task, (attack, np.asarray(retire)), batch))
        self.cost += Cost(*map(int, found.passes.sum(0, dtype=np.int64)))
        return take_rows(found.best, np.argsort(dealt)[:n])

    def _keep(self, rows: np.ndarray, best: Any, judged: Any) -> None:
        """Keep each row's worst point. Its first verified success is never replaced."""
        np.add.at(self._tally, rows, best.tally)
        np.logical_or.at(self._hit, rows, best.hit)
        worst, met = self.worst, judged.met
        settled = worst.met & (not self.task.model.stochastic)
        for job in np.flatnonzero(judged.feasible & ~np.isnan(judged.loss)):
            row = rows[job]
            standing = worst.failure[row], worst.loss[row]
            if not settled[row] and (judged.failure[job], judged.loss[job]) > standing:
                self._points[row] = best.x[job]
                settled[row] = met[job] and not self.task.model.stochastic
                for kept, new in zip(worst, judged, strict=True):
                    kept[row] = new[job]

    def _log(self, attempt: Attempt, rows: np.ndarray, success: np.ndarray) -> None:
        tried, flipped = self._seen.setdefault(attempt.name, (set(), set()))
        tried.update(rows.tolist())
        flipped.update(rows[success].tolist())
        attempt = replace(attempt, rows=len(tried), flips=len(flipped))
        for i, old in enumerate(self.attempts):
            if old.name == attempt.name:
                new_flips, cost = old.new_flips + attempt.new_flips, old.cost + attempt.cost
                self.attempts[i] = replace(attempt, new_flips=new_flips, cost=cost)
                return
        self.attempts.append(attempt)
