// RUN: split-file %s %t
// RUN: dtensor-opt %t/good.mlir --dtensor-split-backward=entry=forward | FileCheck %s --check-prefix=FORWARD
// RUN: dtensor-opt %t/good.mlir --dtensor-split-backward=entry=deferred | FileCheck %s --check-prefix=DEFERRED
// RUN: dtensor-opt %t/bad.mlir --dtensor-split-backward=entry=deferred --split-input-file --verify-diagnostics

//--- good.mlir
!T = tensor<4xf32, #dtensor.layout<<tp = 2>, [shard(0)]>>
func.func @forward(%x: !T, %dy: !T {dtensor.tangent_of = 0})
    -> (!T, !T {dtensor.deferred}, !T {dtensor.gradient_of = 0}) {
  %empty = tensor.empty() : !T
  %y = linalg.exp ins(%x : !T) outs(%empty : !T) -> !T
  %z = linalg.tanh ins(%x : !T) outs(%empty : !T) -> !T
  return %y, %z, %dy : !T, !T, !T
}

// FORWARD:      @forward(%arg0: tensor<4xf32, #shard0> {dtensor.deferred})
// FORWARD-SAME:   tensor<4x0xf32, #shard0> {dtensor.deferred})
// FORWARD-NOT:  linalg.tanh

// DEFERRED:      (%arg0: tensor<4xf32, #shard0> {dtensor.primal = 0 : i64}) ->
// DEFERRED-NOT:  linalg.exp
// DEFERRED:      %[[Z:.*]] = linalg.tanh ins(%arg0
// DEFERRED-NEXT: return %[[Z]] :

//--- bad.mlir
!T = tensor<4xf32, #dtensor.layout<<tp = 2>, [shard(0)]>>
// expected-error @below {{no result is deferred}}
func.func @none(%x: !T, %dy: !T {dtensor.tangent_of = 0}) -> (!T, !T {dtensor.gradient_of = 0}) {
  return %x, %dy : !T, !T
}

// -----

!T = tensor<4xf32, #dtensor.layout<<tp = 2>, [shard(0)]>>
func.func @tangent(%x: !T, %dy: !T {dtensor.tangent_of = 0}) -> (!T {dtensor.deferred}, !T {dtensor.gradient_of = 0}) {
  // expected-error @below {{a deferred result depends on a tangent}}
  return %dy, %dy : !T, !T
}

// -----

!T = tensor<4xf32, #dtensor.layout<<tp = 2>, [shard(0)]>>
func.func @written(%x: !T, %dy: !T {dtensor.tangent_of = 0})
    -> (!T {dtensor.deferred, dtensor.writes = 0}, !T {dtensor.gradient_of = 0}) {
  // expected-error @below {{result 0 cannot be deferred, since it is no new tensor}}
  return %x, %dy : !T, !T
}
