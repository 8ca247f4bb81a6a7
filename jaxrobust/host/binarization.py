"""The binarization test (Zimmermann et al. 2022, arXiv 2206.13991).

Each row gets a new two-class head on the model's features, fitted so that an adversarial example
exists for certain. A search that misses those examples says nothing by finding none.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrobust.arrays import take_rows, widen
from jaxrobust.attacks.noise import RandomNoise
from jaxrobust.checks.challenge import judged
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.checks.room import has_room
from jaxrobust.core.records import Cost
from jaxrobust.core.rows import row_keys
from jaxrobust.host.session import Session
from jaxrobust.models.model import Model
from jaxrobust.objectives.custom import Goal
from jaxrobust.objectives.rule import Aim
from jaxrobust.stages.stage import RunAttack
from jaxrobust.statistics import lower_bound
from jaxrobust.threats.base import Threat

_ROWS, _INNER, _INNER_RADIUS = 64, 999, 0.95
_BOUNDARY = 0.9
"""Where the boundary lies, from the nearest inner sample to the planted point."""
_MAY_MISS, _TOO_EASY, _RANDOM_QUERIES = 0.05, 0.75, 200
_RIDGE, _BATCHES = 1e-3, 20


def check_binarization(
    session: Session, features: Model, search: Callable[[Session], object]
) -> Check:
    """Run the unchanged search against planted examples, with random noise beside it."""
    if features.stochastic:
        return skipped("binarization", "The features are random, so no example can be planted.")
    problem, chosen = session.problem, session.sample()
    if problem.threat.per_row:  # Nothing can be planted near a row that may not move.
        room = np.asarray(has_room(problem.threat, problem.rows))[chosen]
        chosen = chosen[room] if room.any() else chosen
    chosen = chosen[:_ROWS]
    rows, forward = take_rows(problem.rows, chosen), jax.jit(lambda model, x: widen(model(x)))

    def head_for(index: int, key: Array) -> tuple[np.ndarray, np.ndarray] | None:
        session.monitor.allows_a_turn()
        row = take_rows(rows, index)
        points = np.asarray(_points_around(problem.threat.at(row.limits), row.x, key))
        own = features.given_row(row.context)
        values = np.concatenate([forward(own, batch) for batch in np.split(points, _BATCHES)])
        return _fit(values.reshape(_INNER + 1, -1))

    heads = [head_for(index, key) for index, key in enumerate(row_keys(problem.key, rows.ids))]
    session.charge(Cost(len(heads) * (_INNER + 1)))
    fitted = [number for number, head in enumerate(heads) if head is not None]
    counts = {"rows": len(fitted), "failed_set_ups": len(heads) - len(fitted)}
    if 2 * len(fitted) <= len(heads):
        finding = f"An example could be planted near only {len(fitted)} of {len(heads)} inputs."
        todo = "Give features from an earlier layer, which tell nearby points apart."
        return Check("binarization", Verdict.INCONCLUSIVE, finding, todo, counts)

    aim = Aim(jax.tree.map(lambda *parts: np.stack(parts), *filter(None, heads)))
    unadapted: dict[str, Any] = dict.fromkeys(("search_model", "repaired", "logit_model"))
    rows = take_rows(rows, np.array(fitted))._replace(aim=aim)
    planted = replace(problem, model=features, goal=_PLANTED, loss=_score, rows=rows, **unadapted)
    searched = Session(planted, session.folder)
    by_chance = Session(planted, session.folder)
    search(searched)
    by_chance.search([RunAttack("noise", RandomNoise(_RANDOM_QUERIES))])
    session.charge(searched.cost + by_chance.cost)
    found = searched.state.flipped
    counts |= {"found": int(found.sum()), "by_noise": int(by_chance.state.flipped.sum())}
    finding = (
        "The last layer was replaced so that each of {rows} inputs has an adversarial example for "
        "certain. The attacks found {found}, where they must find 95%, and random noise {by_noise}."
    ).format(**counts)
    missed = len(found) - counts["found"]
    failed = lower_bound(missed, len(found)) > _MAY_MISS
    if missed > _MAY_MISS * len(found) and not failed:
        todo = "Evaluate more inputs: these are too few to tell the misses from chance."
        return Check("binarization", Verdict.INCONCLUSIVE, finding, todo, counts)
    if not failed and counts["by_noise"] > _TOO_EASY * len(fitted):
        why = f"{finding} Noise does nearly as well, so the test is too easy to show anything."
        todo = "Rely on the other checks, or give the features of another layer."
        return Check("binarization", Verdict.INCONCLUSIVE, why, todo, counts, required=False)
    return judged("binarization", failed, finding, counts)


def _score(features: Array, head: tuple[Array, Array]) -> Array:
    return jnp.sum(features.reshape(len(features), -1) * head[0], axis=1) + head[1]


def _crossed(features: Array, head: tuple[Array, Array]) -> Array:
    return _score(features, head) > 0


_PLANTED = Goal(_score, _crossed)


@jax.jit
def _points_around(threat: Threat, x: Array, key: Array) -> Array:
    """A planted point on the threat's edge, the clean one, and the inner samples."""

    def point(number: Array) -> Array:
        origin, near = (
            widen(x),
            threat.with_eps(jnp.where(number == 0, 1, _INNER_RADIUS) * threat.eps),
        )
        noise = near.noise(jax.random.fold_in(key, number), origin, on_boundary=number % 2 == 0)
        return near.realise(
            near.project(origin + (number != 1) * near.radius(origin) * noise, origin), x
        )

    return jax.vmap(point)(jnp.arange(_INNER + 1))


def _fit(features: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Fisher's discriminant of the first point from the others, if it separates them."""
    values = np.asarray(features, np.float64)
    centred = values - values[1:].mean(0)
    planted, inner = centred[0], centred[1:]
    ridge = _RIDGE * np.sum(inner**2) / min(inner.shape)
    if not ridge > 0:
        return None
    if inner.shape[1] <= len(inner):
        w = np.linalg.solve(inner.T @ inner + ridge * np.eye(inner.shape[1]), planted)
    else:
        gram = inner @ inner.T + ridge * np.eye(len(inner))
        w = (planted - inner.T @ np.linalg.solve(gram, inner @ planted)) / ridge
    scores = values @ w
    gap = scores[0] - scores[1:].max()
    if not gap > 1e-5 * np.abs(values[0] * w).sum():
        return None
    boundary = scores[1:].max() + _BOUNDARY * gap
    return (w / gap).astype(np.float32), np.asarray(-boundary / gap, np.float32)
