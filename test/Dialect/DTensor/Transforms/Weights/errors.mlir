// RUN: dtensor-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{must be a #dtensor.layout on a parameter of static shape}}
func.func private @no_parameter(tensor<4xf32> {dtensor.kept = #dtensor.layout<<tp = 2>, [shard(0)]>})

// -----

// expected-error @below {{cannot be shard(1)}}
func.func private @misfit(
    tensor<4xf32> {dtensor.parameter = ["w"], dtensor.kept = #dtensor.layout<<tp = 2>, [shard(1)]>})
