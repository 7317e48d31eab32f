"""Compiles graphs in a child process, and runs the programs on the caller's tensors."""
