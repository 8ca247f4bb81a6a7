"""`evaluate`: check, attack, adapt and report."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.api.plan import Plan
from jaxrobust.api.request import Request, read_time_limit
from jaxrobust.api.union import evaluate_union
from jaxrobust.arrays import take_rows
from jaxrobust.attacks.base import Attack
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.checks.fidelity import check_fidelity
from jaxrobust.checks.randomness import attack_one_draw, can_freeze
from jaxrobust.checks.sanity import SanityCheck
from jaxrobust.checks.suite import not_run
from jaxrobust.core.records import Cost
from jaxrobust.host.adaptation import Adapter
from jaxrobust.host.binarization import check_binarization
from jaxrobust.host.detector import Detector, Evasion
from jaxrobust.host.oracle_fidelity import oracle_fidelity
from jaxrobust.host.partial import Keeper
from jaxrobust.host.progress import open_display
from jaxrobust.host.reporting import budget_in_words, least_steps, randomness_of
from jaxrobust.host.search import checked_search
from jaxrobust.host.session import Session, open_session
from jaxrobust.models.model import Model
from jaxrobust.objectives.evasion import Evade
from jaxrobust.objectives.goals import Rule, Targeted
from jaxrobust.queries.oracle import Oracle
from jaxrobust.reports.evaluation import EvaluationReport
from jaxrobust.runtime.devices import Devices
from jaxrobust.runtime.meshes import on_auto_axes
from jaxrobust.runtime.watch import OutOfTimeError, Watch
from jaxrobust.stages.presets import smooth
from jaxrobust.stages.round import guided
from jaxrobust.stages.stage import RunAttack, Stage
from jaxrobust.threats.base import Threat

TRIAL_ATTACK, LONG_ATTACK = smooth(30), smooth(100)
"""What repairs are tried with on a sample, and what the best of them then give every row."""
_FIDELITY_ROWS = 256


@on_auto_axes
def evaluate(
    model: Model,
    threat: Threat | Sequence[Threat],
    x: Any,
    y: Any = None,
    *,
    key: PRNGKeyArray,
    preset: str | Sequence[Stage] = "standard",
    attacks: Sequence[Attack] | Attack | None = None,
    goal: Rule | None = None,
    surrogate: Model | None = None,
    search_model: Model | None = None,
    detector: Detector | Model | None = None,
    features: Model | None = None,
    deployed: Callable[[np.ndarray], Any] | Oracle | None = None,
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
) -> EvaluationReport:
    """Score the clean set, attack the correct rows, verify each success, and check the search.

    The report gives `robust_accuracy` only if the checks support it.

    Args:
        model: From one of the `from_` functions.
        threat: Such as `Linf(8 / 255)`. A list is their union: see `UnionReport`.
        x: A float array, a memory map, a PyTorch tensor, or an iterable of batches, each of `x`
            or of `(x, y)`.
        y: Labels, or whatever a custom goal takes.
        key: Decides every random draw.
        preset: `"quick"`, `"standard"` or `"thorough"`, or a list of stages.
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
            `unfinished`, and not `reportable`. The clean rows are always scored.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model = jrb.from_function(lambda x: x[:, 0] - 0.5, output="binary_logit")
        >>> x, y = np.array([[0.55], [0.9], [0.8], [0.2]]), np.array([1, 1, 1, 1])
        >>> report = jrb.evaluate(model, jrb.Linf(0.1), x, y, key=jax.random.key(0))
        >>> report.counts, report.robust_accuracy
        (Counts(n_evaluated=4, n_clean_correct=3, n_flipped=1), 0.5)
    """
    arguments: dict[str, Any] = dict(locals())
    watch = Watch(read_time_limit(time_limit))
    if isinstance(threat, list | tuple):
        with open_display(progress, len(threat)) as display:
            arguments["progress"] = display
            return evaluate_union(evaluate, **arguments)
    with open_display(progress) as display:
        request = Request.read(arguments)
        where = folder, display, watch, request.weaker_settings()
        with open_session(request.problem, request.settings, *where) as session:
            classifier = request.classifier
            session.charge(classifier.cost)
            session.widen_margin(classifier.margin)
            keeper = Keeper(session, request.plan.name, targeted=isinstance(goal, Targeted))
            keeper.checks = [_fidelity(session, classifier.model, deployed), *classifier.checks]
            if keeper.checks[0].verdict == Verdict.FAIL:
                session.detach()
                why = "No attack was run, because the fidelity check failed."
                skips = not_run(why, "Mend the fidelity check first.")
                with watch.excused():
                    return keeper.finished([*keeper.checks, *skips], "none")
            try:
                with keeper.following():
                    return _attack(session, request, keeper)
            except OutOfTimeError:
                return keeper.out_of_time()


def _attack(session: Session, request: Request, keeper: Keeper) -> EvaluationReport:
    plan = request.plan
    found, fields = _search(session, plan, keeper)
    keeper.fields |= fields
    found += [_binarization(session, request.features, plan)] if plan.is_checked else []
    steps = least_steps(request.problem, session.state, plan.stages)
    return keeper.finished([*keeper.checks, *found], budget_in_words(keeper.search, steps))


def _search(
    session: Session, plan: Plan, keeper: Keeper | None = None
) -> tuple[list[Check], dict[str, Any]]:
    """The checks, and the report's fields on how the search was adapted to the defence."""
    evasion = Evasion(session) if isinstance(session.problem.goal, Evade) else None
    noise = 0.0

    def search(adapter: Adapter) -> None:
        nonlocal noise
        noise, stages = settle(session, plan, evasion), plan.stages
        if keeper is not None:
            keeper.gradient_checks = adapter.checks
            keeper.fields |= {"obstacles": adapter.obstacles}
            keeper.fields |= {"adaptations": tuple(adapter.adaptations)}
            stages = stages if session.suffix else list(keeper.take_over(stages))
        session.run(stages)
        adapter.follow_up(LONG_ATTACK)

    later = plan.later_checks() if plan.is_checked else None
    options: dict[str, Any] = {"adapt": plan.adapt, "trial": TRIAL_ATTACK}
    checks, adapter = checked_search(session, plan.stages, search, later, **options)
    problem = session.problem
    frozen = session.map(attack_one_draw) if can_freeze(problem) else None
    return checks, {
        "obstacles": adapter.obstacles,
        "adaptations": tuple(adapter.adaptations),
        "randomness": frozen and randomness_of(problem.eot_samples, noise, frozen),
        "detection": evasion and evasion.trade_off(guided(LONG_ATTACK, problem)),
    }


def settle(session: Session, plan: Plan, evasion: Evasion | None) -> float:
    """Choose the draws behind a gradient and a detector's weight. Give the gradient's noise."""
    samples, noise = session.on_sample(plan.choose_draws)
    session.problem = replace(session.problem, eot_samples=samples)
    if evasion is not None and not session.suffix:
        evasion.balance(guided(TRIAL_ATTACK, session.problem))
    return noise


def _fidelity(session: Session, model: Model, deployed: Any) -> Check:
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
    return check_binarization(session, features, lambda side: _search(side, same))
