// RUN: dtensor-opt %s --dtensor-set-costs=gpu --dtensor-shard-sequences --dtensor-verify-layouts --mlir-print-local-scope | FileCheck %s

#replicate = #dtensor.layout<<tp = 8>, [replicate]>
#partial = #dtensor.layout<<tp = 8>, [partial(sum)]>
#rows = #dtensor.layout<<tp = 8>, [shard(1)]>
#same = affine_map<(b, s, h) -> (b, s, h)>
!X = tensor<2x4096x4096xbf16, #replicate>
!P = tensor<2x4096x4096xbf16, #partial>
!Wide = tensor<2x4096x4096xf32, #replicate>

// CHECK-LABEL: @the_residual_stream_stays_sharded
// CHECK-NOT:     "sequence parallelism"
// CHECK-COUNT-2: [partial(sum)]>> to {{.*}}[shard(0)]
// CHECK:         "sequence parallelism"
// CHECK-NOT:     dtensor.redistribute
// CHECK:         return
func.func @the_residual_stream_stays_sharded(%x: !X, %p: !P, %q: !P) -> !X {
  %0 = dtensor.redistribute %p : !P to #replicate
  %1 = linalg.add ins(%x, %0 : !X, !X) outs(%x : !X) -> !X
  %2 = linalg.tanh ins(%1 : !X) outs(%x : !X) -> !X
  %3 = dtensor.redistribute %q : !P to #replicate
  %4 = linalg.mul ins(%2, %3 : !X, !X) outs(%x : !X) -> !X
  return %4 : !X
}

// CHECK-LABEL: @the_narrowest_tensor_is_gathered
// CHECK:         "sequence parallelism" : tensor<8192x4096xbf16
// CHECK:         arith.extf
func.func @the_narrowest_tensor_is_gathered(%x: !X, %p: !P, %init: !Wide) -> !Wide {
  %0 = dtensor.redistribute %p : !P to #replicate
  %1 = linalg.mul ins(%x, %0 : !X, !X) outs(%x : !X) -> !X
  %2 = linalg.tanh ins(%1 : !X) outs(%x : !X) -> !X
  %4 = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel", "parallel", "parallel"]}
      ins(%2 : !X) outs(%init : !Wide) {
  ^bb0(%in: bf16, %out: f32):
    %wide = arith.extf %in : bf16 to f32
    linalg.yield %wide : f32
  } -> !Wide
  return %4 : !Wide
}

// CHECK-LABEL: @a_sum_over_the_rows_is_reduced
// CHECK:         [partial(sum)]>> to {{.*}}[shard(0)]
// CHECK-NOT:     for "sequence parallelism"
// CHECK:         "a sum over all rows, in sequence parallelism" : tensor<4096xbf16, {{.*}}[partial(sum)]
!Sums = tensor<4096xbf16, #replicate>
func.func @a_sum_over_the_rows_is_reduced(%x: !X, %p: !P, %init: !Sums) -> !Sums {
  %0 = dtensor.redistribute %p : !P to #replicate
  %1 = linalg.mul ins(%x, %0 : !X, !X) outs(%x : !X) -> !X
  %2 = linalg.tanh ins(%1 : !X) outs(%x : !X) -> !X
  %3 = linalg.reduce { arith.addf } ins(%2 : !X) outs(%init : !Sums) dimensions = [0, 1]
  return %3 : !Sums
}

// CHECK-LABEL: @a_few_tokens_keep_their_all_reduce
// CHECK-NOT:     shard
// CHECK:         return
!Few = tensor<16x1x4096xbf16, #replicate>
func.func @a_few_tokens_keep_their_all_reduce(%x: !Few, %p: tensor<16x1x4096xbf16, #partial>) -> !Few {
  %0 = dtensor.redistribute %p : tensor<16x1x4096xbf16, #partial> to #replicate
  %1 = linalg.mul ins(%x, %0 : !Few, !Few) outs(%x : !Few) -> !Few
  %2 = linalg.tanh ins(%1 : !Few) outs(%x : !Few) -> !Few
  return %2 : !Few
}

// CHECK-LABEL: @a_second_gather_does_not_pay
// CHECK-NOT:     shard
// CHECK:         return
func.func @a_second_gather_does_not_pay(%x: !X, %p: !P) -> (!X, !X) {
  %0 = dtensor.redistribute %p : !P to #replicate
  %1 = linalg.mul ins(%x, %0 : !X, !X) outs(%x : !X) -> !X
  return %0, %1 : !X, !X
}

// CHECK-LABEL: @the_plan_shards_the_rows_itself
// CHECK-NOT:     shard(0)
// CHECK:         return
func.func @the_plan_shards_the_rows_itself(%x: !X, %p: !P) -> tensor<2x4096x4096xbf16, #rows> {
  %0 = dtensor.redistribute %p : !P to #replicate
  %1 = linalg.mul ins(%x, %0 : !X, !X) outs(%x : !X) -> !X
  %2 = linalg.tanh ins(%1 : !X) outs(%x : !X) -> !X
  %3 = dtensor.redistribute %2 : !X to #rows
  return %3 : tensor<2x4096x4096xbf16, #rows>
}
