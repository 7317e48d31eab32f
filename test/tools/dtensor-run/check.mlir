// RUN: dtensor-run %s --check | FileCheck %s
// RUN: dtensor-compile %s -o %t.so
// RUN: dtensor-run %t.so --reference=%s | FileCheck %s

// The arguments depend on the seed, and on nothing else.
// RUN: dtensor-run %t.so --seed=1 > %t.first
// RUN: dtensor-run %t.so --seed=1 | diff - %t.first
// RUN: dtensor-run %t.so --seed=2 | not diff - %t.first

// CHECK:      result 0 'y': 5x3xf32 [shard(0), partial(sum)] = [{{.*}}, ...]
// CHECK-NEXT: result 1: 3xi64 [replicate, replicate] = [7, 7, 7]
// CHECK-NEXT: check passed: 6 rank(s) match the unsharded results

#mesh = #dtensor.mesh<dp = 3, tp = 2>
func.func @forward(
    %x: tensor<5x7xf32> {dtensor.layout = #dtensor.layout<#mesh, [shard(0), shard(1)]>},
    %w: tensor<7x3xf32> {dtensor.layout = #dtensor.layout<#mesh, [replicate, shard(0)]>},
    %ids: tensor<3xi64> {dtensor.range = array<i64: 7, 8>})
    -> (tensor<5x3xf32> {dtensor.name = "y",
                         dtensor.layout = #dtensor.layout<#mesh, [shard(0), partial(sum)]>},
        tensor<3xi64>) {
  %zero = arith.constant dense<0.0> : tensor<5x3xf32>
  %y = linalg.matmul ins(%x, %w : tensor<5x7xf32>, tensor<7x3xf32>)
      outs(%zero : tensor<5x3xf32>) -> tensor<5x3xf32>
  return %y, %ids : tensor<5x3xf32>, tensor<3xi64>
}
