// Each of NCCL's calls, as a rank runs them. The builder fills in what has a
// dollar sign.
#mesh = #dtensor.mesh<tp = $ranks>
#whole = #dtensor.layout<#mesh, [replicate]>
#split = #dtensor.layout<#mesh, [shard(0)]>
!block = tensor<${ranks}x48xf32>
!blocks = tensor<${ranks}x${ranks}x48xf32>
!row = tensor<48xf32>
!global = tensor<${rows}x48xf32, #split>

func.func @main(%x: !block {dtensor.name = "x", dtensor.global = !global})
    -> (!block {dtensor.global = tensor<${ranks}x48xf32, #whole>},
        !row {dtensor.global = tensor<${elements}xf32, #split>},
        !blocks {dtensor.global = tensor<${ranks}x${ranks}x48xf32, #whole>},
        !block {dtensor.global = !global}, !block {dtensor.global = !global})
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %0 = collective.all_reduce <sum> %x over ["tp"] : !block -> !block
  %1 = collective.reduce_scatter <sum> %x over ["tp"] : !block -> !row
  %2 = collective.all_gather %x over ["tp"] : !block -> !blocks
  %3 = collective.all_to_all %x over ["tp"] : !block -> !block
  %4 = collective.permute $sources %x over ["tp"] : !block -> !block
  %sum = collective.wait %0 : !block
  %scattered = collective.wait %1 : !row
  %gathered = collective.wait %2 : !blocks
  %exchanged = collective.wait %3 : !block
  %permuted = collective.wait %4 : !block
  return %sum, %scattered, %gathered, %exchanged, %permuted : !block, !row, !blocks, !block, !block
}
