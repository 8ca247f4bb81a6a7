"""The seeded sample of rows that attacks are compared on."""

from typing import Any

import jax
import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.attacks.base import Attack
from jaxrobust.attacks.pgd import PGD
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.checks.inequality import Flips, no_weaker
from jaxrobust.core.campaign import Campaign
from jaxrobust.objectives.losses import log_odds

MASKED = (
    "This is a sign of gradient masking. Wrap any step that rounds, compares or is not smooth in "
    "jrb.bpda, or give a smooth search_model, and evaluate again."
)


class Sample:
    """The correct rows in a seeded order, and what each attack has done to the first so many.

    Attributes:
        searched: Which of them had been flipped before any check.
        verdicts: By the attack's name, the verdicts on the rows that it has been run on.
    """

    def __init__(
        self, campaign: Campaign, eot_samples: int, strict: bool, suffix: str = ""
    ) -> None:
        self.campaign, self.rows = campaign, campaign.sample()
        self.eot_samples, self.strict, self._suffix = eot_samples, strict, suffix
        self.searched = campaign.flipped[self.rows]
        self.verdicts: dict[str, Any] = {}

    def named(self, name: str) -> str:
        """What the report calls a run on this sample."""
        return name + self._suffix

    def pgd(self, steps: int, **settings: Any) -> PGD:
        """Plain PGD, in the one compiled program that all checks share."""
        loss = log_odds if self.campaign.task.goal.classifies else None
        settings = {"loss": loss, "eot_samples": self.eot_samples, **settings}
        return PGD(steps, **settings)

    def flips(self, name: str, attack: Attack, **options: Any) -> Flips:
        """Run the attack on as many rows as are asked for, and on none twice."""

        def first(n: int) -> np.ndarray:
            known = self.verdicts.setdefault(name, take_rows(self.campaign.worst, slice(0)))
            if n > len(known.loss):
                rows = self.rows[len(known.loss) : n]
                more = self.campaign.attack(self.named(name), attack, rows, **options)
                known = self.verdicts[name] = jax.tree.map(_joined, known, more)
            return (known.failure * known.feasible)[:n]

        return first

    def compare(
        self, name: str, strong: tuple[str, Flips], weak: tuple[str, Flips], advice: str = MASKED
    ) -> Check:
        """The check that one named search flipped no fewer rows than another."""
        verdict, counts = no_weaker(strong[1], weak[1], len(self.rows), self.strict)
        finding = (
            f"Of {counts['rows']} rows, {strong[0]} flipped {counts['strong_flips']}, and "
            f"{weak[0]} {counts['weak_flips']}."
        )
        if counts["only_weak"] > counts["only_strong"]:
            finding += f" {counts['only_weak']} fell to {weak[0]} alone."
            finding += " The gap is shown to be under 1 point." * (verdict == Verdict.PASS)
        return judged(name, verdict, finding, counts, advice)


def judged(
    name: str, verdict: Verdict, finding: str, evidence: dict[str, Any], advice: str = MASKED
) -> Check:
    """A check on the sample, with the next step that its verdict calls for."""
    next_steps = {
        Verdict.FAIL: advice,
        Verdict.INCONCLUSIVE: "There are too few rows to tell this from chance. Evaluate more.",
    }
    return Check(name, verdict, finding, next_steps.get(verdict, ""), evidence)


def _joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.concatenate([first, second])
