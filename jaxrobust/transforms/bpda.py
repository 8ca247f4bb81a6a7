"""Backward pass differentiable approximation (Athalye et al. 2018, arXiv 1802.00420)."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array

from jaxrobust.errors import InputError
from jaxrobust.program import RuleSet, Step, Values, compat, rewritten

_HERE = Path(__file__).as_posix()


def bpda(
    fn: Callable[..., Array], surrogate: Callable[..., Array] | None = None
) -> Callable[..., Array]:
    """Keep a stage's output, bit for bit, and give it the derivative of `surrogate`.

    Both run on the stage's own input, so stages compose by the chain rule. The result works in
    forward and reverse mode, and costs one call of each.

    Args:
        fn: The stage that has no useful derivative. It is never differentiated.
        surrogate: A smooth function with the same arguments and output shape. The default is the
            identity on the first argument.

    Examples:
        >>> rounded = bpda(jnp.round)
        >>> float(rounded(0.75)), float(jax.grad(rounded)(0.75))
        (1.0, 1.0)
    """

    @functools.wraps(fn, updated=())
    def stage(x: Array, *args: Any, **kwargs: Any) -> Array:
        frozen, frozen_args, frozen_kwargs = jax.tree.map(_frozen, (x, args, kwargs))
        exact = jax.lax.stop_gradient(jnp.asarray(fn(frozen, *frozen_args, **frozen_kwargs)))
        smooth = jnp.asarray(x if surrogate is None else surrogate(x, *args, **kwargs))
        if exact.shape != smooth.shape:
            source = "its input" if surrogate is None else "the surrogate's output"
            raise InputError(
                f"The stage gives shape {exact.shape}, but {source} has shape {smooth.shape}. "
                "Pass a surrogate with the stage's output shape."
            )
        if not jnp.issubdtype(exact.dtype, jnp.floating):
            exact = exact.astype(smooth.dtype)
        return stand_in(exact, smooth)

    return stage


@jax.custom_jvp
def declared_bpda(exact: Array, smooth: Array) -> Array:
    """`exact`, with the derivative of `smooth`. The gradient check finds it by this name."""
    return exact


declared_bpda.defjvp(lambda primals, tangents: (declared_bpda(*primals), tangents[1]))


def with_derivative(exact: Any, smooth: Any) -> Array:
    """`exact` as a float, with the derivative of `smooth`."""
    exact = _as_float(exact)
    return declared_bpda(exact, jnp.broadcast_to(smooth, exact.shape).astype(exact.dtype))


def stand_in(exact: Any, smooth: Any, claim: tuple[Any, Any] | None = None) -> Array:
    """`with_derivative`, for a surrogate that the `surrogate` check is to compare with its stage.

    It compares the changes of `exact` and `smooth`, or those of the two arrays in `claim`.
    """
    real, predicted = claim or (exact, smooth)
    exact = _as_float(exact)
    return with_derivative(declared_claim(exact, *map(_as_float, (real, predicted))), smooth)


@jax.custom_jvp
def declared_claim(exact: Array, real: Array, predicted: Array) -> Array:
    """`exact`. The `surrogate` check finds the other two by this name."""
    return exact


declared_claim.defjvp(lambda primals, tangents: (primals[0], tangents[0]))


def claim_of(step: Step) -> Step | None:
    """If a step ends a `stand_in`, the step whose last two inputs are to be compared."""
    claim = step.inputs[0].producer if is_declared(step.eqn) else None
    return claim if claim and compat.calls(claim.eqn, "declared_claim", within=_HERE) else None


@jax.custom_jvp
def declared_derivative(exact: Array, other: Array) -> Array:
    """`exact`, with the derivative of `other`. Here the gradient check differences `exact`."""
    return exact


declared_derivative.defjvp(lambda primals, tangents: (declared_derivative(*primals), tangents[1]))


def held_constant(value: Array) -> Array:
    """A `stop_gradient` within a surrogate, which the gradient check has to see through."""
    return declared_derivative(value, jnp.zeros_like(value))


def through_surrogates(fn: Callable[..., Array]) -> Callable[..., Array]:
    """`fn`, with every declared stage replaced by its surrogate in the forward pass too."""

    def opened(step: Step, values: Values) -> list[Any] | None:
        if compat.calls(step.eqn, "declared_derivative", within=_HERE):
            return values.read(step.inputs[:1])
        return values.read(step.inputs[1:]) if is_declared(step.eqn) else None

    return rewritten(fn, RuleSet(opened))


def is_declared(eqn: core.JaxprEqn) -> bool:
    """Whether an equation ends a stage whose derivative is that of its second input, by design."""
    return compat.calls(eqn, "declared_bpda", "declared_derivative", within=_HERE)


def _as_float(value: Any) -> Array:
    array = jnp.asarray(value)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(jnp.float32)


def _frozen(leaf: Any) -> Any:
    return jax.lax.stop_gradient(leaf) if eqx.is_inexact_array(leaf) else leaf
