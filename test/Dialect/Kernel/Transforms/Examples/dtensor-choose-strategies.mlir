// RUN: dtensor-opt %s --dtensor-decompose --dtensor-form-dispatches=gpu --dtensor-choose-strategies=gpu \
// RUN:   | FileCheck %s

!X = tensor<64x64xf32>
func.func @main(%x: !X, %w: !X) -> !X {
  %zeros = arith.constant dense<0.0> : !X
  %h = linalg.matmul ins(%x, %w : !X, !X) outs(%zeros : !X) -> !X
  %y = math.exp %h : !X
  return %y : !X
}

// CHECK: kernel.dispatch as <library> ins(%arg0, %arg1 :
// CHECK: kernel.dispatch as <elementwise, threads = 256, lanes = 4>
