"""Deciding, on a sample that doubles as needed, whether an inequality between attacks holds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrobust.arrays import take_rows
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.statistics import convincing_counts, excess_is_below

FIRST_SAMPLE = 64
NEGLIGIBLE = 0.01
"""A violation that is shown to be under this share of the rows passes."""
MASKED = (
    "This is a sign of gradient masking. Wrap any step that rounds, compares or is not smooth in "
    "jrb.bpda, or give a smooth search_model, and evaluate again."
)
_CLEAR_GAP = 0.25
"""On a stochastic model, two attacks differ on a row only by more than its draws do by chance."""

Failures = Float[Array, " rows"]
"""How often an attack's point fails on each row, from 0 to 1."""


class Sample(NamedTuple):
    """Each row's place in a seeded order, and how many rows at its head are correct."""

    place: Int[Array, " rows"]
    size: Int[Array, ""]

    def first(self, rows: Any = FIRST_SAMPLE) -> Bool[Array, " rows"]:
        """Flags for the first so many correct rows."""
        return self.place < jnp.minimum(rows, self.size)


class Decision(NamedTuple):
    """The counts at the first size of sample that settled an inequality, or else at the last.

    A violation is `harmless` if it lies only on rows that the main search had flipped. That passes
    once all rows have been tried, and have not shown it to be more than chance.
    """

    counts: dict[str, Array]
    violated: Bool[Array, ""]
    significant: Bool[Array, ""]
    negligible: Bool[Array, ""]
    harmless: Any = False

    def verdict(self) -> Verdict:
        """A violation never passes for lack of power."""
        if self.violated and self.significant:
            return Verdict.FAIL
        excused = self.negligible or self.harmless
        return Verdict.INCONCLUSIVE if self.violated and not excused else Verdict.PASS

    def check(self, name: str, finding: str, advice: str = MASKED) -> Check:
        """The check, with the counts filled into `finding`."""
        counts = {name: int(count) for name, count in self.counts.items()}
        return judged(name, self.verdict(), finding.format(**counts), counts, advice)

    def comparison(self, name: str, strong: str, weak: str, advice: str = MASKED) -> Check:
        """The check that one named search flipped no fewer rows than another."""
        finding = f"Of {{rows}} rows, {strong} flipped {{strong_flips}}, and {weak} {{weak_flips}}."
        if self.violated:
            finding += f" {{only_weak}} fell to {weak} alone."
        if self.violated and self.verdict() == Verdict.PASS:
            small = " The gap is shown to be under 1 point."
            finding += small if self.negligible else " The search had flipped those too."
        return self.check(name, finding, advice)


def no_weaker(
    strong: Failures, weak: Failures, sample: Sample, strict: Any, searched: Any = np.False_
) -> Decision:
    """Test that `strong` flips at least as many rows as `weak`, by an exact sign test."""
    a, b, gap = strong > 0.5, weak > 0.5, weak - strong
    majority = jnp.asarray(convincing_counts(np.arange(len(a) + 1), 0.5))

    def look(rows: Array, n: Array) -> Decision:
        missed = rows & b & ~a & (gap > _CLEAR_GAP)
        against = jnp.sum(missed)
        towards = jnp.sum(rows & a & ~b & (gap < -_CLEAR_GAP))
        flips = {"strong_flips": jnp.sum(rows & a), "weak_flips": jnp.sum(rows & b)}
        return Decision(
            {"rows": n, **flips, "only_strong": towards, "only_weak": against},
            violated=against > towards,
            significant=strict | (against >= majority[against + towards]),
            negligible=excess_is_below(against, towards, n, NEGLIGIBLE),
            harmless=~jnp.any(missed & ~searched),
        )

    return _enlarge(look, sample)


def few_survive(flips: Failures, limit: float, sample: Sample, strict: Any) -> Decision:
    """Test that no more than the share `limit` of the rows survive."""
    totals = np.arange(len(flips) + 1)
    too_many = jnp.asarray(convincing_counts(totals, limit))
    enough = jnp.asarray(convincing_counts(totals, 1 - limit - NEGLIGIBLE))

    def look(rows: Array, n: Array) -> Decision:
        survivors = jnp.sum(rows & (flips <= 0.5))
        return Decision(
            {"rows": n, "survivors": survivors},
            violated=survivors > limit * n,
            significant=strict | (survivors >= too_many[n]),
            negligible=n - survivors >= enough[n],
        )

    return _enlarge(look, sample)


def _enlarge(look: Callable[[Array, Array], Decision], sample: Sample) -> Decision:
    doublings = ((len(sample.place) - 1) // FIRST_SAMPLE).bit_length()
    sizes = jnp.minimum(FIRST_SAMPLE << np.arange(doublings + 1), sample.size)
    decisions = jax.vmap(look)(jax.vmap(sample.first)(sizes), sizes)
    settled = ~decisions.violated | decisions.significant | decisions.negligible
    return take_rows(decisions, jnp.argmax(settled.at[-1].set(True)))


def judged(
    name: str, verdict: Verdict, finding: str, evidence: dict[str, Any], advice: str = MASKED
) -> Check:
    """A check on the sample, with the next step that its verdict calls for."""
    next_steps = {
        Verdict.FAIL: advice,
        Verdict.INCONCLUSIVE: "There are too few rows to tell this from chance. Evaluate more.",
    }
    return Check(name, verdict, finding, next_steps.get(verdict, ""), evidence)
