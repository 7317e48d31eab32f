// RUN: dtensor-opt %s --dtensor-estimate-plan --verify-diagnostics

// Each rank does half of 2e9 operations, at 1e11 a second. It holds the input, half of the weight,
// and half of the product, which counts again as the result.
dtensor.plan #dtensor.mesh<tp = 2> {
  dtensor.boundary "" parameters {weight = [shard(1)]}
}
!T = tensor<1000x1000xf32>
// expected-remark @below {{an estimated 1.000000e-02 s a step, and 10000000 bytes (0.01 GiB) a rank}}
func.func @main(%x: !T, %weight: !T {dtensor.parameter = ["weight"]}) -> !T {
  %zero = arith.constant dense<0.0> : !T
  %y = linalg.matmul ins(%x, %weight : !T, !T) outs(%zero : !T) -> !T
  return %y : !T
}
