// RUN: dtensor-opt %s --dtensor-sink-concats --dtensor-decompose --dtensor-fuse --dtensor-form-dispatches \
// RUN:   --dtensor-bufferize | dtensor-opt | FileCheck %s

!whole = tensor<4x16xf32>
!half = tensor<4x8xf32>

// CHECK-LABEL: func.func @rope_of_a_transpose_is_one_kernel
// CHECK:       memref.alloc
// CHECK-NOT:   memref.alloc
// CHECK:       linalg.generic {{.*}} outs(%{{[a-z_0-9]+}}, %{{[a-z_0-9]+}} :
// CHECK-NOT:   linalg.generic
// CHECK:       return
func.func @rope_of_a_transpose_is_one_kernel(%stored: tensor<16x4xf32>, %cos: !whole, %sin: !whole) -> !whole {
  %e = tensor.empty() : !whole
  %h = tensor.empty() : !half
  %x = linalg.transpose ins(%stored : tensor<16x4xf32>) outs(%e : !whole) permutation = [1, 0]
  %low = tensor.extract_slice %x[0, 0] [4, 8] [1, 1] : !whole to !half
  %high = tensor.extract_slice %x[0, 8] [4, 8] [1, 1] : !whole to !half
  %a = linalg.mul ins(%x, %cos : !whole, !whole) outs(%e : !whole) -> !whole
  %minus = linalg.negf ins(%high : !half) outs(%h : !half) -> !half
  %turned = tensor.concat dim(1) %minus, %low : (!half, !half) -> !whole
  %b = linalg.mul ins(%turned, %sin : !whole, !whole) outs(%e : !whole) -> !whole
  %y = linalg.add ins(%a, %b : !whole, !whole) outs(%e : !whole) -> !whole
  return %y : !whole
}

// CHECK-LABEL: func.func @overlapping_slices_repeat_no_arithmetic
// CHECK:       math.exp
// CHECK-NOT:   math.exp
// CHECK:       return
func.func @overlapping_slices_repeat_no_arithmetic(%x: !whole) -> !half {
  %e = tensor.empty() : !whole
  %h = tensor.empty() : !half
  %powers = linalg.exp ins(%x : !whole) outs(%e : !whole) -> !whole
  %a = tensor.extract_slice %powers[0, 0] [4, 8] [1, 1] : !whole to !half
  %b = tensor.extract_slice %powers[0, 7] [4, 8] [1, 1] : !whole to !half
  %y = linalg.add ins(%a, %b : !half, !half) outs(%h : !half) -> !half
  return %y : !half
}

// CHECK-LABEL: func.func @short_slices_are_joined_first
// CHECK:       math.exp
// CHECK-NOT:   math.exp
// CHECK:       return
func.func @short_slices_are_joined_first(%a: tensor<9x1xf32>, %b: tensor<9x1xf32>) -> tensor<9x2xf32> {
  %e = tensor.empty() : tensor<9x2xf32>
  %x = tensor.concat dim(1) %a, %b : (tensor<9x1xf32>, tensor<9x1xf32>) -> tensor<9x2xf32>
  %y = linalg.exp ins(%x : tensor<9x2xf32>) outs(%e : tensor<9x2xf32>) -> tensor<9x2xf32>
  return %y : tensor<9x2xf32>
}

// CHECK-LABEL: func.func @unequal_slices_have_their_own_kernels
// CHECK-COUNT-2: linalg.generic
// CHECK-NOT:   linalg.generic
// CHECK:       return
func.func @unequal_slices_have_their_own_kernels(%a: !half, %b: !whole) -> tensor<4x24xf32> {
  %e = tensor.empty() : tensor<4x24xf32>
  %x = tensor.concat dim(1) %a, %b : (!half, !whole) -> tensor<4x24xf32>
  %y = linalg.exp ins(%x : tensor<4x24xf32>) outs(%e : tensor<4x24xf32>) -> tensor<4x24xf32>
  return %y : tensor<4x24xf32>
}
