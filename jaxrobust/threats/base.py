"""The geometry that every threat shares: the box, the mask and the grid of levels."""

import abc
import copy
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxrobust.arrays import AnyArray, as_array, count, float_leaf, is_traced, widen
from jaxrobust.errors import InputError

Point = Float[Array, "*features"]
Scalar = Float[Array, ""]

GRID_TOLERANCE = 1e-3
"""How far from a level, in levels, a value may lie and still count as on it."""


class Threat(eqx.Module):
    """The set of inputs that an attacker may choose from, around one clean input.

    Methods work on a single example, in float32 or wider. `origin` is the clean input.

    Args:
        eps: The radius, in the units of the input. It may be infinite within finite bounds.
        bounds: The lowest and highest valid value, each a number or an array over features.
            `None` is unbounded.
        mask: True where a feature may change. It broadcasts over one example.
        levels: The number of evenly spaced values between the bounds that a feature can take,
            such as 256 for images saved as 8-bit. Every point tried is then on that grid.
    """

    eps: AnyArray
    lower: AnyArray
    upper: AnyArray
    mask: AnyArray | None
    levels: int | None = eqx.field(static=True)

    per_feature_eps: ClassVar[bool] = False

    def __init__(
        self,
        eps: ArrayLike,
        bounds: tuple[Any, Any] | None = (0.0, 1.0),
        mask: ArrayLike | None = None,
        levels: int | None = None,
    ) -> None:
        self.eps = float_leaf(eps, "eps")
        self.lower, self.upper = _read_bounds(bounds)
        self.mask = None if mask is None else _read_mask(mask)
        self.levels = None if levels is None else int(count(levels, "levels", low=2))
        if self.eps.size > 1 and not self.per_feature_eps:
            raise InputError(
                f"{self.name} takes one eps, but got shape {self.eps.shape}. "
                "Only Linf has a radius for each feature."
            )
        if not self.per_feature_eps:
            self.eps = self.eps.reshape(())
        if not is_traced((self.eps, self.lower, self.upper)):
            _check_values(np.asarray(self.eps), self.lower, self.upper, self.levels)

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

    def with_eps(self, eps: ArrayLike) -> Self:
        """The same threat at another radius."""
        return eqx.tree_at(lambda threat: threat.eps, self, float_leaf(eps, "eps"))

    def radius(self, origin: Point) -> Array:
        """What steps scale with."""
        return self.diameter(origin)

    def diameter(self, origin: Point) -> Scalar:
        """The largest distance allowed: eps, and no more than the distance across the box."""
        span = self.movable(fit(self.upper - self.lower, origin))
        return jnp.minimum(jnp.max(self.eps), self.norm(span)).astype(origin.dtype)

    def feature_range(self, origin: Point) -> Scalar:
        """The widest range of a feature that may change. It is infinite without bounds."""
        return jnp.max(self.movable(fit(self.upper - self.lower, origin))).astype(origin.dtype)

    def without_box(self) -> Self:
        """The ball and the mask alone, with no bounds and no grid."""
        plain = copy.copy(self)
        widest = {
            "lower": np.full_like(self.lower, -np.inf),
            "upper": np.full_like(self.upper, np.inf),
        }
        for name, value in (widest | {"levels": None}).items():
            object.__setattr__(plain, name, value)
        return plain

    def no_wider_than(self, radius: Array) -> Self:
        """The same threat within a smaller radius."""
        return self.with_eps(jnp.minimum(self.eps, radius))

    def movable(self, values: Point) -> Point:
        """Zero the features that the mask freezes."""
        return values if self.mask is None else jnp.where(fit(self.mask, values), values, 0)

    def box(self, origin: Point) -> tuple[Point, Point]:
        """Each feature's range. It holds `origin` even if rounding left that just outside."""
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
        if self.levels is not None:
            point = self._snap(point, origin)
        if clean.dtype == point.dtype:
            return point
        # XLA may drop a cast down and up again, but never `reduce_precision`.
        info = jnp.finfo(clean.dtype)
        rounded = lax.reduce_precision(point, info.nexp, info.nmant)
        grew = jnp.abs(rounded - origin) > jnp.abs(point - origin)
        narrow = rounded.astype(clean.dtype)
        return jnp.where(grew, jnp.nextafter(narrow, clean), narrow)

    def _within_radius(self, point: Point, origin: Point) -> Bool[Array, ""]:
        slack = 64 * jnp.finfo(point.dtype).eps * self.eps
        if self.levels is not None:
            slack += GRID_TOLERANCE * jnp.min(self.level(origin))
        return self.norm(point - origin) <= self.eps + slack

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


def add_without_growth(origin: Point, delta: Point) -> Point:
    """`origin + delta`, rounded towards `origin`, so that rounding never adds to a norm."""
    point = origin + delta
    return jnp.where(jnp.abs(point - origin) > jnp.abs(delta), jnp.nextafter(point, origin), point)


def fit(values: AnyArray, like: Array) -> Array:
    """Broadcast an array over features to one example, dropping a leading batch axis of one."""
    if values.ndim == like.ndim + 1:
        values = values[0]
    return jnp.broadcast_to(values, like.shape)


def _read_bounds(bounds: tuple[Any, Any] | None) -> tuple[AnyArray, AnyArray]:
    try:
        lower, upper = (None, None) if bounds is None else bounds
    except (TypeError, ValueError):
        raise InputError(f"bounds must be (lower, upper) or None: got {bounds!r}.") from None
    low = float_leaf(-np.inf if lower is None else lower, "the lower bound")
    high = float_leaf(np.inf if upper is None else upper, "the upper bound")
    try:
        np.broadcast_shapes(low.shape, high.shape)
    except ValueError:
        raise InputError(f"The bounds' shapes {low.shape} and {high.shape} differ.") from None
    return low, high


def _read_mask(mask: ArrayLike) -> AnyArray:
    array = as_array(mask, "mask")
    if not is_traced(array) and not np.isin(array, (0, 1)).all():
        raise InputError(
            "mask must be true or 1 where a feature may change, and false or 0 elsewhere: got "
            f"values from {array.min()} to {array.max()}. If these are indices, set them in a "
            "boolean array."
        )
    return array.astype(bool)


def _check_values(eps: np.ndarray, lower: AnyArray, upper: AnyArray, levels: int | None) -> None:
    low, high = np.asarray(lower), np.asarray(upper)
    if not (eps >= 0).all():
        raise InputError(f"eps must be zero or more: got {eps}.")
    if not (low <= high).all():
        raise InputError(f"bounds must be (lower, upper), in that order: got ({low}, {high}).")
    bounded = np.isfinite(low).all() and np.isfinite(high).all()
    if not bounded and np.isinf(eps).any():
        raise InputError("An infinite eps needs finite bounds, or steps would have no size.")
    if not bounded and levels is not None:
        raise InputError(f"levels={levels} needs finite bounds to spread the levels between.")
