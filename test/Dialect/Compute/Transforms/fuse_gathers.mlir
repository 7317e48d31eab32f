// RUN: dtensor-opt %s --dtensor-decompose --dtensor-fuse-gathers | FileCheck %s

// CHECK-LABEL: func.func @an_index_out_of_bounds_still_gives_zero
// CHECK:       %[[EXP:.*]] = math.exp
// CHECK:       %[[INSIDE:.*]] = arith.cmpi ult
// CHECK:       arith.select %[[INSIDE]], %[[EXP]]
func.func @an_index_out_of_bounds_still_gives_zero(%x: tensor<9xf32>, %ids: tensor<4xindex>, %e: tensor<4xf32>) -> tensor<4xf32> {
  %table = math.exp %x : tensor<9xf32>
  %y = linalg.map ins(%ids : tensor<4xindex>) outs(%e : tensor<4xf32>) (%id: index, %old: f32) {
    %element = tensor.extract %table[%id] : tensor<9xf32>
    linalg.yield %element : f32
  }
  return %y : tensor<4xf32>
}

// CHECK-LABEL: func.func @a_small_table_is_computed_once
// CHECK:       %[[TABLE:.*]] = linalg.generic
// CHECK:       tensor.extract %[[TABLE]]
func.func @a_small_table_is_computed_once(%x: tensor<3xf32>, %ids: tensor<4xindex>, %e: tensor<4xf32>) -> tensor<4xf32> {
  %table = math.exp %x : tensor<3xf32>
  %y = linalg.map ins(%ids : tensor<4xindex>) outs(%e : tensor<4xf32>) (%id: index, %old: f32) {
    %element = tensor.extract %table[%id] : tensor<3xf32>
    linalg.yield %element : f32
  }
  return %y : tensor<4xf32>
}

// CHECK-LABEL: func.func @a_sum_of_two_rows_is_unrolled
// CHECK-NOT:   "reduction"
// CHECK-COUNT-2: tensor.extract %arg0
// CHECK-NOT:   "reduction"
// CHECK:       return
func.func @a_sum_of_two_rows_is_unrolled(%rows: tensor<6x4xf32>, %ids: tensor<3x2xindex>) -> tensor<3x4xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<3x4xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<3x4xf32>) -> tensor<3x4xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(t, j, c) -> (t, j)>, affine_map<(t, j, c) -> (t, c)>],
      iterator_types = ["parallel", "reduction", "parallel"]}
      ins(%ids : tensor<3x2xindex>) outs(%zeros : tensor<3x4xf32>) {
  ^bb0(%id: index, %total: f32):
    %column = linalg.index 2 : index
    %term = tensor.extract %rows[%id, %column] : tensor<6x4xf32>
    %next = arith.addf %total, %term : f32
    linalg.yield %next : f32
  } -> tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}

// CHECK-LABEL: func.func @only_a_map_with_a_zero_has_the_size_of_a_loop
// CHECK:       %[[ELEMENT:.*]] = tensor.extract %arg0
// CHECK:       math.exp %[[ELEMENT]]
func.func @only_a_map_with_a_zero_has_the_size_of_a_loop(%x: tensor<9xf32>, %ids: tensor<4x1xindex>, %init: tensor<f32>) -> tensor<f32> {
  %table = math.exp %x : tensor<9xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i) -> (i, 0)>, affine_map<(i) -> ()>],
      iterator_types = ["reduction"]} ins(%ids : tensor<4x1xindex>) outs(%init : tensor<f32>) {
  ^bb0(%id: index, %total: f32):
    %term = tensor.extract %table[%id] : tensor<9xf32>
    %next = arith.addf %total, %term : f32
    linalg.yield %next : f32
  } -> tensor<f32>
  return %y : tensor<f32>
}
