// RUN: dtensor-opt %s --dtensor-fold-reshapes | FileCheck %s

// CHECK: %[[HEADS:.*]] = linalg.generic {{.*}} outs(%{{.*}} : tensor<4x2x8xf32>)
// CHECK: linalg.generic {{.*}} ins(%[[HEADS]] : tensor<4x2x8xf32>)
func.func @f(%x: tensor<4x16xf32>) -> tensor<4x2x8xf32> {
  %0 = tensor.empty() : tensor<4x16xf32>
  %1 = linalg.exp ins(%x : tensor<4x16xf32>) outs(%0 : tensor<4x16xf32>) -> tensor<4x16xf32>
  %2 = tensor.expand_shape %1 [[0], [1, 2]] output_shape [4, 2, 8] : tensor<4x16xf32> into tensor<4x2x8xf32>
  %3 = tensor.empty() : tensor<4x2x8xf32>
  %4 = linalg.negf ins(%2 : tensor<4x2x8xf32>) outs(%3 : tensor<4x2x8xf32>) -> tensor<4x2x8xf32>
  return %4 : tensor<4x2x8xf32>
}
