// Small graphs that between them have each of our ops and attributes.
#mesh = #dtensor.mesh<dp = 2, tp = 2>
#rows = #dtensor.layout<#mesh, [shard(0), shard(0)]>
#mixed = #dtensor.layout<#mesh, [shard(1, outer = 2), partial(sum)]>
#whole = #dtensor.layout<#mesh, [replicate, replicate]>
!T = tensor<5x8xf32>

func.func @redistributes(%x: !T {dtensor.layout = #mixed, dtensor.name = "x"}, %state: !T)
    -> (!T {dtensor.layout = #rows, dtensor.distributed}, !T {dtensor.writes = 1})
    attributes {dtensor.cost_model = #dtensor.cost_model<latency = [1.0e-5, 2.0e-5], memory_limit = 4096>} {
  %sum = arith.addf %x, %state : !T
  return %x, %sum : !T, !T
}

func.func @local_tensors(%x: tensor<8x3xf32>) -> tensor<8x3xf32, #rows> attributes {dtensor.mesh = #mesh} {
  %placed = dtensor.redistribute %x for "the map" : tensor<8x3xf32> to #rows
  %local = dtensor.to_local %placed : tensor<8x3xf32, #rows>
  %mapped = dtensor.local_map %local
      : (tensor<2x3xf32, #dtensor.piece<#rows>>) -> tensor<2x3xf32, #dtensor.piece<#rows>> {
  ^bb0(%local: tensor<2x3xf32>):
    %f = collective.all_reduce <max> %local over ["tp"] : tensor<2x3xf32> -> tensor<2x3xf32>
    %most = collective.wait %f : tensor<2x3xf32>
    dtensor.yield %most : tensor<2x3xf32>
  }
  %y = dtensor.from_local %mapped : tensor<2x3xf32, #dtensor.piece<#rows>> -> tensor<8x3xf32, #rows>
  return %y : tensor<8x3xf32, #rows>
}

func.func @views(%x: !T {dtensor.layout = #rows}) -> tensor<9x4xf32> {
  %split = tensor.expand_shape %x [[0], [1, 2]] output_shape [5, 2, 4] : !T into tensor<5x2x4xf32>
  %joined = tensor.collapse_shape %split [[0, 1], [2]] : tensor<5x2x4xf32> into tensor<10x4xf32>
  %slice = tensor.extract_slice %joined[1, 0] [3, 4] [2, 1] : tensor<10x4xf32> to tensor<3x4xf32>
  %twice = tensor.concat dim(0) %slice, %slice : (tensor<3x4xf32>, tensor<3x4xf32>) -> tensor<6x4xf32>
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %twice low[1, 0] high[2, 0] {
  ^bb0(%i: index, %j: index):
    tensor.yield %zero : f32
  } : tensor<6x4xf32> to tensor<9x4xf32>
  return %padded : tensor<9x4xf32>
}

func.func @rows(%x: !T {dtensor.layout = #rows}) -> !T {
  %v = tensor.empty() : tensor<5x2xf32>
  %i = tensor.empty() : tensor<5x2xi64>
  %values, %indices = compute.top_k dim 1 ins(%x : !T)
      outs(%v, %i : tensor<5x2xf32>, tensor<5x2xi64>) -> tensor<5x2xf32>, tensor<5x2xi64>
  %sums = compute.scan <sum> dim 1 ins(%x : !T) outs(%x : !T) -> !T
  %y = compute.scatter accumulate dim 1 ins(%indices, %values : tensor<5x2xi64>, tensor<5x2xf32>)
      outs(%sums : !T) -> !T
  return %y : !T
}

func.func @reduction(%x: !T {dtensor.layout = #rows}, %init: tensor<8xf32>) -> tensor<8xf32> {
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (j)>],
                       iterator_types = ["reduction", "parallel"]}
      ins(%x : !T) outs(%init : tensor<8xf32>) {
  ^bb0(%in: f32, %sum: f32):
    %e = math.exp %in : f32
    %next = arith.addf %sum, %e : f32
    linalg.yield %next : f32
  } -> tensor<8xf32>
  return %y : tensor<8xf32>
}

!Q = tensor<1x4x3x8xf32>
!K = tensor<1x2x5x8xf32>
func.func @attention(%q: !Q {dtensor.layout = #dtensor.layout<#mesh, [replicate, shard(1)]>}, %k: !K) -> !Q {
  %l = tensor.empty() : tensor<1x4x3xf32>
  %y, %lse = compute.attention causal scale 0.25 ins(%q, %k, %k : !Q, !K, !K)
      outs(%q, %l : !Q, tensor<1x4x3xf32>) -> !Q, tensor<1x4x3xf32>
  return %y : !Q
}

func.func @masked(%q: !Q {dtensor.layout = #dtensor.layout<#mesh, [replicate, shard(2)]>}, %k: !K,
                  %past: tensor<i64> {dtensor.range = array<i64: 0, 3>}) -> !Q {
  %l = tensor.empty() : tensor<1x4x3xf32>
  %m = tensor.empty() : tensor<1x1x3x5xi1>
  %mask = linalg.generic {indexing_maps = [affine_map<(b, h, i, j) -> ()>, affine_map<(b, h, i, j) -> (b, h, i, j)>],
      iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
      ins(%past : tensor<i64>) outs(%m : tensor<1x1x3x5xi1>) {
  ^bb0(%n: i64, %out: i1):
    %i = linalg.index 2 : index
    %j = linalg.index 3 : index
    %ahead = arith.subi %j, %i : index
    %wide = arith.index_cast %ahead : index to i64
    %sees = arith.cmpi sle, %wide, %n : i64
    linalg.yield %sees : i1
  } -> tensor<1x1x3x5xi1>
  %y, %lse = compute.attention scale 0.25 ins(%q, %k, %k, %mask : !Q, !K, !K, tensor<1x1x3x5xi1>)
      outs(%q, %l : !Q, tensor<1x4x3xf32>) -> !Q, tensor<1x4x3xf32>
  return %y : !Q
}

func.func @experts(%x: !T, %w: tensor<3x8x8xf32> {dtensor.layout = #rows},
                   %bounds: tensor<3x2xi64> {dtensor.range = array<i64: 0, 1>}) -> !T {
  %y = compute.grouped_matmul ins(%x, %w, %bounds : !T, tensor<3x8x8xf32>, tensor<3x2xi64>) outs(%x : !T) -> !T
  %z = compute.fallback "aten.lgamma.default" id 0 ins(%y : !T) outs(%x : !T) -> !T
  return %z : !T
}

!I = tensor<2x1x4x6xf32>
!F = tensor<1x4x4x3xf32>
func.func @convolutions(%x: !I {dtensor.layout = #dtensor.layout<#mesh, [shard(0), shard(2)]>}, %w: !F) -> (!I, !F) {
  %y = compute.convolution strides [1] padding [2] dilations [2] ins(%x, %w : !I, !F) outs(%x : !I) -> !I
  %dx = compute.convolution for_image strides [1] padding [1] dilations [1] ins(%w, %y : !F, !I) outs(%x : !I) -> !I
  %dw = compute.convolution for_weight strides [1] padding [1] dilations [1] ins(%x, %y : !I, !I) outs(%w : !F) -> !F
  return %dx, %dw : !I, !F
}
