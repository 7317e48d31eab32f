// RUN: dtensor-opt %s --dtensor-outline-gpu | FileCheck %s

// Shared memory has room for the reductions of 16 rows. With uneven shards only the host can count them, and it then
// launches no block.
// CHECK-DAG: a skinny matmul has more than 16 tokens
// CHECK-DAG: a skinny matmul reduces more than 16 rows
#mesh = #dtensor.mesh<tp = 2>
#whole = #dtensor.layout<#mesh, [replicate]>
#split = #dtensor.layout<#mesh, [shard(0)]>
#both = affine_map<(i, j) -> (i, j)>
func.func @main(%x: memref<?x8xbf16> {dtensor.global = tensor<3x8xbf16, #split>},
                %w: memref<8x4xbf16> {dtensor.global = tensor<8x4xbf16, #whole>},
                %r: memref<?x2xf32> {dtensor.global = tensor<35x2xf32, #split>})
    -> (memref<?x4xf32> {dtensor.global = tensor<3x4xf32, #split>}, memref<?xf32> {dtensor.global = tensor<35xf32, #split>})
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %zero = arith.constant 0.0 : f32
  %two = arith.constant 2 : index
  %most = arith.constant 18 : index
  %rank = collective.coordinate "tp"
  %tokens = arith.subi %two, %rank : index
  %count = arith.subi %most, %rank : index
  %y = memref.alloc(%tokens) : memref<?x4xf32>
  %z = memref.alloc(%count) : memref<?xf32>
  kernel.dispatch as <skinny_matmul> ins(%x, %w, %r : memref<?x8xbf16>, memref<8x4xbf16>, memref<?x2xf32>)
      outs(%y, %z : memref<?x4xf32>, memref<?xf32>) {
  ^bb0(%a: tensor<?x8xbf16>, %b: tensor<8x4xbf16>, %rows: tensor<?x2xf32>, %out: tensor<?x4xf32>, %other: tensor<?xf32>):
    %zeros = linalg.generic {indexing_maps = [#both], iterator_types = ["parallel", "parallel"]} outs(%out : tensor<?x4xf32>) {
    ^bb0(%old: f32):
      linalg.yield %zero : f32
    } -> tensor<?x4xf32>
    %sums = linalg.generic {indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (m, n)>],
                            iterator_types = ["parallel", "parallel", "reduction"]}
        ins(%a, %b : tensor<?x8xbf16>, tensor<8x4xbf16>) outs(%zeros : tensor<?x4xf32>) {
    ^bb0(%p: bf16, %q: bf16, %sum: f32):
      %0 = arith.extf %p : bf16 to f32
      %1 = arith.extf %q : bf16 to f32
      %2 = arith.mulf %0, %1 : f32
      %3 = arith.addf %sum, %2 : f32
      linalg.yield %3 : f32
    } -> tensor<?x4xf32>
    %start = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]} outs(%other : tensor<?xf32>) {
    ^bb0(%old: f32):
      linalg.yield %zero : f32
    } -> tensor<?xf32>
    %totals = linalg.generic {indexing_maps = [#both, affine_map<(i, j) -> (i)>], iterator_types = ["parallel", "reduction"]}
        ins(%rows : tensor<?x2xf32>) outs(%start : tensor<?xf32>) {
    ^bb0(%term: f32, %total: f32):
      %0 = arith.addf %total, %term : f32
      linalg.yield %0 : f32
    } -> tensor<?xf32>
    kernel.yield %sums, %totals : tensor<?x4xf32>, tensor<?xf32>
  }
  return %y, %z : memref<?x4xf32>, memref<?xf32>
}
