#mesh = #dtensor.mesh<"tp" = 2>
#loc0 = loc("make_samples.py":49:13)
#loc1 = loc("make_samples.py":36:17)
#loc2 = loc("make_samples.py":37:17)
#loc3 = loc("make_samples.py":38:27)
#loc4 = loc("make_samples.py":38:17)
#loc5 = loc("make_samples.py":38:13)
#loc6 = loc("make_samples.py":39:20)
#loc7 = loc("make_samples.py":25:18)
#loc8 = loc("make_samples.py":26:25)
#map0 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d3)>
#map1 = affine_map<(d0, d1, d2, d3) -> (d2, d3)>
#map2 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>
#map3 = affine_map<(d0, d1, d2, d3) -> (d0, d2, d1, d3)>
#map4 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map5 = affine_map<(d0, d1, d2) -> (d0, d1, d2)>
#map6 = affine_map<(d0, d1, d2) -> (d2)>
#map7 = affine_map<(d0, d1, d2) -> (d0, d1)>
module attributes {dtensor.format = 2} {
dtensor.plan #mesh {
  dtensor.boundary "up" parameters {"weight" = [shard(0)]} inputs <declared [replicate] wanted [replicate]> outputs <wanted [shard(-1)] local> loc(#loc0)
  dtensor.boundary "down" parameters {"weight" = [shard(1)], "bias" = [replicate]} inputs <declared [shard(-1)] wanted [shard(-1)]> outputs <wanted [replicate] local> loc(#loc0)
  dtensor.boundary "gate" parameters {"*" = [replicate]} inputs <declared [replicate] wanted [replicate]> outputs <wanted [replicate] local> loc(#loc0)
}
func.func @forward(
    %0: tensor<2x?x6xf32> {dtensor.name = "x", dtensor.shape = affine_map<()[s0] -> (2, s0, 6)>} loc(#loc0),
    %1: tensor<12x6xf32> {dtensor.parameter = ["up.weight"]} loc(#loc0),
    %2: tensor<6x12xf32> {dtensor.parameter = ["down.weight"]} loc(#loc0),
    %3: tensor<6xf32> {dtensor.parameter = ["down.bias"]} loc(#loc0),
    %4: tensor<5x6xf32> {dtensor.parameter = ["gate.weight"]} loc(#loc0),
    %size0: index {dtensor.name = "x.1", dtensor.range = array<i64: 2, 2147483648>, dtensor.typical = 7} loc(#loc0)) -> (
    tensor<2x?x6xf32> {dtensor.name = "0"},
    tensor<2x?x5xf32> {dtensor.name = "1"},
    tensor<2x?x2xf32> {dtensor.name = "2"},
    tensor<2x?x2xi64> {dtensor.name = "3"}) {
  %56, %57, %58, %59 = dtensor.call ""(%5 = %0 : tensor<2x?x6xf32>) -> (tensor<2x?x6xf32>, tensor<2x?x5xf32>, tensor<2x?x2xf32>, tensor<2x?x2xi64>) attributes {input_names = ["x"], output_names = ["0", "1", "2", "3"]} {
    %11 = dtensor.call "up"(%6 = %5 : tensor<2x?x6xf32>) -> (tensor<2x?x12xf32>) attributes {input_names = ["input"], output_names = ["0"]} {
      %7 = arith.constant 0.0 : f32 loc(#loc1)
      %8 = tensor.empty(%size0) : tensor<2x?x12xf32> loc(#loc1)
      %9 = linalg.fill ins(%7 : f32) outs(%8 : tensor<2x?x12xf32>) -> tensor<2x?x12xf32> loc(#loc1)
      %10 = linalg.generic {indexing_maps = [#map0, #map1, #map2], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%6, %1 : tensor<2x?x6xf32>, tensor<12x6xf32>) outs(%9 : tensor<2x?x12xf32>) {
      ^bb0(%in0: f32, %in1: f32, %out: f32):
        %s0 = arith.mulf %in0, %in1 : f32 loc(#loc1)
        %s1 = arith.addf %out, %s0 : f32 loc(#loc1)
        linalg.yield %s1 : f32 loc(#loc1)
      } -> tensor<2x?x12xf32> loc(#loc1)
      dtensor.yield %10 : tensor<2x?x12xf32> loc(#loc1)
    } loc(#loc1)
    %12 = tensor.expand_shape %11 [[0], [1], [2, 3]] output_shape [2, %size0, 3, 4] : tensor<2x?x12xf32> into tensor<2x?x3x4xf32> loc(#loc1)
    %13 = tensor.empty(%size0) : tensor<2x3x?x4xf32> loc(#loc1)
    %14 = linalg.generic {indexing_maps = [#map3, #map4], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%12 : tensor<2x?x3x4xf32>) outs(%13 : tensor<2x3x?x4xf32>) {
    ^bb0(%in0: f32, %out: f32):
      linalg.yield %in0 : f32 loc(#loc1)
    } -> tensor<2x3x?x4xf32> loc(#loc1)
    %15 = tensor.empty(%size0) : tensor<2x3x?x4xf32> loc(#loc2)
    %16 = tensor.empty(%size0) : tensor<2x3x?xf32> loc(#loc2)
    %17, %18 = compute.attention causal scale 0.5 ins(%14, %14, %14 : tensor<2x3x?x4xf32>, tensor<2x3x?x4xf32>, tensor<2x3x?x4xf32>) outs(%15, %16 : tensor<2x3x?x4xf32>, tensor<2x3x?xf32>) -> tensor<2x3x?x4xf32>, tensor<2x3x?xf32> loc(#loc2)
    %19 = tensor.empty(%size0) : tensor<2x?x3x4xf32> loc(#loc3)
    %20 = linalg.generic {indexing_maps = [#map3, #map4], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%17 : tensor<2x3x?x4xf32>) outs(%19 : tensor<2x?x3x4xf32>) {
    ^bb0(%in0: f32, %out: f32):
      linalg.yield %in0 : f32 loc(#loc3)
    } -> tensor<2x?x3x4xf32> loc(#loc3)
    %21 = tensor.collapse_shape %20 [[0], [1], [2, 3]] : tensor<2x?x3x4xf32> into tensor<2x?x12xf32> loc(#loc3)
    %29 = dtensor.call "down"(%22 = %21 : tensor<2x?x12xf32>) -> (tensor<2x?x6xf32>) attributes {input_names = ["input"], output_names = ["0"]} {
      %23 = arith.constant 0.0 : f32 loc(#loc4)
      %24 = tensor.empty(%size0) : tensor<2x?x6xf32> loc(#loc4)
      %25 = linalg.fill ins(%23 : f32) outs(%24 : tensor<2x?x6xf32>) -> tensor<2x?x6xf32> loc(#loc4)
      %26 = linalg.generic {indexing_maps = [#map0, #map1, #map2], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%22, %2 : tensor<2x?x12xf32>, tensor<6x12xf32>) outs(%25 : tensor<2x?x6xf32>) {
      ^bb0(%in0: f32, %in1: f32, %out: f32):
        %s0 = arith.mulf %in0, %in1 : f32 loc(#loc4)
        %s1 = arith.addf %out, %s0 : f32 loc(#loc4)
        linalg.yield %s1 : f32 loc(#loc4)
      } -> tensor<2x?x6xf32> loc(#loc4)
      %27 = tensor.empty(%size0) : tensor<2x?x6xf32> loc(#loc4)
      %28 = linalg.generic {indexing_maps = [#map5, #map6, #map5], iterator_types = ["parallel", "parallel", "parallel"]} ins(%26, %3 : tensor<2x?x6xf32>, tensor<6xf32>) outs(%27 : tensor<2x?x6xf32>) {
      ^bb0(%in0: f32, %in1: f32, %out: f32):
        %s0 = arith.addf %in0, %in1 : f32 loc(#loc4)
        linalg.yield %s0 : f32 loc(#loc4)
      } -> tensor<2x?x6xf32> loc(#loc4)
      dtensor.yield %28 : tensor<2x?x6xf32> loc(#loc4)
    } loc(#loc4)
    %30 = tensor.empty(%size0) : tensor<2x?x6xf32> loc(#loc5)
    %31 = linalg.generic {indexing_maps = [#map5, #map5, #map5], iterator_types = ["parallel", "parallel", "parallel"]} ins(%5, %29 : tensor<2x?x6xf32>, tensor<2x?x6xf32>) outs(%30 : tensor<2x?x6xf32>) {
    ^bb0(%in0: f32, %in1: f32, %out: f32):
      %s0 = arith.addf %in0, %in1 : f32 loc(#loc5)
      linalg.yield %s0 : f32 loc(#loc5)
    } -> tensor<2x?x6xf32> loc(#loc5)
    %53, %54, %55 = dtensor.call "gate"(%32 = %31 : tensor<2x?x6xf32>) -> (tensor<2x?x5xf32>, tensor<2x?x2xf32>, tensor<2x?x2xi64>) attributes {input_names = ["x"], output_names = ["0", "1", "2"]} {
      %33 = arith.constant 0.0 : f32 loc(#loc7)
      %34 = tensor.empty(%size0) : tensor<2x?x5xf32> loc(#loc7)
      %35 = linalg.fill ins(%33 : f32) outs(%34 : tensor<2x?x5xf32>) -> tensor<2x?x5xf32> loc(#loc7)
      %36 = linalg.generic {indexing_maps = [#map0, #map1, #map2], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%32, %4 : tensor<2x?x6xf32>, tensor<5x6xf32>) outs(%35 : tensor<2x?x5xf32>) {
      ^bb0(%in0: f32, %in1: f32, %out: f32):
        %s0 = arith.mulf %in0, %in1 : f32 loc(#loc7)
        %s1 = arith.addf %out, %s0 : f32 loc(#loc7)
        linalg.yield %s1 : f32 loc(#loc7)
      } -> tensor<2x?x5xf32> loc(#loc7)
      %37 = arith.constant 0xFF800000 : f32 loc(#loc8)
      %38 = tensor.empty(%size0) : tensor<2x?xf32> loc(#loc8)
      %39 = linalg.fill ins(%37 : f32) outs(%38 : tensor<2x?xf32>) -> tensor<2x?xf32> loc(#loc8)
      %40 = linalg.generic {indexing_maps = [#map5, #map7], iterator_types = ["parallel", "parallel", "reduction"]} ins(%36 : tensor<2x?x5xf32>) outs(%39 : tensor<2x?xf32>) {
      ^bb0(%in0: f32, %out: f32):
        %s0 = arith.maximumf %out, %in0 : f32 loc(#loc8)
        linalg.yield %s0 : f32 loc(#loc8)
      } -> tensor<2x?xf32> loc(#loc8)
      %41 = tensor.empty(%size0) : tensor<2x?x5xf32> loc(#loc8)
      %42 = linalg.generic {indexing_maps = [#map5, #map7, #map5], iterator_types = ["parallel", "parallel", "parallel"]} ins(%36, %40 : tensor<2x?x5xf32>, tensor<2x?xf32>) outs(%41 : tensor<2x?x5xf32>) {
      ^bb0(%in0: f32, %in1: f32, %out: f32):
        %s0 = arith.subf %in0, %in1 : f32 loc(#loc8)
        %s1 = math.exp %s0 : f32 loc(#loc8)
        linalg.yield %s1 : f32 loc(#loc8)
      } -> tensor<2x?x5xf32> loc(#loc8)
      %43 = arith.constant 0.0 : f32 loc(#loc8)
      %44 = tensor.empty(%size0) : tensor<2x?xf32> loc(#loc8)
      %45 = linalg.fill ins(%43 : f32) outs(%44 : tensor<2x?xf32>) -> tensor<2x?xf32> loc(#loc8)
      %46 = linalg.generic {indexing_maps = [#map5, #map7], iterator_types = ["parallel", "parallel", "reduction"]} ins(%42 : tensor<2x?x5xf32>) outs(%45 : tensor<2x?xf32>) {
      ^bb0(%in0: f32, %out: f32):
        %s0 = arith.addf %out, %in0 : f32 loc(#loc8)
        linalg.yield %s0 : f32 loc(#loc8)
      } -> tensor<2x?xf32> loc(#loc8)
      %47 = tensor.empty(%size0) : tensor<2x?x5xf32> loc(#loc8)
      %48 = linalg.generic {indexing_maps = [#map5, #map7, #map5], iterator_types = ["parallel", "parallel", "parallel"]} ins(%42, %46 : tensor<2x?x5xf32>, tensor<2x?xf32>) outs(%47 : tensor<2x?x5xf32>) {
      ^bb0(%in0: f32, %in1: f32, %out: f32):
        %s0 = arith.divf %in0, %in1 : f32 loc(#loc8)
        linalg.yield %s0 : f32 loc(#loc8)
      } -> tensor<2x?x5xf32> loc(#loc8)
      %49 = tensor.empty(%size0) : tensor<2x?x2xf32> loc(#loc8)
      %50 = tensor.empty(%size0) : tensor<2x?x2xi64> loc(#loc8)
      %51, %52 = compute.top_k dim 2 ins(%48 : tensor<2x?x5xf32>) outs(%49, %50 : tensor<2x?x2xf32>, tensor<2x?x2xi64>) -> tensor<2x?x2xf32>, tensor<2x?x2xi64> loc(#loc8)
      dtensor.yield %36, %51, %52 : tensor<2x?x5xf32>, tensor<2x?x2xf32>, tensor<2x?x2xi64> loc(#loc6)
    } loc(#loc6)
    dtensor.yield %31, %53, %54, %55 : tensor<2x?x6xf32>, tensor<2x?x5xf32>, tensor<2x?x2xf32>, tensor<2x?x2xi64> loc(#loc0)
  } loc(#loc0)
  return %56, %57, %58, %59 : tensor<2x?x6xf32>, tensor<2x?x5xf32>, tensor<2x?x2xf32>, tensor<2x?x2xi64> loc(#loc0)
} loc(#loc0)
}
