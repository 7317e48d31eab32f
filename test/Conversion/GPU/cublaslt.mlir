// RUN: dtensor-opt %s --dtensor-to-buffers --dtensor-emit-gpu | FileCheck %s

#mesh = #dtensor.mesh<tp = 1>
#whole = #dtensor.layout<#mesh, [replicate]>

// y = x w' is, in column-major terms, y' = w x': w is 32x48 and transposed, x is
// 32x16, and y is 48x16. CUDA_R_16BF is 14, and CUDA_R_32F is 0.
// CHECK-LABEL: llvm.func @dtensor_main
// CHECK-NOT:   cudaLaunchKernel
// CHECK:       llvm.call @cublasLtMatmulDescInit_internal(%[[DESC:[0-9]+]],
// CHECK:       llvm.call @cublasLtMatmulDescSetAttribute(%[[DESC]], %c3_i32
// CHECK-NOT:   cublasLtMatmulDescSetAttribute
// CHECK:       llvm.call @cublasLtMatrixLayoutInit_internal(%[[W:[0-9]+]], %{{.*}}, %c14_i32{{.*}}, %c32_i64{{.*}}, %c48_i64{{.*}}, %c32_i64
// CHECK:       llvm.call @cublasLtMatrixLayoutInit_internal(%[[X:[0-9]+]], %{{.*}}, %c14_i32{{.*}}, %c32_i64{{.*}}, %c16_i64{{.*}}, %c32_i64
// CHECK:       llvm.call @cublasLtMatrixLayoutInit_internal(%[[Y:[0-9]+]], %{{.*}}, %c0_i32{{.*}}, %c48_i64{{.*}}, %c16_i64{{.*}}, %c48_i64
// CHECK:       llvm.call @cublasLtMatmul(%{{[0-9]+}}, %[[DESC]], %{{.*}}, %[[W]], %{{.*}}, %[[X]], %{{.*}}, %[[Y]], %{{.*}}, %[[Y]],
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
