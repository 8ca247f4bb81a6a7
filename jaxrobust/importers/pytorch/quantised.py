"""The operators of a `torch.ao` int8 module in floats, which give it a gradient."""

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
    """Runs quantised operators on their dequantised weights, with their ranges and no rounding."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.quantize_per_tensor:
            return _in_range(*args[:3])
        if func is Tensor.dequantize:
            return args[0]
        namespace, _, name = getattr(func, "_qualified_op_name", "").partition("::")
        if namespace != "quantized":
            return func(*args, **kwargs)
        plain = name.replace("_relu", "")
        if plain not in _RULES:
            raise InputError(
                f"The quantised operator {name} has no gradient here. Pass the float model that it "
                "was made from as search_model=."
            )
        result = _RULES[plain](*args, **kwargs)
        return result if plain == name else result.relu()


def _in_range(x: Tensor, scale: Any, zero_point: Any) -> Tensor:
    low = -float(zero_point) * float(scale)
    return x.clamp(low, low + _LEVELS * float(scale))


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


def _ranged(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For an operator whose last two arguments are the scale and the zero point of its result."""

    def rule(*args: Any, **kwargs: Any) -> Tensor:
        *operands, scale, zero_point = (*args, *kwargs.values())
        return _in_range(function(*operands), scale, zero_point)

    return rule


_RULES: dict[str, Callable[..., Tensor]] = {
    "add": _ranged(torch.add),
    "add_scalar": torch.add,
    "batch_norm2d": _ranged(_batch_norm),
    "batch_norm3d": _ranged(_batch_norm),
    "cat": lambda tensors, dim, scale, zero_point: _in_range(
        torch.cat(tensors, dim), scale, zero_point
    ),
    "conv1d": _ranged(lambda *operands: _convolution(1, *operands)),
    "conv2d": _ranged(lambda *operands: _convolution(2, *operands)),
    "conv3d": _ranged(lambda *operands: _convolution(3, *operands)),
    "hardswish": _ranged(functional.hardswish),
    "linear": _ranged(_linear),
    "linear_dynamic": _linear,
    "mul": _ranged(torch.mul),
    "mul_scalar": torch.mul,
    "relu6": lambda x, inplace=False: functional.relu6(x),
}
