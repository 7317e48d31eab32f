// RUN: dtensor-opt %s --dtensor-import-constants | FileCheck %s

func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %w = arith.constant dense_resource<fc.bias> : tensor<2xf32>
  %y = arith.addf %x, %w : tensor<2xf32>
  return %y : tensor<2xf32>
}
{-# dialect_resources: { builtin: { fc.bias: "0x040000000000803F00000040" } } #-}

// CHECK:      %arg1: tensor<2xf32> {dtensor.constant = dense_resource<fc.bias> : tensor<2xf32>, dtensor.parameter = ["fc.bias"]}
// CHECK-NEXT: arith.addf %arg0, %arg1
