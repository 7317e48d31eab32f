// RUN: dtensor-opt %s --dtensor-decompose --dtensor-shrink-scatters | FileCheck %s

!Table = tensor<50x8xf32>
func.func @main(%tokens: tensor<9xi64>, %rows: tensor<9x8xf32>) -> tensor<25x8xf32> {
  %wide = tensor.empty() : tensor<9x8xi64>
  %at = linalg.broadcast ins(%tokens : tensor<9xi64>) outs(%wide : tensor<9x8xi64>) dimensions = [1]
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : !Table
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !Table) -> !Table
  %table = compute.scatter accumulate dim 0 ins(%at, %rows : tensor<9x8xi64>, tensor<9x8xf32>)
      outs(%zeros : !Table) -> !Table
  %shard = tensor.extract_slice %table[25, 0] [25, 8] [1, 1] : !Table to tensor<25x8xf32>
  return %shard : tensor<25x8xf32>
}

// CHECK-NOT:  tensor<50x8xf32>
// CHECK:      %[[SHARD:.*]] = compute.scatter {{.*}} : tensor<9x1xi64>, tensor<9x8xf32>) {{.*}} -> tensor<25x8xf32>
// CHECK-NEXT: return %[[SHARD]]
