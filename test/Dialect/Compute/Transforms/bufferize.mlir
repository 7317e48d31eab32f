// RUN: dtensor-opt %s --dtensor-decompose --dtensor-fuse --dtensor-bufferize | FileCheck %s

#mesh = #dtensor.mesh<tp = 2>
!row = tensor<8xf32>

// CHECK-LABEL: @an_argument_is_never_written
// CHECK:       %[[Y:.*]] = memref.alloc
// CHECK:       ins(%arg0 : memref<8xf32>) outs(%[[Y]]
// CHECK:       compute.scatter {{.*}} outs(%[[Y]]
func.func @an_argument_is_never_written(%x: !row, %i: tensor<8xi64>, %u: !row) -> !row {
  %y = compute.scatter dim 0 ins(%i, %u : tensor<8xi64>, !row) outs(%x : !row) -> !row
  return %y : !row
}

// CHECK-LABEL: @concatenated_values_are_computed_in_place
// CHECK:       %[[Y:.*]] = memref.alloc() : memref<16xf32>
// CHECK-NEXT:  %[[LOW:.*]] = memref.subview %[[Y]][0]
// CHECK-NEXT:  linalg.generic {{.*}} outs(%[[LOW]]
// CHECK:       %[[HIGH:.*]] = memref.subview %[[Y]][8]
// CHECK-NEXT:  linalg.generic {{.*}} outs(%[[HIGH]]
// CHECK-NOT:   linalg.generic
// CHECK:       return %[[Y]]
func.func @concatenated_values_are_computed_in_place(%x: !row) -> tensor<16xf32> {
  %a = arith.negf %x : !row
  %b = math.exp %x : !row
  %y = tensor.concat dim(0) %a, %b : (!row, !row) -> tensor<16xf32>
  return %y : tensor<16xf32>
}

// CHECK-LABEL: @a_buffer_in_flight_is_left_alone
// CHECK:       collective.all_reduce <sum> %[[SENT:.*]] into %[[SUM:.*]] over
// CHECK-NEXT:  %[[COPY:.*]] = memref.alloc
// CHECK:       compute.scatter {{.*}} outs(%[[COPY]]
// CHECK-NEXT:  collective.wait %{{.*}} keeping(%[[SENT]], %[[SUM]]
func.func @a_buffer_in_flight_is_left_alone(%x: !row, %i: tensor<8xi64>) -> (!row, !row)
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %n = arith.negf %x : !row
  %f = collective.all_reduce <sum> %n over ["tp"] : !row -> !row
  %y = compute.scatter dim 0 ins(%i, %x : tensor<8xi64>, !row) outs(%n : !row) -> !row
  %s = collective.wait %f : !row
  return %y, %s : !row, !row
}

// CHECK-LABEL: @strided_operands_are_packed
// CHECK:       collective.all_gather %{{.*}} : memref<4xf32> -> memref<2x4xf32>
// CHECK:       compute.fallback "f" id 0 ins(%{{.*}} : memref<4xf32>)
func.func @strided_operands_are_packed(%x: !row) -> (tensor<2x4xf32>, !row)
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %even = tensor.extract_slice %x[0] [4] [2] : !row to tensor<4xf32>
  %f = collective.all_gather %even over ["tp"] : tensor<4xf32> -> tensor<2x4xf32>
  %all = collective.wait %f : tensor<2x4xf32>
  %y = compute.fallback "f" id 0 ins(%even : tensor<4xf32>) outs(%x : !row) -> !row
  return %all, %y : tensor<2x4xf32>, !row
}
