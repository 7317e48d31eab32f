// RUN: dtensor-opt %s --dtensor-decompose | FileCheck %s

// CHECK-LABEL: @concat_copies_into_slices
// CHECK:       %[[EMPTY:.*]] = tensor.empty() : tensor<5xf32>
// CHECK:       %[[SLICE:.*]] = tensor.extract_slice %[[EMPTY]][0] [2]
// CHECK:       %[[COPY:.*]] = linalg.generic {{.*}} ins(%arg0 {{.*}} outs(%[[SLICE]]
// CHECK:       %[[HALF:.*]] = tensor.insert_slice %[[COPY]] into %[[EMPTY]][0] [2]
// CHECK:       tensor.extract_slice %[[HALF]][2] [3]
// CHECK-NOT:   tensor.concat
func.func @concat_copies_into_slices(%a: tensor<2xf32>, %b: tensor<3xf32>) -> tensor<5xf32> {
  %y = tensor.concat dim(0) %a, %b : (tensor<2xf32>, tensor<3xf32>) -> tensor<5xf32>
  return %y : tensor<5xf32>
}

// CHECK-LABEL: @each_reduction_fills_its_own_init
// CHECK:       %[[FIRST:.*]] = linalg.generic {{.*}} outs(%{{.*}} : tensor<f32>)
// CHECK:       ins(%arg0 : tensor<4xf32>) outs(%[[FIRST]]
// CHECK:       tensor.empty
// CHECK-NEXT:  %[[SECOND:.*]] = linalg.generic
// CHECK:       ins(%arg0 : tensor<4xf32>) outs(%[[SECOND]]
func.func @each_reduction_fills_its_own_init(%x: tensor<4xf32>) -> (tensor<f32>, tensor<f32>) {
  %one = arith.constant dense<1.0> : tensor<f32>
  %sum = linalg.reduce { arith.addf } ins(%x : tensor<4xf32>) outs(%one : tensor<f32>) dimensions = [0]
  %product = linalg.reduce { arith.mulf } ins(%x : tensor<4xf32>) outs(%one : tensor<f32>) dimensions = [0]
  return %sum, %product : tensor<f32>, tensor<f32>
}

// CHECK-LABEL: @nccl_has_no_i16
// CHECK:       arith.extsi %{{.*}} : i16 to i32
// CHECK:       collective.all_reduce <sum> {{.*}} -> tensor<4xi32>
// CHECK:       arith.trunci %{{.*}} : i32 to i16
func.func @nccl_has_no_i16(%x: tensor<4xi16>) -> tensor<4xi16>
    attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %f = collective.all_reduce <sum> %x over ["tp"] : tensor<4xi16> -> tensor<4xi16>
  %y = collective.wait %f : tensor<4xi16>
  return %y : tensor<4xi16>
}
