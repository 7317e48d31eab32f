// RUN: dtensor-opt %s --collective-form-exchanges --split-input-file | FileCheck %s

// A collective that starts after a wait is in the next round.
// CHECK-LABEL: @two_rounds
// CHECK:       collective.exchange %0 up_to
// CHECK:       collective.exchange %1 up_to
!Row = memref<8xf32>
func.func @two_rounds(%x: !Row)
    attributes {dtensor.mesh = #dtensor.mesh<tp = 2>, dtensor.per_rank, collective.scheduled} {
  %f = collective.all_reduce <sum> %x into %x over ["tp"] : !Row -> !Row
  collective.wait %f : !Row
  %g = collective.all_reduce <sum> %x into %x over ["tp"] : !Row -> !Row
  collective.wait %g : !Row
  return
}

// -----

// Kinds and element types share a round, but groups do not.
// CHECK-LABEL: @two_groups
// CHECK:       collective.exchange %0, %2 up_to
// CHECK-NEXT:  collective.wait %2
// CHECK-NEXT:  collective.exchange %1 up_to
!Row = memref<8xf32>
func.func @two_groups(%x: !Row, %y: !Row, %a: memref<2x3xi64>, %b: memref<2x3xi64>)
    attributes {dtensor.mesh = #dtensor.mesh<dp = 2, tp = 2>, dtensor.per_rank, collective.scheduled} {
  %f = collective.all_reduce <sum> %x into %x over ["tp"] : !Row -> !Row
  %g = collective.all_reduce <sum> %y into %y over ["dp"] : !Row -> !Row
  %h = collective.all_to_all %a into %b over ["tp"] : memref<2x3xi64> -> memref<2x3xi64>
  collective.wait %h : memref<2x3xi64>
  collective.wait %g : !Row
  collective.wait %f : !Row
  return
}

// -----

// Each of these fits in a slot, but both together do not.
// CHECK-LABEL: @full_slot
// CHECK:       collective.exchange %0 up_to
// CHECK:       collective.exchange %1 up_to
!Row = memref<40000xf32>
func.func @full_slot(%x: !Row, %y: !Row)
    attributes {dtensor.mesh = #dtensor.mesh<tp = 2>, dtensor.per_rank, collective.scheduled} {
  %f = collective.all_reduce <sum> %x into %x over ["tp"] : !Row -> !Row
  %g = collective.all_reduce <sum> %y into %y over ["tp"] : !Row -> !Row
  collective.wait %f : !Row
  collective.wait %g : !Row
  return
}

// -----

// CHECK-LABEL: @too_many_ranks
// CHECK-NOT:   collective.exchange
!Row = memref<8xf32>
func.func @too_many_ranks(%x: !Row)
    attributes {dtensor.mesh = #dtensor.mesh<tp = 16>, dtensor.per_rank, collective.scheduled} {
  %f = collective.all_reduce <sum> %x into %x over ["tp"] : !Row -> !Row
  collective.wait %f : !Row
  return
}

// CHECK-LABEL: @permute
// CHECK-NOT:   collective.exchange
func.func @permute(%x: !Row, %y: !Row)
    attributes {dtensor.mesh = #dtensor.mesh<tp = 2>, dtensor.per_rank, collective.scheduled} {
  %f = collective.permute [1, 0] %x into %y over ["tp"] : !Row -> !Row
  collective.wait %f : !Row
  return
}

// A kernel that polls could keep NCCL's from starting.
// CHECK-LABEL: @beside_nccl
// CHECK-NOT:   collective.exchange
func.func @beside_nccl(%x: !Row, %y: !Row, %z: !Row)
    attributes {dtensor.mesh = #dtensor.mesh<tp = 2>, dtensor.per_rank, collective.scheduled} {
  %f = collective.permute [1, 0] %x into %y over ["tp"] : !Row -> !Row
  %g = collective.all_reduce <sum> %z into %z over ["tp"] : !Row -> !Row
  collective.wait %g : !Row
  collective.wait %f : !Row
  return
}

// CHECK-LABEL: @not_scheduled
// CHECK-NOT:   collective.exchange
func.func @not_scheduled(%x: !Row) attributes {dtensor.mesh = #dtensor.mesh<tp = 2>, dtensor.per_rank} {
  %f = collective.all_reduce <sum> %x into %x over ["tp"] : !Row -> !Row
  collective.wait %f : !Row
  return
}
