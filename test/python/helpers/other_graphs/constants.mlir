// Three constant weights: one that the plan shards, one with a layout of its own, and one that a
// loop only uses a shard of. Element i of each is ((i * k) % 7 - 3) / 4, for k = 1, 2 and 3.
#mesh = #dtensor.mesh<dp = 2, tp = 2>
dtensor.plan #mesh {
  dtensor.boundary "up" parameters {weight = [replicate, shard(1)]}
}
!X = tensor<2x3xf32>
!H = tensor<2x5xf32>
func.func @main(%x: !X {dtensor.name = "x"}) -> (!X {dtensor.layout = #dtensor.layout<#mesh, [replicate, replicate]>}) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %up = arith.constant {dtensor.parameter = ["up.weight"]} dense_resource<first> : tensor<3x5xf32>
  %bias = arith.constant {dtensor.layout = #dtensor.layout<#mesh, [shard(0), shard(1)]>} dense_resource<second> : !H
  %downs = arith.constant dense_resource<third> : tensor<2x5x3xf32>
  %h = linalg.matmul ins(%x, %up : !X, tensor<3x5xf32>) outs(%bias : !H) -> !H
  %y = scf.for %i = %c0 to %c2 step %c1 iter_args(%sum = %x) -> !X {
    %down = tensor.extract_slice %downs[%i, 0, 0] [1, 5, 3] [1, 1, 1] : tensor<2x5x3xf32> to tensor<5x3xf32>
    %more = linalg.matmul ins(%h, %down : !H, tensor<5x3xf32>) outs(%sum : !X) -> !X
    scf.yield %more : !X
  }
  return %y : !X
}

{-#
  dialect_resources: {
    builtin: {
      first: "0x04000000000040BF000000BF000080BE000000000000803E0000003F0000403F000040BF000000BF000080BE000000000000803E0000003F0000403F000040BF",
      second: "0x04000000000040BF000080BE0000803E0000403F000000BF000000000000003F000040BF000080BE0000803E",
      third: "0x04000000000040BF000000000000403F000080BE0000003F000000BF0000803E000040BF000000000000403F000080BE0000003F000000BF0000803E000040BF000000000000403F000080BE0000003F000000BF0000803E000040BF000000000000403F000080BE0000003F000000BF0000803E000040BF00000000"
    }
  }
#-}
