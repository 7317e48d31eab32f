// RUN: dtensor-opt %s --dtensor-chunk-losses | FileCheck %s

#lhs = affine_map<(t, v, d) -> (t, d)>
#rhs = affine_map<(t, v, d) -> (v, d)>
#out = affine_map<(t, v, d) -> (t, v)>
!Logits = tensor<24x100xf32>
func.func @forward(%h: tensor<24x4xf32>, %w: tensor<100x4xf32>, %lowest: tensor<24xf32>) -> tensor<24xf32>
    attributes {dtensor.mesh = #dtensor.mesh<tp = 2>, dtensor.per_rank} {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : !Logits
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !Logits) -> !Logits
  %logits = linalg.generic {indexing_maps = [#lhs, #rhs, #out], iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%h, %w : tensor<24x4xf32>, tensor<100x4xf32>) outs(%zeros : !Logits) attrs = {chunks = 2} {
  ^bb0(%a: f32, %b: f32, %sum: f32):
    %term = arith.mulf %a, %b : f32
    %new = arith.addf %sum, %term : f32
    linalg.yield %new : f32
  } -> !Logits
  %top = linalg.reduce { arith.maximumf } ins(%logits : !Logits) outs(%lowest : tensor<24xf32>) dimensions = [1]
  return %top : tensor<24xf32>
}

// CHECK-NOT: tensor<24x100xf32>
// CHECK:     tensor.extract_slice %arg0[0, 0] [16, 4]
// CHECK:     } -> tensor<16x100xf32>
// CHECK:     tensor.extract_slice %arg0[16, 0] [8, 4]
// CHECK:     } -> tensor<8x100xf32>
// CHECK:     tensor.insert_slice {{.*}}[16] [8] [1] : tensor<8xf32> into tensor<24xf32>
