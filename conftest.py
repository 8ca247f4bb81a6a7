"""Tests and doctests run on two CPU devices, so that sharding is always exercised."""

import jax

jax.config.update("jax_num_cpu_devices", 2)
# Their models are tiny, so compiling is nearly all of their time.
jax.config.update("jax_disable_most_optimizations", True)
