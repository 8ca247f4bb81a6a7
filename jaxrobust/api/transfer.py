"""`evaluate_transfer`: make candidates on surrogates, and try them on a metered target."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from jaxrobust.api.run import run
from jaxrobust.arrays import count, setting, take_rows, widen
from jaxrobust.attacks.mim import MIM
from jaxrobust.core.records import Attempt, Cost
from jaxrobust.errors import InputError
from jaxrobust.host.folder import open_folder
from jaxrobust.host.metered import MeteredJob, keep_report
from jaxrobust.host.witness import outputs_differ
from jaxrobust.models.combine import ensemble, with_input_diversity
from jaxrobust.models.context import first_row
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.losses import Loss, log_odds, loss_name, margin, read_loss
from jaxrobust.objectives.rule import Rule
from jaxrobust.queries.driver import QueryRun
from jaxrobust.queries.ledger import QueryPolicy
from jaxrobust.queries.oracle import Oracle
from jaxrobust.queries.proposers import CandidateProposer
from jaxrobust.reports.queries import TransferReport
from jaxrobust.runtime.meshes import on_the_host
from jaxrobust.storage.journal import Journal
from jaxrobust.storage.tensors import Arrays
from jaxrobust.threats.base import Threat

Protocol = Literal["fixed", "adaptive"]

_BLOCK_BYTES = 32 << 20
_RESCORED_ROWS = 64
_KEPT = ("x_adv", "distance", "success")


class _Recipe(NamedTuple):
    """One way to make a candidate for every row."""

    name: str
    surrogate: Model
    attack: MIM


@on_the_host("jrb.run on the surrogate")
def evaluate_transfer(
    oracle: Oracle,
    surrogates: Sequence[Model] | Model,
    threat: Threat,
    x: Any,
    y: Any = None,
    *,
    key: PRNGKeyArray | int,
    context: PyTree = None,
    budget: int,
    protocol: Protocol = "fixed",
    losses: Sequence[Loss | str] | None = None,
    steps: int = 40,
    momentum: float = 1.0,
    diversity: float = 0.5,
    goal: Rule | None = None,
    policy: QueryPolicy | None = None,
    folder: str | Path | None = None,
    progress: bool | None = None,
) -> TransferReport:
    """Attack surrogates with `MIM`, and send the results to the target until one works.

    There is one candidate for each loss, on the surrogates' ensemble and then on each alone. Each
    is the highest-loss point of a full run, because confident examples transfer better. All are
    made before the first query, and every one that is sent is charged.

    Args:
        oracle: The target, with its whole pipeline.
        surrogates: Models of the same task that take `x` as the target does. Put any resize or
            normalisation of theirs inside them.
        threat: In the target's coordinates.
        x: As in `evaluate`.
        y: Labels, or whatever a custom goal takes.
        key: Decides every random draw.
        context: As in `evaluate`. The surrogates and the target get the same.
        budget: The most queries for each example, with its clean check.
        protocol: `"fixed"` sends the candidates in order. `"adaptive"` prefers the recipes that
            have worked on the target so far, which makes it a query attack.
        losses: The objectives. The default is the goal's own, or `log_odds` and `margin`.
        steps: The steps behind each candidate.
        momentum: As in `MIM`.
        diversity: The chance that a step sees the image shrunk and padded at random (Xie et al.
            2019, arXiv 1803.06978). It applies to inputs with two long axes.
        goal: As in `run`.
        policy: As in `evaluate_queries`.
        folder: As in `evaluate_queries`.
        progress: As in `evaluate_queries`.
    """
    job = MeteredJob.read(oracle, threat, x, y, key, budget, goal, policy, context)
    if protocol not in get_args(Protocol):
        raise InputError(f"protocol must be one of {get_args(Protocol)}: got {protocol!r}.")
    chance = float(setting(diversity, "diversity", high=1))
    recipes = _recipes(surrogates, losses, job.goal, int(count(steps, "steps")), momentum)
    if protocol == "fixed":
        recipes = recipes[: max(job.observations, 1)]

    keys = jax.random.split(job.key, len(recipes))
    digests = job.fingerprint(
        recipes[0].surrogate, protocol=protocol, recipes=recipes, diversity=chance
    )
    with open_folder(folder, digests) as kept:
        made = [
            _kept_candidates(kept.journal, job, recipe, part, chance)
            for recipe, part in zip(recipes, keys, strict=True)
        ]
        points, distance, fooled = (np.stack([each[name] for each in made]) for name in _KEPT)
        proposer = CandidateProposer(points, distance, adaptive=protocol == "adaptive")
        done = job.drive(
            proposer, job.goal.choose_loss(None, margin), False, progress, kept.journal
        )
        kind = (
            "Transfer of a fixed list" if protocol == "fixed" else "Transfer with adaptive queries"
        )
        report = TransferReport(
            attacks=_attempts(job, recipes, proposer, done),
            protocol=protocol,
            fooled_surrogate=(fooled & proposer.sent).any(0),
            **job.report_fields(done, kind, digests),
        )
        keep_report(kept, report)
    return report


def _attempts(
    job: MeteredJob, recipes: Sequence[_Recipe], proposer: CandidateProposer, done: QueryRun
) -> tuple[Attempt, ...]:
    attempts = []
    for recipe, sent, last in zip(recipes, proposer.sent, proposer.last_sent, strict=True):
        flips = int(np.sum(last & done.examples.success))
        rows = int(sent.sum())
        cost = Cost(rows * job.oracle.interface.repeats)
        attempts.append(
            Attempt(recipe.name, "MIM", recipe.attack.settings(), rows, flips, flips, cost)
        )
    return tuple(attempts)


def _kept_candidates(
    journal: Journal, job: MeteredJob, recipe: _Recipe, key: PRNGKeyArray, chance: float
) -> Arrays:
    """The journal's, if they are this recipe's. Others stay, since paid answers come after them."""
    if (entry := journal.take()) is None:
        made = _candidates(job, recipe, key, chance)
        if journal.is_kept:
            journal.append(recipe.name, made | {"outputs": _outputs(job, recipe, made, key)})
        return made
    stored = entry.arrays
    is_same = entry.label == recipe.name
    if is_same and "outputs" in stored:
        is_same = not outputs_differ(stored["outputs"], _outputs(job, recipe, stored, key))
    if not is_same:
        raise InputError(
            "The folder holds another run. What changed: the surrogates or the losses. Undo that "
            "to go on with it, or name a new folder."
        )
    return stored


def _outputs(job: MeteredJob, recipe: _Recipe, made: Arrays, key: PRNGKeyArray) -> np.ndarray:
    """The surrogate's on some candidates. No fingerprint reaches the weights behind a callback."""
    points, context = take_rows((made["x_adv"], job.context), slice(_RESCORED_ROWS))
    surrogate = require_model(recipe.surrogate, "A surrogate", points, first_row(context))
    with jax.default_matmul_precision("highest"):
        return np.asarray(widen(surrogate.given(context)(jnp.asarray(points), key)))


