// RUN: dtensor-opt %s --dtensor-to-buffers --dtensor-outline-gpu --dtensor-assign-streams | FileCheck %s

#mesh = #dtensor.mesh<tp = 2>
#whole = #dtensor.layout<#mesh, [replicate]>
!row = tensor<1000xf32>

// CHECK-LABEL: func.func @dtensor_main
func.func @main(%x: !row {dtensor.global = tensor<1000xf32, #whole>})
    -> (!row {dtensor.global = tensor<1000xf32, #whole>}, !row {dtensor.global = tensor<1000xf32, #whole>})
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  // CHECK:      program.record_event 0 on "compute"
  // CHECK-NEXT: program.wait_event 0 on "collective"
  // CHECK-NEXT: program.on_collective_stream {
  // CHECK-NEXT:   collective.all_reduce <sum>
  // CHECK-NEXT: }
  // CHECK-NEXT: program.record_event 0 on "collective"
  %f = collective.all_reduce <sum> %x over ["tp"] : !row -> !row
  // This kernel overlaps the collective.
  // CHECK-NOT:  program.wait_event
  // CHECK:      gpu.launch_func
  %n = arith.negf %x : !row
  // CHECK:      program.wait_event 0 on "compute"
  %s = collective.wait %f : !row
  return %n, %s : !row, !row
}
