"""`estimate`: how long `evaluate` would take, from a short trial."""

import contextlib
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.api.evaluate import evaluate
from jaxrobust.api.request import Evaluation, Request, read_time_limit
from jaxrobust.api.union import for_each_threat
from jaxrobust.attacks.pgd import PGD
from jaxrobust.checks.randomness import FROZEN_STEPS, can_freeze
from jaxrobust.checks.sample import FIRST_SAMPLE
from jaxrobust.core.problem import Problem
from jaxrobust.core.state import State
from jaxrobust.errors import InputError
from jaxrobust.host.forecast import attack_passes, check_passes, point_passes, stage_passes
from jaxrobust.host.opening import open_session
from jaxrobust.host.progress import Standing, open_display
from jaxrobust.host.protocol import LONG_ATTACK, AdaptiveProtocol
from jaxrobust.host.session import Session
from jaxrobust.models.model import Model
from jaxrobust.reports.document import duration
from jaxrobust.runtime.meshes import on_the_host
from jaxrobust.runtime.monitor import Monitor, OutOfTimeError
from jaxrobust.runtime.tiles import bucket
from jaxrobust.stages.round import guided
from jaxrobust.stages.stage import fit_stages
from jaxrobust.threats.base import Threat

_TRIAL_SECONDS = 10
_TRIAL_TILES = 4
"""The sample fills each device's slots so many times, or else idle ones would set its pace."""
_SPREAD = 2.2
"""Each end of a range lies this factor from the likeliest value."""
_THRESHOLDS = 3
"""The trade-off of a detector attacks the survivors about so many times over."""
_BINARIZATION = 1500
"""About the passes that the binarization test spends on each row of its sample."""


@dataclass(frozen=True)
class Estimate:
    """What `evaluate` will cost. The ends of each range are less than five times apart.

    Attributes:
        seconds: The least and the most, in this process, where the trial has done the compiling.
        passes: The least and the most rows through the model, forwards and backwards together.
        compile_seconds: About what a new process takes on top of `seconds`.
    """

    seconds: tuple[float, float]
    passes: tuple[int, int]
    compile_seconds: float

    def __str__(self) -> str:
        (soonest, latest), (fewest, most) = map(duration, self.seconds), self.passes
        return (
            f"{soonest} to {latest}, and {fewest:,} to {most:,} passes. A new process takes about "
            f"{duration(self.compile_seconds)} more, to compile."
        )


class _Cost(NamedTuple):
    """The likeliest cost under one threat.

    Attributes:
        passes: Through the model.
        running: The seconds that they take.
        overhead: The seconds that the trial took beside its attacks and its compiling.
        compiling: The seconds that it took to compile.
        searching: The seconds of its attacks.
        rows: How many there are.
        standing: How many of them will be left open to attack.
    """

    passes: float
    running: float
    overhead: float
    compiling: float
    searching: float
    rows: int
    standing: int


