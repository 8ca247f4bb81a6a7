"""`find_obstacles`: read the suspects off the program, and confirm them on real inputs."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from jaxrobust.arrays import as_key, is_traced, take_rows, widen
from jaxrobust.errors import InputError
from jaxrobust.models.context import read_context
from jaxrobust.models.model import Model, require_model
from jaxrobust.models.snapshot import ROWS
from jaxrobust.program.interpreter import call, equations
from jaxrobust.threats.inputs import read_inputs
from jaxrobust.transforms.checkpointing import checkpointed
from jaxrobust.transforms.repairs.iterates import Loop, find_loop
from jaxrobust.transforms.repairs.probes import probe
from jaxrobust.transforms.repairs.relaxation import relaxation
from jaxrobust.transforms.repairs.sites import Site, path, read_model, site_of, softmax_of
from jaxrobust.transforms.repairs.stages import Stage, find_stages, is_misleading
from jaxrobust.transforms.repairs.surrogates import Softener

T = TypeVar("T")

_USUAL_REACH = 0.03
_NARROW = 1e-3
"""At this width a surrogate hardly changes the derivative of a kink, but does that of a jump."""
_SOFT_KINDS, _SOFT_CHANGE, _LEAST_CHANGE = ("comparison", "sign", "saturation"), 0.25, 1e-3
_CERTAIN_KINDS = ("selection", "while_loop", "callback")
_DRAWS = ("random_bits", "threefry2x32", "random_gamma", "rng_bit_generator")
_EFFECTS = {
    "rounding": "Its derivative is zero.",
    "sign": "Its derivative is zero.",
    "comparison": "The output jumps there, and the derivative does not see it.",
    "integer_cast": "Integers have no derivative.",
    "lookup": "An index has no derivative.",
    "selection": "The derivative reaches only the entries that were chosen.",
    "stop_gradient": "The output depends on its input, but the derivative stops.",
    "saturation": "It is saturated on these inputs, so its derivative underflows.",
    "while_loop": "It has no reverse-mode derivative.",
    "callback": "JAX cannot differentiate it.",
    "random": "One draw's gradient says little of the next.",
    "stage": "On real inputs, the derivative up to here vanishes or is noise.",
}
_FIXED_KEY = "Its key is fixed. If it is not so when deployed, take a key and pass stochastic=True."


@dataclass(frozen=True)
class Obstacle:
    """Something on the path from input to output that blocks or spoils the gradient.

    Attributes:
        kind: `"rounding"`, `"sign"`, `"comparison"`, `"integer_cast"`, `"lookup"`, `"selection"`,
            `"stop_gradient"`, `"saturation"`, `"while_loop"`, `"callback"`, `"random"`, or
            `"stage"` for one that misleads with no single operation to blame.
        source: The file and line, as "file:line".
        operation: JAX's name for the operation.
        effect: What it does to the gradient.
    """

    kind: str
    source: str
    operation: str
    effect: str

    def __str__(self) -> str:
        return f"{self.kind} ({self.operation}) at {self.source}. {self.effect}"


class Diagnosis(NamedTuple):
    """All that was learnt of a model, with the length of a step that it was judged over."""

    obstacles: tuple[Obstacle, ...]
    head: Stage | None
    tail: Stage | None
    loop: Loop | None
    reach: Any
    bounds: tuple[Any, Any]


def find_obstacles(
    model: Model, x: ArrayLike, *, context: PyTree = None, key: PRNGKeyArray | None = None
) -> tuple[Obstacle, ...]:
    """What blocks or spoils the gradient, in the order of the program, each with its source line.

    A suspect operation counts if a surrogate for it changes the input gradient on up to 17 rows of
    `x`. So a ReLU gives nothing however it is written, and neither does a stage in `bpda` or
    anything inside a derivative that you defined. A model that runs outside JAX cannot be read.

    Args:
        model: From one of the `from_` functions.
        x: Real inputs.
        context: That of `x`, if the model takes one.
        key: Fixes a stochastic model's draws.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = jrb.from_function(lambda x: jnp.round(8 * x))
        >>> [obstacle.kind for obstacle in find_obstacles(model, np.eye(3))]
        ['rounding']
    """
    return diagnose(model, x, key, context=context).obstacles


def diagnose(
    model: Model, x: Any, key: Any, reach: Any = None, context: PyTree = None
) -> Diagnosis:
    """Find the obstacles and the stages. `reach` is how far an attack moves each feature."""
    model, x = require_model(model), read_inputs(x)
    if is_traced((model, x, context)):
        raise InputError("This reads real values. Call it outside jit, and pass its result in.")
    key = as_key(jax.random.key(0) if key is None else key)
    few, context = some_rows((x, read_context(context, len(x))), len(x))
    model = model.given(context).traced(few)
    wide = few.astype(np.promote_types(few.dtype, np.float32))
    bounds = (wide.min(0), wide.max(0)) if x.ndim == 2 else (wide.min(), wide.max())
    reach = _USUAL_REACH * (bounds[1] - bounds[0]) if reach is None else reach
    program = read_model(model, few, key)
    suspects: dict[Site, str] = {}
    for step in path(program):
        if site := site_of(step):
            suspects.setdefault(site, "softmax" if softmax_of(step) else step.name)
    confirmed, still_zero = _confirmed(model, few, key, list(suspects))
    found = [(site, suspects[site]) for site in confirmed]
    # A stage that was cut out between Explicit axes could not run on the search's Auto ones.
    reshards = any(step.name == "reshard" for step in program.steps)
    head, tail = (None, None) if reshards else find_stages(model, few, key)
    if head and (still_zero or (not found and is_misleading(model, head, few, key, reach))):
        found.append((Site("stage", head.cuts[1].source), head.cuts[1].operation))
    draws = (s for s in program.steps for e in equations(s.eqn) if e.primitive.name in _DRAWS)
    found += {Site("random", step.source.line): "random_bits" for step in draws}.items()
    effects = _EFFECTS if model.stochastic else _EFFECTS | {"random": _FIXED_KEY}
    obstacles = tuple(Obstacle(*site, name, effects[site.kind]) for site, name in found)
    loop = find_loop(model, few, key) if head else None
    return Diagnosis(obstacles, head, tail, loop, reach, bounds)


def some_rows(tree: T, rows: int) -> T:
    """The few that a model is read on, spread over them all, as NumPy arrays."""
    spread = np.linspace(0, rows - 1, ROWS).astype(int)
    return take_rows(jax.device_get(tree), spread)


def _confirmed(
    model: Model, x: np.ndarray, key: PRNGKeyArray, sites: list[Site]
) -> tuple[list[Site], bool]:
    """Switch each surrogate on and off. Also say if, with them all, the gradient is still zero."""
    if not sites:
        return sites, False

    @functools.cache
    def at(*opened: Site) -> np.ndarray:
        gates = np.array([site in opened for site in sites], np.float32)
        return np.asarray(probe(_gradient, model, x, key, gates, sites=tuple(sites)), np.float64)

    on, off = at(*sites), at()
    if not on.any():
        return sites, True
    needed = _change(on, off) > _LEAST_CHANGE  # A straight-through estimator by hand needs none.

    def matters(site: Site) -> bool:
        least = _SOFT_CHANGE if site.kind in _SOFT_KINDS else _LEAST_CHANGE
        others = (other for other in sites if other != site)
        return needed and (_change(at(site), off) > least or _change(on, at(*others)) > least)

    return [site for site in sites if site.kind in _CERTAIN_KINDS or matters(site)], False


def _gradient(model: Model, x: Array, key: PRNGKeyArray, gates: Array, sites: Any) -> Array:
    """That of a random mix of the outputs, with each site's surrogate on or off."""

    def mixed(x: Array) -> Array:
        program = read_model(model, x, key)
        rules = relaxation(program, dict(zip(sites, gates, strict=True)), Softener(_NARROW, len(x)))
        outputs = widen(call(program, [x], rules)[0])
        return jnp.vdot(outputs, jax.random.normal(jax.random.key(0), outputs.shape))

    return jnp.nan_to_num(widen(jax.grad(checkpointed(mixed))(x)))


def _change(a: np.ndarray, b: np.ndarray) -> float:
    """The typical row's relative difference, or the whole batch's if that is larger."""
    a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
    gaps, sizes = np.linalg.norm(a - b, axis=1), np.linalg.norm([a, b], axis=2).max(0)
    by_row = np.median(gaps / np.where(sizes > 0, sizes, 1))
    return float(max(by_row, np.linalg.norm(gaps) / (np.linalg.norm(sizes) or 1)))
