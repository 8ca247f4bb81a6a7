"""A search between its checks: adapt, search, check, and adapt again if the checks call for it."""

from collections.abc import Callable
from typing import NamedTuple

from jaxrobust.api.adaptation import Adapter
from jaxrobust.checks.black_box import check_black_box
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.checks.ladder import LADDER_CHECKS, check_ladder
from jaxrobust.checks.model import check_fast_gradient, check_model
from jaxrobust.checks.sample import Sample
from jaxrobust.checks.search import check_radius, check_response
from jaxrobust.core.campaign import Campaign
from jaxrobust.models.model import Model

MASKING_CHECKS = (*LADDER_CHECKS, "response", "radius", "black_box")
REQUIRED = ("model", "gradient", *MASKING_CHECKS)


class Scrutiny(NamedTuple):
    """The two steps that a protocol fills in. Each takes a suffix for the names of its stages."""

    search: Callable[[str], object]
    check: Callable[[str], list[Check]] | None

    def run(self, campaign: Campaign, adapter: Adapter) -> list[Check]:
        """Give the checks of the search that gave the result."""
        campaign.progress("checking the gradient", 0, 1)
        first = [] if self.check is None else [check_model(campaign)]
        gradient = adapter.prepare()
        self.search("")
        if self.check is None:
            return not_run("checks=False.")
        later = self._checked(campaign, "")
        masked = [c for c in later if c.verdict == Verdict.FAIL and c.name in MASKING_CHECKS]
        if masked and (again := adapter.escalate(masked)) is not None:
            self.search(", adapted")
            gradient, later = again, self._checked(campaign, ", adapted")
        fast = [check_fast_gradient(campaign)] if first[0].passed else []
        return [*first, *gradient, *fast, *later]

    def _checked(self, campaign: Campaign, suffix: str) -> list[Check]:
        if campaign.clean.correct.any() and self.check is not None:
            return self.check(suffix)
        why = "The model gets no row right, so there is nothing to attack."
        todo = "Check the labels, the preprocessing and the channel order."
        return [Check(name, Verdict.INCONCLUSIVE, why, todo) for name in MASKING_CHECKS]


def masking_checks(sample: Sample, surrogate: Model | None) -> list[Check]:
    """The independent runs that show a gradient which misleads."""
    ladder = check_ladder(sample, surrogate)
    return [*ladder, check_response(sample), check_radius(sample), check_black_box(sample)]


def not_run(why: str) -> list[Check]:
    """The required checks, skipped."""
    return [skipped(name, why, required=True) for name in REQUIRED]
