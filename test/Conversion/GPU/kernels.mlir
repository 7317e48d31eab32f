// RUN: dtensor-opt %s --split-input-file --dtensor-to-buffers="gpu disable=side-by-side" \
// RUN:   --dtensor-outline-gpu=chip=sm_80 | FileCheck %s

#mesh = #dtensor.mesh<tp = 1>
#whole = #dtensor.layout<#mesh, [replicate]>
!bf16s = tensor<4096xbf16>

// The host picks the vector kernel if both addresses are multiples of 16.
// CHECK-LABEL: func.func @dtensor_main
// CHECK-COUNT-2: arith.andi %{{.*}}, %c15_i64
// CHECK:       %[[FAST:.*]] = arith.cmpi eq
// CHECK:       scf.if %[[FAST]] {
// CHECK-NEXT:    gpu.launch_func @dtensor_device_code::@exp_bf16x8_1
// CHECK-NEXT:  } else {
// CHECK-NEXT:    gpu.launch_func @dtensor_device_code::@exp_bf16_0
// CHECK:       gpu.func @exp_bf16_0
// CHECK:       llvm.load %{{.*}} {alignment = 2 : i64} : !llvm.ptr -> i16
// CHECK:       gpu.func @exp_bf16x8_1
// CHECK:       llvm.load %{{.*}} {alignment = 16 : i64} : !llvm.ptr -> vector<8xi16>
// CHECK:       llvm.store %{{.*}} {alignment = 16 : i64} : vector<8xi16>
func.func @main(%x: !bf16s {dtensor.global = tensor<4096xbf16, #whole>})
    -> (!bf16s {dtensor.global = tensor<4096xbf16, #whole>})
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %y = math.exp %x : !bf16s
  return %y : !bf16s
}

// -----

#mesh = #dtensor.mesh<tp = 1>
#whole = #dtensor.layout<#mesh, [replicate]>

// Only a count that is known to fit is divided in 32 bits. The large kernel has
// more work than a grid of 65536 blocks takes at once, so it loops.
// CHECK-LABEL: func.func @dtensor_main
// CHECK:       gpu.func @copy_i8_0
// CHECK-NOT:   scf.for
// CHECK:       arith.remui %{{.*}} : i32
// CHECK:       gpu.func @copy_i8_1
// CHECK-NOT:   arith.trunci
// CHECK:       scf.for {{.*}} : i64
// CHECK:       arith.remui %{{.*}} : i64
func.func @main(%x: tensor<3xi8> {dtensor.global = tensor<3xi8, #whole>})
    -> (tensor<99x3xi8> {dtensor.global = tensor<99x3xi8, #whole>},
        tensor<4294967296x3xi8> {dtensor.global = tensor<4294967296x3xi8, #whole>})
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %few = tensor.empty() : tensor<99x3xi8>
  %small = linalg.broadcast ins(%x : tensor<3xi8>) outs(%few : tensor<99x3xi8>) dimensions = [0]
  %many = tensor.empty() : tensor<4294967296x3xi8>
  %large = linalg.broadcast ins(%x : tensor<3xi8>) outs(%many : tensor<4294967296x3xi8>) dimensions = [0]
  return %small, %large : tensor<99x3xi8>, tensor<4294967296x3xi8>
}

// -----

#mesh = #dtensor.mesh<tp = 1>
#whole = #dtensor.layout<#mesh, [replicate]>

// CHECK-LABEL: func.func @dtensor_main
// CHECK-NOT:   gpu.launch_func
// CHECK:       return
func.func @main(%x: tensor<0x99xf32> {dtensor.global = tensor<0x99xf32, #whole>})
    -> (tensor<0x99xf32> {dtensor.global = tensor<0x99xf32, #whole>})
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %e = math.exp %x : tensor<0x99xf32>
  %y = compute.scan <sum> dim 1 ins(%e : tensor<0x99xf32>) outs(%x : tensor<0x99xf32>) -> tensor<0x99xf32>
  return %y : tensor<0x99xf32>
}
