// RUN: dtensor-opt %s --split-input-file --dtensor-spmd --dtensor-to-buffers | FileCheck %s

// The weights are carried unchanged, so they are neither copied nor written. A slice of them is a
// view with no check, and the one carried tensor is updated in place.
// CHECK-LABEL: func @stacked_weights
// CHECK:         %[[H:.*]] = memref.alloc() : memref<4xf32>
// CHECK:         ins(%arg0 : memref<4xf32>) outs(%[[H]] : memref<4xf32>)
// CHECK-NOT:     outs(
// CHECK:       } do {
// CHECK-NOT:     cf.assert
// CHECK:         memref.subview %arg1
// CHECK:         outs(%[[H]] : memref<4xf32>)
// CHECK:         arith.mulf
// CHECK-NOT:     outs(
// CHECK:         return %[[H]]
!T = tensor<4xf32>
!W = tensor<8x4xf32>
func.func @stacked_weights(%x: !T, %weights: !W) -> !T {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  %r:2 = scf.for %i = %c0 to %c8 step %c1 iter_args(%h = %x, %all = %weights) -> (!T, !W) {
    %w = tensor.extract_slice %all[%i, 0] [1, 4] [1, 1] : !W to !T
    %next = arith.mulf %h, %w : !T
    scf.yield %next, %all : !T, !W
  }
  return %r#0 : !T
}

// -----

// Each iteration writes only its own row.
// CHECK-LABEL: func @stacked_results
// CHECK:       } do {
// CHECK-NOT:     outs({{.*}}memref<8x4xf32>
// CHECK:         outs({{.*}}memref<4xf32, strided<[1], offset: ?>>)
// CHECK-NOT:     outs({{.*}}memref<8x4xf32>
// CHECK:         return
!T = tensor<4xf32>
!W = tensor<8x4xf32>
func.func @stacked_results(%x: !T) -> !W {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  %empty = tensor.empty() : !W
  %r:2 = scf.for %i = %c0 to %c8 step %c1 iter_args(%h = %x, %all = %empty) -> (!T, !W) {
    %next = math.sin %h : !T
    %more = tensor.insert_slice %next into %all[%i, 0] [1, 4] [1, 1] : !T into !W
    scf.yield %next, %more : !T, !W
  }
  return %r#1 : !W
}
