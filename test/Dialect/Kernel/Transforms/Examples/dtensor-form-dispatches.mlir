// RUN: dtensor-opt %s --dtensor-decompose --dtensor-fuse --dtensor-form-dispatches | FileCheck %s

!X = tensor<4x32xf32>
func.func @divide_by_row_sums(%x: !X) -> !X {
  %zeros = arith.constant dense<0.0> : tensor<4xf32>
  %sums = linalg.reduce { arith.addf } ins(%x : !X) outs(%zeros : tensor<4xf32>) dimensions = [1]
  %wide = linalg.broadcast ins(%sums : tensor<4xf32>) outs(%x : !X) dimensions = [1]
  %y = arith.divf %x, %wide : !X
  return %y : !X
}

// The sum and the division are two sweeps over each row, and the sums take no memory.
// CHECK:      kernel.dispatch rank 1 ins(%arg0 : tensor<4x32xf32>) outs(%{{.*}} : tensor<4x32xf32>)
// CHECK:        tensor.empty() {kernel.private} : tensor<4xf32>
// CHECK:        arith.addf
// CHECK:        arith.divf
// CHECK:        kernel.yield
