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
        return declared_bpda(exact, smooth.astype(exact.dtype))

    return stage


@jax.custom_jvp
def declared_bpda(exact: Array, smooth: Array) -> Array:
    """`exact`, with the derivative of `smooth`. The gradient check finds it by this name."""
    return exact


declared_bpda.defjvp(lambda primals, tangents: (declared_bpda(*primals), tangents[1]))


def with_derivative(exact: Any, smooth: Any) -> Array:
    """`exact` as a float, with the derivative of `smooth`."""
    exact = jnp.asarray(exact)
    exact = exact if jnp.issubdtype(exact.dtype, jnp.floating) else exact.astype(jnp.float32)
    return declared_bpda(exact, jnp.broadcast_to(smooth, exact.shape).astype(exact.dtype))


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


def _frozen(leaf: Any) -> Any:
    return jax.lax.stop_gradient(leaf) if eqx.is_inexact_array(leaf) else leaf
