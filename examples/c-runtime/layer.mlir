// y = x w, where each of two ranks has half of the inner dimension.

!X = tensor<2x8xf32>
!W = tensor<8x3xf32>
!Y = tensor<2x3xf32>
func.func @forward(%x: !X {dtensor.layout = #dtensor.layout<<tp = 2>, [shard(1)]>},
                   %w: !W {dtensor.layout = #dtensor.layout<<tp = 2>, [shard(0)]>}) -> !Y {
  %zero = arith.constant dense<0.0> : !Y
  %y = linalg.matmul ins(%x, %w : !X, !W) outs(%zero : !Y) -> !Y
  return %y : !Y
}
