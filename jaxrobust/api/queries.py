"""`evaluate_queries`: a black-box attack under a budget, with a ledger for each example."""

from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxrobust.attacks import NES, HopSkipJump, QueryAttack, RandomNoise, RayS, Square
from jaxrobust.attacks.base import require_attack
from jaxrobust.core.problem import read_problem
from jaxrobust.core.records import Attempt
from jaxrobust.errors import InputError
from jaxrobust.host.compiled_queries import can_compile, run_compiled
from jaxrobust.host.folder import open_folder
from jaxrobust.host.metered import MeteredJob, keep_report
from jaxrobust.models.model import require_model
from jaxrobust.objectives.rule import Rule
from jaxrobust.queries.driver import QueryRun
from jaxrobust.queries.ledger import QueryPolicy
from jaxrobust.queries.oracle import Oracle
from jaxrobust.queries.proposers import AttackProposer
from jaxrobust.reports.queries import QueryReport
from jaxrobust.runtime.meshes import on_the_host
from jaxrobust.runtime.placement import ONE_ATTACK, Where
from jaxrobust.threats import L2, Linf, Threat

_COARSE_DECIMALS = 1


@on_the_host("jrb.run with an attack such as jrb.Square()")
def evaluate_queries(
    oracle: Oracle,
    threat: Threat,
    x: Any,
    y: Any = None,
    *,
    key: PRNGKeyArray | int,
    budget: int,
    attack: QueryAttack | None = None,
    goal: Rule | None = None,
    policy: QueryPolicy | None = None,
    folder: str | Path | None = None,
    progress: bool | None = None,
    context: Any = None,
) -> QueryReport:
    """Attack a model through its answers alone, and account for every query.

    If the endpoint keeps failing, a limit is reached or you press Ctrl-C, the report holds what
    was found so far.

    Args:
        oracle: The model, with its declared interface.
        threat: Such as `Linf(8 / 255)`.
        x: As in `evaluate`.
        y: Labels, or whatever a custom goal takes.
        key: Decides every random draw.
        budget: The most queries for each example, with its clean check, repeats, retries and
            confirmation.
        attack: By default `Square` on scores, and on labels `RayS` under Linf and `HopSkipJump`
            under L2.
        goal: As in `run`. With a metric, every row spends its whole budget.
        policy: Batching, retries, canaries, and limits on the total, the rate and the time.
        folder: Where each query is recorded before it is sent, and the report is saved. Called
            again, the run goes on from there, and pays for no answer twice.
        progress: Whether to show a bar. By default, only on a terminal or in a notebook.
        context: As in `run`. The oracle gets the entries of the rows in each call.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> oracle = jrb.Oracle(lambda x: x.sum(1) > 1, output="labels")
        >>> x, y = np.array([[0.5, 0.6], [0.9, 0.9], [0.1, 0.1]]), [1, 1, 1]
        >>> report = evaluate_queries(oracle, jrb.Linf(0.1), x, y, key=jax.random.key(0), budget=20)
        >>> report.success_rate, report.ledger.total.tolist()
        (0.5, [5, 20, 1])
    """
    job = MeteredJob.read(oracle, threat, x, y, key, budget, goal, policy, context)
    attack = _fit(_strongest_for(job) if attack is None else attack, job)
    loss = job.goal.choose_loss(attack.loss, attack.default_loss)
    digests = job.fingerprint(protocol="queries", attack=attack)
    if folder is None and can_compile(job.oracle, job.policy, job.budget):
        where = Where(narrowing=ONE_ATTACK)
        problem = read_problem(
            require_model(job.oracle.fn),
            threat,
            job.x,
            job.aim.y,
            key=key,
            context=job.context,
            goal=goal,
            loss=loss,
            where=where,
        )
        return _report(job, attack, run_compiled(attack, problem, job.budget), digests)
    proposer = AttackProposer(attack, job.threat, job.x, job.limits, job.key)
    with open_folder(folder, digests) as kept:
        run = job.drive(proposer, loss, attack.starts_outside, progress, kept.journal)
        report = _report(job, attack, run, digests)
        keep_report(kept, report)
    return report


def _report(
    job: MeteredJob, attack: QueryAttack, run: QueryRun, digests: dict[str, str]
) -> QueryReport:
    fields = job.report_fields(run, "Black box", digests)
    correct, flips = int(np.sum(run.examples.eligible)), int(np.sum(run.examples.success))
    tried = Attempt("search", attack.name, attack.settings(), correct, flips, flips, fields["cost"])
    return QueryReport(attacks=(tried,), **fields)


def _strongest_for(job: MeteredJob) -> QueryAttack:
    """The default attack. Scores that are very coarse say little more than labels do."""
    interface, threat = job.oracle.interface, job.threat
    coarse = interface.decimals is not None and interface.decimals <= _COARSE_DECIMALS
    coarse |= interface.output == "logits" and interface.top_k == 1
    if interface.output != "labels" and (job.goal.has_metric or not coarse):
        return Square() if isinstance(threat, Linf | L2) else NES()
    if isinstance(threat, Linf):
        return RayS()
    return HopSkipJump() if isinstance(threat, L2) else RandomNoise()


def _fit(attack: Any, job: MeteredJob) -> QueryAttack:
    """Refuse an attack that the oracle or the budget cannot serve, and fit it to the budget."""
    if not isinstance(require_attack(attack), QueryAttack):
        raise InputError(
            f"{attack.name} needs gradients, which an oracle does not give. Use a query attack, "
            "such as jrb.Square(), or jrb.evaluate_transfer."
        )
    if attack.consumes == "scores" and job.oracle.interface.output == "labels":
        raise InputError(
            f"{attack.name} needs scores, but the oracle gives labels only. "
            "Use jrb.RayS() under Linf, or jrb.HopSkipJump() under L2."
        )
    if attack.consumes == "labels" and job.goal.has_metric:
        raise InputError(
            f"{attack.name} follows only whether a point is a success, so it cannot worsen "
            f"{job.goal.metric_name}. Use an attack on scores, such as jrb.Square() or jrb.NES()."
        )
    attack.check(job.threat, job.x.shape[1:], job.observations)
    return attack.with_queries(max(job.observations, 1))
