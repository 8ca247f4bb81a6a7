"""ONNX files as pure JAX models."""
