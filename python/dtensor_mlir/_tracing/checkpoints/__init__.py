"""Activation checkpoints inside traced code.

PyTorch's own code runs a checkpoint's function again while the backward is traced. So the graph
has the function's ops twice, and the backward reads only what the second run reads: the function's
inputs, and what a selective policy has kept.
"""
