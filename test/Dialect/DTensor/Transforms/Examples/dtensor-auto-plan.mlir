// RUN: dtensor-opt %s --dtensor-set-costs=gpu --dtensor-auto-plan | FileCheck %s

// Few tokens and large weights: the first matmul is split by columns, the second by rows.
// CHECK:      dtensor.boundary "up" parameters {weight = [shard(0)]}
// CHECK-SAME:   outputs <wanted [shard(-1)] local>
// CHECK-NEXT: dtensor.boundary "down" parameters {weight = [shard(1)]}
// CHECK-SAME:   outputs <wanted [replicate] local>
dtensor.plan #dtensor.mesh<tp = 4> {
}
!X = tensor<8x4096xf32>
!H = tensor<8x16384xf32>
#x = affine_map<(m, n, k) -> (m, k)>
#w = affine_map<(m, n, k) -> (n, k)>
#y = affine_map<(m, n, k) -> (m, n)>
func.func @main(%x: !X, %up: tensor<16384x4096xf32> {dtensor.parameter = ["up.weight"]},
                %down: tensor<4096x16384xf32> {dtensor.parameter = ["down.weight"]}) -> !X {
  %h = dtensor.call "up"(%in = %x : !X) -> (!H) {
    %zero = arith.constant dense<0.0> : !H
    %0 = linalg.matmul indexing_maps = [#x, #w, #y]
        ins(%in, %up : !X, tensor<16384x4096xf32>) outs(%zero : !H) -> !H
    dtensor.yield %0 : !H
  }
  %a = math.tanh %h : !H
  %y = dtensor.call "down"(%in = %a : !H) -> (!X) {
    %zero = arith.constant dense<0.0> : !X
    %0 = linalg.matmul indexing_maps = [#x, #w, #y]
        ins(%in, %down : !H, tensor<4096x16384xf32>) outs(%zero : !X) -> !X
    dtensor.yield %0 : !X
  }
  return %y : !X
}
