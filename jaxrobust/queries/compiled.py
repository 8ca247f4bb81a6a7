"""The query loop in compiled code, for a JAX model that no limit, noise or rounding applies to."""

from typing import Any

import jax
import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.attacks.query import QueryAttack
from jaxrobust.checks.check import skipped
from jaxrobust.core.devices import make_launcher
from jaxrobust.core.dispatch import Dispatcher
from jaxrobust.core.judge import distances
from jaxrobust.core.pool import Found
from jaxrobust.core.run import assemble
from jaxrobust.core.task import Rows, Task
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


def run_compiled(attack: QueryAttack, task: Task, rows: Rows, budget: int) -> QueryRun:
    """Check, search and confirm. Whatever else goes through the model is booked as overhead."""
    # The loop runs rewritten convolutions, so the last query is kept for the model as given.
    attack = attack.with_queries(budget - 2)
    n, rows = len(rows.x), jax.device_get(rows)
    dispatch = Dispatcher(make_launcher(task, rows.x, None, None, True), rows.x, n)
    clean: Any = dispatch.judge(task, rows, rows.x, 1)
    task.goal.check_labels(rows.aim, clean.outputs.shape[-1])
    rows = rows._replace(lead=clean.lead)
    best: Any = dispatch.search(task, attack, rows._replace(active=clean.correct), retire=True)

    # A survivor's best point has been answered already.
    searched, confirmed = best.tally[:, 0].astype(np.int64), best.hit
    final = clean._replace(
        failure=best.hit.astype(np.float32),
        loss=np.where(np.isfinite(best.loss), best.loss, clean.loss),
        distance=distances(task.threat, best.x, rows.x),
    )
    if confirmed.any():
        again = dispatch.judge(task, take_rows(rows, confirmed), best.x[confirmed], 1)
        final.failure[confirmed] = again.met
    spent: dict[str, np.ndarray] = {purpose: np.zeros(n, np.int64) for purpose in PURPOSES}
    spent |= {
        "clean": np.ones(n, np.int64),
        "search": searched,
        "confirmation": confirmed.astype(np.int64),
    }
    overhead = dispatch.cost.forwards - int(sum(column.sum() for column in spent.values()))
    return QueryRun(
        assemble(clean, Found(best, None, best.tally), final, stochastic=False),
        Ledger(budget, spent, overhead, None),
        skipped("canaries", "A compiled model cannot change during the run."),
        "",
    )
