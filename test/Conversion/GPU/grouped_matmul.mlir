// RUN: split-file %s %t
// DEFINE: %{outline} = --dtensor-spmd=gpu --dtensor-to-buffers=gpu --dtensor-outline-gpu
// RUN: dtensor-opt %t/few.mlir %{outline} | FileCheck %t/few.mlir
// RUN: dtensor-opt %t/many.mlir %{outline} | FileCheck %t/many.mlir

//--- few.mlir
// CHECK-NOT: compute.grouped_matmul
// CHECK:     gpu.launch_func {{.*}}@grouped_matmul_bf16
// CHECK-NOT: compute.grouped_matmul
// CHECK:     nvvm.mma.sync
!Y = tensor<40x32xf32>
func.func @forward(%x: tensor<40x64xbf16>, %w: tensor<3x64x32xbf16>, %b: tensor<3x2xi64>) -> !Y {
  %init = tensor.empty() : !Y
  %y = compute.grouped_matmul ins(%x, %w, %b : tensor<40x64xbf16>, tensor<3x64x32xbf16>, tensor<3x2xi64>)
      outs(%init : !Y) -> !Y
  return %y : !Y
}

//--- many.mlir
// CHECK-NOT: gpu.launch_func
// CHECK:     compute.grouped_matmul
// CHECK-NOT: gpu.launch_func
!Y = tensor<41x32xf32>
func.func @forward(%x: tensor<41x64xbf16>, %w: tensor<3x64x32xbf16>, %b: tensor<3x2xi64>) -> !Y {
  %init = tensor.empty() : !Y
  %y = compute.grouped_matmul ins(%x, %w, %b : tensor<41x64xbf16>, tensor<3x64x32xbf16>, tensor<3x2xi64>)
      outs(%init : !Y) -> !Y
  return %y : !Y
}
