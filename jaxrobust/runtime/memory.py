"""Sharing a card's memory with PyTorch, and knowing when it has run out."""

import importlib.util
import os
import sys

from jaxrobust.program.compat import is_out_of_xla_memory


def share_memory() -> None:
    """If PyTorch is installed, keep JAX from taking three quarters of a card when it starts."""
    if importlib.util.find_spec("torch") is not None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def is_out_of_memory(error: Exception) -> bool:
    """Whether XLA, PyTorch or NumPy could not allocate."""
    on_card = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return isinstance(error, MemoryError | on_card) or on_cpu or is_out_of_xla_memory(error)


def release_memory() -> None:
    """Have PyTorch hand back what it holds on a card and does not use."""
    if (torch := sys.modules.get("torch")) is not None:
        torch.cuda.empty_cache()
