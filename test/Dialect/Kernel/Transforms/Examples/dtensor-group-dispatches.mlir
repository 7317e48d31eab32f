// RUN: dtensor-opt %s --dtensor-decompose --dtensor-form-dispatches --dtensor-choose-strategies \
// RUN:   --dtensor-group-dispatches | FileCheck %s

!X = tensor<8x8xf32>
func.func @gate_and_up(%x: !X, %w1: !X, %w2: !X) -> (!X, !X) {
  %zeros = arith.constant dense<0.0> : !X
  %gate = linalg.matmul ins(%x, %w1 : !X, !X) outs(%zeros : !X) -> !X
  %up = linalg.matmul ins(%x, %w2 : !X, !X) outs(%zeros : !X) -> !X
  return %gate, %up : !X, !X
}

// CHECK:         kernel.dispatch as <side_by_side> ins(%arg0, %arg1, %arg2 :
// CHECK-COUNT-2:   kernel.dispatch as <library>
