// RUN: dtensor-opt %s --dtensor-decompose --dtensor-fuse --dtensor-prepare-updates --dtensor-bufferize \
// RUN:   --dtensor-alias-results | FileCheck %s

!cache = tensor<64x8xf32>
!row = tensor<1x8xf32>
!at = tensor<1x8xi64>

// CHECK-LABEL: @an_update_copies_only_if_its_buffers_differ
// CHECK-SAME:  compute.in_place
// CHECK:       %[[NEW:.*]] = memref.alloc() : memref<64x8xf32>
// CHECK-NEXT:  linalg.generic {{.*}} ins(%arg0 {{.*}} outs(%[[NEW]] {{.*}} {compute.in_place}
// CHECK-NOT:   linalg.generic
// CHECK:       compute.scatter {{.*}} outs(%[[NEW]]
// CHECK-NEXT:  return %[[NEW]]
func.func @an_update_copies_only_if_its_buffers_differ(%cache: !cache, %at: !at, %row: !row)
    -> (!cache {dtensor.writes = 0}) {
  %new = compute.scatter dim 0 ins(%at, %row : !at, !row) outs(%cache : !cache) -> !cache
  return %new : !cache
}

// CHECK-LABEL: @an_update_of_a_slice_needs_no_other_buffer
// CHECK-SAME:  compute.in_place
// CHECK:       memref.alloc
// CHECK-NEXT:  linalg.generic {{.*}} {compute.in_place}
// CHECK-NOT:   {{memref.alloc|linalg.generic}}
// CHECK:       return
func.func @an_update_of_a_slice_needs_no_other_buffer(%both: tensor<128x8xf32>, %at: !at, %row: !row)
    -> (tensor<128x8xf32> {dtensor.writes = 0}) {
  %cache = tensor.extract_slice %both[64, 0] [64, 8] [1, 1] : tensor<128x8xf32> to !cache
  %half = compute.scatter dim 0 ins(%at, %row : !at, !row) outs(%cache : !cache) -> !cache
  %new = tensor.insert_slice %half into %both[64, 0] [64, 8] [1, 1] : !cache into tensor<128x8xf32>
  return %new : tensor<128x8xf32>
}

// CHECK-LABEL: @a_pointwise_update_always_runs
// CHECK-SAME:  compute.in_place
// CHECK-NOT:   compute.in_place
// CHECK:       return
func.func @a_pointwise_update_always_runs(%x: !row) -> (!row {dtensor.writes = 0}) {
  %new = arith.addf %x, %x : !row
  return %new : !row
}

// CHECK-LABEL: @the_old_value_is_read_later
// CHECK-NOT:   compute.in_place
// CHECK:       return
func.func @the_old_value_is_read_later(%x: !row) -> (!row {dtensor.writes = 0}, !row) {
  %new = arith.addf %x, %x : !row
  %both = arith.mulf %new, %x : !row
  return %new, %both : !row, !row
}

// CHECK-LABEL: @elements_move
// CHECK-NOT:   compute.in_place
// CHECK:       return
func.func @elements_move(%x: tensor<8x8xf32>) -> (tensor<8x8xf32> {dtensor.writes = 0}) {
  %empty = tensor.empty() : tensor<8x8xf32>
  %new = linalg.transpose ins(%x : tensor<8x8xf32>) outs(%empty : tensor<8x8xf32>) permutation = [1, 0]
  return %new : tensor<8x8xf32>
}

// CHECK-LABEL: @only_one_half_of_a_swap
// CHECK-SAME:  -> (memref<1x8xf32> {dtensor.writes = 0 : i64}, memref<1x8xf32> {compute.in_place,
func.func @only_one_half_of_a_swap(%a: !row, %b: !row)
    -> (!row {dtensor.writes = 0}, !row {dtensor.writes = 1}) {
  return %b, %a : !row, !row
}

// CHECK-LABEL: @rows_are_added_in_place
// CHECK-SAME:  compute.in_place
// CHECK:       linalg.generic {{.*}} ins(%arg0 {{.*}} {compute.in_place}
// CHECK-NOT:   compute.in_place
// CHECK:       return
func.func @rows_are_added_in_place(%cache: !cache, %row: !row) -> (tensor<65x8xf32> {dtensor.extends = 0}) {
  %new = tensor.concat dim(0) %cache, %row : (!cache, !row) -> tensor<65x8xf32>
  return %new : tensor<65x8xf32>
}

// CHECK-LABEL: @added_columns_move_the_rows
// CHECK-NOT:   compute.in_place
// CHECK:       return
func.func @added_columns_move_the_rows(%cache: !cache, %more: !cache) -> (tensor<64x16xf32> {dtensor.extends = 0}) {
  %new = tensor.concat dim(1) %cache, %more : (!cache, !cache) -> tensor<64x16xf32>
  return %new : tensor<64x16xf32>
}

// CHECK-LABEL: @a_row_in_front_moves_the_others
// CHECK-NOT:   compute.in_place
// CHECK:       return
func.func @a_row_in_front_moves_the_others(%cache: !cache, %row: !row) -> (tensor<65x8xf32> {dtensor.extends = 0}) {
  %new = tensor.concat dim(0) %row, %cache : (!row, !cache) -> tensor<65x8xf32>
  return %new : tensor<65x8xf32>
}

// CHECK-LABEL: @an_extension_may_not_change_the_old_rows
// CHECK-NOT:   compute.in_place
// CHECK:       return
func.func @an_extension_may_not_change_the_old_rows(%cache: !cache, %row: !row)
    -> (tensor<65x8xf32> {dtensor.extends = 0}) {
  %longer = tensor.concat dim(0) %cache, %row : (!cache, !row) -> tensor<65x8xf32>
  %new = tensor.insert_slice %row into %longer[3, 0] [1, 8] [1, 1] : !row into tensor<65x8xf32>
  return %new : tensor<65x8xf32>
}
