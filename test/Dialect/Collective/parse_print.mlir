// RUN: dtensor-opt %s | dtensor-opt | FileCheck %s
// RUN: dtensor-opt %s --canonicalize | FileCheck %s --check-prefix=FOLD

#mesh = #dtensor.mesh<dp = 2, tp = 2, one = 1>

// CHECK-LABEL: @on_tensors
// CHECK: collective.coordinate "tp"
// CHECK: collective.all_reduce <max> %arg0 over ["tp"] for "a test" : tensor<8xf32> -> tensor<8xf32>
// CHECK: collective.all_gather %arg0 over ["dp", "tp"] : tensor<8xf32> -> tensor<4x8xf32>
// CHECK: collective.reduce_scatter <sum> %arg1 over ["dp"] : tensor<2x?xf32> -> tensor<?xf32>
// CHECK: collective.all_to_all %arg1 over ["tp"] : tensor<2x?xf32> -> tensor<2x?xf32>
// CHECK: %[[F:.*]] = collective.permute [0, 2, 1, 3] %arg0 over ["dp", "tp"]
// CHECK: collective.wait %[[F]] : tensor<8xf32>
// FOLD-LABEL: @on_tensors
// FOLD-COUNT-5: collective.{{.*}} over
// FOLD-NEXT: collective.wait
func.func @on_tensors(%x: tensor<8xf32>, %y: tensor<2x?xf32>) attributes {dtensor.mesh = #mesh} {
  %i = collective.coordinate "tp"
  %0 = collective.all_reduce <max> %x over ["tp"] for "a test" : tensor<8xf32> -> tensor<8xf32>
  %1 = collective.all_gather %x over ["dp", "tp"] : tensor<8xf32> -> tensor<4x8xf32>
  %2 = collective.reduce_scatter <sum> %y over ["dp"] : tensor<2x?xf32> -> tensor<?xf32>
  %3 = collective.all_to_all %y over ["tp"] : tensor<2x?xf32> -> tensor<2x?xf32>
  %4 = collective.permute [0, 2, 1, 3] %x over ["dp", "tp"] : tensor<8xf32> -> tensor<8xf32>
  %5 = collective.wait %4 : tensor<8xf32>
  return
}

// CHECK-LABEL: @on_buffers
// CHECK: %[[F:.*]] = collective.all_gather %arg0 into %arg1 over ["tp"] : memref<8xf32> -> memref<2x8xf32>
// CHECK: collective.wait %[[F]] keeping(%arg0, %arg1 : memref<8xf32>, memref<2x8xf32>) : memref<2x8xf32>
// FOLD-LABEL: @on_buffers
// FOLD-NEXT: collective.all_gather
// FOLD-NEXT: collective.wait
func.func @on_buffers(%x: memref<8xf32>, %y: memref<2x8xf32>) attributes {dtensor.mesh = #mesh} {
  %0 = collective.all_gather %x into %y over ["tp"] : memref<8xf32> -> memref<2x8xf32>
  collective.wait %0 keeping(%x, %y : memref<8xf32>, memref<2x8xf32>) : memref<2x8xf32>
  return
}

// FOLD-LABEL: @nothing_changes
// FOLD-NEXT: return %arg0
func.func @nothing_changes(%x: tensor<8xf32>) -> tensor<8xf32> attributes {dtensor.mesh = #mesh} {
  %0 = collective.all_reduce <sum> %x over ["one"] : tensor<8xf32> -> tensor<8xf32>
  %1 = collective.wait %0 : tensor<8xf32>
  %2 = collective.permute [0, 1] %1 over ["tp"] : tensor<8xf32> -> tensor<8xf32>
  %3 = collective.wait %2 : tensor<8xf32>
  return %3 : tensor<8xf32>
}
