"""`bpda` for a stage in either framework."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from jaxrobust import transforms


def bpda(fn: Callable[..., Any], surrogate: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Keep a stage's output, bit for bit, and give it the derivative of `surrogate`.

    Both run on the stage's own input, so stages compose by the chain rule. It costs one call of
    each. On JAX arrays it works in forward and reverse mode. On PyTorch tensors it works with
    autograd, and declares the surrogate to the checks of a model from `from_torch`.

    Args:
        fn: The stage that has no useful derivative. It is never differentiated.
        surrogate: A smooth function with the same arguments and output shape. The default is the
            identity on the first argument.

    Examples:
        >>> import jax
        >>> rounded = bpda(jax.numpy.round)
        >>> float(rounded(0.75)), float(jax.grad(rounded)(0.75))
        (1.0, 1.0)
    """
    in_jax = transforms.bpda(fn, surrogate)

    @functools.wraps(fn, updated=())
    def stage(x: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ())):
            return in_jax(x, *args, **kwargs)
        from jaxrobust.importers.pytorch import surrogates

        return surrogates.bpda(fn, surrogate, x, *args, **kwargs)

    return stage
