"""Benchmarks on published checkpoints. Each module runs as `python -m benchmarks.NAME DATA`."""
