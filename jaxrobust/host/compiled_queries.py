"""The query loop in compiled code, for a JAX model that no limit, noise or rounding applies to."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxrobust.arrays import widen
from jaxrobust.attacks.query import QueryAttack
from jaxrobust.checks.check import skipped
from jaxrobust.core.judge import judge
from jaxrobust.core.pool import Jobs
from jaxrobust.core.problem import Problem
from jaxrobust.core.result import AttackResult
from jaxrobust.core.search import search_unjudged
from jaxrobust.core.state import State
from jaxrobust.host.session import Session
from jaxrobust.models.model import Model
from jaxrobust.queries.driver import QueryRun
from jaxrobust.queries.ledger import PURPOSES, Ledger, QueryPolicy
from jaxrobust.queries.oracle import Oracle


def can_compile(oracle: Oracle, policy: QueryPolicy, budget: int) -> bool:
    """Whether the compiled loop would do just what the Python one does."""
    model, interface = oracle.fn, oracle.interface
    limits = policy.total, policy.rate_limit, policy.time_limit, interface.decimals, interface.top_k
    plain = isinstance(model, Model) and not (model.on_host or model.original or interface.random)
    return plain and budget > 2 and policy.confirm and all(limit is None for limit in limits)


def run_compiled(attack: QueryAttack, problem: Problem, budget: int) -> QueryRun:
    """Check, search and confirm. Whatever else goes through the model is booked as overhead."""
    # The loop runs rewritten convolutions, so the last query is kept for the model as given.
    attack = attack.with_queries(budget - 2)
    session = Session(problem)
    n = len(problem.rows.x)
    clean = session.state.clean
    goal, aim = problem.goal, session.problem.rows.aim
    goal.check_labels(aim, goal.logits(clean.outputs).shape[-1])

    def step(problem: Problem, state: State) -> tuple[State, Any]:
        wanted = state.clean.valid if state.maximises else state.clean.correct
        jobs = Jobs(wanted[:, None], None, state.search_margin)
        found = search_unjudged(problem, attack, jobs)
        again = wanted if state.maximises else found.best.rank.level > 0
        final = judge(problem, found.best.x, state.tie_margin, again)
        moves = widen(found.best.x) - widen(problem.rows.x)
        distance = problem.threat.map(type(problem.threat).norm, problem.rows.limits, moves)
        final = final._replace(distance=distance)
        return state.charged(found.passes + final.passes), (found.best, found.settled, again, final)

    best, hit, confirmed, final = session.on_every_row("queries", step)
    searched, seen = best.tally[:, 0].astype(np.int64), best.rank.value
    # A survivor's best point has been answered already.
    loss = np.where(confirmed, final.loss, np.where(np.isfinite(seen), seen, clean.loss))
    counted = {"claimed": hit, "tally": best.tally, "closest": best.closest}
    final = final._replace(loss=loss)
    examples = AttackResult.of(
        clean, best.x, final, goal=goal, aim=aim, stochastic=False, **counted
    )
    if goal.classifies:  # A survivor's point is not asked about again, so its margin is not known.
        found: Any = examples
        prediction = np.where(confirmed, found.prediction, found.clean_prediction)
        margin = np.where(confirmed, found.margin, np.nan)
        examples = replace(examples, prediction=prediction, margin=margin)
    spent: dict[str, np.ndarray] = {purpose: np.zeros(n, np.int64) for purpose in PURPOSES}
    spent |= {
        "clean": np.ones(n, np.int64),
        "search": searched,
        "confirmation": confirmed.astype(np.int64),
    }
    overhead = session.cost.forwards - int(sum(column.sum() for column in spent.values()))
    return QueryRun(
        examples,
        Ledger(budget, spent, overhead, None),
        skipped("canaries", "A compiled model cannot change during the run."),
        "",
    )
