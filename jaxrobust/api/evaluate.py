"""`evaluate`: check, attack, adapt and report."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.api.batches import read_data
from jaxrobust.api.detector import Detector, guarded
from jaxrobust.api.preflight import (
    fidelity_check,
    read_attacks,
    refuse_misfits,
    require_preset,
)
from jaxrobust.api.scrutiny import not_run
from jaxrobust.api.search import Orders, Search
from jaxrobust.api.session import Placement, open_session
from jaxrobust.arrays import count
from jaxrobust.attacks.base import Attack
from jaxrobust.checks.binarization import check_binarization
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.core.campaign import Campaign
from jaxrobust.core.devices import read_devices
from jaxrobust.core.task import read_draws, read_task
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.goals import Rule, Targeted
from jaxrobust.objectives.losses import log_odds
from jaxrobust.queries.oracle import Oracle
from jaxrobust.reports.evaluation import EvaluationReport
from jaxrobust.threats.base import Threat


def evaluate(
    model: Model,
    threat: Threat,
    x: Any,
    y: Any = None,
    *,
    key: PRNGKeyArray,
    preset: str = "standard",
    attacks: Sequence[Attack] | Attack | None = None,
    goal: Rule | None = None,
    surrogate: Model | None = None,
    search_model: Model | None = None,
    detector: Detector | Model | None = None,
    features: Model | None = None,
    deployed: Callable[[np.ndarray], Any] | Oracle | None = None,
    checks: bool = True,
    adapt: bool = True,
    strict: bool = False,
    eot_samples: int | None = None,
    draws: int = 64,
    row_ids: ArrayLike | None = None,
    folder: str | Path | None = None,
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
        x: A float array, a memory map, a PyTorch tensor, or an iterable of batches, each of `x`
            or of `(x, y)`.
        y: Labels, or whatever a custom goal takes.
        key: Decides every random draw.
        preset: `"quick"`, `"standard"` or `"thorough"`.
        attacks: Your own attacks, in place of the preset. Each gets the survivors of the last.
        goal: Misclassification by default, or `Targeted(targets)`, or `Goal(loss, success)`.
        surrogate: Another model for the same task, for the transfer check.
        search_model: Gives the gradients in place of `model`, which still gives every verdict.
            It is used as it is, with no repair.
        detector: A `Detector`, or a score that flags a row above zero. A success must evade it.
        features: The model up to its last layer, for the binarization test.
        deployed: The deployed system, as a function of a NumPy batch, or as an `Oracle` to say
            what it returns. If `check_fidelity` fails on a sample of rows, nothing is attacked.
        checks: Without the checks it is faster, and the report is not `reportable`.
        adapt: Whether to find and repair what hides the gradient, and let the preset soften the
            model's derivatives. If not, it attacks the gradient exactly as given.
        strict: Fail a comparison between attacks on any violation, however small.
        eot_samples: The draws behind each gradient of a stochastic model. By default, as many as
            its measured noise calls for.
        draws: The fresh draws behind each verdict on a stochastic model.
        row_ids: As in `run`.
        folder: Where to save the run as it goes, and its report at the end. Called again with the
            same arguments, it goes on from there.
        devices: As in `run`. Under `jax.distributed`, pass `jax.devices()` to span all hosts.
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
    require_preset(preset)
    x, y = read_data(x, y, needs_labels=goal is None)
    system, rule = guarded(model, goal, detector)
    others = {"surrogate": surrogate, "search_model": search_model, "features": features}
    if any(
        other is not None and require_model(other, name).on_host for name, other in others.items()
    ):
        devices = read_devices(devices)[:1]
    surrogate, search_model = (
        m and guarded(m, goal, detector)[0] for m in (surrogate, search_model)
    )
    options = {"key": key, "goal": rule, "search_model": search_model, "row_ids": row_ids}
    task, rows = read_task(system, threat, x, y, loss=None, default_loss=log_odds, **options)
    samples = None if eot_samples is None else int(count(eot_samples, "eot_samples"))
    orders = Orders(preset, read_attacks(attacks), adapt, checks, strict, samples, surrogate)
    settings = {"protocol": "evaluate", "features": features, **vars(orders)}
    placement = Placement(devices, tile, fast_gradient, folder, progress)
    with open_session(task, rows, settings, placement, draws=read_draws(draws, system)) as session:
        campaign = session.campaign
        refuse_misfits(campaign, surrogate, orders.attacks)
        found, search = [fidelity_check(campaign, model, deployed)], Search(campaign, orders)
        faithful = found[0].verdict != Verdict.FAIL
        session = session if faithful else session.detached()
        found += search.run() if faithful else not_run("The fidelity check failed.")
        if faithful and checks:
            found.append(_binarization(campaign, features, orders))
        return session.report(
            EvaluationReport,
            found,
            search.budget,
            targeted=isinstance(goal, Targeted),
            obstacles=search.adapter.obstacles,
            adaptations=tuple(search.adapter.adaptations),
            randomness=search.randomness() if faithful else None,
            detection=search.detection,
        )


def _binarization(campaign: Campaign, features: Model | None, orders: Orders) -> Check:
    if features is None:
        return skipped("binarization", "No features were given.")
    # Each row's new head has its own loss, which takes the place of the attack's.
    attacks = orders.attacks and [
        a if a.loss is None else a.replace(loss=None) for a in orders.attacks
    ]
    same = replace(orders, attacks=attacks, checks=False)
    return check_binarization(campaign, features, lambda planted: Search(planted, same).run())
