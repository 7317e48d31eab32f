// RUN: dtensor-opt %s --dtensor-reshard-weights | FileCheck %s

#shard1 = #dtensor.layout<<tp = 2>, [shard(1)]>
!Rows = tensor<4096x12xf32>
!Heads = tensor<4096x3x4xf32>
func.func @three_heads(%x: !Rows, %zeros: !Rows,
    %w: tensor<12x12xf32> {dtensor.parameter = ["q.weight"], dtensor.layout = #shard1})
    -> (!Heads {dtensor.state}) {
  %q = linalg.matmul ins(%x, %w : !Rows, tensor<12x12xf32>) outs(%zeros : !Rows) -> !Rows
  %heads = tensor.expand_shape %q [[0], [1, 2]] output_shape [4096, 3, 4] : !Rows into !Heads
  %empty = tensor.empty() : !Heads
  %sums = compute.scan <sum> dim 2 ins(%heads : !Heads) outs(%empty : !Heads) -> !Heads
  return %sums : !Heads
}

// CHECK: #[[HEADS:.*]] = #dtensor.layout<#mesh, [shard(1, unit = 4)]>
// CHECK: dtensor.redistribute %arg2 for "the weight 'q.weight'{{.*}} to #[[HEADS]]
// CHECK: linalg.matmul
