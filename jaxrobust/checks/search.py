"""Checks of the search itself: that it converged, responded, and gained from what should help it.

The signs come from Carlini et al. 2019 (arXiv 1902.06705) and Pintor et al. 2022
(arXiv 2106.09947).
"""

from typing import Any

import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.checks.inequality import FIRST_SAMPLE
from jaxrobust.checks.sample import Sample, judged
from jaxrobust.core.campaign import Campaign
from jaxrobust.objectives.goals import likeliest_targets
from jaxrobust.statistics import lower_bound
from jaxrobust.threats.l0 import L0

_STILL_RISING = 0.05
"""The share of the rows on which a search may have stopped short."""
_LEAST_GAIN, _LEAST_MOVE = 0.1, 1e-6
_EOT_FACTOR = 4


def check_convergence(sample: Sample) -> Check:
    """Go on from where the search stopped, and see whether the loss was still rising."""
    campaign, first = sample.campaign, sample.rows[:FIRST_SAMPLE]
    rows = first[~campaign.flipped[first]]
    before, clean = campaign.worst.loss[rows], campaign.clean.loss[rows]
    failed_before = campaign.worst.failure[rows]
    attack = sample.pgd(20, step_size=0.25, decay=1)
    after = campaign.attack(sample.named("check: 20 more steps"), attack, rows, warm=True)
    with np.errstate(invalid="ignore"):
        gain = after.loss - before
        # A gain matters if it is a real part of the climb, and would soon close the gap.
        near = gain > -0.5 * before if campaign.task.goal.classifies else after.met
        rising = (gain > _LEAST_GAIN * (before - clean)) & (after.met | near) & (gain > 0)
    if campaign.task.model.stochastic:
        rising &= after.failure > failed_before + 0.25
    counts = {"rows": len(first), "rising": int(rising.sum()), "flips": int(after.met.sum())}
    verdict = (
        Verdict.FAIL if lower_bound(rising.sum(), len(first)) > _STILL_RISING else Verdict.PASS
    )
    finding = (
        "From where the search stopped, 20 more steps raised the loss markedly on {rising} of "
        "{rows} rows, and flipped {flips}."
    )
    advice = "The search stopped too soon. Use a stronger preset, or more or longer steps."
    return judged("convergence", verdict, finding.format(**counts), counts, advice)


def check_eot(sample: Sample) -> Check:
    """See whether what the search left collapses under several times its draws."""
    campaign = sample.campaign
    if not campaign.task.model.stochastic:
        return skipped("eot", "The model is not stochastic.")
    searched, draws = campaign.worst.failure[sample.rows], _EOT_FACTOR * sample.eot_samples
    averaged = sample.flips(f"check: {draws} draws", sample.pgd(20, eot_samples=draws))
    advice = "Robustness collapses under EOT. Raise eot_samples, on your own attacks too."
    search = "the search", lambda n: searched[:n]
    return sample.compare("eot", search, (f"20 steps of {draws} draws", averaged), advice)


def check_response(sample: Sample) -> Check:
    """Fail if the loss stays where it was, whatever the steps, their size and the restarts."""
    campaign = sample.campaign
    if not np.any(campaign.task.threat.eps):
        return skipped("response", "eps is zero, so nothing can move.")
    names = ("1 step", "20 steps", "200 steps x 10")
    runs = [sample.verdicts[f"ladder: {name}"] for name in names]
    n = min(len(run.loss) for run in runs)
    rows, met = sample.rows[:n], np.stack([run.met[:n] for run in runs])
    clean = _heights(campaign, take_rows(campaign.clean, rows), rows)
    with np.errstate(invalid="ignore"):
        gain = (
            np.max([_heights(campaign, take_rows(run, slice(n)), rows) for run in runs], axis=0)
            - clean
        )
    survived = ~met.any(0)
    still = survived & ~np.any(gain > _LEAST_MOVE * np.abs(clean), axis=0)
    counts = {"rows": n, "survivors": int(survived.sum()), "unmoved": int(still.sum())}
    ignored = np.ptp(met.sum(1)) <= 0.02 * n and 2 * still.sum() > survived.sum()
    finding = (
        "1, 20 and 200 x 10 steps flipped {} of {rows} rows. The loss did not rise on {unmoved} of "
        "the {survivors} survivors."
    ).format(", ".join(map(str, met.sum(1))), **counts)
    return judged("response", Verdict.FAIL if ignored else Verdict.PASS, finding, counts)


def _heights(campaign: Campaign, judged: Any, rows: np.ndarray) -> np.ndarray:
    """The loss, and the margin, which still moves where the logits are too small for the loss."""
    goal = campaign.task.goal
    if not goal.steerable:
        return judged.loss[None]
    y = campaign.rows.aim.y[rows]
    rivals = likeliest_targets(goal.logits(judged.outputs), y, 1, np)[:, 0]
    return np.stack([judged.loss, goal.toward(judged.outputs, y, rivals)])


def check_radius(sample: Sample) -> Check:
    """Twice the radius holds every point that the first did, so success must not fall."""
    threat, attack = sample.campaign.task.threat, sample.pgd(20)
    if not np.any(threat.eps) or np.isinf(threat.eps).all():
        return skipped("radius", "Doubling this eps changes nothing.")
    # Steps keep their length, so that room is the only difference.
    patient = attack if isinstance(threat, L0) else sample.pgd(40, step_size=0.5, decay=1)
    wider = sample.flips("check: twice the radius", patient, threat=threat.with_eps(2 * threat.eps))
    usual = sample.flips("ladder: 20 steps", attack)
    return sample.compare("radius", ("twice the radius", wider), ("the radius itself", usual))
