"""The Square attack (Andriushchenko et al. 2020, arXiv 1912.00049)."""

import functools
import math
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxrobust.arrays import AnyArray, count, setting, total, unit_l2
from jaxrobust.attacks.query import Answer, QueryAttack, channel_axis
from jaxrobust.objectives.losses import Loss, read_loss
from jaxrobust.threats.base import Point, Scalar, Threat
from jaxrobust.threats.l1 import L1
from jaxrobust.threats.l2 import L2
from jaxrobust.threats.linf import Linf

_HALVINGS = np.array([10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000], np.float32) / 10_000
"""The shares of the budget after which the window's area halves."""

_TILES = 5
_SPARSER = 3
"""Under L1, a proposal is so many times too large, and its projection then sparse."""


class SquareState(NamedTuple):
    """The proposal, the best point so far with its loss, and the key."""

    x: Point
    best: Point
    loss: Scalar
    key: PRNGKeyArray


class Square(QueryAttack):
    """A random search over windows, with scores alone. It works under Linf, L2 and L1.

    Update: redraw the perturbation in one random window, and keep that if the loss rises. Windows
    shrink as the budget is spent. A window spans all channels, and is a run of features in a table,
    a square in an image and a cube in a volume.

    Cost: 1 query a step.

    Paper: Andriushchenko et al. 2020, arXiv 1912.00049. Under L1, as in arXiv 2103.01208.

    Args:
        queries: The points to try.
        area: The first window's share of the input. The paper uses 0.8 on defended models, and
            0.05 on undefended ImageNet ones.
        schedule: The queries over which the windows shrink, by default `queries`.
        loss: A per-example loss. The default is the goal's own, or else the margin.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model, x = jrb.from_function(lambda x: x), [[0.5, 0.25]]  # The logits are the input.
        >>> attack, threat = jrb.Square(100), jrb.Linf(0.2)
        >>> result = jrb.run(attack, model, threat, x, [0], key=jax.random.key(0))
        >>> result.success.tolist()
        [True]
    """

    queries: AnyArray
    area: AnyArray
    schedule: AnyArray | None
    loss: Loss | None = eqx.field(static=True)

    consumes = "scores"
    norms: ClassVar[tuple[type[Threat], ...]] = (Linf, L2, L1)

    def __init__(
        self,
        queries: ArrayLike = 5000,
        *,
        area: ArrayLike = 0.8,
        schedule: ArrayLike | None = None,
        loss: Loss | str | None = None,
    ) -> None:
        self.queries, self.area = count(queries, "queries"), setting(area, "area", high=1)
        self.schedule = None if schedule is None else count(schedule, "schedule")
        self.loss = read_loss(loss)

    def init(self, threat: Threat, origin: Point, key: PRNGKeyArray) -> SquareState:
        """Start from vertical stripes under Linf, and from a tiling of bumps otherwise."""
        key, draw = jax.random.split(key)
        grid = _Grid(origin.shape)
        pattern = _stripes(grid, draw) if isinstance(threat, Linf) else _tiling(grid, draw)
        move = threat.radius(origin) * threat.steepest(pattern.astype(origin.dtype))
        x = threat.project(origin + move, origin)
        return SquareState(x, x, jnp.asarray(-jnp.inf, origin.dtype), key)

    def tell(
        self, state: SquareState, answer: Answer, threat: Threat, origin: Point
    ) -> SquareState:
        """Keep a strict improvement, and propose the next window."""
        improved = answer.loss > state.loss
        best, grid = jnp.where(improved, state.x, state.best), _Grid(origin.shape)
        schedule = self.queries if self.schedule is None else self.schedule
        area = self.area * 0.5 ** jnp.sum(answer.index > _HALVINGS * schedule)
        # All of a step's randomness is one draw, since each draw has a high fixed cost.
        key = jax.random.fold_in(state.key, answer.index)
        draws = jax.random.uniform(key, (2 * len(grid.space) + 1 + grid.channels,))
        propose = _linf_proposal if isinstance(threat, Linf) else _moved_mass
        x = propose(grid, area, draws, best, threat, origin)
        return SquareState(x, best, jnp.maximum(answer.loss, state.loss), state.key)


