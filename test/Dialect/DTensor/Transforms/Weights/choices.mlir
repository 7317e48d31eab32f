// RUN: dtensor-opt %s --dtensor-reshard-weights --mlir-print-local-scope | FileCheck %s --check-prefixes=CHECK,EACH
// RUN: dtensor-opt %s --dtensor-reshard-weights=keep --mlir-print-local-scope | FileCheck %s --check-prefixes=CHECK,KEEP

#shard1 = #dtensor.layout<<tp = 2>, [shard(1)]>
!X = tensor<1x4096xf32>
!W = tensor<4096x12xf32>
!Row = tensor<1x12xf32>
!Heads = tensor<1x3x4xf32>

// For one token, moving the weight pays only if the caller keeps it.
// CHECK-LABEL: @one_token(
// KEEP-SAME:     dtensor.kept = #dtensor.layout<<tp = 2>, [shard(1)]>, dtensor.layout = #dtensor.layout<<tp = 2>, [shard(1, unit = 4)]>
// EACH-NOT:  unit
// CHECK-NOT:     dtensor.redistribute
func.func @one_token(%x: !X, %zeros: !Row, %empty: !Heads,
    %w: !W {dtensor.parameter = ["w"], dtensor.layout = #shard1}) -> (!Heads {dtensor.state}) {
  %q = linalg.matmul ins(%x, %w : !X, !W) outs(%zeros : !Row) -> !Row
  %heads = tensor.expand_shape %q [[0], [1, 2]] output_shape [1, 3, 4] : !Row into !Heads
  %sums = compute.scan <sum> dim 2 ins(%heads : !Heads) outs(%empty : !Heads) -> !Heads
  return %sums : !Heads
}

// CHECK-LABEL: @a_layout_that_the_caller_sees_stays(
// CHECK-NOT:     unit
func.func @a_layout_that_the_caller_sees_stays(%x: !X, %zeros: !Row, %empty: !Heads,
    %w: !W {dtensor.parameter = ["w"], dtensor.layout = #shard1})
    -> (!Row {dtensor.distributed}, !Heads {dtensor.state}) {
  %q = linalg.matmul ins(%x, %w : !X, !W) outs(%zeros : !Row) -> !Row
  %heads = tensor.expand_shape %q [[0], [1, 2]] output_shape [1, 3, 4] : !Row into !Heads
  %sums = compute.scan <sum> dim 2 ins(%heads : !Heads) outs(%empty : !Heads) -> !Heads
  return %q, %sums : !Row, !Heads
}

// CHECK-LABEL: @a_written_parameter_is_not_kept(
// CHECK-NOT:     unit
func.func @a_written_parameter_is_not_kept(%x: !X, %zeros: !Row, %empty: !Heads, %new: !W,
    %w: !W {dtensor.parameter = ["w"], dtensor.layout = #shard1})
    -> (!Heads {dtensor.state}, !W {dtensor.writes = 4}) {
  %q = linalg.matmul ins(%x, %w : !X, !W) outs(%zeros : !Row) -> !Row
  %heads = tensor.expand_shape %q [[0], [1, 2]] output_shape [1, 3, 4] : !Row into !Heads
  %sums = compute.scan <sum> dim 2 ins(%heads : !Heads) outs(%empty : !Heads) -> !Heads
  return %sums, %new : !Heads, !W
}

// CHECK-LABEL: @copies_must_fit_in_memory(
// CHECK-NOT:     unit
func.func @copies_must_fit_in_memory(%x: !X, %zeros: !Row, %empty: !Heads,
    %w: !W {dtensor.parameter = ["w"], dtensor.layout = #shard1}) -> (!Heads {dtensor.state})
    attributes {dtensor.cost_model = #dtensor.cost_model<schedule_memory = 1024>} {
  %q = linalg.matmul ins(%x, %w : !X, !W) outs(%zeros : !Row) -> !Row
  %heads = tensor.expand_shape %q [[0], [1, 2]] output_shape [1, 3, 4] : !Row into !Heads
  %sums = compute.scan <sum> dim 2 ins(%heads : !Heads) outs(%empty : !Heads) -> !Heads
  return %sums : !Heads
}
