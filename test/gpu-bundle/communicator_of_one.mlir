// Each of NCCL's calls, for a machine with one GPU. The compiler drops the
// collectives of one rank, so this is the first of three, whose peer in the
// permute is itself; the builder then shrinks the manifest's mesh to that rank.
#mesh = #dtensor.mesh<tp = 3>
#whole = #dtensor.layout<#mesh, [replicate]>
!block = tensor<3x48xf32>
!blocks = tensor<3x3x48xf32>
!row = tensor<48xf32>
!wholeBlock = tensor<3x48xf32, #whole>
!wholeRow = tensor<48xf32, #whole>

func.func @main(%x: !block {dtensor.name = "x", dtensor.global = !wholeBlock})
    -> (!block {dtensor.global = !wholeBlock}, !row {dtensor.global = !wholeRow},
        !block {dtensor.global = !wholeBlock}, !row {dtensor.global = !wholeRow},
        !block {dtensor.global = !wholeBlock})
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %0 = collective.all_reduce <sum> %x over ["tp"] : !block -> !block
  %1 = collective.reduce_scatter <sum> %x over ["tp"] : !block -> !row
  %2 = collective.all_gather %x over ["tp"] : !block -> !blocks
  %3 = collective.all_to_all %x over ["tp"] : !block -> !block
  %4 = collective.permute [0, 2, 1] %x over ["tp"] : !block -> !block
  %sum = collective.wait %0 : !block
  %scattered = collective.wait %1 : !row
  %gathered = collective.wait %2 : !blocks
  %exchanged = collective.wait %3 : !block
  %permuted = collective.wait %4 : !block
  // The other ranks' parts are never written.
  %block = tensor.extract_slice %gathered[0, 0, 0] [1, 3, 48] [1, 1, 1] : !blocks to !block
  %row = tensor.extract_slice %exchanged[0, 0] [1, 48] [1, 1] : !block to !row
  return %sum, %scattered, %block, %row, %permuted : !block, !row, !block, !row, !block
}