def _candidates(job: MeteredJob, recipe: _Recipe, key: PRNGKeyArray, chance: float) -> Arrays:
    """One recipe's result for every row, made a block at a time to keep device memory flat."""
    guide, n = with_input_diversity(recipe.surrogate, job.x.shape[1:], chance), len(job.x)
    size, parts = max(_BLOCK_BYTES // job.x[0].nbytes, 1), []
    for ids in np.split(np.arange(n), range(size, n, size)):
        aim, context, limits = take_rows((job.aim, job.context, job.limits), ids)
        options: dict[str, Any] = {
            "key": key,
            "context": context,
            "goal": job.goal.with_targets(aim.target),
            "until": "budget",
            "row_ids": ids,
        }
        found = run(
            recipe.attack,
            recipe.surrogate,
            job.threat.with_rows(limits),
            job.x[ids],
            aim.y if aim.soft is None else aim.soft,
            search_model=guide,
            **options,
        )
        parts.append(jax.device_get(found))
    return {name: np.concatenate([getattr(part, name) for part in parts]) for name in _KEPT}


def _recipes(
    surrogates: Any, losses: Any, goal: Rule, steps: int, momentum: float
) -> list[_Recipe]:
    models = list(surrogates) if isinstance(surrogates, list | tuple) else [surrogates]
    if losses is None:
        losses = [log_odds, margin] if goal.classifies else [None]
    losses = list(losses) if isinstance(losses, list | tuple) else [losses]
    if not models or not losses:
        raise InputError("Transfer needs at least one surrogate and one loss.")
    sources = {f"surrogate {i}": require_model(m, "A surrogate") for i, m in enumerate(models, 1)}
    if len(models) > 1:
        sources = {"ensemble": ensemble(models)} | sources
    chosen = [goal.choose_loss(read_loss(loss), log_odds) for loss in losses]
    # Steps that add up to five radii leave room to turn.
    settings = {"step_size": min(5 / steps, 1), "momentum": momentum}
    return [
        _Recipe(f"{name}, {loss_name(loss)}", model, MIM(steps, loss=loss, **settings))
        for (name, model), loss in itertools.product(sources.items(), chosen)
    ]
