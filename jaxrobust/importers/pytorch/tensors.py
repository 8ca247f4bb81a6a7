"""Between PyTorch's tensors and the arrays that JAX takes."""

import io
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxrobust.arrays import AnyArray

Spec = jax.ShapeDtypeStruct


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The values, on the host. They may share the tensor's memory."""
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(jnp.bfloat16)
    return tensor.numpy(force=True)


def to_torch(array: np.ndarray) -> torch.Tensor:
    """A tensor on the CPU that shares the array's memory."""
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def torch_dtype(dtype: Any) -> torch.dtype:
    """PyTorch's name for a dtype."""
    return getattr(torch, np.dtype(dtype).name)


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """JAX's name for a dtype, which has 32 bits for 64 unless 64-bit mode is on."""
    return jax.dtypes.canonicalize_dtype(jnp.dtype(str(dtype).removeprefix("torch.")))


def spec_of(tensor: torch.Tensor) -> Spec:
    """The shape and dtype that a tensor has in JAX."""
    return Spec(tuple(tensor.shape), jax_dtype(tensor.dtype))


def is_inexact(tensor: torch.Tensor) -> bool:
    """Whether a tensor can have a gradient."""
    return tensor.is_floating_point() or tensor.is_complex()


def map_leaves(function: Callable[[Any], Any], kind: Any, tree: Any) -> Any:
    """Apply a function to each instance of `kind` in plain tuples, lists and dicts."""
    if isinstance(tree, kind):
        return function(tree)
    if type(tree) in (tuple, list):
        return type(tree)(map_leaves(function, kind, item) for item in tree)
    if type(tree) is dict:
        return {name: map_leaves(function, kind, item) for name, item in tree.items()}
    return tree


def leaves(kind: type, tree: Any) -> list[Any]:
    """What `map_leaves` visits."""
    found: list[Any] = []
    map_leaves(found.append, kind, tree)
    return found


def to_device(array: AnyArray, device: torch.device) -> torch.Tensor:
    """A tensor on a device, which must not be written to. It is copied only between devices."""
    if isinstance(array, jax.Array) and _is_on(array, device):
        return torch.from_dlpack(array)
    return to_torch(np.array(array) if isinstance(array, jax.Array) else array).to(device)


def beside(tensor: torch.Tensor, other: AnyArray) -> AnyArray:
    """The tensor as an array. If it is on the device of another array, it stays there."""
    if not (isinstance(other, jax.Array) and _is_on(other, tensor.device)):
        return to_numpy(tensor)
    dtype = torch_dtype(jax_dtype(tensor.dtype))
    # A module may write into the same memory in its next call.
    own = tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
    return jax.dlpack.from_dlpack(own.resolve_conj())


def _is_on(array: jax.Array, device: torch.device) -> bool:
    own, *others = array.devices()
    if device.type == "cuda":
        return not others and own.platform == "gpu" and own.local_hardware_id == device.index
    return not others and own.platform == device.type and own.id == 0


def serialised(array: np.ndarray) -> bytes:
    """The content of a `.pt` file that holds the array as a tensor."""
    file = io.BytesIO()
    torch.save(to_torch(np.ascontiguousarray(array)), file)
    return file.getvalue()


def like(given: Any, array: np.ndarray) -> Any:
    """The array as a tensor with the dtype and device of what was given, if that is a tensor."""
    return to_torch(array).to(given) if isinstance(given, torch.Tensor) else array
