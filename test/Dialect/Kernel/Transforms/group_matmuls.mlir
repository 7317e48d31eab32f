// RUN: dtensor-opt %s --dtensor-decompose --dtensor-fuse --dtensor-form-dispatches \
// RUN:   --dtensor-choose-strategies --dtensor-group-dispatches | dtensor-opt | FileCheck %s

!matrix = tensor<8x8xf32>

// CHECK-LABEL: func.func @users_go_behind_the_group
// CHECK:       kernel.dispatch as <side_by_side> ins(%arg0, %arg1, %arg2 :
// CHECK-NOT:     math.tanh
// CHECK:       kernel.dispatch as <elementwise>
// CHECK:       math.tanh
func.func @users_go_behind_the_group(%x: !matrix, %v: !matrix, %w: !matrix) -> (!matrix, !matrix) {
  %zero = arith.constant dense<0.0> : !matrix
  %a = linalg.matmul ins(%x, %v : !matrix, !matrix) outs(%zero : !matrix) -> !matrix
  %t = math.tanh %a : !matrix
  %b = linalg.matmul ins(%x, %w : !matrix, !matrix) outs(%zero : !matrix) -> !matrix
  return %t, %b : !matrix, !matrix
}

// CHECK-LABEL: func.func @one_needs_the_other
// CHECK-NOT:   side_by_side
// CHECK:       return
func.func @one_needs_the_other(%x: !matrix, %w: !matrix) -> !matrix {
  %zero = arith.constant dense<0.0> : !matrix
  %a = linalg.matmul ins(%x, %w : !matrix, !matrix) outs(%zero : !matrix) -> !matrix
  %t = math.tanh %a : !matrix
  %b = linalg.matmul ins(%x, %t : !matrix, !matrix) outs(%zero : !matrix) -> !matrix
  return %b : !matrix
}

// One matmul reduces over the columns of the shared input, and the other over its rows.
// CHECK-LABEL: func.func @an_operand_in_two_roles
// CHECK-NOT:   side_by_side
// CHECK:       return
func.func @an_operand_in_two_roles(%x: !matrix, %v: !matrix, %w: !matrix) -> (!matrix, !matrix) {
  %zero = arith.constant dense<0.0> : !matrix
  %a = linalg.matmul ins(%x, %v : !matrix, !matrix) outs(%zero : !matrix) -> !matrix
  %b = linalg.matmul ins(%w, %x : !matrix, !matrix) outs(%zero : !matrix) -> !matrix
  return %a, %b : !matrix, !matrix
}

// CHECK-LABEL: func.func @a_collective_starts_on_time
// CHECK-NOT:   side_by_side
// CHECK:       return
func.func @a_collective_starts_on_time(%x: !matrix, %v: !matrix, %w: !matrix) -> (!matrix, !matrix)
    attributes {dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %zero = arith.constant dense<0.0> : !matrix
  %a = linalg.matmul ins(%x, %v : !matrix, !matrix) outs(%zero : !matrix) -> !matrix
  %f = collective.all_reduce <sum> %a over ["tp"] : !matrix -> !matrix
  %b = linalg.matmul ins(%x, %w : !matrix, !matrix) outs(%zero : !matrix) -> !matrix
  %s = collective.wait %f : !matrix
  return %s, %b : !matrix, !matrix
}

!large = tensor<1024x1024xf32>

// The tanh would have to wait, and its input would stay alive meanwhile.
// CHECK-LABEL: func.func @large_results_are_not_all_kept_alive
// CHECK-NOT:   side_by_side
// CHECK:       math.tanh
// CHECK:       side_by_side
// CHECK-COUNT-3: arith.mulf
func.func @large_results_are_not_all_kept_alive(%x: !large, %w: !large) -> (!large, !large, !large, !large) {
  %zero = arith.constant dense<0.0> : !large
  %one = arith.constant dense<1.0> : !large
  %a = linalg.matmul ins(%x, %w : !large, !large) outs(%zero : !large) -> !large
  %t = math.tanh %a : !large
  %b = linalg.matmul ins(%x, %w : !large, !large) outs(%one : !large) -> !large
  %c = linalg.matmul ins(%x, %x : !large, !large) outs(%zero : !large) -> !large
  %d = linalg.matmul ins(%x, %x : !large, !large) outs(%one : !large) -> !large
  return %t, %b, %c, %d : !large, !large, !large, !large
}