@on_the_host("jrb.measure, whose report has its cost")
def estimate(
    model: Model,
    threat: Threat | Sequence[Threat],
    x: Any,
    y: Any = None,
    *,
    key: PRNGKeyArray | int,
    **options: Any,
) -> Estimate:
    """Say how long `evaluate` would take with the same arguments, and how many passes.

    It scores the clean rows, chooses a gradient and compiles as `evaluate` does, attacks a sample
    for up to ten seconds, and counts what the rest would cost. It cannot foresee a second search,
    which `evaluate` makes if a check fails and a repair then does better.

    Args:
        model: As in `evaluate`.
        threat: As in `evaluate`.
        x: As in `evaluate`. It is read to its end, so an iterator must be made again.
        y: As in `evaluate`.
        key: As in `evaluate`.
        **options: Any other arguments of `evaluate`. The estimate is of a whole run from its start,
            so `folder` and `time_limit` have no effect, and `deployed` is never called. The time
            that `certify` takes is not counted.

    Examples:
        >>> import jax, numpy as np, jaxrobust as jrb
        >>> model = jrb.from_function(lambda x: x[:, 0] - 0.5, output="binary_logit")
        >>> x, y = np.array([[0.55], [0.9], [0.8], [0.2]]), np.array([1, 1, 1, 1])
        >>> options = {"key": jax.random.key(0), "preset": "quick", "checks": False}
        >>> low, high = jrb.estimate(model, jrb.Linf(0.1), x, y, **options).passes
        >>> low <= jrb.evaluate(model, jrb.Linf(0.1), x, y, **options).cost.passes <= high
        True
    """
    bound = inspect.signature(evaluate).bind(model, threat, x, y, key=key, **options)
    bound.apply_defaults()
    given: dict[str, Any] = bound.arguments | {"folder": None}
    read_time_limit(given.pop("time_limit"))
    del given["deployed"], given["certify"]
    each_in_full = given.pop("each_in_full")
    with open_display(given.pop("progress")) as display:
        request = Request.read(**given)
        if isinstance(threat, Sequence):
            for_each_threat(threat, request.problem)
        threats = threat if isinstance(threat, Sequence) else [threat]

        def tick() -> None:
            display.update(Standing("making a trial"))

        costs = [_warm_cost(request, each, tick) for each in threats]
    in_full = (
        each_in_full or model.stochastic or (request.goal is not None and request.goal.has_metric)
    )
    passes = seconds = 0.0
    rows = costs[0].rows
    for cost in costs:
        if not rows:
            break
        share = min(rows / max(cost.standing, 1), 1)
        passes += share * cost.passes
        seconds += share * cost.running
        # Fewer rows have other shapes, for which the trial has compiled nothing.
        seconds += cost.overhead + cost.compiling * (bucket(rows) != bucket(cost.rows))
        rows = rows if in_full else min(rows, cost.standing)
    return Estimate(
        (seconds / _SPREAD, seconds * _SPREAD),
        (math.ceil(passes / _SPREAD), math.floor(passes * _SPREAD)),
        sum(cost.compiling for cost in costs),
    )


def _warm_cost(request: Request, threat: Threat, tick: Callable[[], None]) -> _Cost:
    """A first trial is mostly warming up. Where that matters, a second shows the rest."""
    first = _cost(request, threat, tick)
    is_long = first.searching > _TRIAL_SECONDS / 2 and first.overhead < first.running / 2
    if is_long and request.features is None:
        return first
    second = _cost(request, threat, tick)
    overhead = second.overhead + second.compiling
    compiling = max(first.overhead + first.compiling - overhead, 0)
    if request.features is not None:  # The binarization test has a model of its own to compile.
        overhead += compiling
    return second._replace(overhead=overhead, compiling=compiling)


def _cost(request: Request, threat: Threat, tick: Callable[[], None]) -> _Cost:
    monitor = Monitor()
    evaluation = request.under(threat)
    if evaluation.problem.placement.spans_hosts:
        raise InputError(
            "estimate does not work across hosts. Estimate one host's share of the rows on its own "
            "devices."
        )
    with open_session(evaluation.problem, evaluation.settings, monitor=monitor) as session:
        monitor.on_tick = tick
        protocol = AdaptiveProtocol(session, evaluation.plan)
        protocol.prepare()
        protocol.choose_draws()
        paid = session.cost.passes + evaluation.classifier.cost.passes
        searched = monitor.passes
        ahead, standing = _search_passes(protocol)
        ahead += _later_passes(evaluation, protocol, standing)
        if protocol.is_checked and not monitor.ran_out:
            with contextlib.suppress(OutOfTimeError):  # On a small model, launches take their time.
                protocol.check_search()
                protocol.check_fast_gradient()
        overhead = monitor.elapsed - monitor.searching - monitor.compiling
    pace = monitor.searching / monitor.passes if monitor.passes else 0
    running = (searched + ahead) * pace
    return _Cost(
        passes=paid + ahead,
        running=running,
        overhead=overhead,
        compiling=monitor.compiling,
        searching=monitor.searching,
        rows=len(session.correct),
        standing=standing,
    )


