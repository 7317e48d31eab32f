// RUN: dtensor-opt %s --dtensor-release-saved | FileCheck %s

!row = memref<64xf32>

// CHECK-LABEL: @before_the_next_result_and_only_what_was_saved
// CHECK:       memref.copy %arg2
// CHECK-NEXT:  memref.dealloc %arg0
// CHECK-NEXT:  memref.alloc
// CHECK-NOT:   memref.dealloc
// CHECK:       return
func.func @before_the_next_result_and_only_what_was_saved(
    %early: !row {dtensor.saved = 1}, %late: !row {dtensor.saved = 2}, %w: !row {dtensor.primal = 0}) -> !row {
  %temporary = memref.alloc() : !row
  memref.copy %early, %temporary : !row to !row
  memref.copy %w, %temporary : !row to !row
  %gradient = memref.alloc() : !row
  memref.copy %late, %gradient : !row to !row
  return %gradient : !row
}

// CHECK-LABEL: @a_view_in_flight_keeps_its_value
// CHECK-NOT:   memref.dealloc
// CHECK:       collective.wait
// CHECK-NEXT:  memref.dealloc %arg0
func.func @a_view_in_flight_keeps_its_value(%saved: memref<8x8xf32> {dtensor.saved = 1}) -> (!row, !row, !row)
    attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %view = memref.collapse_shape %saved [[0, 1]] : memref<8x8xf32> into !row
  %sum = memref.alloc() : !row
  %f = collective.all_reduce <sum> %view into %sum over ["tp"] : !row -> !row
  %meanwhile = memref.alloc() : !row
  collective.wait %f keeping(%view, %sum : !row, !row) : !row
  %later = memref.alloc() : !row
  return %sum, %meanwhile, %later : !row, !row, !row
}
