"""The inputs of the engine's programs: what all rows share, and what each has of its own."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrobust.arrays import as_array, as_key, count, is_traced
from jaxrobust.attacks.base import Attack
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.goals import Aim, Rule, likeliest_targets, read_goal
from jaxrobust.objectives.losses import Loss
from jaxrobust.statistics import FEWEST_DRAWS
from jaxrobust.threats.base import Threat
from jaxrobust.threats.inputs import read_inputs, require_threat

VERDICT_STREAM = 2**31 - 1
"""The stream of keys for verdicts. Searches count theirs from 0, and so never see these."""


class Task(eqx.Module):
    """What all rows share. With `search_model_scores`, the model says only if the goal is met."""

    model: Model
    threat: Threat
    goal: Rule
    key: PRNGKeyArray
    search_model: Model | None
    loss: Loss = eqx.field(static=True)
    search_model_scores: bool = eqx.field(static=True, default=False)

    def functions(self) -> list[Any]:
        """The user's functions that get traced, and so may bake in what they close over."""
        models = [model for model in (self.model, self.search_model) if model is not None]
        return [*(model.functions() for model in models), self.goal, self.loss]


class Rows(NamedTuple):
    """What each row has of its own.

    Attributes:
        x: The clean inputs.
        aim: Labels and targets.
        ids: What each row's random draws are derived from.
        stream: Tells apart the searches of one row, so that each has its own draws.
        lead: The lead by which a class must win. It is known after the clean pass.
        active: False for padding, and for rows that are not to be attacked.
        rivals: The classes that an attack with several targets steers towards in turn.
        start: A point to try first, in place of the attack's own, or NaN for none.
    """

    x: Float[Array, "rows *features"]
    aim: Aim
    ids: Int[Array, " rows"]
    stream: Int[Array, " rows"]
    lead: Float[Array, " rows"]
    active: Bool[Array, " rows"]
    rivals: Int[Array, "rows targets"] | None = None
    start: Float[Array, "rows *features"] | None = None

    def with_rivals(self, attack: Attack, logits: Any) -> "Rows":
        """Add the targets that the attack asks for, from the clean logits."""
        if not attack.rivals:
            return self
        xp = np if isinstance(logits, np.ndarray) else jax.numpy
        return self._replace(rivals=likeliest_targets(logits, self.aim.y, attack.rivals, xp))


def row_keys(key: PRNGKeyArray, ids: Array, *path: Array) -> PRNGKeyArray:
    """One key for each row, from its id and further per-row numbers, and nothing else."""

    def derive(numbers: Array) -> PRNGKeyArray:
        # As a loop, the hash is compiled once and not once for each number.
        return jax.lax.scan(lambda k, n: (jax.random.fold_in(k, n), None), key, numbers)[0]

    return jax.vmap(derive)(jax.numpy.stack([ids, *path], axis=1))


def read_task(
    model: Any,
    threat: Threat,
    x: Any,
    y: Any,
    *,
    key: Any,
    goal: Any,
    loss: Loss | None,
    default_loss: Loss,
    search_model: Any = None,
    row_ids: Any = None,
) -> tuple[Task, Rows]:
    """Check the user's arguments, as far as can be done without running the model."""
    model, rule = require_model(model), read_goal(goal)
    if search_model is not None:
        require_model(search_model, "search_model")
    x = read_inputs(x, require_threat(threat))
    n = len(x)
    task = Task(
        model,
        threat,
        rule.shared(),
        as_key(key),
        search_model,
        rule.choose_loss(loss, default_loss),
    )
    blank: Any = np.zeros(n, np.int32), np.zeros(n, np.float32), np.ones(n, bool)
    return task, Rows(x, rule.aim(y, n), _read_ids(row_ids, n), *blank)


def read_draws(draws: Any, model: Model) -> int:
    """How many fresh draws give a verdict on this model."""
    return int(count(draws, "draws", FEWEST_DRAWS)) if model.stochastic else 1


def _read_ids(row_ids: Any, rows: int) -> Array:
    ids = as_array(np.arange(rows) if row_ids is None else row_ids, "row_ids")
    in_range = is_traced(ids) or (ids.size and 0 <= np.min(ids) <= np.max(ids) < 2**31)
    if ids.shape != (rows,) or ids.dtype.kind not in "iu" or not in_range:
        raise InputError(
            f"row_ids must be {rows} integers from 0 to 2**31 - 1, one for each row of x: "
            f"got {ids.dtype} with shape {ids.shape}."
        )
    return ids.astype(np.int32)


def host_rng(key: PRNGKeyArray) -> np.random.Generator:
    """A NumPy generator that follows the key, for choices made on the host."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def sample_order(key: PRNGKeyArray, ids: Array) -> np.ndarray:
    """The rows in a random order that follows the key and their ids."""
    by_id = np.argsort(np.asarray(ids), kind="stable")
    return by_id[host_rng(key).permutation(len(by_id))]
