"""The check that a search with scores alone does not beat the one with gradients."""

from jaxrobust.attacks.nes import NES
from jaxrobust.attacks.query import QueryAttack
from jaxrobust.attacks.square import Square
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.checks.inequality import FIRST_SAMPLE
from jaxrobust.checks.sample import Sample
from jaxrobust.threats.base import Threat

_QUERIES = 1000
_ADVICE = (
    "The gradients mislead, or the white-box search is too weak. Try a stronger preset, wrap rough "
    "steps in jrb.bpda, or give a smooth search_model."
)


def score_based_attack(threat: Threat, queries: int) -> QueryAttack:
    """The strongest attack on scores that suits the threat."""
    return Square(queries) if isinstance(threat, Square.norms) else NES(queries)


def check_black_box(sample: Sample) -> Check:
    """Compare an independent score-based run with all that gradients flipped."""
    campaign = sample.campaign
    attack = score_based_attack(campaign.task.threat, _QUERIES)
    white_box = campaign.flipped_by_gradients[sample.rows]
    if campaign.task.model.stochastic:
        white_box = campaign.worst.failure[sample.rows]
    # Only a row that gradients left standing can count against them, so those are asked first.
    first = sample.rows[:FIRST_SAMPLE]
    left = first[white_box[:FIRST_SAMPLE] <= 0.5]
    if not (
        campaign.attack(sample.named(f"check: {attack.name}"), attack, left).failure > 0.5
    ).any():
        finding = f"Gradients left {len(left)} of {len(first)} rows. {attack.name} flipped none."
        return Check(
            "black_box", Verdict.PASS, finding, evidence={"rows": len(first), "only_weak": 0}
        )
    black_box = attack.name, sample.flips(f"check: {attack.name}", attack)
    return sample.compare(
        "black_box", ("the white-box search", lambda n: white_box[:n]), black_box, _ADVICE
    )
