"""Tests and doctests run on two CPU devices, so that sharding is always exercised."""

import gc
import importlib.util
import os
from collections.abc import Iterator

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
    collect_ignore = ["jaxrobust/importers/pytorch", "jaxrobust/autoattack.py"]


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs() -> Iterator[None]:
    """Each holds many memory maps, and keeping them all would reach the system's limit."""
    yield
    jax.clear_caches()