class _Grid:
    """An example's axes: at most one of channels, and the rest of space."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.channel = shape, channel_axis(shape)
        others = [axis for axis in range(len(shape)) if axis != self.channel]
        self.space = [axis for axis in others if shape[axis] > 1] or others[:1]
        self.channels = 1 if self.channel is None else shape[self.channel]

    def along(self, *axes: int | None) -> list[int]:
        """The shape of an array that varies along these axes alone."""
        return [size if axis in axes else 1 for axis, size in enumerate(self.shape)]

    def position(self, axis: int) -> Array:
        return lax.broadcasted_iota(jnp.int32, self.along(axis), axis)

    def sides(self, area: AnyArray, shortest: int) -> list[Array]:
        cells = math.prod(self.shape[axis] for axis in self.space)
        side = jnp.round((area * cells) ** (1 / len(self.space))).astype(jnp.int32)
        side = jnp.maximum(side, shortest)
        return [jnp.minimum(side, max(self.shape[axis] - 1, 1)) for axis in self.space]

    def offsets(self, sides: list[Array], draws: Array, threat: Threat) -> list[Array]:
        """Place a window at random, and give each feature's offset from its corner."""
        room = [self.shape[axis] - side for axis, side in zip(self.space, sides, strict=True)]
        corner = [(draws[i] * (spare + 1)).astype(jnp.int32) for i, spare in enumerate(room)]
        if threat.mask is not None:  # Centre it on a free feature, so that no query is wasted.
            free = jnp.cumsum(threat.movable(jnp.ones(self.shape, jnp.int32)))
            centre = jnp.unravel_index(jnp.sum(free <= draws[0] * free[-1]), self.shape)
            ends = zip(self.space, sides, room, strict=True)
            corner = [jnp.clip(centre[axis] - side // 2, 0, spare) for axis, side, spare in ends]
        return [self.position(axis) - at for axis, at in zip(self.space, corner, strict=True)]

    def signs(self, draws: Array) -> Array:
        """One sign for each channel."""
        return jnp.where(draws[-self.channels :] < 0.5, -1, 1).reshape(self.along(self.channel))

    def per_channel(self, values: Array) -> Array:
        """The sum in each channel."""
        if self.channel is None:
            return total(values)
        return jax.vmap(total, self.channel)(values).reshape(self.along(self.channel))


def _inside(offsets: list[Array], sides: list[Array]) -> Array:
    each = ((at >= 0) & (at < side) for at, side in zip(offsets, sides, strict=True))
    return functools.reduce(jnp.logical_and, each)


def _stripes(grid: _Grid, key: PRNGKeyArray) -> Array:
    signs = jax.random.rademacher(key, grid.along(grid.space[-1], grid.channel))
    return jnp.broadcast_to(signs, grid.shape)


def _linf_proposal(
    grid: _Grid, area: AnyArray, draws: Array, best: Point, threat: Threat, origin: Point
) -> Point:
    sides = grid.sides(area, shortest=1)
    inside = _inside(grid.offsets(sides, draws, threat), sides)

    def painted(signs: Array) -> Point:
        corner = threat.project(origin + signs * threat.radius(origin), origin)
        return jnp.where(inside, corner, best)

    signs = grid.signs(draws)
    # If these signs change nothing, the opposite ones do, and no query is spent on finding out.
    return painted(jnp.where(jnp.any(painted(signs) != best), signs, -signs))


def _bump(offsets: list[Array], sides: list[Array], split: Array) -> Array:
    """Two peaks of opposite sign, side by side along axis number `split`, of concentric shells."""
    shell, sign = jnp.zeros((), jnp.int32), jnp.ones((), jnp.int32)
    for number, (at, side) in enumerate(zip(offsets, sides, strict=True)):
        half = jnp.where(split == number, side // 2, 0)
        centre = jnp.where(at < half, half // 2, half + (side - half) // 2)
        shell, sign = jnp.maximum(shell, jnp.abs(at - centre)), jnp.where(at < half, -sign, sign)
    outermost = functools.reduce(jnp.maximum, sides) // 2 + 1
    # The paper's heights are the sums of 1/k^2 from each shell outwards, which this follows.
    height = 1 / (shell + 0.6) - 1 / (outermost + 0.6)
    return jnp.where(_inside(offsets, sides), sign * height, 0)


def _tiling(grid: _Grid, key: PRNGKeyArray) -> Array:
    sides = [max(grid.shape[axis] // _TILES, 1) for axis in grid.space]
    tile, offsets = jnp.zeros((), jnp.int32), []
    for axis, side in zip(grid.space, sides, strict=True):
        position = grid.position(axis) - grid.shape[axis] % side // 2
        tile = tile * (grid.shape[axis] // side + 2) + position // side + 1
        offsets.append(position % side)
    tiles = math.prod(grid.shape[a] // side + 2 for a, side in zip(grid.space, sides, strict=True))
    draws = jax.random.uniform(key, (tiles, grid.channels + 1))
    channel = 0 if grid.channel is None else grid.position(grid.channel)
    split = (draws[tile, -1] * len(sides)).astype(jnp.int32)
    bumps = _bump(offsets, [jnp.asarray(side) for side in sides], split)
    return jnp.broadcast_to(jnp.where(draws[tile, channel] < 0.5, -bumps, bumps), grid.shape)


def _moved_mass(
    grid: _Grid, area: AnyArray, draws: Array, best: Point, threat: Threat, origin: Point
) -> Point:
    """Redraw one window, with all the length of a second and any that was unused."""
    rank, radius, delta = len(grid.space), threat.radius(origin), best - origin
    sides = grid.sides(area, shortest=3)
    sides = [side + (1 - side % 2) * (side > 2) for side in sides]  # Odd, to have a centre.
    offsets = grid.offsets(sides, draws, threat)
    first, second = (
        _inside(offsets, sides),
        _inside(grid.offsets(sides, draws[rank:], threat), sides),
    )

    order = 2 if isinstance(threat, L2) else 1

    def mass(values: Array) -> Array:
        return grid.per_channel(jnp.abs(values) ** order)

    def scaled(values: Array, wanted: Array | float) -> Array:
        have = mass(values)
        return values * (wanted / jnp.where(have > 0, have, 1)) ** (1 / order)

    bump = _bump(offsets, sides, (draws[2 * rank] * rank).astype(jnp.int32)) * grid.signs(draws)
    shape = threat.movable(1.01 * scaled(bump, 1.0) + scaled(jnp.where(first, delta, 0), 1.0))
    unused = jnp.maximum(radius**order - total(jnp.abs(delta) ** order), 0) / grid.channels
    redrawn = scaled(shape, unused + mass(jnp.where(first | second, delta, 0)))
    delta = jnp.where(first, redrawn, jnp.where(second, 0, delta)).astype(origin.dtype)
    move = radius * unit_l2(delta) if order == 2 else _SPARSER * delta
    return threat.project(origin + move, origin)
