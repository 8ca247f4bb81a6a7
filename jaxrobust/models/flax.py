"""Adapters for Flax NNX and Flax linen."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import partial_eval
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrobust.errors import InputError
from jaxrobust.models.calls import as_arguments, context_and_key, fitting
from jaxrobust.models.model import Model, Output, Static

_INFERENCE_FLAGS = {
    "train": False,
    "training": False,
    "is_training": False,
    "deterministic": True,
    "use_running_average": True,
}


def from_nnx(
    module: Any, *, stochastic: bool = False, output: Output = "logits", **kwargs: Any
) -> Model:
    """Wrap a copy of a Flax NNX module, as it is now, in evaluation mode.

    BatchNorm uses its running statistics. Dropout is off unless `stochastic`, in which case every
    random stream is seeded from the key of each call.

    Args:
        module: Takes a batch, and then any `context`, as in `from_torch`. It is not changed.
        stochastic: Whether the model is random at inference.
        output: As in `from_function`.
        **kwargs: Passed to every call. Flags such as `train` default to inference.
    """
    from flax import nnx

    if not isinstance(module, nnx.Module):
        raise InputError(f"from_nnx needs an nnx.Module: got a {type(module).__name__}.")
    module = nnx.clone(module)
    module.eval()
    if stochastic:
        module.set_attributes(nnx.Dropout, deterministic=False, raise_if_not_found=False)
    graph, state = nnx.split(module)
    leaves, structure = jax.tree.flatten(state)
    kwargs = _inference_flags(module.__call__, stochastic, kwargs)
    params = (Static(graph), structure, leaves, kwargs), stochastic
    return Model(_apply_nnx, params, stochastic=stochastic, output=output)


def _apply_nnx(params: PyTree, x: Array, *rest: Any) -> Array:
    parts, stochastic = params
    context, key = context_and_key(rest, stochastic)
    call = functools.partial(_call_nnx, parts, x, context)
    outputs, drew = call(key)
    if drew and key is None and _depends_on_key(lambda key: call(key)[0]):
        raise InputError(
            "The module draws random numbers in evaluation mode, and one frozen draw would be "
            "attacked. Pass stochastic=True, or the flag that turns the randomness off."
        )
    return outputs


def _depends_on_key(call: Callable[[PRNGKeyArray], Array]) -> bool:
    """A key may be taken and never used, as it is for the zeros that a recurrent cell starts at."""
    closed = jax.make_jaxpr(call)(jax.random.key(0))
    return any(partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals))[1])


def _call_nnx(
    parts: PyTree, x: Array, context: PyTree, key: PRNGKeyArray | None
) -> tuple[Array, bool]:
    """The outputs, and whether the module took a key from any of its streams."""
    from flax import nnx

    graph, structure, leaves, flags = parts
    module = nnx.merge(graph.value, jax.tree.unflatten(structure, leaves), copy=True)
    # `nnx.reseed` goes by tag, and misses the streams forked from `nnx.Rngs(0)`.
    streams = [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngStream)]
    if key is not None:
        for stream, fresh in zip(streams, jax.random.split(key, len(streams)), strict=True):
            shape = stream.key[...].shape
            stream.key[...] = jax.random.split(fresh, shape) if shape else fresh
    before = [stream.count.get_value() for stream in streams]
    args, kwargs = as_arguments(context)
    with fitting(module, (x, *args), flags | kwargs):
        outputs = module(x, *args, **flags | kwargs)
    drew = any(s.count.get_value() is not old for s, old in zip(streams, before, strict=True))
    return outputs, drew


def from_linen(
    module: Any,
    variables: PyTree,
    *,
    stochastic: bool = False,
    output: Output = "logits",
    **kwargs: Any,
) -> Model:
    """Wrap a Flax linen module and its variables, in evaluation mode.

    Args:
        module: Takes a batch, and then any `context`, as in `from_torch`.
        variables: Every collection, as from `module.init`, with `batch_stats` if it has any.
        stochastic: Whether the model is random at inference. Every random stream then follows
            the key of each call.
        output: As in `from_function`.
        **kwargs: Passed to `module.apply`. Flags such as `train` default to inference.
    """
    from flax import linen

    if not isinstance(module, linen.Module):
        raise InputError(f"from_linen needs a linen.Module: got a {type(module).__name__}.")
    if "method" not in kwargs:
        kwargs = _inference_flags(module.__call__, stochastic, kwargs)
    params = (Static(module), variables, kwargs, stochastic)
    return Model(_apply_linen, params, stochastic=stochastic, output=output)


def _apply_linen(params: PyTree, x: Array, *rest: Any) -> Array:
    from flax import errors

    module, variables, flags, stochastic = params
    context, key = context_and_key(rest, stochastic)
    args, kwargs = as_arguments(context)
    try:
        # A stream that has no key of its own falls back on "params".
        rngs = None if key is None else {"params": key}
        with fitting(module.value, (x, *args), flags | kwargs):
            return module.value.apply(variables, x, *args, rngs=rngs, **flags | kwargs)
    except errors.ModifyScopeVariableError as error:
        raise InputError(
            "The module updates its variables, as BatchNorm does in training mode. Give "
            "from_linen the flag that switches it to inference, such as train=False."
        ) from error
    except errors.InvalidRngError as error:
        raise InputError(
            "The module draws random numbers, as Dropout does in training mode. Give from_linen "
            "the flag that turns that off, or stochastic=True if it is part of the defence."
        ) from error
    except errors.ScopeCollectionNotFound as error:
        raise InputError(
            'variables lacks a collection. Pass them all, as {"params": ..., "batch_stats": ...}: '
            f"{error}"
        ) from error


def _inference_flags(call: Any, stochastic: bool, given: dict[str, Any]) -> dict[str, Any]:
    """The given arguments, and an inference value for each usual flag that `call` takes."""
    defaults = _INFERENCE_FLAGS | {"deterministic": not stochastic}
    flags = {
        name: defaults[name] for name in inspect.signature(call).parameters if name in defaults
    }
    unclear = [name for name in flags if "train" in name and name not in given]
    if stochastic and unclear and "deterministic" not in flags:
        raise InputError(
            f"The module's {unclear[0]} flag may switch Dropout as well as BatchNorm, so say which "
            f"you want: pass {unclear[0]}=True or {unclear[0]}=False with stochastic=True."
        )
    return flags | given
