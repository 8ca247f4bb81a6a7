"""`estimate`: how long `evaluate` would take, from a short trial."""

import functools
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxtyping import PRNGKeyArray

from jaxrobust.api.evaluate import LONG_ATTACK, TRIAL_ATTACK, evaluate, settle
from jaxrobust.api.request import Request, read_time_limit
from jaxrobust.api.union import for_each_threat
from jaxrobust.checks.model import FastGradient
from jaxrobust.checks.randomness import can_freeze
from jaxrobust.checks.sample import FIRST_SAMPLE
from jaxrobust.checks.suite import run_checks
from jaxrobust.core.problem import read_problem
from jaxrobust.errors import InputError
from jaxrobust.host.batches import read_data
from jaxrobust.host.detector import Evasion
from jaxrobust.host.forecast import Work, forecast, frozen_draw_passes
from jaxrobust.host.progress import Standing, open_display
from jaxrobust.host.search import prepared
from jaxrobust.host.session import open_session
from jaxrobust.models.host import has_gradient
from jaxrobust.models.model import Model
from jaxrobust.objectives.evasion import Evade
from jaxrobust.reports.document import duration
from jaxrobust.runtime.meshes import on_auto_axes
from jaxrobust.runtime.tiles import bucket
from jaxrobust.runtime.watch import Watch
from jaxrobust.stages.round import guided
from jaxrobust.threats.base import Threat

_SPREAD = 2.2
"""Each end of a range lies this factor from the likeliest value."""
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
    """The likeliest cost under one threat: seconds in the model, on the host and in compiling."""

    passes: float
    running: float
    overhead: float
    compiling: float
    rows: int
    standing: int


@on_auto_axes
def estimate(
    model: Model,
    threat: Threat | Sequence[Threat],
    x: Any,
    y: Any = None,
    *,
    key: PRNGKeyArray,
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
            so `folder` and `time_limit` have no effect, and `deployed` is never called.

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
    given = bound.arguments
    read_time_limit(given["time_limit"])
    goal = given["goal"]
    data = read_data(x, y, given["context"], threat, goal, row_ids=given["row_ids"])
    given |= data._asdict() | {"folder": None, "time_limit": None}
    threats = threat if isinstance(threat, list | tuple) else [threat]
    if threats is threat:
        shared = {name: given[name] for name in ("key", "context", "goal", "row_ids")}
        for_each_threat(threats, lambda each: read_problem(model, each, *data[:2], **shared))
    with open_display(given["progress"]) as display:
        tick = functools.partial(display.update, Standing("making a trial"))
        costs = [_settled_cost(given | {"threat": each}, tick) for each in threats]
    in_full = given["each_in_full"] or model.stochastic or (goal is not None and goal.has_metric)
    passes, seconds, rows = 0.0, 0.0, costs[0].rows
    for cost in costs:
        if not rows:
            break
        share = min(rows / max(cost.standing, 1), 1)
        passes, seconds = passes + share * cost.passes, seconds + share * cost.running
        # Fewer rows have other shapes, for which the trial has compiled nothing.
        seconds += cost.overhead + cost.compiling * (bucket(rows) != bucket(cost.rows))
        rows = rows if in_full else min(rows, cost.standing)
    return Estimate(
        (seconds / _SPREAD, seconds * _SPREAD),
        (math.ceil(passes / _SPREAD), math.floor(passes * _SPREAD)),
        sum(cost.compiling for cost in costs),
    )


def _settled_cost(given: Mapping[str, Any], tick: Work) -> _Cost:
    """The host's own time is hidden by compiling. Where it matters, a second trial shows it."""
    first = _cost(given, tick)
    if first.overhead < first.running / 2 and given["features"] is None:
        return first
    second = _cost(given, tick)
    spared = max(first.compiling + first.overhead - second.compiling - second.overhead, 0)
    cost = second._replace(overhead=second.overhead + second.compiling, compiling=spared)
    # The binarization test has a model of its own, and so compiles as much again.
    return cost._replace(overhead=cost.overhead + spared * (given["features"] is not None))


def _cost(given: Mapping[str, Any], tick: Work) -> _Cost:
    watch, request = Watch(), Request.read(given)
    plan = request.plan
    if request.problem.driver.placement.spans_hosts:
        raise InputError(
            "estimate does not work across hosts. Estimate one host's share of the rows on its own "
            "devices."
        )
    with open_session(request.problem, request.settings, watch=watch) as session:
        watch.tick, clean = tick, watch.running
        evasion = Evasion(session) if isinstance(session.problem.goal, Evade) else None
        checks = plan.later_checks() if plan.is_checked else None
        options: dict[str, Any] = {"adapt": plan.adapt, "trial": TRIAL_ATTACK}
        with prepared(session, plan.stages, checks, **options) as (adapter, _):
            settle(session, plan, evasion)
            problem, n = session.problem, len(session.correct)
            after: list[Work] = [lambda: adapter.follow_up(LONG_ATTACK)]
            if checks and has_gradient(problem.guide):
                session.check([FastGradient()])
                after.append(
                    lambda: session.on_sample(functools.partial(run_checks, checks=checks))
                )
            if evasion is not None:
                after.append(lambda: evasion.trade_off(guided(LONG_ATTACK, problem)))
            # The last verification takes as long as the clean pass.
            paid = session.cost.passes + request.classifier.cost.passes + n * problem.draws
            running, more = watch.running + clean, 0.0
            overhead = watch.elapsed - watch.running - watch.compiling
            if can_freeze(problem):
                more += frozen_draw_passes(session)
            if request.features is not None and plan.is_checked:
                more += _BINARIZATION * min(session.correct.sum(), FIRST_SAMPLE)
            passes, host, standing = forecast(session, plan.stages, after)
    pace = watch.searching / watch.passes if watch.passes else running / paid
    running += (passes + more) * pace
    return _Cost(paid + passes + more, running, overhead + host, watch.compiling, n, standing)
