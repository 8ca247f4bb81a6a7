"""What is attacked: a model, a threat, a goal and some rows. None of it changes in a search."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from jaxrobust.arrays import as_key, count, take_rows
from jaxrobust.core.kernel import Kernel
from jaxrobust.core.rows import Rows, read_ids
from jaxrobust.models.callback import with_own_errors
from jaxrobust.models.context import first_row, read_context
from jaxrobust.models.model import Model, is_model, require_model
from jaxrobust.objectives.goals import read_goal
from jaxrobust.objectives.losses import Loss, margin
from jaxrobust.objectives.objective import Objective
from jaxrobust.objectives.rule import Rule
from jaxrobust.program.compat import under_transformation
from jaxrobust.program.interpreter import interpret_without_gradient
from jaxrobust.runtime.loops import Count
from jaxrobust.runtime.memory import is_out_of_memory, release_memory
from jaxrobust.runtime.meshes import with_auto_axes
from jaxrobust.runtime.monitor import current_monitor
from jaxrobust.runtime.placement import Placement, Where, choose_placement
from jaxrobust.statistics import FEWEST_DRAWS
from jaxrobust.threats.base import Threat
from jaxrobust.threats.inputs import read_inputs, require_threat
from jaxrobust.transforms.survey import Survey, survey

T = TypeVar("T")
M = TypeVar("M", Model, Model | None)


class Purpose(enum.IntEnum):
    """What draws are for. These lie above every row's id, so no row's key is one of theirs."""

    SEARCH = 2**31
    CHECKS = enum.auto()
    SAMPLE = enum.auto()
    TRIALS = enum.auto()
    FOLLOW_UP = enum.auto()


class Problem(eqx.Module):
    """A model, a threat, a goal and some rows, with what is known about how to search them.

    Its models are bound to no context, and its threat holds every row's own.

    Attributes:
        model: Gives every verdict.
        threat: Where a point may lie.
        goal: What a success is.
        rows: The inputs, their labels, and all else that differs by row.
        key: Decides every random draw.
        loss: What verdicts report, and what the presets climb.
        placement: The devices, and the rows that each takes at once.
        search_model: The user's stand-in, which gives the gradients in place of `model`.
        repaired: The model with a mended gradient, which gradient attacks then run on.
        logit_model: Gives outputs and losses where the model's own say too little. Not verdicts.
        eot_samples: The draws behind each gradient of a stochastic model.
        draws: The fresh draws behind each verdict.
        smooth: Whether the presets may soften the model's derivatives.
        nearest: Whether, of two successes, the nearer is kept.
        bfloat16_search: Whether gradient attacks run in bfloat16. Verdicts never do.
    """

    model: Model
    threat: Threat
    goal: Rule
    rows: Rows
    key: PRNGKeyArray
    loss: Loss = eqx.field(static=True)
    placement: Placement = eqx.field(static=True)
    search_model: Model | None = None
    repaired: Model | None = None
    logit_model: Model | None = None
    eot_samples: Count = np.int32(1)
    draws: int = eqx.field(static=True, default=1)
    smooth: bool = eqx.field(static=True, default=False)
    nearest: bool = eqx.field(static=True, default=False)
    bfloat16_search: bool = eqx.field(static=True, default=False)

    @property
    def guide(self) -> Model:
        """The model whose gradients the search follows."""
        return self.repaired or self.search_model or self.model

    @property
    def source_of_gradients(self) -> str:
        """What reports call the guide."""
        source = "the model" if self.search_model is None else "a search model"
        if self.repaired is not None:
            return f"{source}, repaired where a step hides them"
        if self.survey(self.guide).bpda_stages:
            return f"{source}, through the surrogate derivatives that it declares (BPDA)"
        return source

    def survey(self, model: Model | None = None) -> Survey:
        """What a trace shows of a model of these rows, by default the problem's."""
        return survey((model or self.model).given(self.rows.context), self.rows.x)

    def traced(self, model: M) -> M:
        """Another model of the same rows, as it is now. See `Model.traced`."""
        if model is None or model.is_traced():
            return model
        return require_model(model, x=self.rows.x, context=self.rows.first_context)

    def objective(self, loss: Loss | None = None, goal: Rule | None = None) -> Objective:
        """A goal and a loss as they are now, by default the problem's."""
        return Objective.of(
            goal or self.goal, loss or self.loss, self.survey().outputs, self.rows.aim
        )

    def forward(self, model: Model | None = None) -> Kernel:
        """The kernel that gives a model's outputs, by default the problem's model."""
        model = self.traced(model or self.model)
        return Kernel(self.placement.put_whole(model), self.survey(model))

    def gradient(self, model: Model, loss: Loss) -> Kernel:
        """The kernel that gives a model's plain gradient, for a check."""
        objective = self.objective(loss)
        if self.goal.classifies and loss in (self.loss, margin):
            objective = replace(self.objective(), use_margin=np.asarray(loss is margin))
        return replace(self.forward(model), objective=objective)

    def compute(self, fn: Callable[..., T], *args: PyTree) -> T:
        """Compile and run a function of arrays whose results all have a row axis first."""
        return self.placement.compute(fn, *args)

    def key_for(self, purpose: Purpose) -> PRNGKeyArray:
        """Draws that no other purpose shares."""
        return jax.random.fold_in(self.key, np.uint32(purpose))

    def with_weights(self, place: Callable[[Any], Any]) -> Self:
        """The same with `place` applied to each array of each of its models."""
        models = {name: value for name, value in vars(self).items() if is_model(value)}
        placed: dict[int, Any] = {
            id(model): jax.tree.map(place, model) for model in models.values()
        }
        return replace(self, **{name: placed[id(model)] for name, model in models.items()})

    def apply(self, fn: Callable[..., tuple[T, Any]], *args: PyTree) -> tuple[T, Any]:
        """Call `fn(problem, *args)` on all rows at once, padded and shared out, with no gradient.

        It gives per-row arrays, which lose their padding, and anything else.
        """
        count = len(self.rows.x)
        size = -(-count // self.placement.shards) * self.placement.shards

        def padded(problem: Problem, *args: PyTree) -> tuple[T, Any]:
            rows = problem.placement.put_rows(problem.rows.padded(size))
            by_row, others = fn(replace(problem, rows=rows), *args)
            return by_row if size == count else take_rows(by_row, slice(count)), others

        if under_transformation():
            return interpret_without_gradient(
                lambda: with_auto_axes(padded, self.rows.x, self, *args)
            )
        with current_monitor().installed():
            placed = self.with_weights(self.placement.put_whole)
            return within_memory(placed, lambda problem: padded(problem, *args))[0]


def within_memory(problem: Problem, fn: Callable[[Problem], T]) -> tuple[T, Placement]:
    """Call `fn`, and again with tiles half as wide for as long as memory runs out."""
    while True:
        placement = problem.placement
        try:
            with with_own_errors():
                return fn(problem), placement
        except Exception as error:
            # One host that backed off alone would leave the others waiting for it.
            if not is_out_of_memory(error) or placement.tile == 1 or placement.spans_hosts:
                raise
        release_memory()
        problem = replace(problem, placement=placement.narrowed(placement.tile // 2))


def read_problem(
    model: Model,
    threat: Threat,
    x: ArrayLike,
    y: PyTree,
    *,
    key: PRNGKeyArray | int,
    context: PyTree = None,
    goal: Rule | None = None,
    loss: Loss | None = None,
    default_loss: Loss = margin,
    search_model: Model | None = None,
    other_models: Sequence[Model] = (),
    row_ids: ArrayLike | None = None,
    draws: int = FEWEST_DRAWS,
    where: Where | None = None,
) -> Problem:
    """Check the user's arguments, as far as can be done without running the model."""
    require_model(model)
    rule = read_goal(goal)
    inputs = read_inputs(x, require_threat(threat))
    context = read_context(context, len(inputs))
    threat, limits = threat.split()
    first = first_row(context)
    model = require_model(model, "model", inputs, first)
    if search_model is not None:
        search_model = require_model(search_model, "search_model", inputs, first)
    others = [require_model(other, x=inputs, context=first) for other in other_models]
    models = [other.given(first) for other in (search_model or model, model, *others)]
    aim = rule.aim(y, len(inputs))
    ids = read_ids(row_ids, len(inputs))
    real: Any = np.ones(len(inputs), bool)
    return Problem(
        model=model,
        threat=threat,
        goal=rule.shared(),
        rows=Rows(inputs, aim, ids, real, context, limits),
        key=as_key(key),
        loss=rule.choose_loss(loss, default_loss),
        placement=choose_placement(models, inputs, where or Where()),
        search_model=search_model,
        draws=int(count(draws, "draws", FEWEST_DRAWS)) if model.stochastic else 1,
    )
