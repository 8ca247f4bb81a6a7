"""Everything that a search knows so far. Each array has a row axis first."""

from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrobust.arrays import where_rows
from jaxrobust.core.best import Rank
from jaxrobust.core.judge import Judgement
from jaxrobust.objectives.rule import Decision

P = TypeVar("P", "State", "Findings")

_ALWAYS = 0.98
"""A row of a stochastic model is attacked until it fails on this share of the draws."""


class Effort(NamedTuple):
    """What has been spent on each row, and to what effect. The difference of two is a stage's.

    Attributes:
        attacks: How many searches it took part in.
        successes: How many of them met their goal.
        flips: 1 once it counts as flipped.
        passes: The forward and backward passes that it is charged.
    """

    attacks: Int[Array, " rows"]
    successes: Int[Array, " rows"]
    flips: Int[Array, " rows"]
    passes: Int[Array, "rows 2"]


class Race(NamedTuple):
    """The scheduler's table of (row, target) pairs.

    Attributes:
        targets: The class that each pair is steered towards, or -1 for none.
        scores: The best loss that each has reached, or NaN for a column that is not in use.
        chosen: Which took part in the last round.
        moved: The furthest that a row's results in that round lay from its best before.
        fell: Whether the row fell in that round, or its metric became worse.
    """

    targets: Int[Array, "rows columns"]
    scores: Float[Array, "rows columns"]
    chosen: Bool[Array, "rows columns"]
    moved: Float[Array, " rows"]
    fell: Bool[Array, " rows"]

    @classmethod
    def before_any(cls, rows: int, columns: int) -> "Race":
        """Each row has one untargeted pair, of which nothing is known."""
        return cls(
            targets=jnp.full((rows, columns), -1, jnp.int32),
            scores=jnp.full((rows, columns), jnp.nan, jnp.float32).at[:, 0].set(-jnp.inf),
            chosen=jnp.zeros((rows, columns), bool),
            moved=jnp.full(rows, jnp.inf, jnp.float32),
            fell=jnp.zeros(rows, bool),
        )


class Findings(NamedTuple):
    """One search's best point for each row that it tried, and the model's verdict on it.

    Attributes:
        points: The points.
        judged: The verdicts, in the threat that was searched. Its passes include the search's.
        tried: Which rows were searched.
        counts: Which points may be kept. Those from a wider threat may not.
        white_box: Where a gradient attack sought the first success.
        claimed: Where the search saw a success, on the problem's own model and goal.
        tally: How many points were scored, had a zero gradient, and were not finite.
        scores: As in `Unjudged`.
    """

    points: Float[Array, "rows *features"]
    judged: Judgement
    tried: Bool[Array, " rows"]
    counts: Bool[Array, " rows"]
    white_box: Bool[Array, " rows"]
    claimed: Bool[Array, " rows"]
    tally: Int[Array, "rows 3"]
    scores: Float[Array, "rows columns"]


class Order(eqx.Module):
    """Which of two verdicts is better for the attacker.

    Attributes:
        by_harm: Whether the search is for the worst value of a metric.
        by_distance: Whether it is for the nearest success.
        by_failure: Whether the model is random, so that a point may fail more or less often.
    """

    by_harm: bool = eqx.field(static=True)
    by_distance: bool = eqx.field(static=True)
    by_failure: bool = eqx.field(static=True)

    def prefers(self, new: Judgement, old: Judgement) -> Bool[Array, " rows"]:
        """Whether the new point is allowed, and better."""
        return new.feasible & self._rank(new).beats(self._rank(old))

    def is_beaten(self, judged: Judgement) -> Bool[Array, " rows"]:
        """Whether a row with this point no longer counts towards a robust accuracy."""
        return judged.feasible & (judged.failure >= _ALWAYS) if self.by_failure else judged.met

    def _rank(self, judged: Judgement) -> Rank:
        rank = Rank.of(
            Decision(judged.fooled, judged.clear, judged.tied),
            judged.loss,
            harm=judged.harm if self.by_harm else None,
            distance=judged.distance if self.by_distance else None,
            failure=judged.failure if self.by_failure else None,
        )
        is_known = ~jnp.isnan(rank.value) | (judged.fooled & (not self.by_harm))
        return rank._replace(level=jnp.where(judged.feasible & is_known, rank.level, -1))


