// RUN: dtensor-opt %s --dtensor-spmd=gpu --dtensor-to-buffers=gpu --dtensor-outline-gpu \
// RUN:   | FileCheck %s

// The weights are on their way before the kernel waits, and the activations only after that.
// ptxas would move an `ld.global.nc` past the wait.
// CHECK:         gpu.func @matmul_bf16x8
// CHECK-COUNT-8: llvm.inline_asm {{.*}}ld.global.L1::no_allocate
// CHECK-NOT:     llvm.load
// CHECK:         nvvm.griddepcontrol wait
// CHECK:         llvm.load {{.*}} -> vector<8xi16>
// CHECK:         nvvm.mma.sync
func.func @main(%x: tensor<2x128xbf16>, %w: tensor<32x128xbf16>) -> tensor<2x32xf32>
    attributes {dtensor.mesh = #dtensor.mesh<tp = 1>} {
  %zero = arith.constant dense<0.0> : tensor<2x32xf32>
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %w : tensor<2x128xbf16>, tensor<32x128xbf16>) outs(%zero : tensor<2x32xf32>) -> tensor<2x32xf32>
  return %y : tensor<2x32xf32>
}
