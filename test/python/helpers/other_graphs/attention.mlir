// Decoding through stacked layers in bf16, if a flag says so. On a GPU the matmuls are skinny, the
// all-reduce goes over peer memory, and attention needs scratch memory.
#mesh = #dtensor.mesh<tp = 2>
#heads = #dtensor.layout<#mesh, [shard(2)]>
#rows = #dtensor.layout<#mesh, [shard(1)]>
!X = tensor<1x32xbf16>
!W = tensor<32x32xbf16>
!Q = tensor<1x2x1x16xbf16>
!K = tensor<1x2x8x16xbf16>
func.func @main(%x: !X {dtensor.name = "x"},
                %queries: tensor<2x32x32xbf16> {dtensor.name = "queries", dtensor.layout = #heads},
                %outs: tensor<2x32x32xbf16> {dtensor.name = "outs", dtensor.layout = #rows},
                %keys: !K {dtensor.name = "keys", dtensor.layout = #rows},
                %flag: tensor<i1> {dtensor.name = "flag"}) -> (!X {dtensor.layout = #dtensor.layout<#mesh, [replicate]>}) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %zeros = arith.constant dense<0.0> : !X
  %runs = tensor.extract %flag[] : tensor<i1>
  %y = scf.if %runs -> !X {
    %last = scf.for %i = %c0 to %c2 step %c1 iter_args(%h = %x) -> !X {
      %wq = tensor.extract_slice %queries[%i, 0, 0] [1, 32, 32] [1, 1, 1] : tensor<2x32x32xbf16> to !W
      %wo = tensor.extract_slice %outs[%i, 0, 0] [1, 32, 32] [1, 1, 1] : tensor<2x32x32xbf16> to !W
      %flat = linalg.matmul ins(%h, %wq : !X, !W) outs(%zeros : !X) -> !X
      %q = tensor.expand_shape %flat [[0], [1, 2, 3]] output_shape [1, 2, 1, 16] : !X into !Q
      %a0 = tensor.empty() : !Q
      %lse0 = tensor.empty() : tensor<1x2x1xf32>
      %a, %lse = compute.attention scale 0.25 ins(%q, %keys, %keys : !Q, !K, !K)
          outs(%a0, %lse0 : !Q, tensor<1x2x1xf32>) -> !Q, tensor<1x2x1xf32>
      %joined = tensor.collapse_shape %a [[0], [1, 2, 3]] : !Q into !X
      %delta = linalg.matmul ins(%joined, %wo : !X, !W) outs(%zeros : !X) -> !X
      %next = arith.addf %h, %delta : !X
      scf.yield %next : !X
    }
    scf.yield %last : !X
  } else {
    scf.yield %x : !X
  }
  return %y : !X
}
