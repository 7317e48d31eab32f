// RUN: dtensor-opt %s --flow-outline | FileCheck %s

!T = tensor<4xf32>
func.func @main(%x: !T, %w: !T) -> !T {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  %y = scf.for %i = %c0 to %c8 step %c1 iter_args(%h = %x) -> !T {
    %next = arith.mulf %h, %w : !T
    scf.yield %next : !T
  }
  return %y : !T
}

// CHECK: flow.run @main.loop if %true repeat {trips = 8 : i64} ins(%c0, %arg1 : index, tensor<4xf32>) outs(%arg0 : tensor<4xf32>)
// CHECK: func.func private @main.loop(%arg0: tensor<4xf32>, %arg1: index {dtensor.range = array<i64: 0, 8>}, %arg2: tensor<4xf32> {flow.input})
// CHECK-SAME: -> (tensor<4xf32> {dtensor.writes = 0 : i64}, index, i1) attributes {flow.region}
// CHECK: arith.mulf %arg0, %arg2
