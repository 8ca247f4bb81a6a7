"""What is attacked: a model, a threat, a goal and some rows. None of it changes in a search."""

import enum
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from jaxrobust.arrays import as_array, as_key, count, is_traced, take_rows
from jaxrobust.errors import InputError
from jaxrobust.models.context import first_row, read_context
from jaxrobust.models.model import Model, is_model, require_model
from jaxrobust.objectives.goals import Aim, Rule, read_goal
from jaxrobust.objectives.identity import identify_goal
from jaxrobust.objectives.losses import Loss, margin
from jaxrobust.program.compat import under_transformation
from jaxrobust.program.interpreter import interpret_without_gradient
from jaxrobust.runtime.driver import Driver
from jaxrobust.runtime.meshes import with_auto_axes
from jaxrobust.runtime.placement import Where, choose_placement
from jaxrobust.statistics import FEWEST_DRAWS
from jaxrobust.threats.base import Threat
from jaxrobust.threats.inputs import read_inputs, require_threat
from jaxrobust.transforms.survey import Survey, is_small, survey

T = TypeVar("T")
M = TypeVar("M", Model, Model | None)


class Purpose(enum.IntEnum):
    """What draws are for. These lie above every row's id, so no row's key is one of theirs."""

    SEARCH = 2**31
    CHECKS = enum.auto()
    SAMPLE = enum.auto()
    TRIALS = enum.auto()
    FOLLOW_UP = enum.auto()


class Rows(NamedTuple):
    """What each row has of its own, as a pytree that moves as one.

    Attributes:
        x: The clean inputs. On the host, all these are NumPy arrays.
        aim: Labels and targets.
        ids: What each row's random draws are derived from.
        real: False for rows that are left alone, such as padding that gives each device as many.
        context: What the model takes beside `x`. See `Model.given`.
        limits: Each row's own radius, bounds or mask. See `Threat.at`.
    """

    x: Any
    aim: Aim
    ids: Int[Array, " rows"]
    real: Bool[Array, " rows"]
    context: PyTree = None
    limits: dict[str, Any] = {}  # noqa: RUF012

    @property
    def first_context(self) -> PyTree:
        """What to bind a model to that is only traced, for batches of any size."""
        return first_row(self.context)

    def padded(self, size: int) -> "Rows":
        """With the last row repeated up to `size`."""
        if not (extra := size - len(self.ids)):
            return self

        def extend(leaf: Any) -> Any:
            xp: Any = np if isinstance(leaf, np.ndarray) else jnp
            return xp.pad(leaf, [(0, extra)] + [(0, 0)] * (leaf.ndim - 1), mode="edge")

        extended = jax.tree.map(extend, self)
        return extended._replace(real=extended.real & (np.arange(size) < len(self.ids)))


class Task(eqx.Module):
    """What the rows of one compiled program share.

    So its models are bound to no context, and its threat holds every row's own.

    Attributes:
        search_model: Gives the gradients in place of `model`.
        search_model_scores: Whether it gives the loss too. `model` says if the goal is met.
    """

    model: Model
    threat: Threat
    goal: Rule
    key: PRNGKeyArray
    search_model: Model | None
    loss: Loss = eqx.field(static=True)
    search_model_scores: bool = eqx.field(static=True, default=False)

    def given(self, context: PyTree) -> Self:
        """The same with each of its models bound to a batch's context."""
        return self.map_models(lambda model: model.given(context))

    def map_models(self, change: Callable[[Model], Model]) -> Self:
        """The same with each of its models changed."""
        models = {name: value for name, value in vars(self).items() if is_model(value)}
        changed: dict[str, Any] = {name: change(model) for name, model in models.items()}
        return replace(self, **changed)


