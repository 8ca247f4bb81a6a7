"""What an evaluation will cost: a short trial on a sample, and then a count made with no model."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from jaxrobust.checks.randomness import attack_one_draw
from jaxrobust.checks.sample import FIRST_SAMPLE
from jaxrobust.core.problem import Problem
from jaxrobust.core.scorer import passes_per_point
from jaxrobust.core.state import State
from jaxrobust.host.session import Session
from jaxrobust.runtime.paced import PacedDriver
from jaxrobust.runtime.rehearsal import Census
from jaxrobust.runtime.watch import OutOfTimeError
from jaxrobust.stages.round import Round
from jaxrobust.stages.stage import Stage, attacks_in

TRIAL_SECONDS = 10
_TILES = 4
"""The sample fills each device's slots so many times, or else idle ones would set its pace."""
_SPENT = 0.55
"""A count takes no row to fall later and no target to be given up. About this share is spent."""

Work = Callable[[], object]


class Forecast(NamedTuple):
    """The likeliest cost of some work.

    Attributes:
        passes: Through the model.
        overhead: The seconds that the host takes, once all is compiled.
        standing: How many rows will be left open to attack.
    """

    passes: float
    overhead: float
    standing: int


def forecast(session: Session, stages: Sequence[Stage], after: Sequence[Work]) -> Forecast:
    """Foresee the cost of some stages, and of the work that follows them. It spoils the session."""
    problem, order = session.problem, session.order()
    order, placement = order[session.state.open[order]], problem.driver.placement
    size = max(FIRST_SAMPLE, _TILES * placement.tile * placement.shards)
    sample, others = order[:size], order[size:]
    real: list[Work] = [functools.partial(session.run, stages), *after]
    persistent = [_never_giving_up(stage) for stage in stages]
    counted: list[Work] = [functools.partial(session.run, persistent), *after]

    _count(session, counted)  # This compiles every program, so that the trial's time is its own.
    _leave_open(session, sample)
    points, before = session.state.tally[:, 0].copy(), session.cost.passes
    done = _try(session, real[:1] if others.size else real)
    spent, state = session.cost.passes - before, session.state
    left, fallen = sample[state.open[sample]], sample[~state.open[sample]]
    all_fell = not left.size
    if others.size:
        # A sample in which nothing stands does not show that nothing will.
        share, done = (len(left) + 0.5) / (len(sample) + 1), 0
        left = np.concatenate([left, others[: round(share * len(others))]])
        each_fall = (state.tally[:, 0] - points)[fallen].mean() if fallen.size else 0
        spent = (len(order) - len(left)) * (each_fall * _point(problem, stages) + problem.draws)
    _leave_open(session, left)
    begun = session.watch.elapsed
    counts = _count(session, counted)
    passes = spent + _SPENT * sum(counts[done:])
    if all_fell and others.size:  # All the others may fall as soon, so aim between the two.
        passes = math.sqrt(spent * passes)
    return Forecast(passes, session.watch.elapsed - begun, len(left))


def frozen_draw_passes(session: Session) -> float:
    """What `attack_one_draw` will cost, from a tile of rows."""
    placement, n = session.problem.driver.placement, len(session.correct)
    rows = session.order()[: placement.tile * placement.shards]

    def step(problem: Problem, state: State, flags: Array) -> tuple[State, Any]:
        few = problem.rows._replace(real=problem.driver.put(flags))
        return attack_one_draw(replace(problem, rows=few), state)

    before = session.cost.passes
    session.map(step, session.flags(rows))
    return (session.cost.passes - before) * n / len(rows)


def _try(session: Session, works: Sequence[Work]) -> int:
    """How many of them end within the trial's time."""
    watch, done = session.watch, 0
    watch.limit = watch.elapsed + TRIAL_SECONDS
    with contextlib.suppress(OutOfTimeError):
        for work in works:
            work()
            done += 1
    watch.limit, watch.ran_out = math.inf, False
    return done


def _count(session: Session, works: Sequence[Work]) -> list[float]:
    counts = []
    for work in works:
        with _counting(session) as census:
            work()
        counts.append(census.passes)
    return counts


@contextlib.contextmanager
def _counting(session: Session) -> Iterator[Census]:
    driver = session.problem.driver
    assert isinstance(driver, PacedDriver)
    session.problem = replace(session.problem, driver=(census := Census(driver)))
    yield census
    session.problem = replace(session.problem, driver=driver)


def _never_giving_up(stage: Stage) -> Stage:
    """A search that is only counted moves no loss, and so would find every row out of reach."""
    return replace(stage, reach=math.inf) if isinstance(stage, Round) else stage


def _leave_open(session: Session, rows: np.ndarray) -> None:
    """Have every stage and check pass over the other rows."""

    def step(problem: Problem, state: State, flags: Array) -> tuple[State, None]:
        return replace(state, clean=state.clean._replace(valid=problem.driver.put(flags))), None

    session.map(step, session.flags(rows))


def _point(problem: Problem, stages: Sequence[Stage]) -> int:
    """The passes that the first attack takes to score a point."""
    task, attacks = problem.task(model=problem.guide), attacks_in(problem, stages)
    return int(sum(passes_per_point(task, attacks[0]))) if attacks else 2
