// RUN: dtensor-opt %s --dtensor-spmd=gpu --dtensor-to-buffers=gpu --dtensor-outline-gpu | FileCheck %s

!T = tensor<8192xf32, #dtensor.layout<<tp = 2>, [shard(0)]>>
func.func @main(%x: !T) -> !T {
  %y = math.exp %x : !T
  return %y : !T
}

// CHECK:      func.func @dtensor_main
// CHECK:        %[[X:.*]] = program.buffer 0
// CHECK:        %[[Y:.*]] = program.buffer 1
// CHECK:        scf.if
// CHECK-NEXT:     gpu.launch_func @dtensor_device_code::@exp_f32x4_1 {{.*}} args(%[[X]] : !llvm.ptr, %[[Y]] : !llvm.ptr)
// CHECK-NEXT:   } else {
// CHECK-NEXT:     gpu.launch_func @dtensor_device_code::@exp_f32_0
// CHECK:      gpu.func @exp_f32x4_1
// CHECK:        math.exp %{{.*}} : vector<4xf32>
