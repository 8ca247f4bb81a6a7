"""What the four norms add to a threat: tables, whose columns may be integers or categories."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxrobust.arrays import total
from jaxrobust.frames import labels_of
from jaxrobust.threats.base import GRID_TOLERANCE, Point, Threat, add_without_growth, fit
from jaxrobust.threats.columns import Columns, columns_of, read_groups, read_levels
from jaxrobust.threats.knapsack import allowance, best_sizes
from jaxrobust.threats.per_row import PerRow


class Moves(NamedTuple):
    """How each column of a flattened example can move along some direction.

    A one-hot group is a column with one step, held by the category that it would switch to.

    Attributes:
        direction: The direction. A group has the new category's entry less the old one's.
        step: The distance that one step counts for, or 0 for a continuous column.
        room: How far the column can move, in whole steps if it has them.
    """

    direction: Float[Array, " features"]
    step: Float[Array, " features"]
    room: Float[Array, " features"]


class LpThreat(Threat):
    """A ball of an Lp norm, over an array or the row of a table. See `Threat` for the arguments.

    Attributes:
        order: The p of the norm.
        switch_distance: What a change of category counts for.
    """

    order: ClassVar[float]
    switch_distance: ClassVar[float]

    def __init__(
        self,
        eps: ArrayLike | PerRow,
        bounds: tuple[Any, Any] | None = (0.0, 1.0),
        mask: ArrayLike | PerRow | None = None,
        levels: ArrayLike | Sequence[int] | None = None,
        *,
        one_hot: Sequence[Sequence[int]] | None = None,
    ) -> None:
        shared: Any = None if np.iterable(levels) else levels
        super().__init__(eps, bounds, mask, shared)
        self.levels = read_levels(levels) if np.iterable(levels) else self.levels
        self.one_hot = read_groups(one_hot)
        self.labels += labels_of(levels=levels)

    def columns(self, shape: tuple[int, ...]) -> Columns:
        """The layout of examples of that shape."""
        return columns_of(self.levels, self.one_hot, shape)

    def level(self, origin: Point) -> Point:
        """The distance between neighbouring values: 0 if continuous, and 1 in a one-hot group."""
        if self.is_discrete and not self.is_table:
            return super().level(origin)
        columns = self.columns(origin.shape)
        span = fit(self.upper - self.lower, origin).astype(origin.dtype).ravel()
        gaps = np.maximum(columns.levels - 1, 1).astype(origin.dtype)
        level = jnp.where(span > 0, span / gaps, 1)
        # XLA divides by multiplying with a reciprocal, which would leave integers slightly off.
        level = jnp.where(jnp.round(level) * gaps == span, jnp.round(level), level)
        level = jnp.where(span > 0, level, 1)
        return jnp.where(columns.levels > 0, level, columns.grouped).reshape(origin.shape)

    def box(self, origin: Point) -> tuple[Point, Point]:
        """Each feature's range. That of a one-hot feature is within 0 and 1."""
        low, high = super().box(origin)
        if not self.one_hot:
            return low, high
        grouped = self.columns(origin.shape).grouped.reshape(origin.shape)
        low, high = (jnp.where(grouped, jnp.clip(end, 0, 1), end) for end in (low, high))
        return low, high

    def contains(self, point: Point, origin: Point) -> Bool[Array, ""]:
        """Whether the attacker may submit `point`. In a table it must be a valid row too."""
        inside = super().contains(point, origin)
        return inside & ~self.invalid_features(point).any() if self.is_table else inside

    def invalid_features(self, row: Point) -> Bool[Array, "*features"]:
        """Marks a table's free features that are off their levels, and groups without one 1."""
        columns, level = self.columns(row.shape), self.level(row)
        allowed = GRID_TOLERANCE * level + self._rounding(row)
        off_grid = self.movable(jnp.abs(row - self._nearest_level(row))) > allowed
        return off_grid | columns.in_broken_group(row.ravel()).reshape(row.shape)

    def best_row(self, gradient: Point, origin: Point) -> Point:
        """The valid point of the threat at which a linear loss with this gradient is highest.

        Under Linf and L0 it is exact. Under L1 and L2 it comes from a beam search.
        """
        direction, step, room = moves = self._moves(gradient, origin)
        grouped = self.columns(origin.shape).grouped
        slope = jnp.abs(direction) / np.where(grouped, self.switch_distance, 1).astype(step.dtype)
        if self.order == np.inf:
            sizes = room
        elif self.order == 0:
            sizes = jnp.where(jnp.isfinite(room), room, self.radius(origin).ravel())
            sizes = jnp.where(jnp.argsort(jnp.argsort(-slope * sizes)) + 1 <= self.eps, sizes, 0)
        else:
            discrete = self.columns(origin.shape).discrete_count
            sizes = best_sizes(slope, room, step, self.radius(origin), int(self.order), discrete)
        return self._moved(moves, sizes, origin)

    def _ascent(self, gradient: Point) -> Point:
        """The gradient of what may change. In a group, only the best category's is positive."""
        gradient = self.movable(gradient)
        if not self.one_hot:
            return gradient
        columns, flat = self.columns(gradient.shape), gradient.ravel()
        ranked = jnp.where(self.movable(jnp.ones(gradient.shape)).ravel() > 0, flat, -jnp.inf)
        first = columns.largest(ranked)
        second = columns.largest(jnp.where(first, -jnp.inf, ranked))
        between = columns.group_total(jnp.where(first | second, flat, 0)) / 2
        return self.movable((flat - between).reshape(gradient.shape))

    def _room(self, origin: Point) -> tuple[Point, Point]:
        """How far each feature can move down and up, whatever the others do."""
        low, high = self.box(origin)
        return origin - low, high - origin

    def _moves(self, direction: Point, origin: Point) -> Moves:
        columns, level = self.columns(origin.shape), self.level(origin).ravel()
        direction, (down, up) = direction.ravel(), (r.ravel() for r in self._room(origin))
        room = jnp.where(direction > 0, up, jnp.where(direction < 0, down, 0))
        steps = jnp.floor((room + self._rounding(origin).ravel()) / level + GRID_TOLERANCE / 8)
        room = jnp.where(level > 0, jnp.where(room > 0, steps, 0) * level, room)

        held = columns.grouped & (origin.ravel() == 1)
        may_leave = columns.group_total(jnp.where(held, down, 0)) >= 1
        lead = direction - columns.group_total(jnp.where(held, direction, 0))
        lead = jnp.where(may_leave & (up >= 1), lead, 0)
        switch = jnp.where(columns.largest(lead) & (lead > 0), self.switch_distance, 0)
        in_group = Moves(lead, jnp.full_like(level, self.switch_distance), switch)
        pairs = zip(in_group, (direction, level, room), strict=True)
        return Moves(*(jnp.where(columns.grouped, *pair).astype(origin.dtype) for pair in pairs))

    def _moved(self, moves: Moves, sizes: Array, origin: Point) -> Point:
        """The row in which each column has moved that far."""
        columns, flat, level = self.columns(origin.shape), origin.ravel(), self.level(origin)
        delta = (jnp.sign(moves.direction) * sizes).reshape(origin.shape)
        moved = jnp.where(
            level > 0, self._nearest_level(origin + delta), add_without_growth(origin, delta)
        )
        moved = jnp.where(delta == 0, origin, jnp.clip(moved, *self.box(origin))).ravel()
        switched = columns.group_total(sizes) > 0
        category = jnp.where(switched, sizes > 0, flat)
        return jnp.where(columns.grouped, category, moved).reshape(origin.shape)

    def _snap(self, point: Point, origin: Point) -> Point:
        if not self.is_table:
            return self._snap_to_shared_levels(point, origin)
        direction, step, room = moves = self._moves(point - origin, origin)
        scale = np.where(self.columns(origin.shape).grouped, self.switch_distance / 2, 1)
        sizes = jnp.minimum(jnp.abs(direction) * scale.astype(origin.dtype), room)
        steps = jnp.where(step > 0, sizes / step, 0)
        whole = jnp.floor(steps + GRID_TOLERANCE)
        fraction, free = steps - whole, jnp.where(step > 0, 0, sizes)
        if self.order == np.inf:
            up = fraction > 0.5
        elif self.order == 0:  # The column is already paid for, so it moves at least one step.
            up = fraction > jnp.where(whole == 0, GRID_TOLERANCE, 0.5)
        else:
            up, free = self._share_budget(whole, fraction, step, free, self.radius(origin))
        return self._moved(moves, (whole + up) * step + free, origin)

    def _snap_to_shared_levels(self, point: Point, origin: Point) -> Point:
        return super()._snap(point, origin)

    def _share_budget(
        self, whole: Array, fraction: Array, step: Array, free: Array, radius: Array
    ) -> tuple[Array, Array]:
        """Which columns to round up, and the continuous moves that still fit beside them.

        The largest fractions go first. One over a half may take budget from the continuous
        columns, and a smaller one only gets budget that is unused.
        """
        p = int(self.order)
        spent, wanted = (whole * step) ** p, total(free**p)
        extra, queue = ((whole + 1) * step) ** p - spent, jnp.argsort(-fraction)
        left = allowance(radius, p) - total(spent)
        extra = jnp.where((fraction > GRID_TOLERANCE) & (extra <= left), extra, 0)
        due = jnp.zeros_like(extra).at[queue].set(jnp.cumsum(extra[queue]))
        up = (extra > 0) & (due <= left - jnp.where(fraction > 0.5, 0, wanted))
        left = jnp.maximum(radius**p - total(spent + jnp.where(up, extra, 0)), 0)
        return up, free * jnp.where(wanted > left, left / wanted, 1) ** (1 / p)

    def _nearest_level(self, row: Point) -> Point:
        on_grid = (self.columns(row.shape).levels > 0).reshape(row.shape)
        level, lower = self.level(row), fit(self.lower, row).astype(row.dtype)
        return jnp.where(on_grid, lower + jnp.round((row - lower) / level) * level, row)

    def _rounding(self, row: Point) -> Point:
        """How far arithmetic may leave each feature from its level."""
        on_grid = (self.columns(row.shape).levels > 0).reshape(row.shape)
        size = jnp.maximum(jnp.abs(row), jnp.abs(fit(self.lower, row)).astype(row.dtype))
        return jnp.where(
            on_grid, jnp.minimum(2 * jnp.finfo(row.dtype).eps * size, self.level(row) / 4), 0
        )

    def _grid_slack(self, point: Point, origin: Point) -> Array | float:
        if not self.is_table:
            return super()._grid_slack(point, origin)
        if self.order == 0:
            return 0.0
        error = jnp.abs(origin - self._nearest_level(origin)) + self._rounding(origin)
        return self.norm(jnp.where(point != origin, error + self._rounding(point), 0))
