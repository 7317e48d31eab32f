// RUN: dtensor-opt %s --collective-chunk | FileCheck %s

#slow_link = #dtensor.cost_model<latency = [0.0], bandwidth = [1.0e3], flops = 1.0e4, overlap = true>
!Y = tensor<12x8xf32>
func.func @main(%x: tensor<6x4xf32>, %w: tensor<4x8xf32>) -> !Y
    attributes {dtensor.mesh = #dtensor.mesh<tp = 2>, dtensor.cost_model = #slow_link, collective.uniform} {
  %f = collective.all_gather %x over ["tp"] : tensor<6x4xf32> -> tensor<2x6x4xf32>
  %stack = collective.wait %f : tensor<2x6x4xf32>
  %rows = tensor.collapse_shape %stack [[0, 1], [2]] : tensor<2x6x4xf32> into tensor<12x4xf32>
  %c0 = arith.constant 0.0 : f32
  %empty = tensor.empty() : !Y
  %zeros = linalg.fill ins(%c0 : f32) outs(%empty : !Y) -> !Y
  %y = linalg.matmul ins(%rows, %w : tensor<12x4xf32>, tensor<4x8xf32>) outs(%zeros : !Y) -> !Y
  return %y : !Y
}

// CHECK:      %[[F0:.*]] = collective.all_gather {{.*}} (chunk 1 of 2)" : tensor<3x4xf32>
// CHECK-NEXT: collective.wait %[[F0]]
// CHECK:      %[[F1:.*]] = collective.all_gather {{.*}} (chunk 2 of 2)" : tensor<3x4xf32>
// CHECK:      linalg.matmul {{.*}} -> tensor<6x8xf32>
// CHECK:      tensor.insert_slice {{.*}}[0, 0, 0] [2, 3, 8]
// CHECK-NEXT: collective.wait %[[F1]]
// CHECK:      linalg.matmul {{.*}} -> tensor<6x8xf32>
// CHECK:      tensor.insert_slice {{.*}}[0, 3, 0] [2, 3, 8]
