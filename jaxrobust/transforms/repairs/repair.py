"""`repair`: a model with the same outputs, and a gradient that is of use."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from jaxrobust.arrays import as_key, float_leaf, setting, widen
from jaxrobust.errors import InputError
from jaxrobust.models.context import read_context
from jaxrobust.models.model import Model, Static
from jaxrobust.program.compat import Jitted
from jaxrobust.program.interpreter import evaluate
from jaxrobust.threats.base import Threat
from jaxrobust.threats.inputs import read_inputs, require_threat
from jaxrobust.transforms.bpda import declared_derivative, with_derivative
from jaxrobust.transforms.edges import edge_width
from jaxrobust.transforms.repairs.codecs import find_codec
from jaxrobust.transforms.repairs.iterates import Loop, over_iterates
from jaxrobust.transforms.repairs.moves import Moves, measure_moves, moves_by_step
from jaxrobust.transforms.repairs.obstacles import Obstacle, diagnose, some_rows
from jaxrobust.transforms.repairs.relaxation import relaxation
from jaxrobust.transforms.repairs.sites import Site, path, read_model, site_of
from jaxrobust.transforms.repairs.stages import Head, Stage, bypass, locate
from jaxrobust.transforms.repairs.surrogates import Softener
from jaxrobust.transforms.survey import survey

USUAL_WIDTH = 0.2
_NEARBY_PAIRS = 2


class Plan(NamedTuple):
    """What to repair. Plans that differ only in their widths share their compiled code.

    Attributes:
        sites: The operations that get surrogates.
        width: The surrogates' width.
        head: A stage to give the derivative of the identity, or of the codec that it is.
        tail: A stage to leave out, so that the outputs are the logits before it.
        loop: A purifier, over whose iterates the derivative of what follows it is averaged.
        moves: How far the attack moves the inputs of the sites that have edges. Their surrogates
            are then about that wide, and sharpen during a run.
        opened: Whether stages whose derivative the user defined are read as their own steps.
    """

    sites: tuple[Site, ...] = ()
    width: float = USUAL_WIDTH
    head: Head | None = None
    tail: Stage | None = None
    loop: Loop | None = None
    moves: Moves | None = None
    opened: bool = False


def repair(
    model: Model,
    x: ArrayLike,
    *,
    threat: Threat | None = None,
    context: PyTree = None,
    obstacles: Iterable[Obstacle] | None = None,
    width: float = USUAL_WIDTH,
    stage: bool | None = None,
    iterates: bool = False,
    average: ArrayLike | None = None,
    key: PRNGKeyArray | None = None,
) -> Model:
    """The same outputs, with surrogate derivatives wherever `find_obstacles` finds one hidden.

    Without `threat`, rounding, casts and callbacks get the identity, comparisons a soft step, and
    look-ups the table's slope. A `while_loop` is differentiated for its first 32 rounds. Behind a
    saturated softmax, the derivative is that of the logits, rescaled. `evaluate` tries several such
    repairs by itself: to choose for it, pass this function's result as `search_model`.

    Args:
        model: From one of the `from_` functions.
        x: Real inputs. The result takes examples of their shape, in batches of any size.
        threat: With it, each rounding, threshold, choice and look-up gets a derivative that is
            large only near edges within the threat's reach, and that sharpens during a run. So does
            one inside your own `bpda`, and a stage that behaves as JPEG. Pass it for coarse steps.
        context: That of `x`, if the model takes one. The result then takes one too.
        obstacles: The ones to repair, from `find_obstacles`. The default is all of them.
        width: The width of a soft step, as a fraction of the RMS distance from its threshold.
        stage: Whether to put BPDA around the whole of the preprocessing, which is the longest
            first stage whose output is like its input. By default, if it is an obstacle.
        iterates: Whether to bypass a purifier's loop, and average the derivative of what follows it
            over the loop's iterates. It takes the place of `stage`.
        average: Also average the gradient over 4 random points this far away in each feature, for
            a loss that is shattered.
        key: Fixes a stochastic model's draws while it is read.

    Examples:
        >>> import jaxrobust as jrb
        >>> mended = repair(jrb.from_function(lambda x: jnp.round(8 * x)), np.eye(2))
        >>> jax.grad(lambda x: mended(x).sum())(jnp.ones((1, 2))).tolist()
        [[8.0, 8.0]]
    """
    found = diagnose(model, x, key, context=context)
    chosen = found.obstacles if obstacles is None else tuple(obstacles)
    if not all(isinstance(obstacle, Obstacle) for obstacle in chosen):
        raise InputError(f"obstacles must come from jrb.find_obstacles: got {obstacles!r}.")
    if stage and found.head is None:
        raise InputError(
            "No first stage of the model has an output like its input. Wrap the one that you mean "
            "in jrb.bpda, with a surrogate of your own."
        )
    if iterates and found.loop is None:
        raise InputError(
            "No scan, fori_loop or Python loop of the model has iterates that are like its input. "
            "Leave out iterates=True, or pass stage=True for BPDA around the preprocessing."
        )
    whole = any(obstacle.kind == "stage" for obstacle in chosen) if stage is None else stage
    tail = found.tail if obstacles is None else None
    width = float(setting(width, "width", low=1e-6))
    head, loop = found.head if whole else None, found.loop if iterates else None
    plan = Plan(sites_of(chosen), width, head, tail, loop)
    if threat is not None:
        sharp = with_edges(
            plan if stage else plan._replace(head=None), model, x, threat, key, context
        )
        plan = sharp if sharp.moves or sharp.head else plan
    mended = follow_plan(model, plan)
    if tail is not None:
        mended = model.wrapped(_with_real_outputs, mended)
    return mended if average is None else averaged(mended, average, found.bounds)


def sites_of(obstacles: Iterable[Obstacle]) -> tuple[Site, ...]:
    """The obstacles that are single operations."""
    return tuple(Site(o.kind, o.source) for o in obstacles if o.kind not in ("random", "stage"))


def with_edges(
    plan: Plan, model: Model, x: Any, threat: Threat, key: Any, context: PyTree = None
) -> Plan:
    """The plan with the moves that the threat makes, and with any codec as its head."""
    x = read_inputs(x, require_threat(threat))
    key = as_key(jax.random.key(0) if key is None else key)
    threat, limits = threat.split()
    x, context, limits = some_rows((x, read_context(context, len(x)), limits), len(x))
    moved = np.asarray(_random_steps(threat, limits, x, key))
    model = model.given(context).traced(x)
    has_callback = survey(model, x).has_callback
    if has_callback:
        plan = plan._replace(head=find_codec(model, x, moved, key) or plan.head)
    # Opening a stage would rename the cuts, and could bare a callback that has a good surrogate.
    opened = not (has_callback or plan.head or plan.loop or plan.tail)
    if hidden := _hidden_sites(plan, model, x, key, opened):
        plan = plan._replace(sites=(*plan.sites, *hidden), opened=opened)
    return plan._replace(moves=measure_moves(model, x, moved, key, plan.sites, plan.opened))


def _hidden_sites(plan: Plan, model: Model, x: Any, key: PRNGKeyArray, opened: bool) -> list[Site]:
    """Those that are no obstacles only because the user gave them a derivative."""

    def suspects(opened: bool) -> list[Site]:
        sites = dict.fromkeys(map(site_of, path(read_model(model, x, key, opened=opened))))
        return [site for site in sites if site and site not in plan.sites]

    harmless = suspects(False)
    if any(site.kind == "stop_gradient" for site in harmless):  # As in x + stop_gradient(f(x) - x).
        harmless = []
    return [site for site in suspects(opened) if site not in harmless]


@Jitted
def _random_steps(threat: Threat, limits: Any, x: Array, key: PRNGKeyArray) -> Array:
    return threat.map(type(threat).random_step, limits, x, jax.random.split(key, len(x)))


def follow_plan(model: Model, plan: Plan) -> Model:
    """The repaired model. If the plan has a tail, its outputs are the logits before that."""
    if not (plan.sites or plan.head or plan.tail or plan.loop):
        return model
    output = model.output
    if plan.tail is not None:
        output = "binary_logit" if np.prod(plan.tail.cuts[0].shape) == 1 else "logits"
    params = Static(plan._replace(width=0, moves=None)), np.float32(plan.width), plan.moves or {}
    return model.wrapped(_relaxed, *params, output=output, on_host=False)


def averaged(model: Model, reach: ArrayLike, bounds: tuple[Any, Any]) -> Model:
    """The same outputs, with the mean derivative of some nearby points within the bounds."""
    params = (float_leaf(value, "average") for value in (reach, *bounds))
    return model.wrapped(_averaged, *params, nearby_points=2 * _NEARBY_PAIRS)


def unaveraged(model: Model) -> Model:
    """Undo `averaged`, if it was applied."""
    return model.parts()[0].given(model.context) if model.nearby_points else model


def _relaxed(params: tuple[Model, Static, Array, Moves], x: Array, key: Any = None) -> Any:
    model, static, width, moves = params
    plan = static.value
    program = read_model(model, x, key, opened=plan.opened)
    stage = bypass(program, plan.head) if plan.head and not plan.loop else None
    factor = edge_width() * width / USUAL_WIDTH
    edges = {s: factor * move for s, move in moves_by_step(program, plan.sites, moves).items()}
    soften = Softener(width, len(x), edges)
    rules = relaxation(program, dict.fromkeys(plan.sites, 1.0), soften, stage)
    last = locate(program, plan.tail)[0][1][0] if plan.tail else program.outputs[0]
    if plan.loop:
        outputs = over_iterates(program, plan.loop, x, rules, last)
    else:
        outputs = jnp.asarray(evaluate(program, [x], rules)[last])
    return outputs * plan.tail.slope if plan.tail else outputs


def _with_real_outputs(params: tuple[Model, Model], x: Array, key: Array | None = None) -> Array:
    return with_derivative(params[0](lax.stop_gradient(x), key), params[1](x, key))


def _averaged(params: tuple[Model, Array, Array, Array], x: Array, key: Any = None) -> Array:
    model, reach, low, high = params
    here = lax.stop_gradient(widen(x))

    def noise(row: Array) -> Array:
        # Seeded by the point itself, the noise is new at every step, and yet needs no key.
        seed = jax.random.key(lax.bitcast_convert_type(row, jnp.uint32).sum(dtype=jnp.uint32))
        return jax.random.uniform(seed, (_NEARBY_PAIRS, *row.shape), row.dtype, -1, 1)

    moves = reach * jax.vmap(noise, out_axes=1)(here)
    moves = jnp.clip(here + jnp.concatenate([moves, -moves]), low, high) - here
    points = (x + moves).astype(x.dtype).reshape(-1, *x.shape[1:])
    context = jax.tree.map(lambda c: jnp.resize(c, (len(points), *c.shape[1:])), model.context)
    nearby = model(points, key, context=context)
    exact = model(x, key)
    return declared_derivative(exact, jnp.mean(nearby.reshape(-1, *exact.shape), axis=0))