class Problem(Task):
    """A task, its rows, and what is known about how to search it.

    Attributes:
        rows: The rows.
        repaired: The model with a mended gradient, which gradient attacks then run on.
        logit_model: Gives outputs and losses where the model's own say too little. Not verdicts.
        eot_samples: The draws behind each gradient of a stochastic model.
        draws: The fresh draws behind each verdict.
        smooth: Whether the presets may soften the model's derivatives.
        nearest: Whether, of two successes, the nearer is kept.
        bfloat16_search: Whether gradient attacks run in bfloat16. Verdicts never do.
        widest: The most rows in an accelerator's tile, for work that is known to have few jobs.
        driver: Launches the programs.
    """

    rows: Rows = eqx.field(kw_only=True)
    repaired: Model | None = None
    logit_model: Model | None = None
    eot_samples: Any = np.int32(1)
    draws: int = eqx.field(static=True, default=1)
    smooth: bool = eqx.field(static=True, default=False)
    nearest: bool = eqx.field(static=True, default=False)
    bfloat16_search: bool = eqx.field(static=True, default=False)
    widest: int = eqx.field(static=True, default=sys.maxsize)
    driver: Driver = eqx.field(static=True, kw_only=True)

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
        declared = survey(self.guide.given(self.rows.first_context), self.rows.x).bpda_stages
        return source + ", through the surrogate derivatives that it declares (BPDA)" * bool(
            declared
        )

    def survey(self) -> Survey:
        """What a trace shows of the model."""
        return survey(self.model.given(self.rows.context), self.rows.x)

    def traced(self, model: M) -> M:
        """Another model of the same rows, as it is now. See `Model.traced`."""
        if model is None or model.is_traced():
            return model
        return require_model(model, x=self.rows.x, context=self.rows.first_context)

    def key_for(self, purpose: Purpose) -> PRNGKeyArray:
        """Draws that no other purpose shares."""
        return jax.random.fold_in(self.key, np.uint32(purpose))

    def task(self, **changes: Any) -> Task:
        """Only what a program needs, so that nothing else makes it compile again."""
        return Task(**{field.name: getattr(self, field.name) for field in fields(Task)} | changes)

    def launch(
        self, program: Callable[..., T], task: Task, *shared: Any, rows: Any = (), few: bool = False
    ) -> T:
        """Run `program(backend, (task, *shared), (self.rows, *rows))` on each shard.

        Say if it makes only a `few` hundred passes, which take a small model less than compiling.
        """
        task = task.map_models(self.traced)
        model = task.model.given(self.rows.context)
        brief = few and is_small(model, self.rows.x)
        outputs = survey(model, self.rows.x).outputs
        goal = identify_goal(task.goal, task.loss, outputs, self.rows.aim)
        arguments = goal, (task, *shared), (self.rows, *rows)
        return self.driver.launch(program, *arguments, self.widest, brief)

    def apply(self, fn: Callable[..., tuple[T, Any]], *args: Any) -> tuple[T, Any]:
        """Call `fn(problem, *args)`, with the rows padded and shared out, and no gradient.

        It gives per-row arrays, which lose their padding, and anything else.
        """
        n, placement = len(self.rows.x), self.driver.placement

        def padded(problem: Problem, *args: Any) -> tuple[T, Any]:
            rows = problem.rows.padded(-(-n // placement.shards) * placement.shards)
            by_row, others = fn(replace(problem, rows=self.driver.put(rows)), *args)
            return by_row if len(rows.x) == n else take_rows(by_row, slice(n)), others

        if not under_transformation():
            return padded(self, *args)
        return interpret_without_gradient(lambda: with_auto_axes(padded, self.rows.x, self, *args))


def read_problem(
    model: Any,
    threat: Any,
    x: Any,
    y: Any,
    *,
    key: Any,
    context: Any = None,
    goal: Any = None,
    loss: Loss | None = None,
    default_loss: Loss = margin,
    search_model: Any = None,
    other_models: Sequence[Model] = (),
    row_ids: Any = None,
    draws: Any = FEWEST_DRAWS,
    where: Where | None = None,
) -> Problem:
    """Check the user's arguments, as far as can be done without running the model."""
    model, rule = require_model(model), read_goal(goal)
    x = read_inputs(x, require_threat(threat))
    context, (threat, limits) = read_context(context, len(x)), threat.split()
    first = first_row(context)
    model = require_model(model, "model", x, first)
    if search_model is not None:
        search_model = require_model(search_model, "search_model", x, first)
    real: Any = np.ones(len(x), bool)
    others = [require_model(other, x=x, context=first) for other in other_models]
    models = [other.given(first) for other in (search_model or model, model, *others)]
    return Problem(
        model=model,
        threat=threat,
        goal=rule.shared(),
        key=as_key(key),
        search_model=search_model,
        loss=rule.choose_loss(loss, default_loss),
        rows=Rows(x, rule.aim(y, len(x)), _read_ids(row_ids, len(x)), real, context, limits),
        draws=int(count(draws, "draws", FEWEST_DRAWS)) if model.stochastic else 1,
        driver=Driver(choose_placement(models, x, where or Where())),
    )


def row_keys(key: PRNGKeyArray, ids: Array, *path: Any) -> PRNGKeyArray:
    """One key for each row, from its id and further numbers, and nothing else."""

    def derive(numbers: Array) -> PRNGKeyArray:
        # As a loop, the hash is compiled once and not once for each number.
        return jax.lax.scan(lambda k, n: (jax.random.fold_in(k, n), None), key, numbers)[0]

    return jax.vmap(derive)(jnp.stack(jnp.broadcast_arrays(ids, *path), axis=1, dtype=jnp.int32))


def _read_ids(row_ids: Any, rows: int) -> Any:
    ids = as_array(np.arange(rows) if row_ids is None else row_ids, "row_ids")
    in_range = is_traced(ids) or (ids.size and 0 <= np.min(ids) <= np.max(ids) < 2**31)
    if ids.shape != (rows,) or ids.dtype.kind not in "iu" or not in_range:
        raise InputError(
            f"row_ids must be {rows} integers from 0 to 2**31 - 1, one for each row of x: "
            f"got {ids.dtype} with shape {ids.shape}."
        )
    return ids.astype(np.int32)
