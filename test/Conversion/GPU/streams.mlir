// RUN: dtensor-opt %s --dtensor-to-buffers --dtensor-emit-gpu | FileCheck %s

#mesh = #dtensor.mesh<tp = 2>
#whole = #dtensor.layout<#mesh, [replicate]>
!row = tensor<1000xf32>

// The frame has the compute stream at byte 56 and the collective stream at 64.
// CHECK-LABEL: llvm.func @dtensor_main
func.func @main(%x: !row {dtensor.global = tensor<1000xf32, #whole>})
    -> (!row {dtensor.global = tensor<1000xf32, #whole>}, !row {dtensor.global = tensor<1000xf32, #whole>})
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  // CHECK:      llvm.getelementptr %arg0[%c64
  // CHECK-NEXT: %[[SIDE:.*]] = llvm.load
  // CHECK:      llvm.getelementptr %arg0[%c56
  // CHECK-NEXT: %[[MAIN:.*]] = llvm.load
  // CHECK:      llvm.call @cudaEventRecord(%[[EVENT:.*]], %[[MAIN]])
  // CHECK:      llvm.call @cudaStreamWaitEvent(%[[SIDE]], %[[EVENT]],
  // CHECK:      llvm.call @ncclAllReduce({{.*}}, %[[SIDE]])
  // CHECK:      llvm.call @cudaEventRecord(%[[EVENT]], %[[SIDE]])
  %f = collective.all_reduce <sum> %x over ["tp"] : !row -> !row
  // This kernel overlaps the collective.
  // CHECK:      llvm.call @dtensorLaunchKernel
  %n = arith.negf %x : !row
  // CHECK:      llvm.getelementptr %arg0[%c56
  // CHECK-NEXT: %[[MAIN:.*]] = llvm.load
  // CHECK:      llvm.call @cudaStreamWaitEvent(%[[MAIN]],
  %s = collective.wait %f : !row
  return %n, %s : !row, !row
}
