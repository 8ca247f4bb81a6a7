"""What a white-box protocol refuses before it spends anything on a search."""

from collections.abc import Iterable

import jax

from jaxrobust.arrays import batch_shapes
from jaxrobust.attacks.base import Attack
from jaxrobust.core.problem import Problem
from jaxrobust.errors import InputError
from jaxrobust.models.host import has_gradient
from jaxrobust.models.model import Model
from jaxrobust.objectives.rule import row_losses
from jaxrobust.stages.stage import Stage, attacks_in


def require_fit(problem: Problem, attack: Attack) -> None:
    """Refuse an attack that does not suit the threat or the goal."""
    attack.check(problem.threat, problem.rows.x.shape[1:])
    if attack.rivals and not problem.goal.steerable:
        raise InputError(
            f"{attack.name} chooses its own targets, which only suits the default goal of any "
            "misclassification. Pass targets=0."
        )


def refuse_misfits(
    problem: Problem, stages: Iterable[Stage], surrogate: Model | None = None
) -> None:
    """Refuse now what would otherwise only fail after a long search."""
    goal = problem.goal
    attacks = attacks_in(problem, stages)
    if any(attack.uses_gradient for attack in attacks) and not has_gradient(problem.guide):
        raise InputError(
            "The model has no gradient. Give one, or pass attacks=[jrb.Square()], or use "
            "jrb.evaluate_queries."
        )
    outputs = problem.survey().outputs
    aim = batch_shapes(problem.rows.aim, len(outputs))
    jax.eval_shape(lambda outputs: goal.check_outputs(outputs), outputs)
    for attack in attacks:
        require_fit(problem, attack)
    for loss in {goal.choose_loss(attack.loss, attack.default_loss) for attack in attacks}:
        jax.eval_shape(lambda *args, loss=loss: row_losses(goal, loss, *args), outputs, aim)
    for name, other in (("surrogate", surrogate), ("search_model", problem.search_model)):
        if other is None:
            continue
        if not has_gradient(other):
            raise InputError(f"{name} has no gradient, so no attack can be run on it.")
        if (shape := problem.survey(problem.traced(other)).outputs.shape) != outputs.shape:
            raise InputError(
                f"{name} gives shape {shape[1:]}, and the model {outputs.shape[1:]}. "
                "They must be for the same task."
            )
