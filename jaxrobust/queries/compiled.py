"""The query loop in compiled code, for a JAX model that no limit, noise or rounding applies to."""

import jax
import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.attacks.query import QueryAttack
from jaxrobust.checks.check import skipped
from jaxrobust.engine.devices import make_launcher
from jaxrobust.engine.judge import judge
from jaxrobust.engine.pool import search
from jaxrobust.engine.run import assemble
from jaxrobust.engine.task import Rows, Task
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
    launch = make_launcher(task, rows.x, None, None, True)
    n, rows = len(rows.x), jax.device_get(rows)
    clean, passes = judge(launch, task, rows, rows.x, 1)
    task.goal.check_labels(rows.aim, clean.outputs.shape[-1])
    rows = rows._replace(lead=clean.lead)
    padded = launch.pad(rows._replace(active=clean.correct))
    padded = padded._replace(active=padded.active & (np.arange(len(padded.x)) < n))
    found = jax.device_get(launch(search, task, (attack, np.asarray(True)), padded))
    passes += int(found.passes[:, 0].sum(dtype=np.int64))
    found = found._replace(best=take_rows(found.best, slice(n)))

    # A survivor's best point has been answered already.
    best, searched = found.best, found.best.tally[:, 0].astype(np.int64)
    confirmed = best.hit
    distance = jax.vmap(task.threat.norm)(best.x.astype(clean.loss.dtype) - rows.x)
    final = clean._replace(
        failure=best.hit.astype(np.float32),
        loss=np.where(np.isfinite(best.loss), best.loss, clean.loss),
        distance=np.asarray(distance),
    )
    if confirmed.any():
        again, more = judge(
            launch, task, take_rows(rows, confirmed), best.x[confirmed], 1, launch.chunk(n)
        )
        final.failure[confirmed], passes = again.met, passes + more
    spent = {purpose: np.zeros(n, np.int64) for purpose in PURPOSES}
    spent |= {
        "clean": np.ones(n, np.int64),
        "search": searched,
        "confirmation": confirmed.astype(np.int64),
    }
    overhead = passes - int(sum(column.sum() for column in spent.values()))
    return QueryRun(
        assemble(clean, found, final, stochastic=False),
        Ledger(budget, spent, overhead, None),
        skipped("canaries", "A compiled model cannot change during the run."),
        "",
    )
