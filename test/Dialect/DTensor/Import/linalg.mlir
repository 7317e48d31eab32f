// RUN: dtensor-opt %s --dtensor-import-linalg --mlir-print-local-scope | FileCheck %s

// CHECK-LABEL: func.func @reshape_keeps_what_it_can
// CHECK-SAME:    %[[X:[^:]*]]: tensor<2x?x4x6xf32> {dtensor.shape = affine_map<()[s0] -> (2, s0, 4, 6)>}
// CHECK-SAME:    index {dtensor.name = "arg0.1"
// CHECK:       %[[FLAT:.*]] = tensor.collapse_shape %[[X]] {{\[}}[0, 1], [2, 3]]
// CHECK:       tensor.expand_shape %[[FLAT]] {{\[}}[0], [1, 2]] {{.*}} into tensor<?x3x8xf32>
func.func @reshape_keeps_what_it_can(%x: tensor<2x?x4x6xf32>) -> tensor<?x3x8xf32> {
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i64
  %two = arith.constant 2 : i64
  %three = arith.constant 3 : i64
  %eight = arith.constant 8 : i64
  %dim = tensor.dim %x, %c1 : tensor<2x?x4x6xf32>
  %length = arith.index_cast %dim : index to i64
  %rows = arith.muli %length, %two : i64
  %negative = arith.cmpi slt, %rows, %zero : i64
  %size = arith.select %negative, %three, %rows : i64
  %shape = tensor.from_elements %size, %three, %eight : tensor<3xi64>
  %y = tensor.reshape %x(%shape) : (tensor<2x?x4x6xf32>, tensor<3xi64>) -> tensor<?x3x8xf32>
  return %y : tensor<?x3x8xf32>
}

// CHECK-LABEL: func.func @a_choice_that_the_sizes_leave_open_stays
// CHECK:       arith.select
func.func @a_choice_that_the_sizes_leave_open_stays(%x: tensor<?xf32>) -> index {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %dim = tensor.dim %x, %c0 : tensor<?xf32>
  %one = arith.cmpi sle, %dim, %c1 : index
  %size = arith.select %one, %c0, %dim : index
  return %size : index
}

// CHECK-LABEL: func.func @a_maximum_loses_its_position
// CHECK:       ^bb0(%{{[a-z]*}}: f32, %{{[a-z]*}}: f32):
// CHECK-NEXT:  arith.maximumf
// CHECK-NEXT:  linalg.yield
func.func @a_maximum_loses_its_position(%x: tensor<4xf32>, %m: tensor<f32>, %p: tensor<i64>) -> tensor<f32> {
  %r:2 = linalg.generic {iterator_types = ["reduction"],
      indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> ()>, affine_map<(i) -> ()>]}
      ins(%x : tensor<4xf32>) outs(%m, %p : tensor<f32>, tensor<i64>) {
  ^bb0(%in: f32, %max: f32, %at: i64):
    %0 = linalg.index 0 : index
    %1 = arith.index_cast %0 : index to i64
    %2 = arith.maximumf %in, %max : f32
    %3 = arith.cmpf ogt, %in, %max : f32
    %4 = arith.select %3, %1, %at : i64
    linalg.yield %2, %4 : f32, i64
  } -> (tensor<f32>, tensor<i64>)
  return %r#0 : tensor<f32>
}
