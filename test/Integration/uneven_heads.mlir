// Nine query heads and three key heads on two ranks, with a cache that stays sharded.

// RUN: dtensor-run --check %s
// RUN: dtensor-run --check %s --size tokens=5 --size past=0
// RUN: %run-on-double --check %s --size tokens=5
// RUN: dtensor-opt %s --dtensor-spmd=disable=bucket | FileCheck %s

// Queries and keys are each rebalanced once, and only the rows that change ranks travel.
// CHECK-NOT: collective.all
// CHECK: collective.all_to_all {{.*}} : tensor<2x?x96xf32>
// CHECK-NOT: collective.all
// CHECK: collective.all_to_all {{.*}} : tensor<2x?x32xf32>
// CHECK-NOT: collective.all

#shard0 = #dtensor.layout<<tp = 2>, [shard(0)]>
#shard1 = #dtensor.layout<<tp = 2>, [shard(1)]>
!Cache = tensor<3x?x64xf32>
!Scores = tensor<3x3x?x?xf32>
func.func @decode(%q: tensor<?x576xf32> {dtensor.shape = affine_map<()[t, p] -> (t, 576)>, dtensor.layout = #shard1},
    %k: tensor<?x192xf32> {dtensor.shape = affine_map<()[t, p] -> (t, 192)>, dtensor.layout = #shard1},
    %cache: !Cache {dtensor.shape = affine_map<()[t, p] -> (3, p, 64)>, dtensor.layout = #shard0},
    %t: index {dtensor.name = "tokens", dtensor.range = array<i64: 1, 4096>, dtensor.typical = 1},
    %p: index {dtensor.name = "past", dtensor.range = array<i64: 0, 4096>, dtensor.typical = 30})
    -> (!Scores {dtensor.distributed}, !Cache {dtensor.state}) {
  %zero = arith.constant 0.0 : f32
  %all = arith.addi %t, %p : index
  %heads = tensor.expand_shape %q [[0], [1, 2]] output_shape [%t, 9, 64] : tensor<?x576xf32> into tensor<?x9x64xf32>
  %groups = tensor.expand_shape %heads [[0], [1, 2], [3]] output_shape [%t, 3, 3, 64]
      : tensor<?x9x64xf32> into tensor<?x3x3x64xf32>
  %0 = tensor.expand_shape %k [[0], [1, 2]] output_shape [%t, 3, 64] : tensor<?x192xf32> into tensor<?x3x64xf32>
  %1 = tensor.empty(%t) : !Cache
  %new = linalg.transpose ins(%0 : tensor<?x3x64xf32>) outs(%1 : !Cache) permutation = [1, 0, 2]
  %keys = tensor.concat dim(1) %cache, %new : (!Cache, !Cache) -> !Cache
  %2 = tensor.empty(%t, %all) : !Scores
  %3 = linalg.fill ins(%zero : f32) outs(%2 : !Scores) -> !Scores
  %scores = linalg.contract indexing_maps = [affine_map<(h, g, t, s, d) -> (t, h, g, d)>,
                                             affine_map<(h, g, t, s, d) -> (h, s, d)>,
                                             affine_map<(h, g, t, s, d) -> (h, g, t, s)>]
      ins(%groups, %keys : tensor<?x3x3x64xf32>, !Cache) outs(%3 : !Scores) -> !Scores
  return %scores, %keys : !Scores, !Cache
}
