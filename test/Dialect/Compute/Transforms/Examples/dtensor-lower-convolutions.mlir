// RUN: dtensor-opt %s --dtensor-lower-convolutions | FileCheck %s
// RUN: dtensor-opt %s --dtensor-lower-convolutions=cudnn | FileCheck %s --check-prefix=CUDNN

!Y = tensor<2x1x8x5xf32>
func.func @main(%x: tensor<2x1x4x9xf32>, %w: tensor<1x8x4x3xf32>, %init: !Y) -> !Y {
  %y = compute.convolution strides [2] padding [1] dilations [1]
      ins(%x, %w : tensor<2x1x4x9xf32>, tensor<1x8x4x3xf32>) outs(%init : !Y) -> !Y
  return %y : !Y
}

// The image is padded, and its five windows of three elements are copied.
// CHECK:      tensor.insert_slice {{.*}} into tensor<2x1x4x11xf32>
// CHECK:      linalg.generic {{.*}} outs(%{{.*}} : tensor<2x1x4x3x5xf32>)
// CHECK:      linalg.contract

// For cuDNN, the channels move to the end, and back in the result.
// CUDNN:      compute.convolution {{.*}} tensor<2x9x1x4xf32>, tensor<1x8x3x4xf32>) {{.*}} -> tensor<2x5x1x8xf32>
// CUDNN:      linalg.transpose
