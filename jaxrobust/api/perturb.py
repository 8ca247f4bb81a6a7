"""`perturb`: any attack on any loss, as a pure and differentiable function."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrobust.arrays import as_array, as_key, is_traced, per_row, widen
from jaxrobust.attacks.base import Attack, require_attack
from jaxrobust.core.ascent import Ascent, BatchLoss, Part, Points, sharded_like
from jaxrobust.errors import InputError
from jaxrobust.program.compat import explained_differentiation, open_jaxpr
from jaxrobust.program.interpreter import equations, interpret_without_gradient, trace
from jaxrobust.threats.base import Threat
from jaxrobust.threats.derivative import following
from jaxrobust.threats.inputs import is_valid_input, read_inputs

X = TypeVar("X")


def perturb(
    attack: Attack,
    loss: Callable[..., Array],
    threat: Threat | PyTree,
    x: X,
    *,
    key: PRNGKeyArray,
    rows: bool = True,
    stochastic: bool = False,
    unroll: bool = False,
) -> X:
    """The point of highest loss that an attack finds within a threat, shaped like `x`.

    It works under `jit`, `vmap`, `grad` and sharding. The loss is called on the whole batch, so its
    rows may depend on one another: the attack climbs their sum, and each keeps its own best point.
    Under a trace, a row that is outside the threat's bounds comes back as NaN.

    Args:
        attack: Any attack that follows gradients or scores.
        loss: Takes a pytree like `x`, and gives one number a row.
        threat: One threat for every array of `x`, or a tree of them, in which `None` freezes a
            subtree. Each array has its own budget.
        x: The clean input: an array, or any pytree.
        key: Decides the starts, and a stochastic loss's draws.
        rows: Whether the arrays have a row axis. If not, each is one point, and the loss a scalar.
        stochastic: Whether the loss takes a key too. Each gradient is then averaged over the
            attack's `eot_samples` draws.
        unroll: Whether to differentiate through every step. By default the point's derivative is
            that of `x + eps * u` for a fixed `u`, within the bounds. That gives the highest loss
            its true derivative in the weights, in `x` and in eps (Danskin's theorem).

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> def highest(eps):
        ...     loss, x = lambda x: x @ jnp.array([2.0, -1.0]), jnp.array([[0.5, 0.5]])
        ...     return loss(jrb.perturb(jrb.PGD(5), loss, jrb.Linf(eps), x, key=key))[0]
        >>> key = jax.random.key(0)
        >>> [float(number) for number in jax.value_and_grad(highest)(0.25)]
        [1.25, 3.0]
    """
    _require_fit(attack, unroll)
    key = as_key(key)
    leaves = jax.tree.leaves(x)
    parts = _read_parts(attack, threat, x, rows)

    def as_tree(points: Points) -> X:
        moved = dict(zip(parts, points, strict=True))
        new = [
            moved[place].reshape(jnp.shape(leaf)) if place in moved else leaf
            for place, leaf in enumerate(leaves)
        ]
        return jax.tree.unflatten(jax.tree.structure(x), new)

    def given_loss(points: Points, key: PRNGKeyArray) -> Array:
        value = loss(as_tree(points), key) if stochastic else loss(as_tree(points))
        _check_loss(value, len(points[0]) if rows else None)
        return widen(value).reshape(len(points[0]))

    traced, _ = trace(given_loss, [part.clean for part in parts.values()], key)
    ascent = Ascent(attack, _as_function(traced), list(parts.values()), stochastic)
    search = functools.partial(ascent.run, key)
    if not unroll and any(e.primitive.name == "conv_general_dilated" for e in equations(traced)):
        fast = functools.partial(search, fast=True)
        search = functools.partial(lax.platform_dependent, cpu=fast, default=search)
    # The loss has been traced under the caller's rules of promotion. The attacks need the usual.
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        explained_differentiation(),
    ):
        found = search() if unroll else interpret_without_gradient(search)
        pairs = zip(parts.values(), found, strict=True)
        return as_tree([_result(part, points, unroll) for part, points in pairs])


def _require_fit(attack: Attack, unroll: bool) -> None:
    require_attack(attack)
    if jnp.ndim(attack.steps):
        raise InputError("This is a grid of attacks. Map perturb over it, with vmap or lax.map.")
    if attack.loss is not None:
        raise InputError(
            f"perturb climbs the loss that you pass it. Leave loss= out of {attack!r}."
        )
    if unroll and is_traced((attack.steps, attack.restarts)):
        raise InputError(
            "unroll=True needs to know the steps and restarts. Close over the attack, and do not "
            "pass it as an argument of jit or vmap."
        )


def _read_parts(attack: Attack, threat: PyTree, x: PyTree, rows: bool) -> dict[int, Part]:
    """The arrays that have a threat, by their places among the leaves of `x`."""
    parts = {}
    named = zip(jax.tree.leaves_with_path(x), _threat_of_each_leaf(threat, x), strict=True)
    for place, ((path, leaf), own) in enumerate(named):
        if own is not None:
            parts[place] = _read_part(attack, own, leaf, f"x{jax.tree_util.keystr(path)}", rows)
    if not parts:
        raise InputError("There is nothing to perturb: no array of x has a threat.")
    if len(counts := {len(part.clean) for part in parts.values()}) > 1:
        raise InputError(
            f"The arrays of x have different numbers of rows: {sorted(counts)}. If each is one "
            "point, as weights are, pass rows=False."
        )
    return parts


def _threat_of_each_leaf(threat: PyTree, x: PyTree) -> list[Threat | None]:
    def is_entry(node: Any) -> bool:
        return node is None or isinstance(node, Threat)

    entries = jax.tree.leaves(threat, is_entry)
    structure: Any = jax.tree.structure(threat, is_entry)
    if not all(map(is_entry, entries)):
        raise InputError(
            f"threat must be one such as jrb.Linf(8 / 255), or a tree of them: got {threat!r}."
        )
    try:
        subtrees = structure.flatten_up_to(x)
    except ValueError as error:
        raise InputError(
            f"The tree of threats, {structure}, does not match x, {jax.tree.structure(x)}."
        ) from error
    pairs = zip(entries, subtrees, strict=True)
    return [entry for entry, subtree in pairs for _ in jax.tree.leaves(subtree)]


def _read_part(attack: Attack, threat: Threat, leaf: Any, name: str, rows: bool) -> Part:
    needs_success = attack.starts_outside or (attack.minimises and attack.leaves_ball(threat))
    if needs_success or attack.rivals:
        raise InputError(
            f"{attack!r} needs a classifier's decisions, and perturb has only a loss. Use jrb.run."
        )
    array = as_array(leaf, name)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or threat.is_table):
        raise InputError(
            f"{name} has dtype {array.dtype}, and only floats can be perturbed. Cast it, or freeze "
            "it with None in a tree of threats."
        )
    if rows and not array.ndim:
        raise InputError(f"{name} is one number, and has no rows. Pass an array, or rows=False.")
    batch = array if rows else array[None]
    try:
        clean = jnp.asarray(read_inputs(batch[:, None] if batch.ndim == 1 else batch, threat))
        attack.check(threat, clean.shape[1:])
    except InputError as error:
        if name == "x":
            raise
        raise InputError(f"{name}: {error}") from error
    shared, limits = threat.split()
    return Part(clean, shared, sharded_like(limits, clean))


def _check_loss(value: Any, rows: int | None) -> None:
    shape = getattr(value, "shape", None)
    if shape == (() if rows is None else (rows,)):
        return
    got = type(value).__name__ if shape is None else f"shape {shape}"
    if rows is None:
        raise InputError(f"With rows=False the loss must be a scalar: got {got}.")
    advice = " Leave out the mean or the sum. For one point that all rows share, pass rows=False."
    raise InputError(
        f"loss must give one number a row, shape ({rows},): got {got}." + advice * (shape == ())
    )


def _as_function(traced: Any) -> BatchLoss:
    """The loss is traced only once, however many times the loop needs it."""
    jaxpr, constants = open_jaxpr(traced)
    return lambda points, key: jax.core.eval_jaxpr(jaxpr, constants, *points, key)[0]


def _result(part: Part, points: Array, unroll: bool) -> Array:
    clean, threat, limits = part
    if not unroll:
        points = threat.map(following, limits, points, clean)
    valid = threat.map(is_valid_input, limits, widen(clean))
    return jnp.where(per_row(valid, points), points, jnp.nan)
