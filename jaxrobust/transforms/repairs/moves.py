"""How far a step of the attack moves the input of each operation that has edges."""

from collections import Counter
from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.models.model import Model
from jaxrobust.program import Program, Step
from jaxrobust.transforms.repairs.probes import probe, sampler
from jaxrobust.transforms.repairs.sites import Site, divides, path, read_model, site_of

Place = tuple[str, str, int]
"""A source line, an operation, and which of that line's such operations it is."""
Moves = Mapping[Place, np.ndarray]

_WITH_EDGES = ("rounding", "integer_cast", "sign", "comparison", "lookup", "selection")


def measure_moves(
    model: Model,
    x: np.ndarray,
    moved: np.ndarray,
    key: PRNGKeyArray,
    sites: tuple[Site, ...],
    opened: bool,
) -> Moves:
    """The RMS change, from `x` to `moved`, of those entries of each one's input that change."""
    if not any(site.kind in _WITH_EDGES for site in sites):
        return {}
    found = probe(_moves, model, x, moved, key, sites=sites, opened=opened)
    return {place: np.asarray(move) for place, move in found.items() if 0 < move < np.inf}


def moves_by_step(program: Program, sites: Collection[Site], moves: Moves) -> dict[Step, Array]:
    """The moves, for another trace. A Python loop over more rows reuses the first row's."""
    found = {}
    for step, place in _places(program, sites).items():
        move = moves.get(place, moves.get((*place[:2], 0)))
        if move is not None:
            found[step] = jnp.asarray(move)
    return found


def _places(program: Program, sites: Collection[Site]) -> dict[Step, Place]:
    seen: Counter[tuple[str, str]] = Counter()
    places = {}
    for step in path(program):
        site = site_of(step)
        if divides(step) or (site and site in sites and site.kind in _WITH_EDGES):
            name = step.source.line, step.name
            places[step] = *name, seen[name]
            seen[name] += 1
    return places


def _moves(
    model: Model, x: Array, moved: Array, key: PRNGKeyArray, sites: tuple[Site, ...], opened: bool
) -> dict[Place, Array]:
    program = read_model(model, x, key, opened=opened)
    places = _places(program, sites)
    wanted = {step: [value for value in step.inputs if value.varies] for step in places}
    found = lax.map(sampler(program, wanted), jnp.stack([x, moved]))
    sizes = [jnp.stack([_size(after - before) for before, after in each]).max() for each in found]
    return dict(zip(places.values(), sizes, strict=True))


def _size(change: Array) -> Array:
    change = jnp.nan_to_num(change, posinf=0, neginf=0)
    return jnp.sqrt(jnp.sum(change**2) / jnp.maximum(jnp.sum(change != 0), 1))
