// RUN: dtensor-opt %s --dtensor-decompose --dtensor-form-scatters | FileCheck %s

// CHECK:      %[[NEW:.*]] = kernel.dispatch as <scatter>
// CHECK-SAME:     outs(%arg2 : tensor<100x64xf32>)
// CHECK:          math.absf
// CHECK:          compute.scatter
// CHECK:          kernel.yield
// CHECK:      return %[[NEW]]
!Cache = tensor<100x64xf32>
func.func @f(%x: tensor<2x64xf32>, %at: tensor<2x1xi64>, %cache: !Cache) -> !Cache {
  %0 = math.absf %x : tensor<2x64xf32>
  %1 = compute.scatter dim 0 ins(%at, %0 : tensor<2x1xi64>, tensor<2x64xf32>) outs(%cache : !Cache) -> !Cache
  return %1 : !Cache
}
