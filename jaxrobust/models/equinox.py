"""The adapter for Equinox."""

from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrobust.errors import InputError
from jaxrobust.models.calls import as_arguments, context_and_key, fitting
from jaxrobust.models.model import Model, Output


def from_equinox(
    module: Any,
    state: eqx.nn.State | None = None,
    *,
    stochastic: bool = False,
    output: Output = "logits",
) -> Model:
    """Wrap an Equinox module of one example, in inference mode.

    BatchNorm uses the statistics in `state`. Dropout is off unless `stochastic`.

    Args:
        module: Called as `module(x)`, or as `module(x, state)` to give `(output, state)`, with
            `key=` if `stochastic`. One row's `context` follows those, as in `from_torch`.
        state: The state of its stateful layers.
        stochastic: Whether the model is random at inference.
        output: As in `from_function`.
    """
    if not isinstance(module, eqx.Module):
        raise InputError(f"from_equinox needs an eqx.Module: got a {type(module).__name__}.")
    if state is None and _layers(module, eqx.nn.StateIndex):
        raise InputError(
            "The module has stateful layers, such as BatchNorm. Pass their trained state too: "
            "from_equinox(module, state)."
        )
    module = eqx.nn.inference_mode(module)
    if stochastic and _layers(module, eqx.nn.Dropout):
        module = eqx.tree_at(
            lambda tree: [layer.inference for layer in _layers(tree, eqx.nn.Dropout)],
            module,
            replace_fn=lambda _: False,
        )
    return Model(_apply, (module, state, stochastic), stochastic=stochastic, output=output)


def _layers(module: Any, kind: type) -> list[Any]:
    nodes = jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def _apply(params: PyTree, x: Array, *rest: Any) -> Array:
    module, state, stochastic = params
    context, key = context_and_key(rest, stochastic)

    def one(row: Array, context: PyTree, key: PRNGKeyArray | None) -> Array:
        args, kwargs = as_arguments(context)
        args = (row, *args) if state is None else (row, state, *args)
        kwargs |= {} if key is None else {"key": key}
        with fitting(module, args, kwargs):
            outputs = module(*args, **kwargs)
        return outputs if state is None else outputs[0]

    return jax.vmap(one)(x, context, None if key is None else jax.random.split(key, len(x)))
