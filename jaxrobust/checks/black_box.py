"""The check that a search with scores alone does not beat the one with gradients."""

from jaxrobust.attacks.nes import NES
from jaxrobust.attacks.query import QueryAttack
from jaxrobust.attacks.square import Square
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.checks.inequality import no_weaker
from jaxrobust.checks.ladder import Sample, comparison
from jaxrobust.engine.campaign import Campaign
from jaxrobust.threats.base import Threat

_QUERIES = 1000
_ADVICE = (
    "The gradients mislead, or the white-box search is too weak. Try a stronger preset, wrap rough "
    "steps in jrb.bpda, or give a smooth search_model."
)


def score_based_attack(threat: Threat, queries: int) -> QueryAttack:
    """The strongest attack on scores that suits the threat."""
    return Square(queries) if isinstance(threat, Square.norms) else NES(queries)


def check_black_box(campaign: Campaign, strict: bool) -> Check:
    """Compare an independent score-based run with all that gradients flipped, on a sample."""
    sample, attack = Sample(campaign), score_based_attack(campaign.task.threat, _QUERIES)
    if not len(sample.rows):
        return Check("black_box", Verdict.INCONCLUSIVE, "The model gets no row right.")
    white_box = campaign.flipped_by_gradients[sample.rows]
    black_box = sample.flips(f"check: {attack.name}", attack)
    decision = no_weaker(lambda n: white_box[:n], black_box, len(sample.rows), strict)
    return comparison("black_box", "the white-box search", attack.name, decision, _ADVICE)
