"""`minimum_perturbation`: each correct row's smallest verified distance, with its population."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxrobust.api.adaptation import Adapter
from jaxrobust.api.batches import read_data
from jaxrobust.api.descent import EFFORTS, Descent
from jaxrobust.api.preflight import (
    gradient_checks,
    read_attacks,
    refuse_misfits,
    require_preset,
)
from jaxrobust.api.scrutiny import Scrutiny, masking_checks
from jaxrobust.api.session import Placement, open_session
from jaxrobust.api.unlabelled import own_predictions
from jaxrobust.attacks import Attack, RadiusSearch
from jaxrobust.checks.check import Check
from jaxrobust.checks.distances import check_near_zero
from jaxrobust.checks.sample import Sample
from jaxrobust.core.campaign import Campaign
from jaxrobust.core.records import Cost
from jaxrobust.core.task import read_task
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.goals import Rule
from jaxrobust.objectives.losses import margin
from jaxrobust.reports.minimum import OWN_PREDICTION, MinimumPerturbationReport
from jaxrobust.threats.base import Threat


def minimum_perturbation(
    model: Model,
    threat: Threat,
    x: Any,
    y: Any = None,
    *,
    key: PRNGKeyArray,
    preset: str = "standard",
    attacks: Sequence[Attack] | Attack | None = None,
    goal: Rule | None = None,
    search_model: Model | None = None,
    checks: bool = True,
    adapt: bool = True,
    row_ids: Any = None,
    folder: str | Path | None = None,
    devices: Sequence[jax.Device] | int | None = None,
    tile: int | None = None,
    fast_gradient: bool = True,
    progress: bool | None = None,
) -> MinimumPerturbationReport:
    """Score the clean set, and find the smallest change that flips each correct row.

    The standard preset takes about 2,000 gradient steps a row. The masking checks are run at the
    median distance, and gate the distances as they gate `evaluate`.

    Args:
        model: A deterministic model.
        threat: The norm and the bounds. Its eps caps the search, and may be infinite within bounds.
        x: As in `evaluate`.
        y: Labels. Without any, success is a change of the model's own first prediction.
        key: Decides every random draw.
        preset: `"quick"`, `"standard"` or `"thorough"`.
        attacks: Your own, in place of the preset. Each runs on every correct row, and one with a
            fixed radius is wrapped in a `RadiusSearch`.
        goal: As in `evaluate`.
        search_model: As in `evaluate`.
        checks: As in `evaluate`.
        adapt: As in `evaluate`.
        row_ids: As in `run`.
        folder: As in `evaluate`.
        devices: As in `evaluate`.
        tile: As in `run`.
        fast_gradient: As in `run`.
        progress: As in `evaluate`.

    Example:
        >>> import jaxrobust as jrb
        >>> model = jrb.from_function(lambda x: x[:, 0] - 0.5, output="binary_logit")
        >>> x, y = np.array([[0.6], [0.7], [0.9], [0.2]]), np.array([1, 1, 1, 1])
        >>> report = minimum_perturbation(model, jrb.Linf(0.3), x, y, key=jax.random.key(0))
        >>> round(report.mean_distance, 2), round(report.median_distance, 2)
        (0.15, 0.2)
    """
    require_preset(preset)
    if require_model(model).stochastic:
        raise InputError(
            "A stochastic model flips by chance at any distance, so it has no smallest one. "
            "Use jrb.evaluate at several radii."
        )
    own = read_attacks(attacks)
    own = own and [attack if attack.minimises else RadiusSearch(attack) for attack in own]
    x, y = read_data(x, y, needs_labels=False)
    labels, spent = own_predictions(model, threat, x, key, goal) if y is None else (y, Cost())
    options = {"key": key, "goal": goal, "search_model": search_model, "row_ids": row_ids}
    task, rows = read_task(model, threat, x, labels, loss=None, default_loss=margin, **options)
    settings = {
        "protocol": "minimum",
        "preset": preset,
        "attacks": own,
        "checks": checks,
        "adapt": adapt,
    }
    placement = Placement(devices, tile, fast_gradient, folder, progress)
    with open_session(task, rows, settings, placement, nearest=True, narrowing=(4, 4)) as session:
        campaign = session.campaign
        campaign.charge(spent)
        refuse_misfits(campaign, None, own)
        found, adapter = _search(campaign, preset, own, checks, adapt)
        found.append(check_near_zero(campaign.worst.distance[campaign.flipped], campaign.rows.x))
        names = ", ".join(dict.fromkeys(a.attack for a in campaign.attempts if ":" not in a.name))
        budget = f"the {preset} preset" if own is None else f"{len(own)} given attack(s)"
        return session.report(
            MinimumPerturbationReport,
            found,
            f"{budget}, with {names}, and eps as the cap",
            OWN_PREDICTION * (y is None),
            obstacles=adapter.obstacles,
            adaptations=tuple(adapter.adaptations),
        )


def _search(
    campaign: Campaign, preset: str, own: list[Attack] | None, checks: bool, adapt: bool
) -> tuple[list[Check], Adapter]:
    def search(suffix: str) -> None:
        if own is None:
            Descent(campaign, EFFORTS[preset], adapt, suffix).run()
        for number, attack in enumerate(own or (), start=1):
            campaign.attack(
                f"{number}. {attack.name}{suffix}", attack, np.flatnonzero(campaign.clean.correct)
            )

    def check(suffix: str) -> list[Check]:
        found = np.where(campaign.flipped, campaign.worst.distance, np.inf)[campaign.clean.correct]
        # Midway between two rows' distances, rounding decides no comparison.
        middle = np.sort(found)[(len(found) - 1) // 2 :][:2].mean()
        with campaign.within(float(middle) * (1.01 if len(found) == 1 else 1)):
            return masking_checks(Sample(campaign, 1, False, suffix), None)

    trial = Descent(campaign, 1, adapt).scout
    gradient = (lambda guide: gradient_checks(campaign, guide, own)) if checks else None
    adapter = Adapter(campaign, adapt, trial, gradient)
    return Scrutiny(search, check if checks else None).run(campaign, adapter), adapter
