"""What a trace has assumed about a call's floats and tensors, beyond the tensors' signatures."""
