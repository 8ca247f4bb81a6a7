"""A module as a function from one batch to one tensor, the same on the host and in translation."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jaxtyping import PyTree

from jaxrobust.arrays import as_array
from jaxrobust.errors import InputError
from jaxrobust.importers.pytorch import surrogates
from jaxrobust.importers.pytorch.contents import Contents
from jaxrobust.importers.pytorch.modes import Modes, for_inference
from jaxrobust.importers.pytorch.quantised import Dequantised, is_quantised
from jaxrobust.models.calls import as_arguments, fitting


class Classifier:
    """Casts and normalises the input, calls the module, and picks the logits from its output."""

    def __init__(self, module: Any, mean: Any, std: Any) -> None:
        if isinstance(module, type) or not callable(module):
            found = f"the class {module.__name__}" if callable(module) else type(module).__name__
            raise InputError(
                f"from_torch needs a torch.nn.Module, or a function of a tensor: got {found}. "
                "If that is a checkpoint, build the module and call load_state_dict first."
            )
        self.module = module
        self.name = getattr(module, "__name__", type(module).__name__)
        self._mean, self._std = _statistic(mean, "mean"), _statistic(std, "std")
        if self._std is not None and (self._std <= 0).any():
            raise InputError(f"std must be positive: got {std}.")

    @property
    def device(self) -> torch.device:
        """Where the module takes its input."""
        return Contents(self.module).device or torch.device("cpu")

    @functools.cached_property
    def is_quantised(self) -> bool:
        """Whether it has int8 layers of `torch.ao`."""
        return any(map(is_quantised, Contents(self.module).modules))

    def modes(self) -> Modes:
        """Those of its modules, as they are now."""
        return Modes(Contents(self.module).modules)

    @contextlib.contextmanager
    def for_inference(self, stochastic: bool) -> Iterator[Contents]:
        """Switch to evaluation mode, and give all that the module reaches in it."""
        with for_inference(Contents(self.module).modules) as modes:
            modes.require_inference(stochastic)
            yield Contents(self.module)  # Its own `eval()` may have replaced a tensor.

    def __call__(
        self, x: torch.Tensor, context: PyTree, module: Callable[..., Any] | None = None
    ) -> torch.Tensor:
        """The scores for a batch.

        A recording gives `module`, to stand in for the one that was wrapped. It sees a quantised
        module in floats.
        """
        own = self.module.parameters() if isinstance(self.module, torch.nn.Module) else ()
        dtype = next((weight.dtype for weight in own if weight.is_floating_point()), x.dtype)
        if self._mean is not None or self._std is not None:
            x = x.to(torch.promote_types(torch.promote_types(x.dtype, dtype), torch.float32))
        if self._mean is not None:
            x = x - _per_channel(self._mean, "mean", x)
        if self._std is not None:
            x = x / _per_channel(self._std, "std", x)
        context = jax.tree.map(lambda tensor: _as_expected(tensor, dtype), context)

        def exact(x: torch.Tensor) -> torch.Tensor:
            args, kwargs = self._arguments(x, context)
            with fitting(getattr(self.module, "forward", self.module), args, kwargs):
                return _logits((self.module if module is None else module)(*args, **kwargs))

        def dequantised(x: torch.Tensor) -> torch.Tensor:
            with Dequantised(rounds=module is not None):
                return exact(x)

        x = x.to(dtype)
        if not self.is_quantised:
            scores = exact(x)
        elif module is None:
            scores = surrogates.bpda(exact, dequantised, x)
        else:
            scores = dequantised(x)
        return scores.float() if scores.dtype == torch.bfloat16 else scores

    def _arguments(self, x: torch.Tensor, context: PyTree) -> tuple[Sequence[Any], dict[str, Any]]:
        args, kwargs = as_arguments(context)
        if getattr(self.module, "main_input_name", None) != "input_ids":
            return (x, *args), kwargs
        if args or "input_ids" in kwargs or x.ndim != 3:
            raise InputError(
                f"{self.name} takes tokens, so x must be their embeddings, of shape (rows, tokens, "
                "width), from module.get_input_embeddings()(input_ids). Give its other inputs by "
                'name, without input_ids, as in context={"attention_mask": mask}.'
            )
        return (), kwargs | {"inputs_embeds": x}


def _as_expected(tensor: torch.Tensor, floats: torch.dtype) -> torch.Tensor:
    """Floats as the weights are, and integers in the 64 bits that JAX took half of."""
    if tensor.is_floating_point():
        return tensor.to(floats)
    return tensor.long() if tensor.dtype == torch.int32 else tensor


def _statistic(value: Any, name: str) -> np.ndarray | None:
    if value is None:
        return None
    array = np.array(as_array(value, name), np.float64)
    if not (array.size and np.isfinite(array).all()):
        raise InputError(f"{name} must be finite numbers, one for each channel: got {value}.")
    return array


def _per_channel(values: np.ndarray, name: str, x: torch.Tensor) -> torch.Tensor:
    shape = (-1, *(1,) * (x.ndim - 2)) if values.ndim == 1 else values.shape
    tensor = torch.tensor(values.reshape(shape), dtype=x.dtype, device=x.device)
    sizes = zip(tensor.shape[::-1], (1, *x.shape[1:])[::-1], strict=False)
    if tensor.ndim > x.ndim or any(size not in (1, full) for size, full in sizes):
        raise InputError(
            f"{name} has shape {values.shape}, but an example has shape {tuple(x.shape[1:])}. "
            "Give one number for each channel, and put the channels first."
        )
    return tensor


def _logits(outputs: Any) -> torch.Tensor:
    if isinstance(outputs, Mapping) and "logits" in outputs:
        scores = outputs["logits"]
    elif isinstance(outputs, tuple | list) and outputs and not hasattr(outputs, "logits"):
        scores = outputs[0]
    else:
        scores = getattr(outputs, "logits", outputs)
    if not isinstance(scores, torch.Tensor):
        fields = f" of {list(outputs)}" if isinstance(outputs, Mapping) else ""
        raise InputError(
            f"The module returned a {type(outputs).__name__}{fields}. Its scores must be a tensor, "
            "an attribute or key named logits, or the first of a tuple. Load the model with its "
            "classification head, or wrap it in a function that picks out the scores."
        )
    return scores
