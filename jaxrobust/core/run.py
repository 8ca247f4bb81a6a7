"""`run`: one attack on one batch, as a pure function."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxrobust.arrays import is_sharded, take_rows
from jaxrobust.attacks.base import Attack
from jaxrobust.core.devices import Launcher, make_launcher
from jaxrobust.core.judge import Judgement, judge
from jaxrobust.core.pool import Found, search
from jaxrobust.core.result import AttackResult, Status, first_that_applies
from jaxrobust.core.screening import (
    SOFTMAX_MESSAGE,
    looks_like_probabilities,
    screen,
)
from jaxrobust.core.task import Rows, Task, read_draws, read_task
from jaxrobust.errors import InputError
from jaxrobust.models.captured import Captured
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import Rule
from jaxrobust.program.compat import under_transformation
from jaxrobust.program.interpreter import interpret_without_gradient
from jaxrobust.threats.base import Threat

T = TypeVar("T")
Until = Literal["success", "budget"]

_SCREENED_ROWS = 4


def run(
    attack: Attack,
    model: Model,
    threat: Threat,
    x: ArrayLike,
    y: Any,
    *,
    key: PRNGKeyArray,
    goal: Rule | None = None,
    until: Until = "success",
    search_model: Model | None = None,
    row_ids: ArrayLike | None = None,
    draws: int = 32,
    devices: Sequence[jax.Device] | int | None = None,
    tile: int | None = None,
    fast_gradient: bool = True,
) -> AttackResult:
    """Attack each row of `x`, and verify what was found on the model as given.

    It is pure, so it works under `jit` and `vmap`, and no gradient flows through it. It compiles
    once for any weights, eps, key and numeric settings. Beyond the attack's own cost, it makes two
    forward passes a row. Under a trace it cannot refuse bad values, and marks their rows
    `Status.INVALID_INPUT`.

    Args:
        attack: Such as `PGD()`.
        model: From one of the `from_` functions.
        threat: Such as `Linf(8 / 255)`.
        x: A float batch.
        y: Labels, or whatever a custom goal takes.
        key: Decides every random draw, together with each row's id.
        goal: Misclassification by default, or `Targeted(targets)`, or `Goal(loss, success)`.
        until: `"success"` retires a row at its first flip, and leaves clean errors untouched.
            `"budget"` attacks every row for all its steps and returns the highest-loss point, as
            adversarial training and transfer need. A minimum-norm attack always takes all its
            steps, and returns its nearest flip.
        search_model: Gives the gradients in place of `model`, which still scores every point.
        row_ids: Each row's id, by default its position. With its id, a row gets the same result
            in any batch.
        draws: How many fresh draws judge a stochastic model.
        devices: The devices to spread rows over, or how many. The default is all local ones.
            Rows that are sharded already stay where they are, as all do under a trace.
        tile: The rows that a device takes through the model at once.
        fast_gradient: Whether to rewrite convolutions and pooling into faster forms on a CPU.

    Example:
        >>> import jaxrobust as jrb
        >>> model = jrb.from_function(lambda x: x[:, 0] - 0.5, output="binary_logit")
        >>> x, y = jnp.array([[0.55], [0.9], [0.2]]), jnp.array([1, 1, 1])
        >>> result = jrb.run(jrb.PGD(), model, jrb.Linf(0.1), x, y, key=jax.random.key(0))
        >>> [jrb.Status(code).name for code in result.status.tolist()]
        ['SUCCESS', 'SURVIVED', 'CLEAN_ERROR']
    """
    require_attack(attack)
    if until not in get_args(Until):
        raise InputError(f"until must be one of {get_args(Until)}: got {until!r}.")
    task, rows = read_task(
        model,
        threat,
        x,
        y,
        key=key,
        goal=goal,
        loss=attack.loss,
        default_loss=attack.default_loss,
        search_model=search_model,
        row_ids=row_ids,
    )
    require_fit(attack, task, rows)
    plan = _Plan(read_draws(draws, model), tile, fast_gradient, Captured(task.functions()))
    retire = np.asarray(until == "success")
    if under_transformation():
        return _traced(plan, attack, task, rows, retire)
    if devices is None and is_sharded(rows.x):
        _screen_first_rows(plan, task, rows)
        return _on_shards(plan, attack, task, rows, retire)
    launch = make_launcher(task, rows.x, devices, tile, fast_gradient)
    while True:
        try:
            return _placed_like(x, _attack_and_verify(launch, plan, attack, task, rows, retire))
        except jax.errors.JaxRuntimeError as error:
            launch = launch.halved(error)


class _Plan(NamedTuple):
    draws: int
    tile: int | None
    fast_gradient: bool
    captured: Captured


def _attack_and_verify(
    launch: Launcher, plan: _Plan, attack: Attack, task: Task, rows: Rows, retire: Any
) -> AttackResult:
    n, rows = len(rows.x), launch.pad(rows)
    clean = _clean_pass(launch, plan, task, rows)
    judged, real = rows._replace(lead=clean.lead), np.arange(len(rows.x)) < n
    attacked = judged._replace(active=real & clean.valid & (clean.correct | ~retire))
    found = launch(search, task, (attack, retire), attacked.with_rivals(attack, clean.outputs))
    if not launch.traced:
        found = launch.fetch(found)
    final, _ = judge(launch, task, judged, found.best.x, plan.draws)
    return take_rows(assemble(clean, found, final, task.model.stochastic), slice(n))


def _clean_pass(launch: Launcher, plan: _Plan, task: Task, rows: Rows) -> Judgement:
    clean, _ = judge(launch, task, rows, rows.x, plan.draws)
    if not launch.traced:
        screen(launch, task, rows, clean, launch.chunk(len(rows.x)))
        if looks_like_probabilities(task, clean.outputs):
            warnings.warn(SOFTMAX_MESSAGE, stacklevel=4)
    return clean


def _traced(plan: _Plan, attack: Attack, task: Task, rows: Rows, retire: Any) -> AttackResult:
    launch = make_launcher(task, rows.x, None, plan.tile, plan.fast_gradient)
    return interpret_without_gradient(
        lambda: _attack_and_verify(launch, plan, attack, task, rows, retire)
    )


_on_shards = jax.jit(_traced, static_argnums=0)


def _screen_first_rows(plan: _Plan, task: Task, rows: Rows) -> None:
    """Sharded images stay where they are, so the model is screened on a few of one shard."""
    if not rows.x.is_fully_addressable:
        return
    first = next(shard for shard in rows.x.addressable_shards if not shard.index[0].start)
    x = np.asarray(first.data[:_SCREENED_ROWS])
    if x.shape[1:] == rows.x.shape[1:]:
        labelled = jax.device_get(rows._replace(x=None))
        few, task = take_rows(labelled, slice(len(x)))._replace(x=x), jax.device_get(task)
        clean = _clean_pass(make_launcher(task, x, 1, None, False), plan, task, few)
        task.goal.check_labels(labelled.aim, clean.outputs.shape[-1])


def require_attack(attack: Any) -> Attack:
    """Refuse anything but an attack, and say so if it only lacks its parentheses."""
    if not isinstance(attack, Attack):
        hint = f"{attack.__name__}()" if isinstance(attack, type) else "jrb.PGD()"
        raise InputError(f"An attack must be an instance, such as {hint}: got {attack!r}.")
    return attack


def require_fit(attack: Attack, task: Task, rows: Rows) -> None:
    """Refuse an attack that does not suit the threat or the goal."""
    attack.check(task.threat, rows.x.shape[1:])
    if attack.rivals and not task.goal.steerable:
        raise InputError(
            f"{attack.name} chooses its own targets, which only suits the default goal of any "
            "misclassification. Pass targets=0."
        )


def assemble(clean: Judgement, found: Found, final: Judgement, stochastic: bool) -> AttackResult:
    """Combine the clean pass, the search and the verification. NumPy arrays stay on the host."""
    xp: Any = np if isinstance(final.loss, np.ndarray) else jnp
    points, zero_gradients, non_finite = found.best.tally.T
    success = clean.correct & final.met
    endings = {
        Status.INVALID_INPUT: ~clean.valid,
        Status.CLEAN_ERROR: ~clean.correct,
        Status.SUCCESS: success,
        Status.UNVERIFIED: found.best.hit,
        Status.NON_FINITE: non_finite > 0,
        Status.ZERO_GRADIENT: 2 * zero_gradients > points,
    }
    if (closest := found.best.closest) is not None:
        endings[Status.NO_START] = xp.isinf(closest)
    return AttackResult(
        x_adv=found.best.x,
        clean_correct=clean.correct,
        success=success,
        distance=final.distance,
        status=first_that_applies(endings, xp),
        loss=final.loss,
        points=points,
        zero_gradients=zero_gradients,
        non_finite=non_finite,
        failure_probability=final.failure if stochastic else None,
        history=found.history,
        closest=closest,
    )


def _placed_like(x: Any, result: T) -> T:
    """Put the result where `x` lives, so that the two can be used together."""
    place: Callable[..., T] = jax.device_put
    if not (isinstance(x, jax.Array) and x.committed):
        return place(result)
    if isinstance(x.sharding, jax.sharding.NamedSharding):
        by_rows = jax.sharding.PartitionSpec(*x.sharding.spec[:1])
        return place(result, x.sharding.update(spec=by_rows))
    return place(result, x.sharding)
