// RUN: dtensor-opt %s --split-input-file --dtensor-import --flow-outline | FileCheck %s

// Sizes that are known to be equal need no branch for broadcasting.
// CHECK-LABEL: func @equal_sizes
// CHECK-NOT:     flow.run
!T = tensor<?x4xf32>
func.func @equal_sizes(%x: !T) -> !T {
  %0 = tosa.exp %x : (!T) -> !T
  %1 = tosa.add %x, %0 : (!T, !T) -> !T
  return %1 : !T
}

// -----

// Either of two sizes may be 1. Their maximum is not broadcast again.
// CHECK-LABEL: func @separate_sizes
// CHECK-COUNT-3: flow.run
// CHECK-NOT:     flow.run
!T = tensor<?x4xf32>
func.func @separate_sizes(%x: !T, %y: !T) -> !T {
  %0 = tosa.add %x, %y : (!T, !T) -> !T
  %1 = tosa.add %0, %y : (!T, !T) -> !T
  return %1 : !T
}
