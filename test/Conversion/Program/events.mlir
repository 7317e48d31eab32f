// RUN: dtensor-opt %s --dtensor-convert-program | FileCheck %s

// The manifest asks for enough events. A grouped stream is one NCCL group.
// CHECK:       \22events\22:3
// CHECK-LABEL: llvm.func @dtensor_main
// CHECK:       llvm.call @cudaEventRecord
// CHECK:       llvm.call @cudaStreamWaitEvent
// CHECK:       llvm.call @ncclGroupStart
// CHECK:       llvm.call @ncclAllReduce
// CHECK:       llvm.call @ncclGroupEnd
func.func @dtensor_main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %p = program.workspace
  %x = program.view %p sizes [8] strides [1] : memref<8xf32>
  program.record_event 2 on "compute"
  program.wait_event 2 on "collective"
  program.on_collective_stream grouped {
    %f = collective.all_reduce <sum> %x into %x over ["tp"] : memref<8xf32> -> memref<8xf32>
  }
  return
}
program.manifest {target = "gpu"}
