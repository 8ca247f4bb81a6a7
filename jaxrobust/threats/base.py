"""The geometry that every threat shares: the box, the mask and the grid of levels."""

import abc
import copy
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxrobust.arrays import AnyArray, as_array, count, float_leaf, is_traced, widen
from jaxrobust.errors import InputError
from jaxrobust.frames import labels_of
from jaxrobust.threats.per_row import (
    ARGUMENTS,
    Limits,
    PerRow,
    envelope,
    require_same_rows,
    rescaled,
    with_rank,
)

Point = Float[Array, "*features"]
Scalar = Float[Array, ""]

GRID_TOLERANCE = 1e-3
"""How far from a level, in levels, a value may lie and still count as on it."""


class Threat(eqx.Module):
    """The set of inputs that an attacker may choose from, around one clean input.

    Methods work on a single example, in float32 or wider. `origin` is the clean input.

    `eps`, either bound and `mask` may be wrapped in `PerRow`. The attributes of those names then
    hold what the most permissive row allows, and `split` gives each row's own.

    Args:
        eps: The radius, in the units of the input. It may be infinite within finite bounds.
        bounds: The lowest and highest valid value, each a number or an array over features.
            `None` is unbounded.
        mask: True where a feature may change. It broadcasts over one example.
        levels: The number of evenly spaced values between the bounds that a feature can take,
            such as 256 for images saved as 8-bit. Every point tried is then on that grid. The four
            norms also take an array over features, with 0 for a continuous one and 2 for a boolean.
        one_hot: For the four norms, groups of flat feature indices in which exactly one is 1. A
            change of category has size 1 under Linf and L0, the root of 2 under L2, and 2 under L1.
    """

    eps: AnyArray
    lower: AnyArray
    upper: AnyArray
    mask: AnyArray | None
    levels: Any = eqx.field(static=True)
    one_hot: tuple[tuple[int, ...], ...] = eqx.field(static=True, default=(), kw_only=True)
    per_row: tuple[str, ...] = eqx.field(static=True, default=(), kw_only=True)
    labels: tuple[Any, ...] = eqx.field(static=True, default=(), kw_only=True)
    _limits: Limits | None = eqx.field(default=None, kw_only=True)
    _largest_eps: AnyArray | None = eqx.field(default=None, kw_only=True)

    per_feature_eps: ClassVar[bool] = False

    def __init__(
        self,
        eps: ArrayLike | PerRow,
        bounds: tuple[Any, Any] | None = (0.0, 1.0),
        mask: ArrayLike | PerRow | None = None,
        levels: int | None = None,
    ) -> None:
        given = dict(zip(ARGUMENTS, (eps, *_read_bounds(bounds), mask), strict=True))
        self.per_row = tuple(name for name, value in given.items() if isinstance(value, PerRow))
        self.labels = labels_of(**given)
        read = {name: self._read(name, value) for name, value in given.items()}
        limits = {name: read[name] for name in self.per_row}
        require_same_rows(limits)
        read |= {name: envelope(name, values) for name, values in limits.items()}
        self.eps, self.lower, self.upper, self.mask = read.values()
        self._limits, self._largest_eps = limits or None, self.eps if "eps" in limits else None
        self.levels = None if levels is None else int(count(levels, "levels", low=2))
        self.one_hot = ()
        _check_values(self)

    def _read(self, name: str, value: Any) -> Any:
        has_rows = isinstance(value, PerRow)
        value = value.values if has_rows else value
        if name == "mask":
            return None if value is None else _read_mask(value)
        leaf = float_leaf(value, ARGUMENTS[name])
        if name != "eps" or self.per_feature_eps:
            return leaf
        rows = leaf.shape[:has_rows]
        if leaf.size != math.prod(rows):
            raise InputError(
                f"{self.name} takes one eps{' for each row' * has_rows}, but got shape "
                f"{leaf.shape}. Only Linf has a radius for each feature."
                + " For a radius for each row, pass jrb.PerRow(eps)."
                * (not has_rows)
            )
        return leaf.reshape(rows)

    @abc.abstractmethod
    def norm(self, delta: Point) -> Scalar:
        """The size of a perturbation."""

    @abc.abstractmethod
    def project(self, point: Point, origin: Point) -> Point:
        """The nearest point that lies in both the ball and the box."""

    @abc.abstractmethod
    def steepest(self, gradient: Point) -> Point:
        """The direction to step in, at the scale of a unit ball, to raise a loss the most."""

    @abc.abstractmethod
    def noise(self, key: PRNGKeyArray, origin: Point, on_boundary: ArrayLike = False) -> Point:
        """A random perturbation from the unit ball, or from its boundary."""

    @property
    def name(self) -> str:
        """The norm's name."""
        return type(self).__name__

    @property
    def is_discrete(self) -> bool:
        """Whether any feature is confined to levels or to a one-hot group."""
        return self.levels is not None or bool(self.one_hot)

    @property
    def is_table(self) -> bool:
        """Whether it has levels for each feature, or one-hot groups."""
        return isinstance(self.levels, tuple) or bool(self.one_hot)

    def relaxed(self) -> Self:
        """The same ball, box and mask, with every feature continuous."""
        return self._with(levels=None, one_hot=())

    def with_eps(self, eps: ArrayLike) -> Self:
        """The same threat at another radius. Radii that differ by row change in proportion."""
        return self._with(eps=float_leaf(eps, "eps"))

    def split(self) -> tuple[Self, Limits]:
        """The threat that holds every row's, and the arrays, rows first, that narrow it to each."""
        if self._limits is None:
            return self, {}
        largest = None if self._largest_eps is None else self.eps
        limits = {name: self.over_rows(name) for name in self.per_row}
        return self._with(_limits=None, _largest_eps=largest), limits

    def with_rows(self, limits: Limits) -> Self:
        """Undo `split`, for all of its rows or for some."""
        return self._with(_limits={n: limits[n] for n in self.per_row}) if limits else self

    def at(self, limits: Limits) -> Self:
        """One row's own threat, from its entries of the arrays that `split` gave."""
        if not (limits and self.per_row):
            return self
        own = {name: limits[name] for name in self.per_row}
        if self._largest_eps is not None:
            own["eps"] = rescaled(own["eps"], self._largest_eps, self.eps)
        return self._with(**own, per_row=(), _limits=None, _largest_eps=None)

    def map(self, fn: Callable[..., Any], limits: Limits, *arrays: Any) -> Any:
        """`fn(a row's own threat, *its entries of arrays)`, vmapped over the rows."""
        return jax.vmap(lambda own, *row: fn(self.at(own), *row))(limits, *arrays)

    def over_rows(self, name: str, rank: int = 0) -> Any:
        """The rows' "eps", "lower", "upper" or "mask", with axes to match a batch of `rank`."""
        if self._limits is None or name not in self.per_row:
            shared = getattr(self, name)
            return None if shared is None else with_rank(shared, rank, has_rows=False)
        values = self._limits[name]
        if name == "eps" and self._largest_eps is not None:
            values = with_rank(values, self.eps.ndim + 1, has_rows=True)
            values = rescaled(values, self._largest_eps, self.eps)
        return with_rank(values, rank, has_rows=True)

    def _with(self, **fields: Any) -> Self:
        changed = copy.copy(self)
        for name, value in fields.items():
            object.__setattr__(changed, name, value)
        return changed

    def radius(self, origin: Point) -> Array:
        """What steps scale with."""
        return self.diameter(origin)

    def random_step(self, clean: Point, key: PRNGKeyArray) -> Point:
        """A valid input that lies one whole step of an attack away, in a random direction."""
        origin = widen(clean)
        direction = self.steepest(jax.random.normal(key, origin.shape, origin.dtype))
        return self.realise(self.project(origin + self.radius(origin) * direction, origin), clean)

    def diameter(self, origin: Point) -> Scalar:
        """The largest distance allowed: eps, and no more than the distance across the box."""
        span = self.movable(fit(self.upper - self.lower, origin))
        return jnp.minimum(jnp.max(self.eps), self.norm(span)).astype(origin.dtype)

    def feature_range(self, origin: Point) -> Scalar:
        """The widest range of a feature that may change. It is infinite without bounds."""
        return jnp.max(self.movable(fit(self.upper - self.lower, origin))).astype(origin.dtype)

    def without_box(self) -> Self:
        """The ball and the mask alone, with no bounds and no grid."""
        return self.relaxed()._with(
            lower=np.full(self.lower.shape, -np.inf, self.lower.dtype),
            upper=np.full(self.upper.shape, np.inf, self.upper.dtype),
            per_row=tuple(name for name in self.per_row if name in ("eps", "mask")),
        )

    def no_wider_than(self, radius: Array) -> Self:
        """The same threat within a smaller radius."""
        return self.with_eps(jnp.minimum(self.eps, radius))

    def movable(self, values: Point) -> Point:
        """Zero the features that the mask freezes."""
        return values if self.mask is None else jnp.where(fit(self.mask, values), values, 0)

    def box(self, origin: Point) -> tuple[Point, Point]:
        """Each feature's range. It holds `origin` even if rounding left that just outside."""
        if self._limits is not None:
            raise InputError(
                "This threat differs by row, and its methods take one example. With "
                "shared, limits = threat.split(), call them through shared.map(fn, limits, x)."
            )
        low = jnp.minimum(fit(self.lower, origin).astype(origin.dtype), origin)
        high = jnp.maximum(fit(self.upper, origin).astype(origin.dtype), origin)
        if self.mask is None:
            return low, high
        free = fit(self.mask, origin)
        return jnp.where(free, low, origin), jnp.where(free, high, origin)

    def unblocked(self, gradient: Point, point: Point, origin: Point) -> Point:
        """Zero the entries that push a feature against an edge of its range."""
        low, high = self.box(origin)
        return jnp.where(jnp.where(gradient > 0, point >= high, point <= low), 0, gradient)

    def contains(self, point: Point, origin: Point) -> Bool[Array, ""]:
        """Whether the attacker may submit `point`, allowing for rounding at its magnitude."""
        low, high = self.box(origin)
        inside = jnp.isfinite(point) & (point >= low) & (point <= high)
        return jnp.all(inside) & self._within_radius(point, origin)

    def realise(self, point: Point, clean: Point) -> Point:
        """Round a point of the threat to one that can be submitted, without leaving the threat.

        The result is on the grid of levels, and has the dtype of `clean`.
        """
        origin = widen(clean)
        if self.is_discrete:
            point = self._snap(point, origin)
        if clean.dtype == point.dtype:
            return point
        # XLA may drop a cast down and up again, but never `reduce_precision`.
        info = jnp.finfo(clean.dtype)
        rounded = lax.reduce_precision(point, info.nexp, info.nmant)
        grew = jnp.abs(rounded - origin) > jnp.abs(point - origin)
        narrow = rounded.astype(clean.dtype)
        return jnp.where(grew, _nudged(narrow, origin.astype(clean.dtype)), narrow)

    def _within_radius(self, point: Point, origin: Point) -> Bool[Array, ""]:
        slack = 64 * jnp.finfo(point.dtype).eps * self.eps + self._grid_slack(point, origin)
        return self.norm(point - origin) <= self.eps + slack

    def _grid_slack(self, point: Point, origin: Point) -> Array | float:
        """How much further than eps a whole number of levels may seem to be."""
        return 0.0 if self.levels is None else GRID_TOLERANCE * jnp.min(self.level(origin))

    def level(self, origin: Point) -> Point:
        """The distance between neighbouring levels."""
        assert self.levels is not None
        span = fit(self.upper - self.lower, origin).astype(origin.dtype)
        return jnp.where(span > 0, span, 1) / (self.levels - 1)

    def _move_by_levels(self, moves: Point, origin: Point) -> Point:
        level, lower = self.level(origin), fit(self.lower, origin).astype(origin.dtype)
        moved = lower + (jnp.round((origin - lower) / level) + moves) * level
        return jnp.where(moves == 0, origin, jnp.clip(moved, *self.box(origin)))

    def _snap(self, point: Point, origin: Point) -> Point:
        """Round each move up if its fraction is over a threshold, the lowest that still fits."""
        moves = (point - origin) / self.level(origin)

        def rounded(threshold: Array) -> Point:
            whole = jnp.sign(moves) * jnp.maximum(jnp.ceil(jnp.abs(moves) - threshold), 0)
            return self._move_by_levels(whole, origin)

        def bisect(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = ends
            middle = (low + high) / 2
            fits = self._within_radius(rounded(middle), origin)
            return jnp.where(fits, low, middle), jnp.where(fits, middle, high)

        ends = jnp.asarray(GRID_TOLERANCE, point.dtype), jnp.asarray(1.0, point.dtype)
        return rounded(lax.fori_loop(0, 12, bisect, ends)[1])


@functools.partial(jax.jit, inline=True)  # Outside jit, custom_jvp refuses vmapped NumPy arrays.
def add_without_growth(origin: Point, delta: Point) -> Point:
    """`origin + delta`, rounded towards `origin`, so that rounding never adds to a norm."""
    point = origin + delta
    return jnp.where(jnp.abs(point - origin) > jnp.abs(delta), _nudged(point, origin), point)


@jax.custom_jvp
def _nudged(point: Point, towards: Point) -> Point:
    """The next float towards another. As a matter of rounding, it has the point's derivative."""
    return jnp.nextafter(point, towards)


_nudged.defjvp(lambda primals, tangents: (_nudged(*primals), tangents[0]))


def fit(values: AnyArray, like: Array) -> Array:
    """Broadcast an array over features to one example, dropping a leading batch axis of one."""
    if values.ndim == like.ndim + 1:
        values = values[0]
    return jnp.broadcast_to(values, like.shape)


def _read_bounds(bounds: tuple[Any, Any] | None) -> tuple[Any, Any]:
    if isinstance(bounds, PerRow):
        raise InputError("Mark each bound by itself, as in bounds=(PerRow(lower), PerRow(upper)).")
    try:
        lower, upper = (None, None) if bounds is None else bounds
    except (TypeError, ValueError):
        raise InputError(f"bounds must be (lower, upper) or None: got {bounds!r}.") from None
    return -np.inf if lower is None else lower, np.inf if upper is None else upper


def _read_mask(mask: ArrayLike) -> AnyArray:
    array = as_array(mask, "mask")
    if not is_traced(array) and not np.isin(array, (0, 1)).all():
        raise InputError(
            "mask must be true or 1 where a feature may change, and false or 0 elsewhere: got "
            f"values from {array.min()} to {array.max()}. If these are indices, set them in a "
            "boolean array."
        )
    return array.astype(bool)


def _check_values(threat: Threat) -> None:
    try:
        np.broadcast_shapes(threat.lower.shape, threat.upper.shape)
    except ValueError:
        shapes = f"{threat.lower.shape} and {threat.upper.shape}"
        raise InputError(f"The bounds' shapes {shapes} differ.") from None
    if is_traced((threat.eps, threat.lower, threat.upper)):
        return
    rank = 1 + max(threat.eps.ndim, threat.lower.ndim, threat.upper.ndim)
    eps, low, high = (np.asarray(threat.over_rows(n, rank)) for n in ("eps", "lower", "upper"))
    given = np.asarray((threat._limits or {}).get("eps", eps))
    if (wrong := ~(given >= 0)).any():
        row = f" in row {np.argwhere(wrong)[0, 0]}" * ("eps" in threat.per_row)
        raise InputError(f"eps must be zero or more: got {given[wrong][0]:g}{row}.")
    if not (low <= high).all():
        raise InputError(
            f"bounds must be (lower, upper), in that order: got {low.squeeze()}, {high.squeeze()}."
        )
    bounded = np.isfinite(low).all() and np.isfinite(high).all()
    if not bounded and np.isinf(eps).any():
        raise InputError("An infinite eps needs finite bounds, or steps would have no size.")
    if not bounded and threat.levels is not None:
        raise InputError(
            f"levels={threat.levels} needs finite bounds to spread the levels between."
        )
