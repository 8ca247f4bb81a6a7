"""What a white-box protocol refuses and checks before it spends anything on a search."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.attacks.base import Attack, GradientAttack
from jaxrobust.checks.check import Check, skipped
from jaxrobust.checks.fidelity import check_fidelity
from jaxrobust.checks.gradient import check_gradient
from jaxrobust.checks.model import check_fast_gradient
from jaxrobust.engine.campaign import Campaign, Cost
from jaxrobust.engine.run import require_fit
from jaxrobust.engine.task import sample_order
from jaxrobust.errors import InputError
from jaxrobust.models.host import has_gradient
from jaxrobust.models.model import require_model
from jaxrobust.objectives.goals import Rule, Targeted, row_losses
from jaxrobust.objectives.losses import Loss, margin
from jaxrobust.queries.oracle import Oracle

_FIDELITY_ROWS = 256
_GRADIENT_ROWS = 16
_TINY_LOGITS = 1e-6


def _losses(goal: Rule, attacks: list[Attack]) -> list[Loss]:
    return list(dict.fromkeys(goal.choose_loss(a.loss, a.default_loss) for a in attacks))


def refuse_misfits(campaign: Campaign, surrogate: Any, attacks: list[Attack] | None) -> None:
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
            if not has_gradient(other):
                raise InputError(f"{name} has no gradient, so no attack can be run on it.")
            if shape != outputs.shape:
                raise InputError(
                    f"{name} gives shape {shape[1:]}, and the model {outputs.shape[1:]}. "
                    "They must be for the same task."
                )


def fidelity_check(
    campaign: Campaign, deployed: Callable[[np.ndarray], Any] | Oracle | None
) -> Check:
    """Compare the model with the deployed system, on a sample of the rows."""
    if deployed is None:
        return skipped("fidelity", "No deployed system was given.")
    x = campaign.rows.x[sample_order(campaign.task.key, campaign.rows.ids)[:_FIDELITY_ROWS]]
    campaign.cost += Cost(len(x))
    if not isinstance(deployed, Oracle):
        return check_fidelity(campaign.task.model, deployed, x)
    return check_fidelity(campaign.task.model, deployed.fn, x, output=deployed.interface.output)


def gradient_checks(campaign: Campaign, attacks: list[Attack] | None) -> list[Check]:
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
    # Differences of a softmax's loss cannot resolve logits that are all nearly equal.
    tiny = task.goal.classifies and np.abs(campaign.clean.outputs).max() < _TINY_LOGITS
    for loss in [margin] if tiny else _losses(task.goal, guided) or [task.loss]:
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
