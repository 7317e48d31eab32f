// RUN: dtensor-opt %s --dtensor-prepare-losses | FileCheck %s

#replicate = #dtensor.layout<<tp = 2>, [replicate]>
!H = tensor<4096x64xf32, #replicate>
!W = tensor<64x32000xf32, #dtensor.layout<<tp = 2>, [shard(1)]>>
!Sharded = tensor<4096x32000xf32, #dtensor.layout<<tp = 2>, [shard(1)]>>
!Whole = tensor<4096x32000xf32, #replicate>
!Top = tensor<4096xf32, #replicate>
#matmul = {indexing_maps = [affine_map<(t, v, d) -> (t, d)>, affine_map<(t, v, d) -> (d, v)>, affine_map<(t, v, d) -> (t, v)>],
           iterator_types = ["parallel", "parallel", "reduction"]}
func.func @forward(%h: !H, %w: !W, %lowest: !Top) -> !Top {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : !Sharded
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !Sharded) -> !Sharded
  %logits = linalg.generic #matmul ins(%h, %w : !H, !W) outs(%zeros : !Sharded) {
  ^bb0(%a: f32, %b: f32, %sum: f32):
    %term = arith.mulf %a, %b : f32
    %new = arith.addf %sum, %term : f32
    linalg.yield %new : f32
  } -> !Sharded
  %gathered = dtensor.redistribute %logits : !Sharded to #replicate
  %top = linalg.reduce { arith.maximumf } ins(%gathered : !Whole) outs(%lowest : !Top) dimensions = [1]
  return %top : !Top
}

// CHECK:      %[[LOGITS:.*]] = linalg.generic {{.*}} {chunks = 16 : i64}
// CHECK-NOT:  dtensor.redistribute %[[LOGITS]]
// CHECK:      %[[TOP:.*]] = linalg.reduce {{.*}} ins(%[[LOGITS]] :
// CHECK:      dtensor.redistribute %[[TOP]] : tensor<4096xf32, #partial> to #replicate
