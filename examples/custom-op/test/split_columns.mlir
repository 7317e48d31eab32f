// With the columns split, each result is completed by its own reduction.

// RUN: stats-opt %s --dtensor-spmd | FileCheck %s
// CHECK:     %[[SUM:[^,]+]], %[[MAX:.+]] = stats.rows %{{.+}} : (tensor<6x?xf32>)
// CHECK-DAG: collective.all_reduce <sum> %[[SUM]] over ["tp"]
// CHECK-DAG: collective.all_reduce <max> %[[MAX]] over ["tp"]

// Four ranks hold 3, 3, 3 and 0 columns, and give one device's answer.
// RUN: stats-opt %s --stats-spmd -o %t.ranks.mlir
// RUN: stats-opt %s --stats-lower -o %t.whole.mlir
// RUN: dtensor-run %t.ranks.mlir --reference=%t.whole.mlir

#columns = #dtensor.layout<<tp = 4>, [shard(1)]>
func.func @forward(%x: tensor<6x9xf32> {dtensor.layout = #columns}) -> (tensor<6xf32>, tensor<6xf32>) {
  %sum, %max = stats.rows %x : (tensor<6x9xf32>) -> (tensor<6xf32>, tensor<6xf32>)
  return %sum, %max : tensor<6xf32>, tensor<6xf32>
}
