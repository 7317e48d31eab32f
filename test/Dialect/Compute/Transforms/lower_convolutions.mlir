// RUN: dtensor-opt %s --dtensor-lower-convolutions=cudnn | FileCheck %s

!X = tensor<2x1x4x6xbf16>
!W = tensor<1x4x4x3xbf16>
!S = tensor<2x1x4x6xf32>

// CHECK-LABEL: @cudnn_rounds_sums_that_are_rounded_after_a_reshape
// CHECK: compute.convolution {{.*}} -> tensor<2x6x1x4xbf16>
func.func @cudnn_rounds_sums_that_are_rounded_after_a_reshape(%x: !X, %w: !W, %init: !S, %out: tensor<2x4x6xbf16>)
    -> tensor<2x4x6xbf16> {
  %s = compute.convolution strides [1] padding [1] dilations [1] ins(%x, %w : !X, !W) outs(%init : !S) -> !S
  %flat = tensor.collapse_shape %s [[0], [1, 2], [3]] : !S into tensor<2x4x6xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(n, c, i) -> (n, c, i)>, affine_map<(n, c, i) -> (n, c, i)>],
      iterator_types = ["parallel", "parallel", "parallel"]}
      ins(%flat : tensor<2x4x6xf32>) outs(%out : tensor<2x4x6xbf16>) {
  ^bb0(%sum: f32, %old: bf16):
    %rounded = arith.truncf %sum : f32 to bf16
    linalg.yield %rounded : bf16
  } -> tensor<2x4x6xbf16>
  return %y : tensor<2x4x6xbf16>
}

// CHECK-LABEL: @unrounded_sums_come_from_a_matmul
// CHECK-NOT: compute.convolution
// CHECK: linalg.contract {{.*}} -> tensor<2x1x4x6xf32>
func.func @unrounded_sums_come_from_a_matmul(%x: !X, %w: !W, %init: !S) -> !S {
  %s = compute.convolution strides [1] padding [1] dilations [1] ins(%x, %w : !X, !W) outs(%init : !S) -> !S
  return %s : !S
}

// CHECK-LABEL: @patches_are_a_matmul
// CHECK-NOT: compute.convolution
// CHECK: linalg.contract
func.func @patches_are_a_matmul(%x: !X, %w: !W, %init: tensor<2x1x4x2xbf16>) -> tensor<2x1x4x2xbf16> {
  %y = compute.convolution strides [3] padding [0] dilations [1] ins(%x, %w : !X, !W)
      outs(%init : tensor<2x1x4x2xbf16>) -> tensor<2x1x4x2xbf16>
  return %y : tensor<2x1x4x2xbf16>
}

// The weight's groups stay first, and its input channels go last.
// CHECK-LABEL: @the_weights_gradient_has_its_channels_last
// CHECK: %[[D:.*]] = compute.convolution for_weight {{.*}} -> tensor<1x4x3x4xbf16>
// CHECK: linalg.transpose ins(%[[D]] {{.*}} permutation = [0, 1, 3, 2]
func.func @the_weights_gradient_has_its_channels_last(%x: !X, %init: !W) -> !W {
  %d = compute.convolution for_weight strides [1] padding [1] dilations [1] ins(%x, %x : !X, !X) outs(%init : !W) -> !W
  return %d : !W
}
