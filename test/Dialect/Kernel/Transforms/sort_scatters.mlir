// RUN: dtensor-opt %s --dtensor-decompose --dtensor-fuse --dtensor-shrink-scatters --dtensor-bufferize --dtensor-sort-scatters \
// RUN:   | dtensor-opt | FileCheck %s

// CHECK-LABEL: func.func @repeated_indices_are_sorted_once
// CHECK-NOT:   memref<99x8xi64>
// CHECK:       compute.top_k smallest dim 0 ins(%{{.*}} : memref<99x1xi64>) outs(%[[TARGETS:.*]], %[[ORDER:.*]] :
// CHECK-NEXT:  kernel.sorted_scatter accumulate dim 0 %arg1 by %[[TARGETS]], %[[ORDER]] into
func.func @repeated_indices_are_sorted_once(%tokens: tensor<99xi64>, %updates: tensor<99x8xf32>) -> tensor<50x8xf32> {
  %empty = tensor.empty() : tensor<99x8xi64>
  %indices = linalg.broadcast ins(%tokens : tensor<99xi64>) outs(%empty : tensor<99x8xi64>) dimensions = [1]
  %zero = arith.constant dense<0.0> : tensor<50x8xf32>
  %y = compute.scatter accumulate dim 0 ins(%indices, %updates : tensor<99x8xi64>, tensor<99x8xf32>)
      outs(%zero : tensor<50x8xf32>) -> tensor<50x8xf32>
  return %y : tensor<50x8xf32>
}

// CHECK-LABEL: func.func @unique_indices
// CHECK-NOT:   compute.top_k
// CHECK:       compute.scatter unique
func.func @unique_indices(%indices: tensor<99xi64>, %updates: tensor<99xf32>, %x: tensor<200xf32>) -> tensor<200xf32> {
  %y = compute.scatter unique dim 0 ins(%indices, %updates : tensor<99xi64>, tensor<99xf32>)
      outs(%x : tensor<200xf32>) -> tensor<200xf32>
  return %y : tensor<200xf32>
}

// CHECK-LABEL: func.func @few_updates_a_row
// CHECK:       compute.scatter
func.func @few_updates_a_row(%indices: tensor<99x2xi64>, %updates: tensor<99x2xf32>, %x: tensor<99x8xf32>) -> tensor<99x8xf32> {
  %y = compute.scatter dim 1 ins(%indices, %updates : tensor<99x2xi64>, tensor<99x2xf32>)
      outs(%x : tensor<99x8xf32>) -> tensor<99x8xf32>
  return %y : tensor<99x8xf32>
}
