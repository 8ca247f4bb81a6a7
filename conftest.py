"""Tests and doctests run on two CPU devices, so that sharding is always exercised."""

import gc
import importlib.util
import os
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import pytest

jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", "2")))
# Their models are tiny, so compiling is nearly all of their time, and these settings halve it.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
# Tracing makes millions of small objects, and the default would spend 5% of the time on them.
gc.set_threshold(100_000)
# The command would otherwise fill the cache in the home folder.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

if importlib.util.find_spec("torch") is None:
    collect_ignore = ["jaxrobust/importers/pytorch"]


_MAPS = Path("/proc/self/maps")
_MOST_MAPS = 40_000


@pytest.fixture(autouse=True)
def _free_compiled_programs() -> Iterator[None]:
    """Tests share programs, but each holds memory maps, of which Linux allows about 65,000."""
    begun = time.monotonic()
    yield
    may_have_compiled = time.monotonic() - begun > 0.2
    if may_have_compiled and _MAPS.exists() and _MAPS.read_bytes().count(b"\n") > _MOST_MAPS:
        jax.clear_caches()
