// RUN: dtensor-opt %s --dtensor-to-buffers=gpu --dtensor-outline-gpu --split-input-file | FileCheck %s

// The kernel after the wait receives before it runs its body. The host keeps NCCL's call.
// CHECK-LABEL: func.func @dtensor_main
// CHECK:         program.peers [0]
// CHECK:         %[[F:.*]] = collective.all_reduce
// CHECK-NEXT:    collective.skip %[[F]] if
// CHECK-NOT:     gpu.launch_func
// CHECK:         collective.wait %[[F]]
// CHECK-NOT:     @all_reduce
// CHECK:         gpu.launch_func {{.*}}@neg_f32_after_all_reduce
// CHECK:       gpu.func @neg_f32_after_all_reduce
// CHECK:         nvvm.griddepcontrol wait
// CHECK:         llvm.atomicrmw add
// CHECK:         llvm.store volatile {{.*}} : vector<2xi64>
// CHECK:         llvm.load volatile {{.*}} -> vector<2xi64>
// CHECK:         arith.negf
#mesh = #dtensor.mesh<tp = 2>
#whole = #dtensor.layout<#mesh, [replicate]>
!row = tensor<1000xf32>
func.func @main(%x: !row {dtensor.global = tensor<1000xf32, #whole>})
    -> (!row {dtensor.global = tensor<1000xf32, #whole>})
    attributes {dtensor.per_rank, dtensor.mesh = #mesh, collective.scheduled} {
  %f = collective.all_reduce <sum> %x over ["tp"] : !row -> !row
  %s = collective.wait %f : !row
  %n = arith.negf %s : !row
  return %n : !row
}

// -----

// A skinny matmul sends its own tiles. With no kernel after the wait, receiving takes a launch.
// CHECK-LABEL: func.func @dtensor_main
// CHECK:         gpu.launch_func {{.*}}@matmul_bf16x8
// CHECK:         collective.wait
// CHECK:         gpu.launch_func {{.*}}@all_reduce
// CHECK:       gpu.func @matmul_bf16x8
// CHECK:         nvvm.mma.sync
// CHECK:         llvm.store volatile {{.*}} : vector<2xi64>
// CHECK-NOT:     llvm.load volatile
// CHECK:       gpu.func @all_reduce
// The one store that is left rewrites a stale line.
// CHECK:         llvm.store volatile {{.*}} : vector<2xi64>
// CHECK-NOT:     llvm.store volatile {{.*}} : vector<2xi64>
#mesh = #dtensor.mesh<tp = 2>
#whole = #dtensor.layout<#mesh, [replicate]>
!y = tensor<2x32xf32>
func.func @main(%x: tensor<2x128xbf16> {dtensor.global = tensor<2x128xbf16, #whole>},
                %w: tensor<32x128xbf16> {dtensor.global = tensor<32x128xbf16, #whole>})
    -> (!y {dtensor.global = tensor<2x32xf32, #whole>})
    attributes {dtensor.per_rank, dtensor.mesh = #mesh, collective.scheduled} {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : !y
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !y) -> !y
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %w : tensor<2x128xbf16>, tensor<32x128xbf16>) outs(%zeros : !y) -> !y
  %f = collective.all_reduce <sum> %y over ["tp"] : !y -> !y
  %s = collective.wait %f : !y
  return %s : !y
}

// -----

// The exchange does not move past the start of another collective, so it gets a launch.
// CHECK-LABEL: func.func @dtensor_main
// CHECK:         collective.wait
// CHECK:         gpu.launch_func {{.*}}@all_reduce
// CHECK:         collective.permute
// CHECK-NOT:     after_all_reduce
#mesh = #dtensor.mesh<tp = 2>
#whole = #dtensor.layout<#mesh, [replicate]>
!row = tensor<1000xf32>
func.func @main(%x: !row {dtensor.global = tensor<1000xf32, #whole>})
    -> (!row {dtensor.global = tensor<1000xf32, #whole>})
    attributes {dtensor.per_rank, dtensor.mesh = #mesh, collective.scheduled} {
  %f = collective.all_reduce <sum> %x over ["tp"] : !row -> !row
  %s = collective.wait %f : !row
  %g = collective.permute [1, 0] %x over ["tp"] : !row -> !row
  %t = collective.wait %g : !row
  %n = arith.addf %s, %t : !row
  return %n : !row
}
