// RUN: dtensor-opt %s --dtensor-assign-streams | FileCheck %s

func.func @dtensor_main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %pointer = program.workspace
  %x = program.view %pointer sizes [8] strides [1] : memref<8xf32>
  %f = collective.all_reduce <sum> %x into %x over ["tp"] : memref<8xf32> -> memref<8xf32>
  collective.wait %f : memref<8xf32>
  return
}
program.manifest {target = "gpu"}

// CHECK:      program.record_event 0 on "compute"
// CHECK-NEXT: program.wait_event 0 on "collective"
// CHECK-NEXT: program.on_collective_stream {
// CHECK-NEXT:   collective.all_reduce
// CHECK-NEXT: }
// CHECK-NEXT: program.record_event 0 on "collective"
// CHECK-NEXT: program.wait_event 0 on "compute"
