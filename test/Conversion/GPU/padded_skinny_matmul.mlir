// RUN: dtensor-opt %s --dtensor-spmd=gpu --dtensor-to-buffers=gpu --dtensor-outline-gpu | FileCheck %s

// Three rows are padded to four for the reduce-scatter, and then widened. No kernel of the matmul's
// can read that padding.
// CHECK: collective.reduce_scatter {{.*}} memref<4x1x256xf32>
// CHECK: nvvm.mma.sync
#k = #dtensor.layout<<tp = 4>, [shard(1)]>
#rows = #dtensor.layout<<tp = 4>, [shard(0)]>
#a = affine_map<(m, n, k) -> (m, k)>
#b = affine_map<(m, n, k) -> (n, k)>
#o = affine_map<(m, n, k) -> (m, n)>
#i = affine_map<(m, n) -> (m, n)>
!X = tensor<3x256xbf16>
!I = tensor<3x4096xbf16>
!F = tensor<3x256xf32>
!W = tensor<256x4096xbf16>
func.func @forward(%x: !I {dtensor.layout = #k}, %w: !W {dtensor.layout = #k}) -> (!X {dtensor.layout = #rows}) attributes {dtensor.reduce_dtype = f32} {
  %z = arith.constant 0.0 : f32
  %e = tensor.empty() : !F
  %e2 = tensor.empty() : !X
  %f = linalg.fill ins(%z : f32) outs(%e : !F) -> !F
  %m = linalg.generic {indexing_maps = [#a, #b, #o], iterator_types = ["parallel", "parallel", "reduction"]} ins(%x, %w : !I, !W) outs(%f : !F) {
  ^bb0(%p: bf16, %q: bf16, %o: f32):
    %p2 = arith.extf %p : bf16 to f32
    %q2 = arith.extf %q : bf16 to f32
    %t = arith.mulf %p2, %q2 : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> !F
  %r = linalg.generic {indexing_maps = [#i, #i], iterator_types = ["parallel", "parallel"]} ins(%m : !F) outs(%e2 : !X) {
  ^bb0(%p: f32, %o: bf16):
    %t = arith.truncf %p fastmath<reassoc> : f32 to bf16
    linalg.yield %t : bf16
  } -> !X
  return %r : !X
}
