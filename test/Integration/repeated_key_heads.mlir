// Four query heads and one key head on two ranks, forward and backward.

// RUN: dtensor-run --check %s
// RUN: %run-on-double --check %s
// RUN: dtensor-opt %s --dtensor-spmd | FileCheck %s

// Each rank computes the key head from a whole weight, and only weights and their gradients move.
// CHECK-LABEL: func.func @forward
// CHECK-NOT:   collective.{{(all|reduce_scatter).* for "[^t]}}
// CHECK:       collective.all_to_all {{.*}} for "the weight 'k', whose key heads are repeated
// CHECK-NOT:   collective.{{(all|reduce_scatter).* for "[^t]}}
// CHECK:       compute.attention {{.*}} : tensor<1x2x32x4xf32>, tensor<1x1x32x4xf32>, tensor<1x1x32x4xf32>)
// CHECK-LABEL: func.func @backward
// CHECK-NOT:   = collective.
// CHECK:       compute.attention_backward
// CHECK-NOT:   collective.{{(all|reduce_scatter).* for "[^t]}}
// CHECK:       collective.all_to_all {{.*}} whose gradient is summed over the copies of each key head
// CHECK-NOT:   collective.{{(all|reduce_scatter).* for "[^t]}}

#shard1 = #dtensor.layout<<tp = 2>, [shard(1)]>
!X = tensor<32x6xf32>
!W = tensor<6x4xf32>
!Rows = tensor<32x4xf32>
!Split = tensor<1x32x1x4xf32>
!K = tensor<1x1x32x4xf32>
!Q = tensor<1x4x32x4xf32>
!L = tensor<1x4x32xf32>
module attributes {dtensor.cost_model = #dtensor.cost_model<latency = [0.0]>} {
func.func @forward(%x: !X, %q: !Q {dtensor.layout = #shard1},
    %w: !W {dtensor.parameter = ["k"], dtensor.layout = #shard1}, %dy: !Q {dtensor.tangent_of = 0})
    -> (!Q {dtensor.distributed}, !W {dtensor.gradient_of = 2}) {
  %zero = arith.constant 0.0 : f32
  %0 = tensor.empty() : !Rows
  %1 = linalg.fill ins(%zero : f32) outs(%0 : !Rows) -> !Rows
  %rows = linalg.matmul ins(%x, %w : !X, !W) outs(%1 : !Rows) -> !Rows
  %split = tensor.expand_shape %rows [[0, 1, 2], [3]] output_shape [1, 32, 1, 4] : !Rows into !Split
  %k0 = tensor.empty() : !K
  %k = linalg.transpose ins(%split : !Split) outs(%k0 : !K) permutation = [0, 2, 1, 3]
  %q0 = tensor.empty() : !Q
  %l0 = tensor.empty() : !L
  %y:2 = compute.attention scale 0.5 ins(%q, %k, %k : !Q, !K, !K) outs(%q0, %l0 : !Q, !L) -> !Q, !L

  %d:3 = compute.attention_backward scale 0.5 ins(%q, %k, %k, %y#0, %y#1, %dy : !Q, !K, !K, !Q, !L, !Q)
      outs(%q0, %k0, %k0 : !Q, !K, !K) -> !Q, !K, !K
  %dk = linalg.add ins(%d#1, %d#2 : !K, !K) outs(%k0 : !K) -> !K
  %2 = tensor.empty() : !Split
  %dsplit = linalg.transpose ins(%dk : !K) outs(%2 : !Split) permutation = [0, 2, 1, 3]
  %drows = tensor.collapse_shape %dsplit [[0, 1, 2], [3]] : !Split into !Rows
  %3 = tensor.empty() : !W
  %4 = linalg.fill ins(%zero : f32) outs(%3 : !W) -> !W
  %dw = linalg.contract indexing_maps = [affine_map<(i, n, t) -> (t, i)>, affine_map<(i, n, t) -> (t, n)>,
      affine_map<(i, n, t) -> (i, n)>] ins(%x, %drows : !X, !Rows) outs(%4 : !W) -> !W
  return %y#0, %dw : !Q, !W
}
}
