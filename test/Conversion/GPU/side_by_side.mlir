// RUN: dtensor-opt %s --dtensor-spmd=gpu --dtensor-to-buffers=gpu --dtensor-outline-gpu | FileCheck %s

// Two independent kernels are one launch. Each has its own blocks, in which it
// waits for earlier kernels before it loads anything.
// CHECK-LABEL: func.func @dtensor_main
// CHECK:         gpu.launch_func @dtensor_device_code::@[[KERNEL:.*_and_[a-z0-9_]*]] blocks in (%c5_i64,
// CHECK-NOT:     gpu.launch_func
// CHECK:       gpu.func @[[KERNEL]]
// CHECK:         scf.if
// CHECK-NOT:       llvm.load
// CHECK:           nvvm.griddepcontrol wait
// CHECK:           math.exp
// CHECK:         scf.if
// CHECK-NOT:       llvm.load
// CHECK:           nvvm.griddepcontrol wait
// CHECK:           math.sin
func.func @main(%x: tensor<500xf32>, %y: tensor<700xf32>) -> (tensor<500xf32>, tensor<700xf32>) {
  %a = math.exp %x : tensor<500xf32>
  %b = math.sin %y : tensor<700xf32>
  return %a, %b : tensor<500xf32>, tensor<700xf32>
}
