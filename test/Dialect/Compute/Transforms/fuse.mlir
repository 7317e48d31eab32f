// RUN: dtensor-opt %s --dtensor-decompose --dtensor-fuse --mlir-print-local-scope | FileCheck %s

!matrix = tensor<8x8xf32>

// CHECK-LABEL: @a_diamond_is_one_op_with_one_exp
// CHECK:       linalg.generic
// CHECK-NEXT:  ^bb0
// CHECK-NEXT:  math.exp
// CHECK-NEXT:  arith.negf
// CHECK-NEXT:  arith.mulf
// CHECK-NOT:   linalg.generic
func.func @a_diamond_is_one_op_with_one_exp(%x: !matrix) -> !matrix {
  %e = math.exp %x : !matrix
  %n = arith.negf %e : !matrix
  %y = arith.mulf %e, %n : !matrix
  return %y : !matrix
}

// CHECK-LABEL: @a_broadcast_value_is_computed_once
// CHECK:       %[[ROW:.*]] = linalg.generic
// CHECK:         math.rsqrt
// CHECK:       linalg.generic {{.*}} -> (d0)>{{.*}} ins(%arg0, %[[ROW]]
// CHECK-NOT:   linalg.generic
func.func @a_broadcast_value_is_computed_once(%x: !matrix, %v: tensor<8xf32>) -> !matrix {
  %r = math.rsqrt %v : tensor<8xf32>
  %b = linalg.broadcast ins(%r : tensor<8xf32>) outs(%x : !matrix) dimensions = [1]
  %y = arith.mulf %x, %b : !matrix
  return %y : !matrix
}

// One input is read twice, in place of a result that is written once and read twice.
// CHECK-LABEL: @a_cheap_op_on_one_tensor_is_repeated
// CHECK-COUNT-2: arith.mulf
// CHECK-NOT:   linalg.generic
// CHECK:       return
func.func @a_cheap_op_on_one_tensor_is_repeated(%x: !matrix) -> (!matrix, !matrix) {
  %square = arith.mulf %x, %x : !matrix
  %a = math.exp %square : !matrix
  %b = math.tanh %square : !matrix
  return %a, %b : !matrix, !matrix
}

// CHECK-LABEL: @a_cheap_op_on_two_tensors_is_stored
// CHECK:       arith.mulf
// CHECK-NOT:   arith.mulf
// CHECK:       return
func.func @a_cheap_op_on_two_tensors_is_stored(%x: !matrix, %y: !matrix) -> (!matrix, !matrix) {
  %product = arith.mulf %x, %y : !matrix
  %a = math.exp %product : !matrix
  %b = math.tanh %product : !matrix
  return %a, %b : !matrix, !matrix
}

// CHECK-LABEL: @a_pattern_is_never_stored
// CHECK:       linalg.generic {{.*}} ["parallel", "reduction"]{{.*}} ins(%arg1, %arg2 :
// CHECK:         arith.select
// CHECK:       linalg.generic {{.*}} ins(%arg1, %arg2, %arg0 :
// CHECK:         arith.select
// CHECK-NOT:   linalg.generic
func.func @a_pattern_is_never_stored(%x: !matrix, %rows: tensor<8xi64>, %columns: tensor<8xi64>,
    %init: tensor<8xf32>) -> (!matrix, tensor<8xf32>) {
  %empty = tensor.empty() : tensor<8x8xi64>
  %i = linalg.broadcast ins(%rows : tensor<8xi64>) outs(%empty : tensor<8x8xi64>) dimensions = [1]
  %j = linalg.broadcast ins(%columns : tensor<8xi64>) outs(%empty : tensor<8x8xi64>) dimensions = [0]
  %hit = arith.cmpi eq, %i, %j : tensor<8x8xi64>
  %one = arith.constant dense<1.0> : !matrix
  %zero = arith.constant dense<0.0> : !matrix
  %hot = arith.select %hit, %one, %zero : tensor<8x8xi1>, !matrix
  %s = linalg.reduce { arith.addf } ins(%hot : !matrix) outs(%init : tensor<8xf32>) dimensions = [1]
  %y = arith.subf %hot, %x : !matrix
  return %y, %s : !matrix, tensor<8xf32>
}

// CHECK-LABEL: @summed_matmuls_accumulate
// CHECK:       %[[FIRST:.*]] = linalg.generic {{.*}} ins(%arg0, %arg1 :
// CHECK:       %[[SUM:.*]] = linalg.generic {{.*}} ins(%arg1, %arg0 : {{.*}}) outs(%[[FIRST]] :
// CHECK-NOT:   linalg.generic
// CHECK:       return %[[SUM]]
func.func @summed_matmuls_accumulate(%x: !matrix, %y: !matrix) -> !matrix {
  %zero = arith.constant 0.0 : f32
  %zeros = linalg.fill ins(%zero : f32) outs(%x : !matrix) -> !matrix
  %xy = linalg.matmul ins(%x, %y : !matrix, !matrix) outs(%zeros : !matrix) -> !matrix
  %yx = linalg.matmul ins(%y, %x : !matrix, !matrix) outs(%zeros : !matrix) -> !matrix
  %sum = arith.addf %yx, %xy : !matrix
  return %sum : !matrix
}

// CHECK-LABEL: @a_matmul_takes_transposes_and_no_arithmetic
// CHECK:       %[[EXP:.*]] = linalg.generic
// CHECK:         math.exp
// CHECK:       linalg.generic {{.*}} -> (d0, d2)>, {{.*}} -> (d1, d2)>, {{.*}} ins(%[[EXP]], %arg1
// CHECK-NOT:   linalg.generic
func.func @a_matmul_takes_transposes_and_no_arithmetic(%x: !matrix, %w: !matrix, %init: !matrix) -> !matrix {
  %e = math.exp %x : !matrix
  %t = linalg.transpose ins(%w : !matrix) outs(%init : !matrix) permutation = [1, 0]
  %y = linalg.matmul ins(%e, %t : !matrix, !matrix) outs(%init : !matrix) -> !matrix
  return %y : !matrix
}

!batch = tensor<8x8x8xf32>

// CHECK-LABEL: @no_library_takes_a_batch_with_stride_one
// CHECK:       %[[COPY:.*]] = linalg.generic
// CHECK:       linalg.generic {{.*}} ins(%[[COPY]], %arg1
func.func @no_library_takes_a_batch_with_stride_one(%x: !batch, %w: !batch, %init: !batch) -> !batch {
  %t = linalg.transpose ins(%x : !batch) outs(%init : !batch) permutation = [2, 0, 1]
  %y = linalg.batch_matmul ins(%t, %w : !batch, !batch) outs(%init : !batch) -> !batch
  return %y : !batch
}
