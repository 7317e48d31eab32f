// RUN: dtensor-opt %s --dtensor-assign-streams --split-input-file | FileCheck %s

// Adjacent collectives form one group, and share an event.
// CHECK-LABEL:   @dtensor_main
// CHECK:         program.on_collective_stream grouped {
// CHECK-COUNT-2:   collective.all_reduce
// CHECK-NEXT:    }
// CHECK-NEXT:    program.record_event 0 on "collective"
// CHECK-COUNT-2: program.wait_event 0 on "compute"
!Row = memref<8xf32>
func.func @dtensor_main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %p = program.workspace
  %q = program.buffer 0
  %x = program.view %p sizes [8] strides [1] : !Row
  %y = program.view %q sizes [8] strides [1] : !Row
  %f = collective.all_reduce <sum> %x into %x over ["tp"] : !Row -> !Row
  %g = collective.all_reduce <sum> %y into %y over ["tp"] : !Row -> !Row
  collective.wait %f : !Row
  collective.wait %g : !Row
  return
}
program.manifest {target = "gpu"}

// -----

// Scheduled collectives stay apart, so that the first can be used before the second ends.
// CHECK-LABEL: @dtensor_main
// CHECK:       program.on_collective_stream {
// CHECK:       program.record_event 0 on "collective"
// CHECK:       program.on_collective_stream {
// CHECK:       program.record_event 1 on "collective"
// CHECK-NEXT:  program.wait_event 0 on "compute"
// CHECK-NEXT:  program.wait_event 1 on "compute"
!Row = memref<8xf32>
func.func @dtensor_main() attributes {collective.scheduled, dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %p = program.workspace
  %q = program.buffer 0
  %x = program.view %p sizes [8] strides [1] : !Row
  %y = program.view %q sizes [8] strides [1] : !Row
  %f = collective.all_reduce <sum> %x into %x over ["tp"] : !Row -> !Row
  %g = collective.all_reduce <sum> %y into %y over ["tp"] : !Row -> !Row
  collective.wait %f : !Row
  collective.wait %g : !Row
  return
}
program.manifest {target = "gpu"}

// -----

// An event is used again once its wait is past.
// CHECK-LABEL: @dtensor_main
// CHECK:       program.wait_event 0 on "compute"
// CHECK-NEXT:  program.record_event 0 on "compute"
// CHECK:       program.wait_event 0 on "compute"
!Row = memref<8xf32>
func.func @dtensor_main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %p = program.workspace
  %q = program.buffer 0
  %x = program.view %p sizes [8] strides [1] : !Row
  %y = program.view %q sizes [8] strides [1] : !Row
  %f = collective.all_reduce <sum> %x into %x over ["tp"] : !Row -> !Row
  collective.wait %f : !Row
  %g = collective.all_reduce <sum> %y into %y over ["tp"] : !Row -> !Row
  collective.wait %g : !Row
  return
}
program.manifest {target = "gpu"}

// -----

// A collective that may be skipped is in no group, and its wait is skipped with it.
// CHECK-LABEL: @dtensor_main
// CHECK:       program.on_collective_stream {
// CHECK:       scf.if %[[SKIPS:.*]] {
// CHECK-NEXT:  } else {
// CHECK-NEXT:    program.record_event 1 on "compute"
// CHECK:         program.record_event 1 on "collective"
// CHECK-NEXT:  }
// CHECK-NEXT:  program.wait_event 0 on "compute"
// CHECK-NEXT:  scf.if %[[SKIPS]] {
// CHECK-NEXT:  } else {
// CHECK-NEXT:    program.wait_event 1 on "compute"
!Row = memref<8xf32>
func.func @dtensor_main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %p = program.workspace
  %peers = program.peers [0]
  %null = llvm.mlir.zero : !llvm.ptr
  %has_peers = llvm.icmp "ne" %peers, %null : !llvm.ptr
  %x = program.view %p sizes [8] strides [1] : !Row
  %f = collective.all_reduce <sum> %x into %x over ["tp"] : !Row -> !Row
  %g = collective.all_reduce <sum> %x into %x over ["tp"] : !Row -> !Row
  collective.skip %g if %has_peers : !collective.future<!Row>
  collective.wait %f : !Row
  collective.wait %g : !Row
  return
}
program.manifest {target = "gpu"}
