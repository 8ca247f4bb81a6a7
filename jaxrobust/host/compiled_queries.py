"""The query loop in compiled code, for a JAX model that no limit, noise or rounding applies to."""

from typing import Any

import numpy as np

from jaxrobust.attacks.query import QueryAttack
from jaxrobust.checks.check import skipped
from jaxrobust.core.problem import Problem
from jaxrobust.core.result import AttackResult
from jaxrobust.core.search import attack_rows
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
    plain = isinstance(model, Model) and not (model.on_host or interface.random)
    return plain and budget > 2 and policy.confirm and all(limit is None for limit in limits)


def run_compiled(attack: QueryAttack, problem: Problem, budget: int) -> QueryRun:
    """Check, search and confirm. Whatever else goes through the model is booked as overhead."""
    # The loop runs rewritten convolutions, so the last query is kept for the model as given.
    attack, session, n = attack.with_queries(budget - 2), Session(problem), len(problem.rows.x)
    clean = session.state.clean
    problem.goal.check_labels(session.problem.rows.aim, clean.outputs.shape[-1])

    def step(problem: Problem, state: State) -> tuple[State, Any]:
        return attack_rows(problem, state, attack, problem.key, state.clean.correct)

    found = session.map(step)
    searched, confirmed = found.tally[:, 0].astype(np.int64), found.claimed
    # A survivor's best point has been answered already, so its verdict here is overhead.
    loss = np.where(found.tried, found.judged.loss, clean.loss)
    final = found.judged._replace(fooled=found.judged.fooled & confirmed, loss=loss)
    spent: dict[str, np.ndarray] = {purpose: np.zeros(n, np.int64) for purpose in PURPOSES}
    spent |= {
        "clean": np.ones(n, np.int64),
        "search": searched,
        "confirmation": confirmed.astype(np.int64),
    }
    overhead = session.cost.forwards - int(sum(column.sum() for column in spent.values()))
    return QueryRun(
        AttackResult.of(
            clean, found.points, final, claimed=confirmed, tally=found.tally, stochastic=False
        ),
        Ledger(budget, spent, overhead, None),
        skipped("canaries", "A compiled model cannot change during the run."),
        "",
    )
