// RUN: dtensor-opt %s --dtensor-spmd=gpu --dtensor-to-buffers=gpu | FileCheck %s
// RUN: dtensor-opt %s --dtensor-narrow-results | not dtensor-compile - -o %t.so 2>&1 | FileCheck %s --check-prefix=CPU

// On a GPU the matmul writes the result itself.
// CHECK-NOT: f32
// CHECK:     compute.grouped_matmul {{.*}} outs(%{{.*}} : tensor<9x4xbf16>)
// CHECK-NOT: linalg.generic

// CPU: error: {{.*}}needs an f32 result on the CPU

#same = affine_map<(i, j) -> (i, j)>
!X = tensor<9x4xbf16>
!Wide = tensor<9x4xf32>
func.func @forward(%x: !X, %w: tensor<3x4x4xbf16>, %b: tensor<3x2xi64>) -> !X {
  %init = tensor.empty() : !Wide
  %wide = compute.grouped_matmul ins(%x, %w, %b : !X, tensor<3x4x4xbf16>, tensor<3x2xi64>)
      outs(%init : !Wide) -> !Wide
  %y = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel", "parallel"]}
      ins(%wide : !Wide) outs(%x : !X) {
  ^bb0(%in: f32, %out: bf16):
    %rounded = arith.truncf %in : f32 to bf16
    linalg.yield %rounded : bf16
  } -> !X
  return %y : !X
}
