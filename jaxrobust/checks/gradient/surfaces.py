"""A model's two surfaces, predictions and gradients, as counted NumPy functions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.arrays import as_array, take_rows
from jaxrobust.errors import InputError
from jaxrobust.models.captured import Captured
from jaxrobust.models.host import HostFunction
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import Aim, Rule, require_per_row, row_losses
from jaxrobust.objectives.losses import BUILT_IN, Loss
from jaxrobust.program.compat import explained_differentiation
from jaxrobust.transforms.bpda import through_surrogates

BATCH = 8
"""Batches are padded to a multiple of this, and have one of two sizes, to compile little."""

_LARGE_BATCH = 32
_LARGE_BATCH_BYTES = 2 << 20


class Surfaces:
    """Calls one model at the highest matmul precision, with a stochastic model's key held fixed.

    Attributes:
        smooth: Whether declared BPDA stages are replaced by their surrogates, on both surfaces.
        forwards: The rows sent through the model, with those of the gradient calls.
        backwards: The rows whose gradient was taken.
    """

    def __init__(
        self,
        model: Model,
        goal: Rule,
        loss: Loss,
        key: PRNGKeyArray,
        loss_gradient: Callable[..., Any] | None,
    ) -> None:
        self.model, self.goal, self.loss, self.key = model, goal, loss, key
        self.loss_gradient = loss_gradient
        self.smooth, self.forwards, self.backwards = False, 0, 0
        self._captured = Captured([*model.functions(), goal, loss])

    def predict(self, x: np.ndarray) -> np.ndarray:
        """The outputs, in the model's own dtype."""
        large = _LARGE_BATCH if _LARGE_BATCH * x[0].nbytes <= _LARGE_BATCH_BYTES else BATCH
        parts, start = [], 0
        while start < len(x):
            size = large if len(x) - start >= large else BATCH
            batch = x[start : start + size]
            if len(batch) < size:
                batch = np.concatenate([batch, x[:1].repeat(size - len(batch), 0)])
            parts.append(_predict(self._captured, self.smooth, self.model, batch, self.key))
            start += size
        self.forwards += start
        return np.concatenate([np.asarray(part) for part in parts])[: len(x)]

    def losses(self, outputs: np.ndarray, aim: Aim) -> np.ndarray:
        """The loss of each row, in float64."""
        n = len(outputs)
        padded = np.minimum(np.arange(-(-n // 128) * 128), n - 1) if self._built_in else slice(None)
        wide, aim = outputs.astype(np.float64)[padded], take_rows(aim, padded)
        with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
            if self._built_in:
                return np.asarray(_losses(self.goal, self.loss, wide, aim))[:n]
            values = np.asarray(self.goal.objective(self.loss, wide, aim), np.float64)
        return require_per_row(values, n, "loss")

    def gradient(self, x: np.ndarray, aim: Aim) -> np.ndarray:
        """The gradient under test, in whatever shape it comes."""
        if (misshapen := self._misshapen_on_host(x)) is not None:
            return misshapen
        self.forwards += len(x)
        self.backwards += len(x)
        if self.loss_gradient is None:
            static = self._captured, self.smooth, self.loss
            found = _gradient(*static, self.model, self.goal, x, aim, self.key)
        else:
            with jax.default_matmul_precision("highest"):
                found = self._given_gradient(self.loss_gradient, x, aim.y)
        return np.asarray(found).astype(np.float64)

    def _misshapen_on_host(self, x: np.ndarray) -> np.ndarray | None:
        """Inside a callback a wrong shape could only raise, so the first look is taken outside."""
        function = self.model.function.value
        if self.backwards or self.loss_gradient or not isinstance(function, HostFunction):
            return None
        if function.vjp is None:
            return None
        self.backwards += len(x)
        sample = function.sample_gradient(x)
        return None if sample.shape == x.shape else sample

    @property
    def _built_in(self) -> bool:
        return self.goal.classifies and self.loss in BUILT_IN.values()

    def _given_gradient(self, function: Callable[..., Any], x: np.ndarray, y: Any) -> Any:
        if not self.model.stochastic:
            return as_array(function(x.copy(), y), "the result of loss_gradient")
        if len(inspect.signature(function).parameters) < 3:
            raise InputError(
                "The model is stochastic, so both surfaces need the same draws. "
                "Let loss_gradient take the model's key too, as loss_gradient(x, y, key)."
            )
        rows = (slice(i, i + 1) for i in range(len(x)))
        return np.concatenate([function(x[row], take_rows(y, row), self.key) for row in rows])


def _outputs(smooth: bool, model: Model, x: Array, key: PRNGKeyArray) -> Array:
    def forward(x: Array) -> Array:
        return model.predict_rows(x, jnp.broadcast_to(key, len(x)))

    return through_surrogates(forward)(x) if smooth else forward(x)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _predict(captured: Captured, smooth: bool, model: Model, x: Array, key: PRNGKeyArray) -> Array:
    with jax.default_matmul_precision("highest"):
        return _outputs(smooth, model, x, key)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _gradient(
    captured: Captured,
    smooth: bool,
    loss: Loss,
    model: Model,
    goal: Rule,
    x: Array,
    aim: Aim,
    key: PRNGKeyArray,
) -> Array:
    def total(x: Array) -> Array:
        return jnp.sum(row_losses(goal, loss, _outputs(smooth, model, x, key), aim))

    with jax.default_matmul_precision("highest"), explained_differentiation():
        return jax.grad(total)(x)


_losses = jax.jit(row_losses, static_argnums=1)