class State(eqx.Module):
    """Each row's best point, its status and its cost.

    Attributes:
        clean: The verdict on the clean inputs.
        tie_margin: By how much a class must win for a row's search to end. It decides no flip.
        search_margin: The same within a search, whose arithmetic differs a little.
        points: Each row's best point so far.
        best: The verdict on it.
        gradient_distance: The least distance at which a gradient attack flipped the row.
        gradient_harm: With a metric, the most harm that a gradient attack did.
        queries: How many points were scored for it by attacks that take no gradient.
        before_checks: Whether it had been flipped when the checks began.
        claimed: Whether any search saw a success.
        tally: As in `Findings`, over all searches.
        effort: What was spent.
        race: The scheduler's table.
    """

    clean: Judgement
    tie_margin: Float[Array, " rows"]
    search_margin: Float[Array, " rows"]
    points: Float[Array, "rows *features"]
    best: Judgement
    gradient_distance: Float[Array, " rows"]
    gradient_harm: Float[Array, " rows"] | None
    queries: Int[Array, " rows"]
    before_checks: Bool[Array, " rows"]
    claimed: Bool[Array, " rows"]
    tally: Int[Array, "rows 3"]
    effort: Effort
    race: Race
    stochastic: bool = eqx.field(static=True, default=False)
    nearest: bool = eqx.field(static=True, default=False)

    @property
    def flipped(self) -> Bool[Array, " rows"]:
        """Whether each row was right when clean, and has been flipped."""
        return self.clean.correct & self.best.met

    @property
    def survivors(self) -> Bool[Array, " rows"]:
        """Whether each row was right when clean, and still stands."""
        return self.clean.correct & ~self.best.met

    @property
    def maximises(self) -> bool:
        """Whether the search is for the worst value of a metric, and not for a success."""
        return self.best.harm is not None and not self.nearest

    @property
    def harm(self) -> Any:
        """The goal's metric at each row's best point, signed so that higher is worse."""
        return self.best.harm

    @property
    def clean_harm(self) -> Any:
        """The same at the clean input."""
        return self.clean.harm

    @property
    def open(self) -> Bool[Array, " rows"]:
        """Whether a search could still improve on each row's point, as on a narrow success."""
        if self.maximises:
            return self.clean.valid
        if self.stochastic:
            return self.clean.valid & (self.best.failure < _ALWAYS)
        if self.nearest:
            return self.clean.correct
        return self.clean.correct & ~(self.best.met & self.best.clear)

    @property
    def order(self) -> Order:
        """How this search ranks its points."""
        return Order(self.maximises, self.nearest, self.stochastic)

    def keep(self, points: Array, judged: Judgement, rows: Array) -> "State":
        """Take those of some rows' points that are allowed, and beat the best so far."""
        better = rows & self.order.prefers(judged, self.best)
        points, best = where_rows(better, (points, judged), (self.points, self.best))
        kept = replace(self, points=points, best=best)
        return replace(kept, effort=self.effort._replace(flips=kept.flipped.astype(jnp.int32)))

    def add(self, found: Findings) -> "State":
        """Keep a search's better points, and count what it cost."""
        judged = found.judged
        state = self.keep(found.points, judged, found.counts)
        by_gradients = found.counts & found.white_box & judged.met
        distance = jnp.where(by_gradients, judged.distance, jnp.inf)
        harm = self.gradient_harm
        if harm is not None and judged.harm is not None:
            counts = found.counts & found.white_box & judged.feasible
            harm = jnp.where(counts, jnp.fmax(harm, judged.harm), harm)
        effort = state.effort._replace(
            attacks=self.effort.attacks + found.tried,
            successes=self.effort.successes + (judged.met & self.clean.correct),
        )
        return replace(
            state,
            gradient_distance=jnp.minimum(self.gradient_distance, distance),
            gradient_harm=harm,
            queries=self.queries + ~found.white_box * found.tally[:, 0],
            claimed=self.claimed | (found.counts & found.claimed),
            tally=self.tally + found.counts[:, None] * found.tally,
            effort=effort,
        ).charged(judged.passes)

    def charged(self, passes: Array) -> "State":
        """With further passes counted."""
        return replace(self, effort=self.effort._replace(passes=self.effort.passes + passes))


def without_points(found: P) -> P:
    """For a program that has no use for the points, and would only copy them."""
    none: Any = None
    return replace(found, points=none) if isinstance(found, State) else found._replace(points=none)
