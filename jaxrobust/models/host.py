"""Models that are NumPy functions."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxrobust.arrays import as_array
from jaxrobust.errors import InputError
from jaxrobust.models.bridge import BatchFunction, seeded
from jaxrobust.models.model import Model, Output

Function = Callable[..., Any]

_NEGLIGIBLE_SHARE = 1e-3
"""The share of a cotangent's weight, on its smallest classes, that is not worth further calls."""


class HostFunction(BatchFunction):
    """What `from_numpy` was given. `vjp` is `None` if there is no gradient of either kind."""

    def __init__(
        self,
        predict: Function,
        vjp: Function | None,
        loss_gradient: Function | None,
        output: Output,
        stochastic: bool,
    ) -> None:
        name = getattr(predict, "__name__", "predict")
        super().__init__(name, "It is called on the host, as a NumPy function.", stochastic)
        self.predict, self.loss_gradient = predict, loss_gradient
        self.vjp = vjp or loss_gradient
        self._given_vjp, self._output = vjp, output

    def __call__(self, x: Array, *rest: Any) -> Array:
        """Predict for a batch."""
        outputs = super().__call__(x, *rest)
        return _without_derivative(outputs) if self.vjp is None else outputs

    def sample_gradient(self, x: Any, context: PyTree = None) -> np.ndarray:
        """One result of the user's gradient function, in whatever shape it comes."""
        seed = 0 if self.stochastic else None
        if self.loss_gradient is not None:
            found = _call(self.loss_gradient, seed, context, x, np.zeros(len(x), int))
        else:
            assert self.vjp is not None
            result = self.meet(x, context)
            found = _call(self.vjp, seed, context, x, np.ones(result.shape, result.dtype))
        return np.asarray(as_array(found, "the gradient"))

    def run(
        self, inputs: tuple[Any, ...], seed: int | None, keep: bool
    ) -> tuple[np.ndarray, Function]:
        """Call `predict`, and leave the gradient function for when it is needed."""
        x, context = jax.tree.map(np.asarray, inputs)
        outputs = np.array(as_array(_call(self.predict, seed, context, x), "the output"))

        def loss_gradient(y: np.ndarray) -> Any:
            assert self.loss_gradient is not None
            return _call(self.loss_gradient, seed, context, x, y)

        def pullback(cotangent: np.ndarray) -> Any:
            cotangent = np.array(cotangent)
            if self._given_vjp is not None:
                return _call(self._given_vjp, seed, context, x, cotangent)
            probabilities = outputs if self._output == "probabilities" else None
            return _vjp_from_cross_entropy(loss_gradient, x, cotangent, probabilities)

        return outputs, pullback


def from_numpy(
    predict: Function,
    *,
    vjp: Function | None = None,
    loss_gradient: Function | None = None,
    output: Output = "logits",
    stochastic: bool = False,
) -> Model:
    """Wrap a function of a NumPy batch, with a gradient if you have one.

    JAX may drop or repeat a callback, and the function is called once on two blank rows to learn
    its output's shape. So wrap an endpoint that charges for queries in `Oracle` instead. None of
    the functions may call JAX, which can deadlock.

    If the call has a `context`, each function gets the batch's as one more argument:
    `predict(x, context)`, `vjp(x, cotangent, context)` and `loss_gradient(x, y, context)`.

    Args:
        predict: Maps a batch to its outputs.
        vjp: `vjp(x, cotangent)` gives the gradient of `sum(cotangent * predict(x))`.
        loss_gradient: `loss_gradient(x, y)` gives the gradient of each row's cross-entropy, for
            class indices `y`. Without `vjp`, other losses are built from one call of it for each
            class that they involve, which works for any loss that ignores a shift of the logits.
        output: As in `from_function`.
        stochastic: Whether the model is random. Each row is then a call of its own. A function
            with one more required argument gets a `np.random.Generator` there, and the global
            generators of NumPy and Python are seeded too. A gradient gets its prediction's seed.
    """
    if not all(fn is None or callable(fn) for fn in (vjp, loss_gradient)) or not callable(predict):
        raise InputError("predict, vjp and loss_gradient must be functions.")
    function = HostFunction(predict, vjp, loss_gradient, output, stochastic)
    return Model(function, stochastic=stochastic, output=output, on_host=True)


def own_loss_gradient(model: Model) -> Function | None:
    """The cross-entropy gradient that a deterministic wrapper came with, if it has one."""
    function = model.function.value
    if not isinstance(function, HostFunction) or model.stochastic or not function.loss_gradient:
        return None
    return functools.partial(_call, function.loss_gradient, None, model.context)


def has_gradient(model: Model) -> bool:
    """False for a wrapper that can only predict."""
    function = model.function.value
    return not isinstance(function, HostFunction) or function.vjp is not None


def _call(
    function: Function, seed: int | None, context: PyTree, x: np.ndarray, *others: np.ndarray
) -> Any:
    """Call one of the user's functions. With the same seed, each of them makes the same draws."""
    arguments: list[Any] = [x.copy(), *others]
    if context is not None:
        arguments.append(
            jax.tree.map(lambda a: np.broadcast_to(a, (len(x), *a.shape[1:])).copy(), context)
        )
    if seed is not None and _needs_more_than(function, arguments):
        arguments.append(np.random.default_rng(seed))
    with seeded(seed):
        return function(*arguments)


def _needs_more_than(function: Function, arguments: Sequence[Any]) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return True
    except ValueError:  # A built-in function may have no signature.
        pass
    return False


@jax.custom_vjp
def _without_derivative(outputs: Array) -> Array:
    return outputs


def _refuse(*_: Any) -> Any:
    raise InputError(
        "This model has no gradient. Give from_numpy a vjp or a loss_gradient, or "
        "attack it through queries, with jrb.Square or jrb.evaluate_queries."
    )


_without_derivative.defvjp(lambda outputs: (outputs, None), _refuse)


def _vjp_from_cross_entropy(
    loss_gradient: Function, x: np.ndarray, cotangent: np.ndarray, probabilities: np.ndarray | None
) -> np.ndarray:
    """If c sums to zero, c . logits is minus the sum of c[k] times the cross-entropy of k."""
    weights = cotangent.reshape(len(x), -1).astype(np.float64)
    if probabilities is not None:
        p = probabilities.reshape(len(x), -1)
        weights = weights * (p if p.shape[1] > 1 else p * (1 - p))
    if weights.shape[1] == 1:
        weights = np.concatenate([-weights, weights], axis=1)
    total, rows = np.zeros(x.shape), np.arange(len(x))
    left = np.abs(weights).sum(1)
    floor = _NEGLIGIBLE_SHARE * left
    for classes in np.argsort(-np.abs(weights), axis=1).T:
        weight = np.where(left > floor, weights[rows, classes], 0)
        if not weight.any():
            break
        left -= np.abs(weight)
        term = np.asarray(as_array(loss_gradient(classes), "the gradient"))
        total -= weight.reshape((-1,) + (1,) * (x.ndim - 1)) * term
    return total
