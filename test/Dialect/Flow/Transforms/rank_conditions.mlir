// RUN: dtensor-opt %s --flow-outline --verify-diagnostics

#rows = #dtensor.layout<<tp = 2>, [shard(0)]>
func.func @main(%flags: tensor<2xi1, #rows>, %x: tensor<4xf32>) -> tensor<4xf32> {
  %shard = dtensor.to_local %flags : tensor<2xi1, #rows>
  %mine = dtensor.local_map %shard : (tensor<1xi1, #dtensor.piece<#rows>>) -> i1 {
  ^bb0(%own: tensor<1xi1>):
    %zero = arith.constant 0 : index
    %flag = tensor.extract %own[%zero] : tensor<1xi1>
    dtensor.yield %flag : i1
  }
  %true = arith.constant true
  %other = arith.xori %mine, %true : i1
  // expected-error @below {{uses a scalar from a local_map, which may differ between ranks}}
  %y = scf.if %other -> tensor<4xf32> {
    scf.yield %x : tensor<4xf32>
  } else {
    %negated = arith.negf %x : tensor<4xf32>
    scf.yield %negated : tensor<4xf32>
  }
  return %y : tensor<4xf32>
}
