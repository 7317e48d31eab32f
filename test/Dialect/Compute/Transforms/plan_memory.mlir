// RUN: dtensor-opt %s --dtensor-plan-memory --split-input-file --verify-diagnostics | FileCheck %s

!row = memref<64xf32>

// CHECK-LABEL: @dead_buffers_are_reused_and_results_stay_out
// CHECK:       %[[ALL:.*]] = memref.alloc() : memref<512xi8>
// CHECK:       memref.view %[[ALL]][%c0]
// CHECK:       memref.view %[[ALL]][%c256]
// CHECK:       memref.view %[[ALL]][%c0_{{[0-9]+}}]
// CHECK:       %[[Y:.*]] = memref.alloc() : memref<64xf32>
// CHECK:       return %[[Y]]
func.func @dead_buffers_are_reused_and_results_stay_out(%x: !row) -> !row {
  %a = memref.alloc() : !row
  %b = memref.alloc() : !row
  %c = memref.alloc() : !row
  %y = memref.alloc() : !row
  memref.copy %x, %a : !row to !row
  memref.copy %a, %b : !row to !row
  memref.copy %b, %c : !row to !row
  memref.copy %c, %y : !row to !row
  return %y : !row
}

// CHECK-LABEL: @buffers_in_flight_live_until_their_wait
// CHECK:       memref.alloc() : memref<768xi8>
func.func @buffers_in_flight_live_until_their_wait(%x: !row)
    attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %in = memref.alloc() : !row
  %out = memref.alloc() : !row
  %other = memref.alloc() : !row
  %f = collective.all_reduce <sum> %in into %out over ["tp"] : !row -> !row
  memref.copy %x, %other : !row to !row
  collective.wait %f keeping(%in, %out : !row, !row) : !row
  return
}

// CHECK-LABEL: @there_is_room_for_the_largest_rank
// CHECK:       memref.alloc() : memref<768xi8>
func.func @there_is_room_for_the_largest_rank()
    attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 4>} {
  %rows = collective.coordinate "tp"
  %a = memref.alloc(%rows) : memref<?x64xf32>
  return
}

// -----

func.func @a_size_from_data(%rows: index) {
  // expected-error @+1 {{cannot plan memory for 'memref<?xf32>': its size has no bound that follows from the mesh}}
  %a = memref.alloc(%rows) : memref<?xf32>
  return
}

// -----

func.func @a_size_beyond_any_memory() {
  // expected-error @+1 {{it is larger than an address space}}
  %a = memref.alloc() : memref<33554432x33554432xf32>
  return
}

// -----

// %c takes the place of %a, so %b starts after the larger of the two.
// CHECK-LABEL: @a_prologue_stacks_buffers_of_symbolic_size
// CHECK-DAG:   %[[A:.*]] = arith.muli %arg0, %c512
// CHECK-DAG:   %[[C:.*]] = arith.muli %arg1, %c256
// CHECK:       %[[START:.*]] = arith.maxsi %[[A]], %[[C]]
// CHECK:       %[[END:.*]] = arith.addi %[[START]], %c256
// CHECK:       %[[ALL:.*]] = memref.alloc(%[[END]]) : memref<?xi8>
// CHECK:       memref.view %[[ALL]][%c0][%arg0]
// CHECK:       memref.view %[[ALL]][%[[START]]][]
// CHECK:       memref.view %[[ALL]][%c0_{{[0-9]+}}][%arg1]
func.func @a_prologue_stacks_buffers_of_symbolic_size(
    %n: index {dtensor.range = array<i64: 0, 4096>, dtensor.typical = 8},
    %m: index {dtensor.range = array<i64: 0, 4096>, dtensor.typical = 8}) {
  %a = memref.alloc(%n) : memref<?x128xf32>
  %b = memref.alloc() : memref<64xf32>
  %c = memref.alloc(%m) : memref<?x64xf32>
  compute.fallback "first" id 0 ins(%a : memref<?x128xf32>) outs(%b : memref<64xf32>)
  compute.fallback "second" id 1 ins(%b : memref<64xf32>) outs(%c : memref<?x64xf32>)
  return
}
