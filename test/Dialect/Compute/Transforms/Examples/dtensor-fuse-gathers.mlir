// RUN: dtensor-opt %s --dtensor-decompose --dtensor-fuse-gathers | FileCheck %s

func.func @main(%x: tensor<9xf32>, %ids: tensor<4xindex>, %e: tensor<4xf32>) -> tensor<4xf32> {
  %table = math.exp %x : tensor<9xf32>
  %y = linalg.map ins(%ids : tensor<4xindex>) outs(%e : tensor<4xf32>) (%id: index, %old: f32) {
    %element = tensor.extract %table[%id] : tensor<9xf32>
    linalg.yield %element : f32
  }
  return %y : tensor<4xf32>
}

// CHECK:      linalg.generic
// CHECK:        %[[X:.*]] = tensor.extract %arg0
// CHECK-NEXT:   math.exp %[[X]]
// CHECK-NOT:  linalg.generic
