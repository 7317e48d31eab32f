// A collective in a loop is listed once, and a launch for each iteration that is known to run.

// RUN: dtensor-opt %s --split-input-file --dtensor-explain=gpu -o /dev/null 2>&1 \
// RUN:   | grep "remark:" | FileCheck %s --implicit-check-not=Name=sin --implicit-check-not=dtensor-collective

// CHECK:         Category:dtensor-collective | Function=counted {{.*}}Kind=all_reduce
// CHECK-COUNT-3: Function=counted {{.*}}Name=sin
!T = tensor<4x4xf32>
func.func @counted(%x: !T, %w: !T {dtensor.layout = #dtensor.layout<<tp = 2>, [shard(0)]>}) -> !T {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %y = scf.for %i = %c0 to %c3 step %c1 iter_args(%h = %x) -> !T {
    %product = linalg.matmul ins(%h, %w : !T, !T) outs(%x : !T) -> !T
    %next = math.sin %product : !T
    scf.yield %next : !T
  }
  return %y : !T
}

// -----

// CHECK: Function=on_data {{.*}}Name=sin
!T = tensor<f32>
func.func @on_data(%x: !T) -> !T {
  %limit = arith.constant 0.1 : f32
  %y = scf.while (%h = %x) : (!T) -> !T {
    %value = tensor.extract %h[] : !T
    %large = arith.cmpf ogt, %value, %limit : f32
    scf.condition(%large) %h : !T
  } do {
  ^bb0(%h: !T):
    %next = math.sin %h : !T
    scf.yield %next : !T
  }
  return %y : !T
}
