"""ATen ops as linalg, one family a file. Each op is lowered on its own; the compiler fuses."""

from . import (
    attention,
    complex_numbers,
    convolution,
    factories,
    grouped,
    indexing,
    libraries,
    normalization,
    pointwise,
    pooling,
    products,
    random,
    reductions,
    sorting,
    views,
    windows,
)

__all__ = [
    "attention",
    "complex_numbers",
    "convolution",
    "factories",
    "grouped",
    "indexing",
    "libraries",
    "normalization",
    "pointwise",
    "pooling",
    "products",
    "random",
    "reductions",
    "sorting",
    "views",
    "windows",
]
