// A rowwise layer of uneven width, as one rank runs it.
#mesh = #dtensor.mesh<tp = 2>
#whole = #dtensor.layout<#mesh, [replicate]>
!result = tensor<16x16xf32>

func.func @main(
    %x: tensor<16x?xf32> {dtensor.name = "x \"é\"",
                          dtensor.global = tensor<16x33xf32, #dtensor.layout<#mesh, [shard(1)]>>},
    %w: tensor<?x16xf32> {dtensor.parameter = ["down.weight"],
                          dtensor.global = tensor<33x16xf32, #dtensor.layout<#mesh, [shard(0)]>>})
    -> (!result {dtensor.global = tensor<16x16xf32, #whole>})
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %zero = arith.constant dense<0.0> : !result
  %term = linalg.matmul ins(%x, %w : tensor<16x?xf32>, tensor<?x16xf32>) outs(%zero : !result) -> !result
  %f = collective.all_reduce <sum> %term over ["tp"] for "the plan" : !result -> !result
      loc(fused<"down">["model.py":41:15])
  %sum = collective.wait %f : !result
  %y = math.erf %sum : !result
  return %y : !result
}
