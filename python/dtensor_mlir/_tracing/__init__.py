"""Runs a model on tensors that have no data, and records what it does as a graph.

`trace.Trace` is the entry point. It assembles these parts, each of which uses only earlier ones:

- `context`, `cells`, `locality` and `tensors`: the graph, and the tensors that traced code sees.
- `arguments`, `symbols`, `lifting` and `inputs`: real tensors and sizes become its arguments.
- `state` and `objects`: traced tensors are put into modules and containers, and taken out again.
- `ops`: each ATen op becomes IR.
- `recording`: what the code reads and changes in Python. `refusals`: what cannot be compiled.
- `calls`: each call of a planned module becomes a `dtensor.call` region.
- `global_view`, `flex` and `patches`: what is refused or replaced in PyTorch meanwhile.
- `gradients` and `finishing`: the backward, and the finished graph, which `results` describes.
"""
