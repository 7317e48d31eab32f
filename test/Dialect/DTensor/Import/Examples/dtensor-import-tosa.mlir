// RUN: dtensor-opt %s --dtensor-import-tosa | FileCheck %s

func.func @main(%x: tensor<4x8xf32>) -> tensor<4x1xf32> {
  %y = tosa.reduce_sum %x {axis = 1 : i32} : (tensor<4x8xf32>) -> tensor<4x1xf32>
  return %y : tensor<4x1xf32>
}

// CHECK: %[[SUMS:.*]] = linalg.reduce {{.*}}ins(%arg0 : tensor<4x8xf32>)
// CHECK: tensor.expand_shape %[[SUMS]]
