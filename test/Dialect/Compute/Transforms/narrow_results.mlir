// RUN: dtensor-opt %s --dtensor-narrow-results | FileCheck %s

#all = affine_map<(b, h, q, w) -> (b, h, q, w)>
#each = {indexing_maps = [#all, #all], iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
!Q = tensor<1x2x5x8xbf16>
!Wide = tensor<1x2x5x8xf32>
!L = tensor<1x2x5xf32>

// The second gradient is also read in f32, and the third is negated.
// CHECK-LABEL: @only_what_is_just_rounded
// CHECK: %[[D:.*]]:3 = compute.attention_backward {{.*}} -> tensor<1x2x5x8xbf16>, tensor<1x2x5x8xf32>, tensor<1x2x5x8xf32>
// CHECK: return %[[D]]#0,
func.func @only_what_is_just_rounded(%q: !Q, %lse: !L, %w: !Wide) -> (!Q, !Q, !Wide, !Q) {
  %d:3 = compute.attention_backward scale 0.5 ins(%q, %q, %q, %q, %lse, %q : !Q, !Q, !Q, !Q, !L, !Q)
      outs(%w, %w, %w : !Wide, !Wide, !Wide) -> !Wide, !Wide, !Wide
  %dq = linalg.generic #each ins(%d#0 : !Wide) outs(%q : !Q) {
  ^bb0(%x: f32, %out: bf16):
    %y = arith.truncf %x : f32 to bf16
    linalg.yield %y : bf16
  } -> !Q
  %dk = linalg.generic #each ins(%d#1 : !Wide) outs(%q : !Q) {
  ^bb0(%x: f32, %out: bf16):
    %y = arith.truncf %x : f32 to bf16
    linalg.yield %y : bf16
  } -> !Q
  %dv = linalg.generic #each ins(%d#2 : !Wide) outs(%q : !Q) {
  ^bb0(%x: f32, %out: bf16):
    %y = arith.truncf %x : f32 to bf16
    %z = arith.negf %y : bf16
    linalg.yield %z : bf16
  } -> !Q
  return %dq, %dk, %d#1, %dv : !Q, !Q, !Wide, !Q
}

#row = affine_map<(i) -> (i)>
#rows = {indexing_maps = [#row, #row], iterator_types = ["parallel"]}

// The second destination may have values that bf16 lacks.
// CHECK-LABEL: @only_a_scatter_to_an_exact_destination
// CHECK: compute.scatter {{.*}} tensor<9xf32>) {{.*}} -> tensor<4xbf16>
// CHECK: compute.scatter {{.*}} -> tensor<4xf32>
func.func @only_a_scatter_to_an_exact_destination(%at: tensor<9xi64>, %terms: tensor<9xf32>,
    %wide: tensor<4xf32>, %e: tensor<4xbf16>) -> (tensor<4xbf16>, tensor<4xbf16>) {
  %zero = arith.constant 0.0 : f32
  %zeros = linalg.fill ins(%zero : f32) outs(%wide : tensor<4xf32>) -> tensor<4xf32>
  %a = compute.scatter accumulate dim 0 ins(%at, %terms : tensor<9xi64>, tensor<9xf32>)
      outs(%zeros : tensor<4xf32>) -> tensor<4xf32>
  %b = compute.scatter accumulate dim 0 ins(%at, %terms : tensor<9xi64>, tensor<9xf32>)
      outs(%wide : tensor<4xf32>) -> tensor<4xf32>
  %c = linalg.generic #rows ins(%a : tensor<4xf32>) outs(%e : tensor<4xbf16>) {
  ^bb0(%x: f32, %out: bf16):
    %y = arith.truncf %x : f32 to bf16
    linalg.yield %y : bf16
  } -> tensor<4xbf16>
  %d = linalg.generic #rows ins(%b : tensor<4xf32>) outs(%e : tensor<4xbf16>) {
  ^bb0(%x: f32, %out: bf16):
    %y = arith.truncf %x : f32 to bf16
    linalg.yield %y : bf16
  } -> tensor<4xbf16>
  return %c, %d : tensor<4xbf16>, tensor<4xbf16>
}
