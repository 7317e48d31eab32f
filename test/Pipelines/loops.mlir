// Which collectives a loop or a branch gets, and where.

// RUN: dtensor-opt %s --split-input-file --dtensor-spmd | FileCheck %s --implicit-check-not="= collective.{{all|red|perm}}"

// A gather that is the same in each iteration is made once.
// CHECK-LABEL: func @invariant_gather
// CHECK:         = collective.all_gather
// CHECK:         flow.run
#rows = #dtensor.layout<<tp = 2>, [shard(0)]>
!T = tensor<4xf32>
!W = tensor<8x4xf32>
func.func @invariant_gather(%x: !T, %weights: !W {dtensor.layout = #rows}, %n: index) -> !T {
  %c1 = arith.constant 1 : index
  %y = scf.for %i = %c1 to %n step %c1 iter_args(%h = %x) -> !T {
    %w = tensor.extract_slice %weights[%i, 0] [1, 4] [1, 1] : !W to !T
    %next = arith.mulf %h, %w : !T
    scf.yield %next : !T
  }
  return %y : !T
}

// -----

// The first tensor becomes sharded in the first iteration, and the second in the next. Both are
// sharded from the start.
// CHECK-LABEL: func private @fixed_point.loop(
// CHECK-SAME:    %arg0: tensor<2xf32> {{.*}}, %arg1: tensor<2xf32>
#rows = #dtensor.layout<<tp = 2>, [shard(0)]>
!T = tensor<4xf32>
func.func @fixed_point(%x: !T, %w: !T {dtensor.layout = #rows}, %n: index) -> (!T {dtensor.layout = #rows}) {
  %c1 = arith.constant 1 : index
  %r:2 = scf.for %i = %c1 to %n step %c1 iter_args(%first = %x, %second = %x) -> (!T, !T) {
    %product = arith.mulf %first, %w : !T
    %sum = arith.addf %first, %second : !T
    scf.yield %product, %sum : !T, !T
  }
  return %r#1 : !T
}

// -----

// Only the side that has a partial sum reduces it.
// CHECK-LABEL: func private @one_side_reduces.then
// CHECK:         = collective.all_reduce
// CHECK-LABEL: func private @one_side_reduces.else
#mesh = #dtensor.mesh<tp = 2>
!T = tensor<4x4xf32>
func.func @one_side_reduces(%a: !T {dtensor.layout = #dtensor.layout<#mesh, [shard(1)]>},
                            %b: !T {dtensor.layout = #dtensor.layout<#mesh, [shard(0)]>}, %x: !T, %c: i1)
    -> (!T {dtensor.layout = #dtensor.layout<#mesh, [replicate]>}) {
  %y = scf.if %c -> !T {
    %product = linalg.matmul ins(%a, %b : !T, !T) outs(%x : !T) -> !T
    scf.yield %product : !T
  } else {
    scf.yield %x : !T
  }
  return %y : !T
}
