"""What a white-box protocol refuses and checks before it spends anything on a search."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxrobust.api.presets import PRESETS
from jaxrobust.arrays import take_rows
from jaxrobust.attacks.base import Attack
from jaxrobust.checks.check import Check, skipped
from jaxrobust.checks.fidelity import check_fidelity
from jaxrobust.checks.gradient import check_gradient
from jaxrobust.core.campaign import Campaign
from jaxrobust.core.records import Cost
from jaxrobust.core.run import require_attack, require_fit
from jaxrobust.core.task import sample_order
from jaxrobust.errors import InputError
from jaxrobust.models.host import has_gradient
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.goals import Rule, row_losses
from jaxrobust.objectives.losses import Loss, margin
from jaxrobust.queries.oracle import Oracle
from jaxrobust.transforms.precision import in_float32, uses_half_precision

_FIDELITY_ROWS = 256
_GRADIENT_ROWS = 16
_TINY_LOGITS = 1e-6


def require_preset(preset: Any) -> None:
    """Refuse any other name."""
    if not isinstance(preset, str) or preset not in PRESETS:
        raise InputError(f"preset must be one of {list(PRESETS)}: got {preset!r}.")


def read_attacks(attacks: Any) -> list[Attack] | None:
    """Accept one attack, several, or `None` for a preset."""
    if attacks is None:
        return None
    listed = list(attacks) if isinstance(attacks, list | tuple) else [attacks]
    if not listed:
        raise InputError("attacks is empty, so every row would survive. Leave it out for a preset.")
    return [require_attack(attack) for attack in listed]


def _losses(goal: Rule, attacks: list[Attack]) -> list[Loss]:
    return list(dict.fromkeys(goal.choose_loss(a.loss, a.default_loss) for a in attacks))


def refuse_misfits(
    campaign: Campaign, surrogate: Any, attacks: list[Attack] | None, guided: bool = True
) -> None:
    """Refuse now what would otherwise only fail after a long search."""
    task, few = campaign.task, take_rows(campaign.rows, slice(2))
    outputs = campaign.clean.outputs[:2]
    if guided and not has_gradient(campaign.guide):
        raise InputError("The model has no gradient. Give one, or use jrb.evaluate_queries.")
    for attack in attacks or []:
        require_fit(attack, task, few)
    for loss in _losses(task.goal, attacks or []):
        jax.eval_shape(lambda loss=loss: row_losses(task.goal, loss, outputs, few.aim))
    for name, other in (("surrogate", surrogate), ("search_model", task.search_model)):
        if other is not None:
            shape = jax.eval_shape(
                lambda m, x: m(x, task.key), require_model(other, name), few.x
            ).shape
            if not has_gradient(other):
                raise InputError(f"{name} has no gradient, so no attack can be run on it.")
            if shape != outputs.shape:
                raise InputError(
                    f"{name} gives shape {shape[1:]}, and the model {outputs.shape[1:]}. "
                    "They must be for the same task."
                )


def fidelity_check(
    campaign: Campaign, model: Model, deployed: Callable[[np.ndarray], Any] | Oracle | None
) -> Check:
    """Compare the model with the deployed system, on a sample of the rows."""
    if deployed is None:
        return skipped("fidelity", "No deployed system was given.")
    x = campaign.rows.x[sample_order(campaign.task.key, campaign.rows.ids)[:_FIDELITY_ROWS]]
    campaign.charge(Cost(len(x)))
    if not isinstance(deployed, Oracle):
        return check_fidelity(model, deployed, x)
    return check_fidelity(model, deployed.fn, x, output=deployed.interface.output)


def gradient_checks(campaign: Campaign, guide: Model, attacks: list[Attack] | None) -> list[Check]:
    """Check a gradient that is to guide the search, for each loss that it is taken of."""
    task, correct = campaign.task, campaign.clean.correct
    if not (campaign.clean.outputs < np.inf).all():
        return [skipped("gradient", "The model check failed.", required=True)]
    order = sample_order(task.key, campaign.rows.ids)
    sides = [order[side[order]][:_GRADIENT_ROWS] for side in (correct, ~correct)]
    rows = take_rows(campaign.rows, np.concatenate(sides))
    options = {"key": task.key, "goal": task.goal.with_targets(rows.aim.target)}
    options["bounds"] = task.threat.lower, task.threat.upper

    def checked(model: Model, x: Any, loss: Loss) -> Check:
        check = check_gradient(model, x, rows.aim.y, loss=loss, **options)
        campaign.charge(Cost(check.evidence["forwards"], check.evidence["backwards"]))
        return check

    found: list[Check] = []
    guided = [attack for attack in attacks or [] if attack.uses_gradient]
    # Differences of a softmax's loss cannot resolve logits that are all nearly equal.
    tiny = task.goal.classifies and np.abs(campaign.clean.outputs).max() < _TINY_LOGITS
    for loss in [margin] if tiny else _losses(task.goal, guided) or [task.loss]:
        check = checked(guide, rows.x, loss)
        blurred = not check.passed and check.cause not in ("zero", "non_finite")
        if blurred and not guide.on_host and uses_half_precision(guide, rows.x, task.key):
            check = checked(in_float32(guide, rows.x.dtype), rows.x.astype(np.float32), loss)
            check = replace(check, finding=f"On a float32 copy of the program: {check.finding}")
        found.append(
            replace(check, name=f"gradient ({check.evidence['loss']})" if found else "gradient")
        )
    return found
