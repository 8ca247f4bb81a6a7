"""Models that run outside JAX, reached through a host callback."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxrobust.arrays import AnyArray, as_array
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model, Output

Predict = Callable[[np.ndarray], Any]
Pullback = Callable[[np.ndarray, np.ndarray], Any]

_NEGLIGIBLE_SHARE = 1e-3
"""The share of a cotangent's weight, on its smallest classes, that is not worth further calls."""


class HostFunction:
    """A NumPy function with a derivative, as one that JAX can trace, vmap and differentiate."""

    def __init__(
        self, predict: Predict, vjp: Pullback | None, loss_gradient: Pullback | None, name: str
    ) -> None:
        self.predict, self.vjp, self.loss_gradient = predict, vjp, loss_gradient
        self.__name__ = name
        self._examples: dict[Any, AnyArray] = {}

    def __call__(self, x: Array) -> Array:
        """Predict for a batch."""
        rank = x.ndim - 1
        example = self._example(x)
        result = jax.ShapeDtypeStruct((len(x), *example.shape[1:]), example.dtype)

        @jax.custom_vjp
        def call(x: Array) -> Array:
            return _callback(self.predict, result, rank, x)

        def backward(x: Array, cotangent: Array) -> tuple[Array]:
            if self.vjp is None:
                raise InputError(
                    "This model has no gradient. Give from_numpy a vjp or a loss_gradient, or "
                    "attack it through queries, with jrb.Square or jrb.evaluate_queries."
                )
            return (
                _callback(self.vjp, jax.ShapeDtypeStruct(x.shape, x.dtype), rank, x, cotangent),
            )

        call.defvjp(lambda x: (call(x), x), backward)
        return call(x)

    def sample_gradient(self, x: Any) -> np.ndarray:
        """One result of the user's gradient function, in whatever shape it comes."""
        if self.loss_gradient is not None:
            found = self.loss_gradient(x.copy(), np.zeros(len(x), int))
        else:
            example = self._example(x)
            assert self.vjp is not None
            found = self.vjp(x.copy(), np.ones((len(x), *example.shape[1:]), example.dtype))
        return np.asarray(as_array(found, "the gradient"))

    def _example(self, x: Array) -> AnyArray:
        """The outputs for two blank rows, which tell their shape and dtype."""
        signature = x.shape[1:], x.dtype
        if signature not in self._examples:
            outputs = as_array(self.predict(np.zeros((2, *x.shape[1:]), x.dtype)), "the output")
            if outputs.shape[:1] != (2,):
                raise InputError(f"The model returned shape {outputs.shape} for a batch of 2.")
            self._examples[signature] = outputs.astype(jax.dtypes.canonicalize_dtype(outputs.dtype))
        return self._examples[signature]


def _callback(function: Callable[..., Any], result: Any, rank: int, *arguments: Array) -> Array:
    def on_host(x: Any, *others: Any) -> np.ndarray:
        # Under vmap there are several leading axes, and the model gets them as one batch.
        leading = x.shape[: x.ndim - rank]
        flat = [np.array(a).reshape(-1, *a.shape[len(leading) :]) for a in (x, *others)]
        found = np.asarray(as_array(function(*flat), "the model's result"), result.dtype)
        if found.shape != (expected := (len(flat[0]), *result.shape[1:])):
            raise InputError(f"The model gave shape {found.shape}, where {expected} was expected.")
        return found.reshape(*leading, *result.shape[1:])

    return jax.pure_callback(on_host, result, *arguments, vmap_method="broadcast_all")


def from_numpy(
    predict: Predict,
    *,
    vjp: Pullback | None = None,
    loss_gradient: Pullback | None = None,
    output: Output = "logits",
) -> Model:
    """Wrap a function of a NumPy batch, with a gradient if you have one.

    JAX may drop or repeat a callback, and the function is called once on two blank rows to learn
    its output's shape. So wrap an endpoint that charges for queries in `Oracle` instead. None of
    the functions may call JAX, which can deadlock.

    Args:
        predict: Maps a batch to its outputs.
        vjp: `vjp(x, cotangent)` gives the gradient of `sum(cotangent * predict(x))`.
        loss_gradient: `loss_gradient(x, y)` gives the gradient of each row's cross-entropy, for
            class indices `y`. Without `vjp`, other losses are built from one call of it for each
            class that they involve, which works for any loss that ignores a shift of the logits.
        output: As in `from_function`.
    """
    if not all(fn is None or callable(fn) for fn in (vjp, loss_gradient)) or not callable(predict):
        raise InputError("predict, vjp and loss_gradient must be functions.")
    if vjp is None and loss_gradient is not None:
        vjp = _vjp_from_cross_entropy(predict, loss_gradient, output)
    function = HostFunction(predict, vjp, loss_gradient, getattr(predict, "__name__", "predict"))
    return Model(function, output=output, on_host=True)


def own_loss_gradient(model: Model) -> Pullback | None:
    """The cross-entropy gradient that a wrapper came with, if it has one."""
    function = model.function.value
    return function.loss_gradient if isinstance(function, HostFunction) else None


def has_gradient(model: Model) -> bool:
    """False for a wrapper that can only predict."""
    function = model.function.value
    return not isinstance(function, HostFunction) or function.vjp is not None


def _vjp_from_cross_entropy(predict: Predict, loss_gradient: Pullback, output: Output) -> Pullback:
    """If c sums to zero, c . logits is minus the sum of c[k] times the cross-entropy of k."""

    def vjp(x: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
        weights = cotangent.reshape(len(x), -1).astype(np.float64)
        if output == "probabilities":
            p = np.asarray(as_array(predict(x), "the output")).reshape(len(x), -1)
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
            term = np.asarray(as_array(loss_gradient(x.copy(), classes), "the gradient"))
            total -= weight.reshape((-1,) + (1,) * (x.ndim - 1)) * term
        return total

    return vjp
