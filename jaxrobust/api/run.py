"""`run`: one attack on one batch, as a pure function."""

import warnings
from typing import Any, Literal, get_args

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from jaxrobust.attacks.base import Attack, require_attack
from jaxrobust.core.judge import Judgement, judge
from jaxrobust.core.pool import Jobs, Unjudged
from jaxrobust.core.problem import Problem, read_problem
from jaxrobust.core.result import AttackResult
from jaxrobust.core.screening import SOFTMAX_MESSAGE, refuse_faults
from jaxrobust.core.search import begin, search_unjudged
from jaxrobust.core.state import State
from jaxrobust.errors import InputError
from jaxrobust.host.confirmation import confirm
from jaxrobust.host.session import on_host
from jaxrobust.host.translation import fastest_form
from jaxrobust.models.model import Model
from jaxrobust.objectives.rule import Aim, Rule
from jaxrobust.program.compat import under_transformation
from jaxrobust.protocol.preflight import require_fit
from jaxrobust.runtime.devices import Devices
from jaxrobust.runtime.meshes import on_auto_axes
from jaxrobust.runtime.placement import ONE_ATTACK, Where
from jaxrobust.stages.stage import RunAttack
from jaxrobust.threats.base import Threat

Until = Literal["success", "budget"]


@on_auto_axes
def run(
    attack: Attack,
    model: Model,
    threat: Threat,
    x: ArrayLike,
    y: Any,
    *,
    key: PRNGKeyArray | int,
    context: PyTree = None,
    goal: Rule | None = None,
    until: Until = "success",
    search_model: Model | None = None,
    row_ids: ArrayLike | None = None,
    draws: int = 32,
    devices: Devices = None,
    tile: int | None = None,
    fast_gradient: bool = True,
) -> AttackResult:
    """Attack each row of `x`, and verify what was found on the model as given.

    It is pure, so it works under `jit` and `vmap`, and no gradient flows through it. It compiles
    once for any weights, eps, key and numeric settings. Beyond the attack's own cost, it makes two
    forward passes a row. Under a trace it cannot refuse bad values, so their rows get
    `Status.INVALID_INPUT`, and NaN in `x_adv`.

    Args:
        attack: Such as `PGD()`.
        model: From one of the `from_` functions.
        threat: Such as `Linf(8 / 255)`.
        x: A float batch.
        y: Classes, one-hot rows or soft labels, or whatever the goal takes. A soft label's top
            class decides whether a row is correct.
        key: Decides every random draw, together with each row's id.
        context: What the model takes after `x`, such as an attention mask: any pytree of arrays
            with one entry a row. It is never perturbed.
        goal: Misclassification by default, or `Targeted`, `Regression`, `MultiLabel`, `TopK`,
            `Segmentation` or a `Goal` of your own. With a metric, every row gets all its steps, and
            the point with the worst metric is returned.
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

    Examples:
        >>> import jax.numpy as jnp, jaxrobust as jrb
        >>> model = jrb.from_function(lambda x: x[:, 0] - 0.5, output="binary_logit")
        >>> x, y = jnp.array([[0.55], [0.9], [0.2]]), jnp.array([1, 1, 1])
        >>> result = jrb.run(jrb.PGD(), model, jrb.Linf(0.1), x, y, key=jax.random.key(0))
        >>> [jrb.Status(code).name for code in result.status.tolist()]
        ['SUCCESS', 'SURVIVED', 'CLEAN_ERROR']
    """
    require_attack(attack)
    if until not in get_args(Until):
        raise InputError(f"until must be one of {get_args(Until)}: got {until!r}.")
    if getattr(attack, "smoothing", None) is None and not under_transformation():
        model = fastest_form(model, x, context)
    problem = read_problem(
        model,
        threat,
        x,
        y,
        key=key,
        context=context,
        goal=goal,
        loss=attack.loss,
        default_loss=attack.default_loss,
        search_model=search_model,
        row_ids=row_ids,
        draws=draws,
        where=Where(devices, tile, fast_gradient, ONE_ATTACK),
    )
    require_fit(problem, attack)
    result, _ = problem.apply(_attack_and_verify, attack, np.asarray(until == "success"))
    if under_transformation():
        return result.voided()
    if (original := problem.model.original) is not None:
        again = [RunAttack(attack.name, attack)] if until == "success" else []
        result = confirm(on_host(problem), original, jax.device_get(result), again).examples
    return _placed_like(x, problem, result)


def _attack_and_verify(
    problem: Problem, attack: Attack, until_success: Array
) -> tuple[AttackResult, None]:
    state = begin(problem)
    if not under_transformation() and refuse_faults(problem, state)[1]:
        warnings.warn(SOFTMAX_MESSAGE, stacklevel=8)
    jobs = problem.compute(_jobs, state, problem.goal, problem.rows.aim, attack, until_success)
    found = search_unjudged(problem, attack, jobs, until_success=until_success)
    final = judge(problem, found.best.x, state.tie_margin)
    return problem.compute(_result, state, found, final, problem.goal, problem.rows.aim), None


def _jobs(state: State, goal: Rule, aim: Aim, attack: Attack, until_success: Array) -> Jobs:
    wanted = (state.clean.valid & (state.clean.correct | ~until_success | state.maximises))[:, None]
    if not attack.rivals:
        return Jobs(wanted, None, state.search_margin)
    targets = goal.likeliest_targets(state.clean.outputs, aim, attack.rivals)
    return Jobs(wanted.repeat(targets.shape[1], axis=1), targets, state.search_margin)


def _result(state: State, found: Unjudged, final: Judgement, goal: Rule, aim: Aim) -> AttackResult:
    return AttackResult.of(
        state.clean,
        found.best.x,
        final,
        claimed=found.settled,
        tally=found.best.tally,
        stochastic=state.stochastic,
        history=found.history,
        closest=found.best.closest,
        goal=goal,
        aim=aim,
    )


def _placed_like(x: Any, problem: Problem, result: AttackResult) -> AttackResult:
    """Put the result where `x` lives, so that the two can be used together."""
    if not (isinstance(x, jax.Array) and x.committed):
        return jax.device_put(problem.placement.fetch(result))
    if isinstance(x.sharding, jax.sharding.NamedSharding):
        by_rows = jax.sharding.PartitionSpec(*x.sharding.spec[:1])
        return jax.device_put(result, x.sharding.update(spec=by_rows))
    return jax.device_put(result, x.sharding)
