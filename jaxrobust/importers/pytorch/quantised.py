"""The operators of a `torch.ao` int8 module in floats, which give it a gradient."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from jaxrobust.errors import InputError

_LEVELS = 255


def is_quantised(module: torch.nn.Module) -> bool:
    """Whether it is one of the layers that `torch.ao` converts a model to."""
    packages = "torch.ao.nn.quantized.", "torch.ao.nn.intrinsic.quantized."
    return type(module).__module__.startswith(packages)


class Dequantised(TorchFunctionMode):
    """Runs quantised operators on their dequantised weights.

    Args:
        rounds: Whether results are rounded to their levels, or only kept within their range.
    """

    def __init__(self, *, rounds: bool) -> None:
        super().__init__()
        self._rounds = rounds

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.quantize_per_tensor:
            return self._quantised(*args[:3])
        if func is Tensor.dequantize:
            return args[0]
        namespace, _, name = getattr(func, "_qualified_op_name", "").partition("::")
        if namespace != "quantized":
            return func(*args, **kwargs)
        plain = name if name == "leaky_relu" else name.replace("_relu", "")
        operands = *args, *kwargs.values()
        if plain in _WITH_RANGE:
            result = self._quantised(_WITH_RANGE[plain](*operands[:-2]), *operands[-2:])
        elif plain in _WITHOUT_RANGE:
            result = _WITHOUT_RANGE[plain](*operands)
        else:
            raise InputError(
                f"The quantised operator {name} has no gradient here. Attack the float model that "
                "it was made from, and give those examples to jrb.audit."
            )
        return result if plain == name else result.relu()

    def _quantised(self, x: Tensor, scale: Any, zero_point: Any) -> Tensor:
        scale, zero_point = float(scale), int(zero_point)
        if self._rounds:
            return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, 0, _LEVELS)
        return x.clamp(-zero_point * scale, (_LEVELS - zero_point) * scale)


def _linear(x: Tensor, packed: Any, reduce_range: bool = False) -> Tensor:
    weight, bias = torch.ops.quantized.linear_unpack(packed)
    return functional.linear(x, weight.dequantize(), bias)


def _convolution(axes: int, x: Tensor, packed: Any) -> Tensor:
    weight, bias = packed.unpack()
    settings = packed.stride(), packed.padding(), packed.dilation(), packed.groups()
    if axes == 1:  # It is stored with a height of one.
        return functional.conv2d(x[:, :, None], weight.dequantize(), bias, *settings)[:, :, 0]
    return getattr(functional, f"conv{axes}d")(x, weight.dequantize(), bias, *settings)


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, eps: float) -> Tensor:
    return functional.batch_norm(x, mean, variance, weight, bias, eps=eps)


_WITH_RANGE: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "batch_norm2d": _batch_norm,
    "batch_norm3d": _batch_norm,
    "cat": torch.cat,
    "conv1d": functools.partial(_convolution, 1),
    "conv2d": functools.partial(_convolution, 2),
    "conv3d": functools.partial(_convolution, 3),
    "hardswish": functional.hardswish,
    "layer_norm": functional.layer_norm,
    "leaky_relu": lambda x, slope, inplace: functional.leaky_relu(x, slope),
    "linear": _linear,
    "mul": torch.mul,
}
"""The operators whose last two arguments are the scale and the zero point of their result."""
_WITHOUT_RANGE: dict[str, Callable[..., Tensor]] = {
    "add_scalar": torch.add,
    "linear_dynamic": _linear,
    "mul_scalar": torch.mul,
    "relu6": lambda x, inplace=False: functional.relu6(x),
}
