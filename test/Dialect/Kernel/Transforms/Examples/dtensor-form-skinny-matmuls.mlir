// RUN: dtensor-opt %s --dtensor-decompose --dtensor-form-skinny-matmuls | FileCheck %s

// CHECK:      %[[Y:.*]] = kernel.dispatch as <skinny_matmul>
// CHECK-SAME:     outs(%{{.*}} : tensor<2x32xf32>)
// CHECK:          math.absf
// CHECK-COUNT-2:  constant_weights
// CHECK:          arith.maximumf
// CHECK:          kernel.yield
// CHECK:      return %[[Y]]
func.func @f(%x: tensor<2x64xbf16>, %a: tensor<64x32xbf16>, %b: tensor<64x32xbf16>) -> tensor<2x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<2x32xf32>
  %0 = math.absf %x : tensor<2x64xbf16>
  %1 = linalg.matmul ins(%0, %a : tensor<2x64xbf16>, tensor<64x32xbf16>) outs(%zero : tensor<2x32xf32>) -> tensor<2x32xf32>
  %2 = linalg.matmul ins(%0, %b : tensor<2x64xbf16>, tensor<64x32xbf16>) outs(%zero : tensor<2x32xf32>) -> tensor<2x32xf32>
  %3 = arith.maximumf %1, %2 : tensor<2x32xf32>
  return %3 : tensor<2x32xf32>
}