def _search_passes(protocol: AdaptiveProtocol) -> tuple[float, int]:
    """The passes of the stages, and how many rows they will leave, from a trial on a sample.

    The stages that the trial reached cost every row what they cost the sample. Of the others, it is
    known only that they cost between nothing and all that they plan for, so they count for half.
    """
    session = protocol.run
    problem = session.problem
    stages = fit_stages(problem, protocol.plan.stages)
    order = session.order()
    order = order[session.state.open[order]]
    slots = problem.placement.tile * problem.placement.shards
    sample = order[: max(FIRST_SAMPLE, _TRIAL_TILES * slots)]
    scale = len(order) / max(len(sample), 1)

    passes_before = session.cost.passes
    useful_before = _useful_passes(session)
    records_before = len(session.records)
    ended = _try(protocol, sample)
    records = session.records_so_far()[records_before:]
    names = {record.name for record in records}
    begun = [at + 1 for at, stage in enumerate(stages) if names & dict(stage.named_attacks).keys()]
    reached = len(stages) if ended else max(begun, default=0)
    # Only the last wave of a stage has idle slots, however many rows there are.
    passes = (
        session.cost.passes
        - passes_before
        + (scale - 1) * (_useful_passes(session) - useful_before)
    )

    standing = round(scale * session.state.open[sample].sum())
    columns = session.state.race.targets.shape[1]
    passes += sum(stage_passes(problem, stages, standing, columns)[reached:]) / 2
    if not standing and scale > 1:  # A row outside the sample may stand, so aim between the two.
        one_survivor = sum(stage_passes(problem, stages, 1, columns)) / 2
        passes = math.sqrt(passes * (passes + one_survivor))
    return passes, standing


def _try(protocol: AdaptiveProtocol, sample: np.ndarray) -> bool:
    """Search a sample, and say whether that ended in time. It spoils the session."""
    session = protocol.run
    monitor = session.monitor

    def only(problem: Problem, state: State, flags: Array) -> tuple[State, None]:
        return replace(state, clean=state.clean._replace(valid=flags)), None

    session.on_every_row("sample", only, session.flags(sample))
    monitor.finish_compiling()
    monitor.limit = monitor.elapsed + _TRIAL_SECONDS
    with contextlib.suppress(OutOfTimeError):
        session.search(protocol.plan.stages)
        return True
    return False


def _useful_passes(session: Session) -> int:
    """Those so far that attacks and their verdicts made for a row, and not for an idle slot."""
    problem = session.problem
    state = session.state
    queries = int(state.queries.sum())
    gradients = int(state.tally[:, 0].sum()) - queries
    each = point_passes(problem, guided(LONG_ATTACK, problem)) if gradients else 0
    return gradients * each + queries + int(state.effort.attacks.sum()) * problem.draws


def _later_passes(evaluation: Evaluation, protocol: AdaptiveProtocol, standing: int) -> float:
    """The passes of all that follows the stages."""
    session = protocol.run
    problem = session.problem
    rows = len(session.correct)
    passes = 3.0 * rows * problem.draws  # The last verification, and the model as given.
    if protocol.is_checked:
        passes += check_passes(problem, standing)
    long_attacks = bool(protocol.adapter.adaptations) + _THRESHOLDS * (protocol.evasion is not None)
    if long_attacks:
        passes += long_attacks * attack_passes(problem, guided(LONG_ATTACK, problem), standing)
    if can_freeze(problem):
        passes += attack_passes(problem, PGD(FROZEN_STEPS), standing)
    if evaluation.features is not None and evaluation.plan.is_checked:
        passes += _BINARIZATION * min(session.correct.sum(), FIRST_SAMPLE)
    return passes
