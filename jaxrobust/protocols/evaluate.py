"""`evaluate`: check, attack and report."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.arrays import count
from jaxrobust.attacks.base import Attack
from jaxrobust.checks.black_box import check_black_box
from jaxrobust.checks.check import Verdict, skipped
from jaxrobust.checks.ladder import LADDER_CHECKS, check_ladder, rungs
from jaxrobust.checks.model import check_model
from jaxrobust.engine.campaign import Campaign
from jaxrobust.engine.devices import read_devices
from jaxrobust.engine.run import require_attack
from jaxrobust.engine.task import read_task
from jaxrobust.errors import InputError
from jaxrobust.models.host import has_gradient
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.goals import Rule, Targeted
from jaxrobust.objectives.losses import log_odds
from jaxrobust.protocols.preflight import fidelity_check, gradient_checks, refuse_misfits
from jaxrobust.protocols.presets import PRESETS
from jaxrobust.protocols.progress import progress_bar
from jaxrobust.protocols.race import Race
from jaxrobust.queries.oracle import Oracle
from jaxrobust.reports.evaluation import EvaluationReport
from jaxrobust.reports.report import ThreatModel, describe_threat
from jaxrobust.threats.base import Threat

_REQUIRED = ("model", "gradient", *LADDER_CHECKS, "black_box")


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
    if surrogate is not None and require_model(surrogate, "surrogate").on_host:
        devices = read_devices(devices)[:1]
    options: dict[str, Any] = {"devices": devices, "tile": tile, "fast_gradient": fast_gradient}
    budget = f"the {preset} preset" if own is None else f"{len(own)} given attack(s)"

    with progress_bar(progress) as bar:
        campaign = Campaign(task, rows, draws=int(count(draws, "draws")), progress=bar, **options)
        refuse_misfits(campaign, surrogate, own)
        found = [fidelity_check(campaign, deployed)]
        if found[0].verdict == Verdict.FAIL:
            found += [skipped(n, "The fidelity check failed.", required=True) for n in _REQUIRED]
        else:
            if checks:
                bar("checking the gradient", 0, 1)
                found += [check_model(campaign), *gradient_checks(campaign, own)]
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

    return EvaluationReport(
        threat_model=_threat_model(campaign, budget),
        examples=examples,
        checks={check.name: check for check in found},
        attacks=tuple(campaign.attempts),
        cost=campaign.cost,
        targeted=isinstance(task.goal, Targeted),
    )


def _threat_model(campaign: Campaign, budget: str) -> ThreatModel:
    task, rule = campaign.task, campaign.task.goal.describe()
    if task.model.stochastic:
        rule += f", on most of {campaign.draws} fresh draws"
    source = "the model" if task.search_model is None else "a search model"
    knowledge, features = f"White box, with the gradients of {source}", campaign.rows.x.shape[1:]
    return describe_threat(task.threat, features, goal=rule, knowledge=knowledge, budget=budget)


def _read_attacks(attacks: Any) -> list[Attack] | None:
    if attacks is None:
        return None
    listed = list(attacks) if isinstance(attacks, list | tuple) else [attacks]
    if not listed:
        raise InputError("attacks is empty, so every row would survive. Leave it out for a preset.")
    return [require_attack(attack) for attack in listed]
