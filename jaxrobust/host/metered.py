"""What the protocols under a query budget share: their inputs, the loop, and the report's parts."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from jaxrobust.arrays import as_key, count, is_traced
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.core.records import Cost
from jaxrobust.core.result import Status
from jaxrobust.errors import InputError
from jaxrobust.host import provenance
from jaxrobust.host.batches import read_data
from jaxrobust.host.folder import Folder
from jaxrobust.host.progress import progress_bar
from jaxrobust.models.context import first_row, read_context
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.goals import read_goal
from jaxrobust.objectives.losses import Loss
from jaxrobust.objectives.rule import Aim, Rule
from jaxrobust.queries.assessor import Assessor
from jaxrobust.queries.canaries import Canaries
from jaxrobust.queries.driver import Driver, QueryRun, held_back
from jaxrobust.queries.ledger import QueryPolicy
from jaxrobust.queries.meter import Meter, largest_call
from jaxrobust.queries.oracle import Oracle
from jaxrobust.queries.proposers import Proposer
from jaxrobust.reports.parts import ThreatModel
from jaxrobust.reports.report import Report
from jaxrobust.storage.journal import Journal
from jaxrobust.threats.base import Threat
from jaxrobust.threats.inputs import read_inputs, require_threat
from jaxrobust.threats.per_row import Limits


@dataclass(frozen=True)
class MeteredJob:
    """The checked arguments of a run under a budget. Nothing has been sent yet.

    Attributes:
        threat: What holds every row's threat. `limits` narrow it to each.
    """

    oracle: Oracle
    threat: Threat
    x: np.ndarray
    aim: Aim
    goal: Rule
    key: PRNGKeyArray
    budget: int
    policy: QueryPolicy
    context: PyTree
    limits: Limits

    @classmethod
    def read(
        cls,
        oracle: Any,
        threat: Any,
        x: Any,
        y: Any,
        key: Any,
        budget: Any,
        goal: Any,
        policy: Any,
        context: Any = None,
    ) -> "MeteredJob":
        """Refuse what can be refused without spending a query."""
        if not isinstance(oracle, Oracle):
            raise InputError(
                f"oracle is a {type(oracle).__name__}. Declare what it gives, as in "
                'jrb.Oracle(fn, output="logits").'
            )
        if not isinstance(policy := policy or QueryPolicy(), QueryPolicy):
            raise InputError(f"policy must be a jrb.QueryPolicy: got {policy!r}.")
        oracle.check_threat(require_threat(threat))
        x, y, context = read_data(x, y, context, threat, goal)
        rule, inputs = read_goal(goal), read_inputs(x, threat)
        if oracle.interface.output == "labels" and not rule.classifies:
            kind = f"A goal with a metric ({rule.metric_name})" if rule.has_metric else "This goal"
            raise InputError(
                f"{kind} needs the model's outputs, but the oracle gives labels. If it answers "
                'with any other numbers, such as a regression\'s, declare it with output="logits".'
            )
        aim, context = rule.aim(y, len(inputs)), read_context(context, len(inputs))
        if is_traced((inputs, aim, context, threat, key)):
            raise InputError("This runs on the host. Under jit or vmap, use jrb.run.")
        budget = int(count(budget, "budget", low=0))
        if isinstance(oracle.fn, Model):
            model = require_model(oracle.fn, "The oracle's model", inputs[:1], first_row(context))
            oracle = oracle.around(model)
        shared, limits = threat.split()
        return cls(
            oracle,
            shared,
            np.asarray(inputs),
            jax.device_get(aim),
            rule.shared(),
            as_key(key),
            budget,
            policy,
            *jax.device_get((context, limits)),
        )

    @property
    def observations(self) -> int:
        """The points that the search can try, after the clean check and any reserve."""
        interface = self.oracle.interface
        reserve = held_back(interface, self.policy, self.goal.has_metric)
        return max(self.budget // interface.repeats - 1 - reserve, 0)

    def fingerprint(self, surrogate: Model | None = None, **settings: Any) -> dict[str, str]:
        """What makes this run itself. Its pace, and the version of the library, may change."""
        pace = ("time_limit", "rate_limit", "retries", "backoff")
        policy = {name: value for name, value in vars(self.policy).items() if name not in pace}
        # The rate limit also caps the size of a call.
        policy["call size"] = largest_call(self.policy)
        settings |= {"key": self.key, "budget": self.budget, "goal": self.goal, "policy": policy}
        settings["oracle"] = vars(self.oracle.interface)
        model = (
            self.oracle.fn
            if isinstance(self.oracle.fn, Model) and not self.oracle.fn.on_host
            else None
        )
        own = self.context, self.limits, surrogate
        return provenance.fingerprint(model, self.threat, self.x, self.aim, settings, *own)

    def drive(
        self,
        proposer: Proposer,
        loss: Loss,
        starts_outside: bool,
        progress: bool | None,
        journal: Journal,
    ) -> QueryRun:
        """Run the loop in Python."""
        n = len(self.x)
        oracle = self.oracle
        if isinstance(oracle.fn, Model) and oracle.fn.original is not None:
            context = first_row(self.context)
            oracle = oracle.around(require_model(oracle.fn.original, x=self.x[:1], context=context))
        meter = Meter(
            oracle, self.threat, self.policy, self.budget, n, self.key, journal, self.context
        )
        assess = Assessor(self.oracle.interface, self.goal, loss, self.aim, n)
        rng = np.random.default_rng(np.asarray(jax.random.key_data(self.key)))
        canaries = Canaries(meter, self.x, self.limits, rng)
        with progress_bar(progress) as bar:
            return Driver(meter, assess, proposer, self.x, starts_outside, canaries).run(bar)

    def report_fields(
        self, run: QueryRun, knowledge: str, digests: dict[str, str]
    ) -> dict[str, Any]:
        """All that a `QueryReport` needs, but its attacks."""
        budget = f"{self.budget} queries for each example"
        if self.policy.total is not None:
            budget += f", and {self.policy.total} {self.policy.unit} in all"
        knowledge = f"{knowledge}: {self.oracle.interface.describe()}"
        stated = ThreatModel.of(
            self.threat,
            self.x.shape[1:],
            goal=self.goal.describe(),
            knowledge=knowledge,
            budget=budget,
            rule=self.goal,
            limits=self.limits,
        )
        ids = np.arange(len(self.x), dtype=np.int32)
        return {
            "threat_model": stated,
            "examples": run.examples,
            "checks": {"canaries": run.canaries, "completion": _completion(run)},
            "cost": Cost(int(run.ledger.total.sum()) + run.ledger.overhead),
            "inputs": provenance.snapshot(
                self.x, self.aim, ids, self.threat, self.context, self.limits
            ),
            "provenance": provenance.record(digests, self.key, 1, jax.local_devices()),
            "ledger": run.ledger,
            "interface": self.oracle.interface,
            "policy": self.policy,
        }


def keep_report(folder: Folder, report: Report) -> None:
    """Save it, unless the endpoint has failed or changed since a run that gave its figure.

    A run that was stopped while it read its journal knows less than the folder's report, too.
    """
    stored = folder.stored
    is_worse = stored is not None and (stored.is_reportable or folder.journal.is_replaying)
    if report.reportable or not is_worse:
        folder.keep(report)


def _completion(run: QueryRun) -> Check:
    short = run.examples.status == Status.CUT_SHORT
    if not short.any():
        return Check("completion", Verdict.PASS, "Every input's search ran to its end.")
    unchecked = int(np.sum(short & ~run.examples.clean_correct))
    why = run.stopped or "The budget ran out before an answer came."
    return Check(
        "completion",
        Verdict.INCONCLUSIVE,
        f"{why} The search was cut short for {short.sum()} inputs, of which {unchecked} had no "
        "answer yet for the clean input.",
        "Run again with limits that let every input spend its budget. With the same folder= it "
        "goes on from here, unless the budget or the total has changed.",
        {"cut_short": int(short.sum()), "unchecked": unchecked},
    )
