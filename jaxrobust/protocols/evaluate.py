"""`evaluate`: check, attack and report."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.arrays import count, take_rows
from jaxrobust.attacks.base import Attack, GradientAttack
from jaxrobust.checks.black_box import check_black_box
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.checks.fidelity import check_fidelity
from jaxrobust.checks.gradient import check_gradient
from jaxrobust.checks.ladder import LADDER_CHECKS, check_ladder, rungs
from jaxrobust.checks.model import check_fast_gradient, check_model
from jaxrobust.engine.campaign import Campaign, Cost
from jaxrobust.engine.run import require_attack, require_fit
from jaxrobust.engine.task import read_task, sample_order
from jaxrobust.errors import InputError
from jaxrobust.models.host import has_gradient
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.goals import Rule, Targeted, row_losses
from jaxrobust.objectives.losses import Loss, log_odds
from jaxrobust.protocols.presets import PRESETS
from jaxrobust.protocols.progress import progress_bar
from jaxrobust.protocols.race import Race
from jaxrobust.queries.oracle import Oracle
from jaxrobust.reports.evaluation import EvaluationReport
from jaxrobust.reports.report import describe_threat
from jaxrobust.threats.base import Threat

_REQUIRED = ("model", "gradient", *LADDER_CHECKS, "black_box")
_FIDELITY_ROWS = 256
_GRADIENT_ROWS = 16


def evaluate(
    model: Model,
    threat: Threat,
    x: ArrayLike,
    y: Any,
    *,
    key: PRNGKeyArray,
    preset: str = "standard",
    attacks: Sequence[Attack] | Attack | None = None,
    goal: Rule | None = None,
    surrogate: Model | None = None,
    search_model: Model | None = None,
    deployed: Callable[[np.ndarray], Any] | Oracle | None = None,
    checks: bool = True,
    adapt: bool = True,
    strict: bool = False,
    eot_samples: int = 8,
    draws: int = 64,
    row_ids: ArrayLike | None = None,
    devices: Sequence[jax.Device] | int | None = None,
    tile: int | None = None,
    fast_gradient: bool = True,
    progress: bool | None = None,
) -> EvaluationReport:
    """Score the clean set, attack the correct rows, verify each success, and check the search.

    The report gives `robust_accuracy` only if the checks support it.

    Args:
        model: From one of the `from_` functions.
        threat: Such as `Linf(8 / 255)`.
        x: A float batch.
        y: Labels, or whatever a custom goal takes.
        key: Decides every random draw.
        preset: `"quick"`, `"standard"` or `"thorough"`.
        attacks: Your own attacks, in place of the preset. Each gets the survivors of the last.
        goal: Misclassification by default, or `Targeted(targets)`, or `Goal(loss, success)`.
        surrogate: Another model for the same task, for the transfer check.
        search_model: Gives the gradients in place of `model`, which still gives every verdict.
        deployed: The deployed system, as a function of a NumPy batch, or as an `Oracle` to say
            what it returns. If `check_fidelity` fails on a sample of rows, nothing is attacked.
        checks: Without the checks it is faster, and the report is not `reportable`.
        adapt: Whether the preset may soften the model's derivatives. If not, it attacks the
            gradient exactly as given.
        strict: Fail a comparison between attacks on any violation, however small.
        eot_samples: The draws behind each gradient of a stochastic model.
        draws: The fresh draws behind each verdict on a stochastic model.
        row_ids: As in `run`.
        devices: As in `run`.
        tile: As in `run`.
        fast_gradient: As in `run`.
        progress: Whether to show a bar. By default, only on a terminal or in a notebook.

    Example:
        >>> import jaxrobust as jrb
        >>> model = jrb.from_function(lambda x: x[:, 0] - 0.5, output="binary_logit")
        >>> x, y = np.array([[0.55], [0.9], [0.8], [0.2]]), np.array([1, 1, 1, 1])
        >>> report = jrb.evaluate(model, jrb.Linf(0.1), x, y, key=jax.random.key(0))
        >>> report.counts, report.robust_accuracy
        (Counts(n_evaluated=4, n_clean_correct=3, n_flipped=1), 0.5)
    """
    if preset not in PRESETS:
        raise InputError(f"preset must be one of {list(PRESETS)}: got {preset!r}.")
    own = _read_attacks(attacks)
    task, rows = read_task(
        model,
        threat,
        x,
        y,
        key=key,
        goal=goal,
        loss=None,
        default_loss=log_odds,
        search_model=search_model,
        row_ids=row_ids,
    )
    guide = search_model or model
    if not has_gradient(guide):
        raise InputError("The model has no gradient. Give one, or use jrb.evaluate_queries.")
    random = model.stochastic or guide.stochastic
    eot_samples = int(count(eot_samples, "eot_samples")) if random else 1
    options = {"devices": devices, "tile": tile, "fast_gradient": fast_gradient}
    budget = f"the {preset} preset" if own is None else f"{len(own)} given attack(s)"

    with progress_bar(progress) as bar:
        campaign = Campaign(task, rows, draws=int(count(draws, "draws")), progress=bar, **options)
        _check_companions(campaign, surrogate, own)
        found = [_fidelity(campaign, deployed)]
        if found[0].verdict == Verdict.FAIL:
            found += [skipped(n, "The fidelity check failed.", required=True) for n in _REQUIRED]
        else:
            if checks:
                bar("checking the gradient", 0, 1)
                found += [check_model(campaign), *_gradient_checks(campaign, own)]
            if own is None:
                steps = Race(campaign, PRESETS[preset], eot_samples, adapt).run()
                budget += f", in which every survivor had at least {steps} gradient steps"
            for number, attack in enumerate(own or (), start=1):
                campaign.attack(f"{number}. {attack.name}", attack, campaign.survivors)
            if checks:
                ladder = rungs(threat, task.goal, eot_samples)
                found += check_ladder(campaign, ladder, surrogate, strict)
                found.append(check_black_box(campaign, strict))
            else:
                found += [skipped(name, "checks=False.", required=True) for name in _REQUIRED]
        examples = campaign.finish()

    rule = task.goal.describe() + f", on most of {campaign.draws} fresh draws" * model.stochastic
    stated = describe_threat(
        threat,
        rows.x.shape[1:],
        goal=rule,
        knowledge="White box: "
        + ("a search model's" if search_model else "the model's")
        + " gradients",
        budget=budget,
    )
    return EvaluationReport(
        threat_model=stated,
        examples=examples,
        checks={check.name: check for check in found},
        attacks=tuple(campaign.attempts),
        cost=campaign.cost,
        targeted=isinstance(task.goal, Targeted),
    )


def _read_attacks(attacks: Any) -> list[Attack] | None:
    if attacks is None:
        return None
    listed = list(attacks) if isinstance(attacks, list | tuple) else [attacks]
    if not listed:
        raise InputError("attacks is empty, so every row would survive. Leave it out for a preset.")
    return [require_attack(attack) for attack in listed]


def _losses(goal: Rule, attacks: list[Attack]) -> list[Loss]:
    return list(dict.fromkeys(goal.choose_loss(a.loss, a.default_loss) for a in attacks))


def _check_companions(campaign: Campaign, surrogate: Any, attacks: list[Attack] | None) -> None:
    """Refuse now what would otherwise only fail after a long search."""
    task, few = campaign.task, take_rows(campaign.rows, slice(2))
    outputs = campaign.clean.outputs[:2]
    for attack in attacks or []:
        require_fit(attack, task, few)
    for loss in _losses(task.goal, attacks or []):
        jax.eval_shape(lambda loss=loss: row_losses(task.goal, loss, outputs, few.aim))
    for name, other in (("surrogate", surrogate), ("search_model", task.search_model)):
        if other is not None:
            shape = jax.eval_shape(lambda m: m(few.x, task.key), require_model(other, name)).shape
            if shape != outputs.shape:
                raise InputError(
                    f"{name} gives shape {shape[1:]}, and the model {outputs.shape[1:]}. "
                    "They must be for the same task."
                )


def _fidelity(campaign: Campaign, deployed: Callable[[np.ndarray], Any] | Oracle | None) -> Check:
    if deployed is None:
        return skipped("fidelity", "No deployed system was given.")
    x = campaign.rows.x[sample_order(campaign.task.key, campaign.rows.ids)[:_FIDELITY_ROWS]]
    campaign.cost += Cost(len(x))
    if not isinstance(deployed, Oracle):
        return check_fidelity(campaign.task.model, deployed, x)
    return check_fidelity(campaign.task.model, deployed.fn, x, output=deployed.interface.output)


def _gradient_checks(campaign: Campaign, attacks: list[Attack] | None) -> list[Check]:
    """Check the gradient that guides the search, for each loss that it is taken of."""
    task, correct = campaign.task, campaign.clean.correct
    order = sample_order(task.key, campaign.rows.ids)
    sides = [order[side[order]][:_GRADIENT_ROWS] for side in (correct, ~correct)]
    rows = take_rows(campaign.rows, np.concatenate(sides))
    goal = Targeted(rows.aim.target) if isinstance(task.goal, Targeted) else task.goal
    if not (campaign.clean.outputs < np.inf).all():
        return [skipped("gradient", "The model check failed.", required=True)]
    found = []
    guided = [attack for attack in attacks or [] if isinstance(attack, GradientAttack)]
    for loss in _losses(task.goal, guided) or [task.loss]:
        check = check_gradient(
            task.search_model or task.model,
            rows.x,
            rows.aim.y,
            key=task.key,
            loss=loss,
            goal=goal,
            bounds=(task.threat.lower, task.threat.upper),
        )
        campaign.cost += Cost(check.evidence["forwards"], check.evidence["backwards"])
        name = f"gradient ({check.evidence['loss']})" if found else "gradient"
        found.append(replace(check, name=name))
    return [*found, check_fast_gradient(campaign)]
