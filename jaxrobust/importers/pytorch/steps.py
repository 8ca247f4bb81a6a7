"""One step of a translated model that runs on the host."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from jaxtyping import Array

from jaxrobust.importers.pytorch.contents import Contents
from jaxrobust.importers.pytorch.graph import Call
from jaxrobust.importers.pytorch.host import TorchRun
from jaxrobust.models.bridge import Bridge


class Rows(enum.Enum):
    """How a step is called for rows that JAX sends one by one."""

    JOINED = enum.auto()
    """In one call, since it draws nothing, and treats each entry of its first axis by itself."""
    APART = enum.auto()
    """In a call for each."""
    SEEDED = enum.auto()
    """In a call for each, because it draws."""


class HostStep:
    """A function of tensors within a graph.

    Args:
        function: Takes tensors, and gives a list of them.
        owner: What holds its weights, if it has any.
        modules: All those of the model, whose modes decide the step's.
        device: That of the whole model.
        inputs: Its inputs as they were recorded. JAX may hold them in fewer bits.
        live: For each input, whether a derivative passes through the step to it.
        reason: Why it was not translated, and where.
        identity: Tells it from a step that would compute something else.
        rows: How it takes rows.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[torch.Tensor]],
        owner: Any,
        modules: Sequence[torch.nn.Module],
        device: torch.device | None,
        inputs: Sequence[torch.Tensor],
        live: Sequence[bool],
        reason: str,
        identity: str,
        rows: Rows = Rows.APART,
    ) -> None:
        dtypes = [tensor.dtype for tensor in inputs]

        def call(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
            return function(*(t.to(dtype) for t, dtype in zip(tensors, dtypes, strict=True)))

        self.reason = reason
        self.rows = rows
        self._identity = identity
        self._differentiable = any(live)
        run = TorchRun(call, lambda: Contents(owner), live, modules, device)
        self._bridge = Bridge(run, by_rows=rows is Rows.JOINED)

    def __repr__(self) -> str:
        return f"HostStep({self.reason}, {self._identity}, {self._differentiable})"

    @staticmethod
    def rule(call: Call, step: "HostStep", *inputs: Array) -> list[Array | None]:
        """The rule of a graph's step whose first argument is a `HostStep`."""
        results = [spec for spec in call.results if spec is not None]
        key = None if call.model_key is None or step.rows is Rows.JOINED else call.key
        if step._differentiable:
            found = iter(step._bridge(results, inputs, key))
        else:  # A bare callback, which a repair can give a surrogate.
            found = iter(step._bridge.predict(results, jax.lax.stop_gradient(inputs), key))
        return [None if spec is None else next(found) for spec in call.results]
