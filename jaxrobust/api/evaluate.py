"""`evaluate`: check, attack, adapt and report."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.api.certify import require_certifiable, with_certificates
from jaxrobust.api.request import Evaluation, Request, read_time_limit
from jaxrobust.api.union import evaluate_union
from jaxrobust.arrays import take_rows
from jaxrobust.attacks.base import Attack
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.checks.fidelity import check_fidelity
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.checks.suite import not_run
from jaxrobust.core.records import Cost
from jaxrobust.errors import InputError
from jaxrobust.host.binarization import check_binarization
from jaxrobust.host.detector import Detector
from jaxrobust.host.folder import Folder
from jaxrobust.host.opening import open_session
from jaxrobust.host.oracle_fidelity import oracle_fidelity
from jaxrobust.host.progress import Display, open_display
from jaxrobust.host.protocol import AdaptiveProtocol
from jaxrobust.host.reporter import Reporter
from jaxrobust.host.reporting import budget_in_words, least_steps
from jaxrobust.host.session import Session
from jaxrobust.host.steps import SavedSteps
from jaxrobust.models.model import Model
from jaxrobust.objectives.classification import Targeted
from jaxrobust.objectives.rule import Rule
from jaxrobust.protocol.plan import Plan
from jaxrobust.queries.oracle import Oracle
from jaxrobust.reports.evaluation import EvaluationReport
from jaxrobust.runtime.devices import Devices
from jaxrobust.runtime.meshes import on_the_host
from jaxrobust.runtime.monitor import Monitor, OutOfTimeError
from jaxrobust.stages.stage import RunAttack, Stage
from jaxrobust.threats.base import Threat

Deployed = Callable[[np.ndarray], Any] | Oracle

_FIDELITY_ROWS = 256


@on_the_host("jrb.measure")
def evaluate(
    model: Model,
    threat: Threat | Sequence[Threat],
    x: Any,
    y: Any = None,
    *,
    key: PRNGKeyArray | int,
    preset: str | Sequence[Stage] = "standard",
    attacks: Sequence[Attack] | Attack | None = None,
    goal: Rule | None = None,
    surrogate: Model | None = None,
    search_model: Model | None = None,
    detector: Detector | Model | None = None,
    features: Model | None = None,
    deployed: Deployed | None = None,
    checks: bool | Sequence[SanityCheck] = True,
    adapt: bool = True,
    strict: bool = False,
    eot_samples: int | None = None,
    draws: int = 64,
    row_ids: ArrayLike | None = None,
    folder: str | Path | None = None,
    devices: Devices = None,
    tile: int | None = None,
    fast_gradient: bool = True,
    progress: bool | None = None,
    bfloat16_search: bool = False,
    context: Any = None,
    each_in_full: bool = False,
    time_limit: float | None = None,
    certify: bool = False,
) -> EvaluationReport:
    """Score the clean set, attack the correct rows, verify each success, and check the search.

    The report gives `robust_accuracy` only if the checks support it.

    Args:
        model: From one of the `from_` functions.
        threat: Such as `Linf(8 / 255)`. A list is their union: see `UnionReport`.
        x: A float array, a memory map, a PyTorch tensor, or an iterable of batches, each of `x`
            or of `(x, y)`.
        y: Labels, or whatever a custom goal takes.
        key: A JAX key or an integer, which decides every random draw.
        preset: `"quick"`, `"standard"` or `"thorough"`, or a list of stages. `"autoattack"` is
            AutoAttack's standard ensemble, with nothing repaired.
        attacks: Your own attacks, in place of the preset. Each gets the survivors of the last.
        goal: Misclassification by default, or `Targeted(targets)`, or `Goal(loss, success)`.
        surrogate: Another model for the same task, for the transfer check.
        search_model: Gives the gradients in place of `model`, which still gives every verdict.
            It is used as it is, with no repair.
        detector: A `Detector`, or a score that flags a row above zero. A success must evade it.
        features: The model up to its last layer, for the binarization test.
        deployed: The deployed system, as a function of a NumPy batch, or as an `Oracle` to say
            what it returns. If `check_fidelity` fails on a sample of rows, nothing is attacked.
        checks: Without the checks it is faster, and the report is not `reportable`. A list of
            your own is run after the usual ones.
        adapt: Whether to find and repair what hides the gradient, and let the preset soften the
            model's derivatives. If not, it attacks the gradient exactly as given.
        strict: Run every check in full, and fail one if it flips a single survivor.
        eot_samples: The draws behind each gradient of a stochastic model. By default, as many as
            its measured noise calls for.
        draws: The fresh draws behind each verdict on a stochastic model.
        row_ids: As in `run`.
        folder: Where to save the run and its report as it goes. Called again with the same
            arguments, or with a stronger preset, it goes on from there.
        devices: As in `run`. Under `jax.distributed`, pass `jax.devices()` to span all hosts.
        tile: As in `run`.
        fast_gradient: As in `run`.
        progress: Whether to show a bar, or plain lines where standard error is a log. By default,
            a log gets its first line after half a minute.
        bfloat16_search: Take the search's gradients in bfloat16, for speed on an accelerator.
            Verdicts and checks stay at the deployed precision.
        context: What the model takes beside `x`, such as an attention mask: a pytree of arrays with
            one entry a row. It is never perturbed.
        each_in_full: With several threats, attack every row under each, so that each has its own
            figure. By default a later threat gets only the survivors.
        time_limit: The seconds after which to return what has been found. Such a report is
            `unfinished`, and not `reportable`. The clean rows are always scored. With a limit, the
            attacks come before the gradient check.
        certify: Whether to run `certify` after the attacks, for the report's `certified_accuracy`.
            If the model cannot be bounded, the report says why.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model = jrb.from_function(lambda x: x[:, 0] - 0.5, output="binary_logit")
        >>> x, y = np.array([[0.55], [0.9], [0.8], [0.2]]), np.array([1, 1, 1, 1])
        >>> report = jrb.evaluate(model, jrb.Linf(0.1), x, y, key=jax.random.key(0))
        >>> report.counts, report.robust_accuracy
        (Counts(n_evaluated=4, n_clean_correct=3, n_flipped=1), 0.5)
    """
    monitor = Monitor(read_time_limit(time_limit))
    if certify:
        require_certifiable(goal, detector)
    with open_display(progress, len(threat) if isinstance(threat, Sequence) else 1) as display:
        request = Request.read(
            model,
            threat,
            x,
            y,
            key=key,
            preset=preset,
            attacks=attacks,
            goal=goal,
            surrogate=surrogate,
            search_model=search_model,
            detector=detector,
            features=features,
            checks=checks,
            adapt=adapt,
            strict=strict,
            eot_samples=eot_samples,
            draws=draws,
            row_ids=row_ids,
            folder=folder,
            devices=devices,
            tile=tile,
            fast_gradient=fast_gradient,
            bfloat16_search=bfloat16_search,
            context=context,
        )
        under_one = functools.partial(
            _evaluate, deployed=deployed, display=display, certify=certify
        )
        if isinstance(threat, Sequence):
            return evaluate_union(under_one, request, threat, folder, monitor, each_in_full)
        return under_one(request, threat, folder, monitor)


def _evaluate(
    request: Request,
    threat: Threat,
    folder: str | Path | None,
    monitor: Monitor,
    *,
    deployed: Deployed | None,
    display: Display,
    certify: bool,
) -> EvaluationReport:
    """Under one threat."""
    evaluation = request.under(threat)
    problem, plan, classifier, _ = evaluation
    if np.isfinite(monitor.limit) and problem.placement.spans_hosts:
        raise InputError(
            "time_limit does not work across hosts, whose clocks would part them. Leave it "
            "out: with folder=, a job that is ended goes on from where it was."
        )
    weaker = evaluation.weaker_settings()
    with open_session(problem, evaluation.settings, folder, display, monitor, weaker) as session:
        reporter = Reporter(session, plan.name, targeted=isinstance(request.goal, Targeted))
        session.charge(classifier.cost)
        session.widen_margin(classifier.margin)
        fidelity = _fidelity(session, classifier.model, deployed)
        reporter.checks = [fidelity, *classifier.checks]
        if fidelity.verdict == Verdict.FAIL:
            return _not_attacked(reporter)
        if (report := session.folder.finished_report()) is None:
            try:
                with reporter.following():
                    report = reporter.close(_attack(evaluation, reporter))
            except OutOfTimeError:
                return reporter.out_of_time()
        if certify and (report.certificates is None or report.certificates.out_of_time):
            report = with_certificates(report, request.model, threat, session.problem.rows, monitor)
            session.folder.keep(report)
        if deployed is None:
            return report
        return replace(report, checks=report.checks | {"fidelity": fidelity})


def _attack(evaluation: Evaluation, reporter: Reporter) -> EvaluationReport:
    session = reporter.session
    plan = evaluation.plan
    protocol = AdaptiveProtocol(session, plan, reporter=reporter)
    checks = protocol.evaluate()
    reporter.fields |= protocol.measure_defence()
    if plan.is_checked:
        checks.append(_binarization(session, evaluation.features, plan))
    steps = least_steps(evaluation.problem, session.state, plan.stages)
    report = reporter.finished(checks, budget_in_words(reporter.search, steps), plan.retry_stages)
    problem = evaluation.problem
    is_plain = not problem.model.stochastic and problem.search_model is None
    return replace(
        report,
        flipped_by_checks=report.examples.success & session.state.flipped & ~protocol.searched,
        by_autoattack=plan.is_autoattack and is_plain,
    )


def _not_attacked(reporter: Reporter) -> EvaluationReport:
    """The report of a model that is not the deployed one. The folder is left as it is."""
    session = reporter.session
    session.steps = SavedSteps(Folder(), session.monitor)
    why = "No attack was run, because the fidelity check failed."
    with session.monitor.without_deadline():
        return reporter.finished(not_run(why, "Mend the fidelity check first."), "none")


def _fidelity(session: Session, model: Model, deployed: Deployed | None) -> Check:
    if deployed is None:
        return skipped("fidelity", "No deployed system was given.")
    rows = session.problem.rows
    rows = take_rows(rows, np.random.default_rng(0).permutation(len(rows.x))[:_FIDELITY_ROWS])
    session.charge(Cost(len(rows.x)))
    if not isinstance(deployed, Oracle):
        return check_fidelity(model, deployed, rows.x, context=rows.context)
    session.charge(Cost(len(rows.x)))  # Its answers are read beside the wrapper's own.
    return oracle_fidelity(model, deployed, rows.x, session.problem.threat, rows.context)


def _binarization(session: Session, features: Model | None, plan: Plan) -> Check:
    if features is None:
        return skipped("binarization", "No features were given.")
    # Each row's new head has its own loss, which takes the place of the attack's.
    stages = [
        RunAttack(stage.name, stage.attack.replace(loss=None))
        if isinstance(stage, RunAttack) and stage.attack.loss is not None
        else stage
        for stage in plan.stages
    ]
    same = replace(plan, stages=stages, checks=None)
    return check_binarization(
        session, features, lambda side: AdaptiveProtocol(side, same).evaluate()
    )
