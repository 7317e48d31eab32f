// RUN: dtensor-opt %s --split-input-file --verify-diagnostics --dtensor-spmd

!T = tensor<?xf32>
func.func @growing(%x: !T, %n: index) -> !T {
  %c1 = arith.constant 1 : index
  // expected-error @+1 {{a tensor that a loop carries must keep its shape}}
  %y = scf.for %i = %c1 to %n step %c1 iter_args(%h = %x) -> !T {
    %longer = tensor.concat dim(0) %h, %x : (!T, !T) -> !T
    scf.yield %longer : !T
  }
  return %y : !T
}

// -----

!T = tensor<?xf32>
func.func @sides_of_two_shapes(%x: !T, %c: i1) -> !T {
  %y = scf.if %c -> !T {
    scf.yield %x : !T
  } else {
    %longer = tensor.concat dim(0) %x, %x : (!T, !T) -> !T
    // expected-error @+1 {{both sides of a branch must give tensors of the same shape}}
    scf.yield %longer : !T
  }
  return %y : !T
}

// -----

!T = tensor<4xf32>
func.func @size_that_follows_the_counter(%x: !T, %n: index) -> !T {
  %c1 = arith.constant 1 : index
  %y = scf.for %i = %c1 to %n step %c1 iter_args(%h = %x) -> !T {
    // expected-error @+1 {{dimension 0 of 'tensor<?xf32>' is not an expression of the function's sizes}}
    %part = tensor.extract_slice %x[0] [%i] [1] : !T to tensor<?xf32>
    %next = tensor.insert_slice %part into %h[0] [%i] [1] : tensor<?xf32> into !T
    scf.yield %next : !T
  }
  return %y : !T
}

// -----

!T = tensor<4xf32>
func.func @backwards(%x: !T, %n: index) -> !T {
  %step = arith.constant -1 : index
  // expected-error @+1 {{the step of a loop must be positive}}
  %y = scf.for %i = %n to %n step %step iter_args(%h = %x) -> !T {
    scf.yield %h : !T
  }
  return %y : !T
}

// -----

!T = tensor<4xf32>
func.func @joint(%x: !T, %c: i1, %dy: !T {dtensor.tangent_of = 0}) -> (!T, !T {dtensor.gradient_of = 0}) {
  // expected-error @+1 {{cannot compile 'scf.if' in a joint graph}}
  %dx = scf.if %c -> !T {
    scf.yield %dy : !T
  } else {
    scf.yield %x : !T
  }
  return %x, %dx : !T, !T
}

// -----

!V = vector<4xf32>
func.func @carried_vector(%x: !V, %n: index) -> !V {
  // expected-error @+1 {{takes and gives only scalars and ranked global tensors, not 'vector<4xf32>'}}
  %y = scf.for %i = %n to %n step %n iter_args(%h = %x) -> !V {
    scf.yield %h : !V
  }
  return %y : !V
}
