// RUN: dtensor-opt %s --dtensor-to-buffers --dtensor-emit-gpu | FileCheck %s

#mesh = #dtensor.mesh<tp = 1>
#whole = #dtensor.layout<#mesh, [replicate]>

// y = x w' is one call, which also does the work of the fill. Its DTensorGemm
// begins with DTENSOR_BF16, no accumulation, one batch, and m, n and k.
// CHECK-LABEL: llvm.func @dtensor_main
// CHECK-NOT:   llvm.call
// CHECK:       llvm.store %c6_i64
// CHECK:       llvm.store %c0_i64
// CHECK:       llvm.store %c1_i64
// CHECK:       llvm.store %c16_i64
// CHECK:       llvm.store %c48_i64
// CHECK:       llvm.store %c32_i64
// CHECK:       llvm.call @dtensorMatmul(
// CHECK-NOT:   llvm.call
func.func @main(%x: tensor<16x32xbf16> {dtensor.global = tensor<16x32xbf16, #whole>},
                %w: tensor<48x32xbf16> {dtensor.global = tensor<48x32xbf16, #whole>})
    -> (tensor<16x48xf32> {dtensor.global = tensor<16x48xf32, #whole>})
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %zero = arith.constant dense<0.0> : tensor<16x48xf32>
  %y = linalg.matmul indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                                      affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %w : tensor<16x32xbf16>, tensor<48x32xbf16>) outs(%zero : tensor<16x48xf32>) -> tensor<16x48xf32>
  return %y : tensor<16x48xf32>
}
