// RUN: not dtensor-opt %s --dtensor-verify-supported 2>&1 | FileCheck %s

func.func @main(%x: tensor<8xf32>, %at: tensor<2x1xindex>) -> tensor<2xf32> {
  %y = tensor.gather %x[%at] gather_dims([0]) : (tensor<8xf32>, tensor<2x1xindex>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}

// CHECK: :4:8: error: cannot compile 'tensor.gather': convert it to the ops of linalg, tensor, arith, math and scf
