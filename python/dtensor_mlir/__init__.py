"""Tensor parallelism for PyTorch, compiled with MLIR."""
