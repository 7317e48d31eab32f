// RUN: dtensor-opt %s --dtensor-plan-memory=min-registered-bytes=512 | FileCheck %s

#mesh = #dtensor.mesh<tp = 2>
!row = memref<128xf32>
!rows = memref<2x128xf32>

// CHECK-LABEL: @an_all_reduce_works_in_place
// CHECK:       %[[REGION:.*]] = memref.alloc() {compute.registered} : memref<512xi8>
// CHECK:       memref.view %[[REGION]][%c0]
// CHECK:       memref.view %[[REGION]][%c0_{{[0-9]+}}]
func.func @an_all_reduce_works_in_place(%x: !row) attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %in = memref.alloc() : !row
  %out = memref.alloc() : !row
  memref.copy %x, %in : !row to !row
  %f = collective.all_reduce <sum> %in into %out over ["tp"] : !row -> !row
  collective.wait %f keeping(%in, %out : !row, !row) : !row
  return
}

// CHECK-LABEL: @an_input_that_is_read_meanwhile_keeps_its_memory
// CHECK:       memref.alloc() {compute.registered} : memref<1024xi8>
func.func @an_input_that_is_read_meanwhile_keeps_its_memory(%x: !row)
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %in = memref.alloc() : !row
  %out = memref.alloc() : !row
  %f = collective.all_reduce <sum> %in into %out over ["tp"] : !row -> !row
  memref.copy %in, %x : !row to !row
  collective.wait %f keeping(%in, %out : !row, !row) : !row
  return
}

// CHECK-LABEL: @a_gathered_block_is_written_where_it_will_lie
// CHECK:       %[[RANK:.*]] = collective.coordinate "tp"
// CHECK:       %[[OFFSET:.*]] = arith.muli %[[RANK]], %c512
// CHECK:       %[[REGION:.*]] = memref.alloc() {compute.registered} : memref<1024xi8>
// CHECK:       memref.view %[[REGION]][%[[OFFSET]]][] : memref<1024xi8> to memref<128xf32>
func.func @a_gathered_block_is_written_where_it_will_lie(%x: !row)
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %in = memref.alloc() : !row
  %out = memref.alloc() : !rows
  memref.copy %x, %in : !row to !row
  %f = collective.all_gather %in into %out over ["tp"] : !row -> !rows
  collective.wait %f keeping(%in, %out : !row, !rows) : !rows
  return
}

// In place, the first input would still be live beside the second. The second
// collective has nothing after it, so that one works in place.
// CHECK-LABEL: @a_block_that_lives_long_does_not_hold_its_stack
// CHECK:       memref.alloc() {compute.registered} : memref<1536xi8>
func.func @a_block_that_lives_long_does_not_hold_its_stack(%x: !row)
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %a = memref.alloc() : !rows
  %b = memref.alloc() : !row
  %f = collective.reduce_scatter <sum> %a into %b over ["tp"] : !rows -> !row
  collective.wait %f keeping(%a, %b : !rows, !row) : !row
  %c = memref.alloc() : !rows
  %d = memref.alloc() : !row
  %g = collective.reduce_scatter <sum> %c into %d over ["tp"] : !rows -> !row
  collective.wait %g keeping(%c, %d : !rows, !row) : !row
  memref.copy %b, %x : !row to !row
  return
}

// CHECK-LABEL: @collectives_with_no_symmetric_kernel_stay_outside
// CHECK-NOT:   compute.registered
func.func @collectives_with_no_symmetric_kernel_stay_outside(%x: !row)
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %a = memref.alloc() : !row
  %b = memref.alloc() : !row
  %maximum = collective.all_reduce <max> %a into %b over ["tp"] : !row -> !row
  collective.wait %maximum keeping(%a, %b : !row, !row) : !row

  %argument = collective.all_reduce <sum> %x into %a over ["tp"] : !row -> !row
  collective.wait %argument keeping(%x, %a : !row, !row) : !row

  %c = memref.alloc() : memref<128xf64>
  %d = memref.alloc() : memref<128xf64>
  %wide = collective.all_reduce <sum> %c into %d over ["tp"] : memref<128xf64> -> memref<128xf64>
  collective.wait %wide keeping(%c, %d : memref<128xf64>, memref<128xf64>) : memref<128xf64>

  %e = memref.alloc() : memref<64xf32>
  %f = memref.alloc() : memref<64xf32>
  %small = collective.all_reduce <sum> %e into %f over ["tp"] : memref<64xf32> -> memref<64xf32>
  collective.wait %small keeping(%e, %f : memref<64xf32>, memref<64xf32>) : memref<64xf32>
  return
}

// CHECK-LABEL: @an_offset_that_depends_on_the_rank_stays_outside
// CHECK-NOT:   compute.registered
!slice = memref<128xf32, strided<[1], offset: ?>>
func.func @an_offset_that_depends_on_the_rank_stays_outside()
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %rank = collective.coordinate "tp"
  %all = memref.alloc() : !rows
  %in = memref.subview %all[%rank, 0] [1, 128] [1, 1] : !rows to !slice
  %out = memref.alloc() : !row
  %f = collective.all_reduce <sum> %in into %out over ["tp"] : !slice -> !row
  collective.wait %f keeping(%in, %out : !slice, !row) : !row
  return
}
