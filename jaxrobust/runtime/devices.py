"""The devices that a caller asks for."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrobust.arrays import count
from jaxrobust.errors import InputError

Devices = Sequence[jax.Device] | int | None


def use_cpu_cores(cores: int | None = None) -> int:
    """Make one CPU device for each core, and return how many there are.

    Small tiles cannot keep several cores busy from one device, so this is often the largest gain on
    a CPU. Call it before anything that makes JAX start, such as creating an array.

    Raises:
        InputError: If JAX has already started with another number of CPU devices.
    """
    if cores is None:
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    cores = int(count(cores, "cores"))
    try:
        jax.config.update("jax_num_cpu_devices", cores)
    except RuntimeError as error:
        if (running := len(jax.local_devices(backend="cpu"))) != cores:
            raise InputError(
                f"JAX has already started with {running} CPU device(s). Call use_cpu_cores() "
                "straight after the imports, or set JAX_NUM_CPU_DEVICES."
            ) from error
    return cores


def host_device() -> jax.Device:
    """A CPU, or the default device where `JAX_PLATFORMS` leaves out the CPU."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def read_devices(devices: Any) -> list[jax.Device]:
    """Accept a list of devices, one device, how many, or `None` for all local ones."""
    local = jax.local_devices()
    if devices is None:
        return local
    if isinstance(devices, int) and 1 <= devices <= len(local):
        return local[:devices]
    chosen = list(devices) if isinstance(devices, Sequence | np.ndarray) else [devices]
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen):
        raise InputError(
            f"devices must be a list of JAX devices, or a number from 1 to {len(local)}: "
            f"got {devices!r}."
        )
    return list(dict.fromkeys(chosen))
