// RUN: dtensor-opt %s --dtensor-to-buffers --dtensor-emit-gpu=chip=sm_80 --dtensor-lower-to-llvm \
// RUN:   | FileCheck %s

#mesh = #dtensor.mesh<tp = 1>
#whole = #dtensor.layout<#mesh, [replicate]>
!matrix = tensor<512x512xf32>
!row = tensor<512xf32>

// CHECK-LABEL: gpu.module @dtensor_device_code [#nvvm.target<{{.*}}chip = "sm_80"
func.func @main(%x: !matrix {dtensor.global = tensor<512x512xf32, #whole>},
                %i: tensor<512xi64> {dtensor.global = tensor<512xi64, #whole>})
    -> (!row {dtensor.global = tensor<512xf32, #whole>})
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %zero = arith.constant dense<0.0> : !row
  // Along rows, neighbouring elements belong to one sum, so a block shares it.
  // CHECK-LABEL: llvm.func @kernel_0({{.*}}nvvm.kernel
  // CHECK:       llvm.mlir.addressof @shared_
  // CHECK:       llvm.call @__nv_expf
  // CHECK:       nvvm.barrier0
  %e = math.exp %x : !matrix
  %rows = linalg.reduce { arith.addf } ins(%e : !matrix) outs(%zero : !row) dimensions = [1]
  // Along columns each thread has a sum of its own.
  // CHECK-LABEL: llvm.func @kernel_1({{.*}}nvvm.kernel
  // CHECK-NOT:   nvvm.barrier0
  %columns = linalg.reduce { arith.addf } ins(%x : !matrix) outs(%zero : !row) dimensions = [0]
  // CHECK-LABEL: llvm.func @kernel_2({{.*}}nvvm.kernel
  // CHECK:       llvm.call @__assertfail
  %y = compute.scatter dim 0 ins(%i, %rows : tensor<512xi64>, !row) outs(%columns : !row) -> !row
  return %y : !row
}
