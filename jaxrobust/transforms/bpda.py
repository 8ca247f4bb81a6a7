"""Backward pass differentiable approximation (Athalye et al. 2018, arXiv 1802.00420)."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array, PyTree

from jaxrobust.errors import InputError
from jaxrobust.program.compat import custom_derivative_source
from jaxrobust.program.interpreter import rewritten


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

    Example:
        >>> rounded = bpda(jnp.round)
        >>> float(rounded(0.75)), float(jax.grad(rounded)(0.75))
        (1.0, 1.0)
    """

    @functools.wraps(fn, updated=())
    def stage(x: Array, *args: Any, **kwargs: Any) -> Array:
        frozen, frozen_args, frozen_kwargs = _without_gradient((x, args, kwargs))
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


@declared_bpda.defjvp
def _derivative(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return declared_bpda(*primals), tangents[1]


@jax.custom_jvp
def declared_average(exact: Array, mean: Array) -> Array:
    """`exact`, with the derivative of its mean over nearby points."""
    return exact


declared_average.defjvp(lambda primals, tangents: (declared_average(*primals), tangents[1]))


@jax.custom_jvp
def held_constant(value: Array) -> Array:
    """A `stop_gradient` within a surrogate, which the gradient check has to see through."""
    return value


held_constant.defjvp(lambda primals, tangents: (primals[0], jnp.zeros_like(tangents[0])))

_CHECKED_INPUT = {"declared_bpda": 1, "declared_average": 0, "held_constant": 0}


def through_surrogates(fn: Callable[..., Array]) -> Callable[..., Array]:
    """`fn`, with every declared stage replaced by its surrogate in the forward pass too."""

    def opened(eqn: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any] | None:
        chosen = _CHECKED_INPUT.get(_marker(eqn))
        return None if chosen is None else [inputs[chosen]]

    return rewritten(fn, {"custom_jvp_call": opened})


def is_declared(eqn: core.JaxprEqn) -> bool:
    """Whether an equation ends a stage whose derivative is that of its second input, by design."""
    return _marker(eqn).startswith("declared_")


def _marker(eqn: core.JaxprEqn) -> str:
    name, _, place = custom_derivative_source(eqn).partition(" at ")
    return name if place.startswith(__file__) else ""


def _without_gradient(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda leaf: jax.lax.stop_gradient(leaf) if eqx.is_inexact_array(leaf) else leaf, tree
    )
