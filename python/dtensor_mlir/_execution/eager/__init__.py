"""Runs planned modules whose own code is not compiled. Their children are regions.

- `local_view`: above an FSDP unit or another mesh, code runs as under PyTorch's hooks.
- `global_view`: code that cannot be compiled sees whole tensors, as it would if it were.
- `crossings`: the compiled calls by which both redistribute tensors.

The global view is made of these parts:

- `wholes`: the whole tensors that stand for DTensors and shards, and the writes to them.
- `kept`: the whole parameters that the code keeps for later calls.
- `origins`: the layout that each whole tensor would have in compiled code.
- `shapes`: the check on head counts, as in compiled code.
- `view`: the state of one outermost call, and the mode that sees the eager code's functions.
- `internals`: what is replaced in PyTorch meanwhile.
"""
