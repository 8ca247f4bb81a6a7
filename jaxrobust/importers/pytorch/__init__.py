"""PyTorch modules, translated into JAX or called on the host. Only this package imports torch.

A module is run once for each shape of batch, on tensors that hold no data. The `recorder` writes
down each ATen operation as a step of a `graph`, and the `rules` replay those steps in JAX. What
cannot be recorded goes to the `fallback`, which calls it on the `host`.
"""
