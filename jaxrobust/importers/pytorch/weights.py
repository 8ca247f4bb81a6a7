"""A module's weights as arrays, read again whenever they are asked for."""

import weakref
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
import torch

from jaxrobust.arrays import is_traced
from jaxrobust.importers.pytorch.tensors import jax_dtype, to_numpy


class Weights:
    """The last copy of each weight.

    Values are compared, since a write through `.data` leaves no other mark on a tensor.
    """

    def __init__(self) -> None:
        self._copies: dict[str, Any] = {}
        self._given: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def read(self, tensors: Mapping[str, torch.Tensor], *, on_device: bool) -> dict[str, Any]:
        """The weights as they are now. One that has not changed is the same array as before."""
        copies = {}
        for name, tensor in tensors.items():
            now = np.asarray(to_numpy(tensor), jax_dtype(tensor.dtype))
            copy = self._copies.get(name)
            if copy is None or not _same(now, np.asarray(copy)):
                copy = now.copy()
                copy.flags.writeable = False
            if on_device and isinstance(copy, np.ndarray):
                with jax.ensure_compile_time_eval():
                    copy = jax.device_put(copy)
            copies[name] = self._given[id(copy)] = copy
        self._copies = copies
        return dict(copies)

    def gave(self, arrays: Mapping[str, Any]) -> bool:
        """Whether all of these came from `read`, and were not traced, cast or edited since."""
        return all(a is not None and self._given.get(id(a)) is a for a in arrays.values())

    def differ(self, arrays: Mapping[str, Any]) -> bool:
        """Whether any is known not to be the last copy. A tracer has no values to tell."""
        known = (name for name, array in arrays.items() if _has_values(array))
        return not all(
            _same(np.asarray(arrays[name]), np.asarray(self._copies.get(name))) for name in known
        )


def _has_values(array: Any) -> bool:
    return eqx.is_array(array) and not is_traced(array)


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    bits = f"u{min(a.itemsize, 8)}"
    alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return alike and np.array_equal(a.ravel().view(bits), b.ravel().view(bits))
