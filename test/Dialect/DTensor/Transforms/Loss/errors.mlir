// RUN: dtensor-opt %s --dtensor-chunk-losses --split-input-file --verify-diagnostics

#all = affine_map<(i) -> (i)>
func.func @global_graph(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{run --dtensor-partition first}}
  %y = linalg.generic {indexing_maps = [#all], iterator_types = ["parallel"]}
      outs(%x : tensor<4xf32>) attrs = {chunks = 2} {
  ^bb0(%a: f32):
    linalg.yield %a : f32
  } -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

#all = affine_map<(i) -> (i)>
func.func @no_matmul(%x: tensor<4xf32>) -> tensor<4xf32>
    attributes {dtensor.mesh = #dtensor.mesh<tp = 2>, dtensor.per_rank} {
  // expected-error @below {{'chunks' must be a number from 1 to 16, on a matmul of tensors}}
  %y = linalg.generic {indexing_maps = [#all], iterator_types = ["parallel"]}
      outs(%x : tensor<4xf32>) attrs = {chunks = 2} {
  ^bb0(%a: f32):
    linalg.yield %a : f32
  } -> tensor<4xf32>
  return %y : tensor<4xf32>
}
