// RUN: dtensor-opt %s --dtensor-to-buffers --dtensor-outline-gpu | FileCheck %s --implicit-check-not=gpu.launch_func

#mesh = #dtensor.mesh<tp = 1>
#whole = #dtensor.layout<#mesh, [replicate]>

// y = x w' is one call, which also does the work of the fill.
// CHECK:      %[[X:.*]] = program.buffer 0
// CHECK:      %[[W:.*]] = program.buffer 1
// CHECK:      %[[Y:.*]] = program.buffer 2
// CHECK:      program.matmul sizes [1, 16, 48, 32] a %[[X]] [0, 32, 1] b %[[W]] [0, 1, 32] c %[[Y]] [0, 48, 1] : bf16 -> f32
// CHECK-NEXT: return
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
