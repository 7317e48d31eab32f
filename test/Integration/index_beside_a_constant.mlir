// The sharded loop appears only in a map that also has a constant. Its index must still be global.

// RUN: dtensor-run --check %s

func.func @main(%x: tensor<8x1xf32> {dtensor.layout = #dtensor.layout<<tp = 2>, [shard(0)]>})
    -> tensor<f32> attributes {dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %z = arith.constant dense<0.0> : tensor<f32>
  %r = linalg.generic {indexing_maps = [affine_map<(i) -> (i, 0)>, affine_map<(i) -> ()>], iterator_types = ["reduction"]}
      ins(%x : tensor<8x1xf32>) outs(%z : tensor<f32>) {
  ^bb0(%a: f32, %s: f32):
    %i = linalg.index 0 : index
    %j = arith.index_cast %i : index to i32
    %k = arith.sitofp %j : i32 to f32
    %m = arith.mulf %a, %k : f32
    %t = arith.addf %s, %m : f32
    linalg.yield %t : f32
  } -> tensor<f32>
  return %r : tensor<f32>
}
