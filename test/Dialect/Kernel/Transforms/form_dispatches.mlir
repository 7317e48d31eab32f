// DEFINE: %{form} = dtensor-opt %s --dtensor-decompose --dtensor-fuse --remarks-filter=dtensor-fusion
// RUN: %{form} --dtensor-form-dispatches 2> %t.cpu | dtensor-opt | FileCheck %s --check-prefixes=CHECK,CPU
// RUN: %{form} --dtensor-form-dispatches=gpu 2> %t.gpu | dtensor-opt | FileCheck %s --check-prefixes=CHECK,GPU
// RUN: FileCheck %s --check-prefix=WHY < %t.gpu
// RUN: %{form} --dtensor-form-dispatches=gpu --cse 2> %t.cse | FileCheck %s --check-prefix=CSE

!X = tensor<256x32xf32>
!Rows = tensor<256xf32>
!Columns = tensor<32xf32>

// CHECK-LABEL: func.func @siblings_read_their_input_once
// CHECK:       kernel.dispatch ins(%arg0 : tensor<256x32xf32>)
// CHECK-NEXT:  ^bb0
// CHECK-NEXT:  %{{.*}}:2 = linalg.generic
// CHECK-NOT:   linalg.generic
// CHECK:       return
func.func @siblings_read_their_input_once(%x: !X) -> (!X, !X) {
  %a = math.exp %x : !X
  %b = math.tanh %x : !X
  return %a, %b : !X, !X
}

// CHECK-LABEL: func.func @a_reduction_stores_what_others_need
// CHECK:       kernel.dispatch ins(%arg0 : {{.*}} : tensor<256x32xf32>, tensor<256xf32>)
// CHECK:       %{{.*}}:2 = linalg.generic {{.*}} ["parallel", "reduction"]
// CHECK-NOT:   linalg.generic
// CHECK:       return
func.func @a_reduction_stores_what_others_need(%x: !X) -> (!X, !Rows) {
  %zeros = arith.constant dense<0.0> : !Rows
  %e = math.exp %x : !X
  %s = linalg.reduce { arith.addf } ins(%e : !X) outs(%zeros : !Rows) dimensions = [1]
  return %e, %s : !X, !Rows
}

// A GPU keeps the powers in registers, and a CPU in an out that nothing reads.
// CHECK-LABEL: func.func @values_between_sweeps
// CPU:         %{{.*}}:2 = kernel.dispatch rank 1
// GPU:         %{{[0-9]+}} = kernel.dispatch rank 1
// CHECK-NOT:   kernel.dispatch
// CHECK:       return
func.func @values_between_sweeps(%x: !X) -> !X {
  %zeros = arith.constant dense<0.0> : !Rows
  %e = math.exp %x : !X
  %s = linalg.reduce { arith.addf } ins(%e : !X) outs(%zeros : !Rows) dimensions = [1]
  %wide = linalg.broadcast ins(%s : !Rows) outs(%x : !X) dimensions = [1]
  %y = arith.divf %e, %wide : !X
  return %y : !X
}

// CHECK-LABEL: func.func @a_gpu_sums_columns_by_tiles
// GPU:         %[[BOTH:.*]]:2 = kernel.dispatch rank 1 {{.*}} : tensor<256xf32>, tensor<64x32xf32>)
// GPU:         kernel.dispatch ins(%[[BOTH]]#1 : tensor<64x32xf32>) outs(%{{.*}} : tensor<32xf32>)
// CPU-COUNT-2: kernel.dispatch ins(%arg0 :
func.func @a_gpu_sums_columns_by_tiles(%x: !X) -> (!Rows, !Columns) {
  %r = arith.constant dense<0.0> : !Rows
  %c = arith.constant dense<0.0> : !Columns
  %a = linalg.reduce { arith.addf } ins(%x : !X) outs(%r : !Rows) dimensions = [1]
  %b = linalg.reduce { arith.addf } ins(%x : !X) outs(%c : !Columns) dimensions = [0]
  return %a, %b : !Rows, !Columns
}

// CHECK-LABEL: func.func @a_few_long_rows
// CHECK-COUNT-2: kernel.dispatch ins(
func.func @a_few_long_rows(%x: tensor<4x99999xf32>) -> tensor<4xf32> {
  %zeros = arith.constant dense<0.0> : tensor<4xf32>
  %sums = linalg.reduce { arith.addf } ins(%x : tensor<4x99999xf32>) outs(%zeros : tensor<4xf32>) dimensions = [1]
  // WHY: form_dispatches.mlir:[[@LINE+1]]:{{.*}} [Missed] {{.*}}there are few rows, and they are long
  %y = math.sqrt %sums : tensor<4xf32>
  return %y : tensor<4xf32>
}

// A thread group for each row would leave most of a GPU idle in the product.
// CHECK-LABEL: func.func @long_rows_that_nothing_reduces
// CHECK-COUNT-2: kernel.dispatch ins(
func.func @long_rows_that_nothing_reduces(%x: !X, %long: tensor<256x99999xf32>) -> tensor<256x99999xf32> {
  %zeros = arith.constant dense<0.0> : !Rows
  %sums = linalg.reduce { arith.addf } ins(%x : !X) outs(%zeros : !Rows) dimensions = [1]
  %wide = linalg.broadcast ins(%sums : !Rows) outs(%long : tensor<256x99999xf32>) dimensions = [1]
  // WHY: form_dispatches.mlir:[[@LINE+1]]:{{.*}} [Missed] {{.*}}the rows are long
  %y = arith.mulf %long, %wide : tensor<256x99999xf32>
  return %y : tensor<256x99999xf32>
}

// CSE-LABEL: func.func @cse_leaves_private_values_in_the_body
// CSE:       tensor.empty() : tensor<256x32xf32>
// CSE:       kernel.dispatch rank 1
// CSE:         tensor.empty() {kernel.private} : tensor<256x32xf32>
func.func @cse_leaves_private_values_in_the_body(%x: !X) -> !X {
  %zeros = arith.constant dense<0.0> : !Rows
  %e = math.tanh %x : !X
  %s = linalg.reduce { arith.addf } ins(%e : !X) outs(%zeros : !Rows) dimensions = [1]
  %wide = linalg.broadcast ins(%s : !Rows) outs(%x : !X) dimensions = [1]
  %y = arith.subf %e, %wide : !X
  return %y : !X
}

!Square = tensor<32x32xf32>

// CHECK-LABEL: func.func @a_transposed_use_needs_the_whole_result
// CHECK-COUNT-2: kernel.dispatch ins(
func.func @a_transposed_use_needs_the_whole_result(%x: !Square) -> !Square {
  %e = math.exp %x : !Square
  %t = linalg.transpose ins(%e : !Square) outs(%x : !Square) permutation = [1, 0]
  // WHY: form_dispatches.mlir:[[@LINE+1]]:{{.*}}one reads the other's result in another order
  %y = arith.addf %e, %t : !Square
  return %y : !Square
}

// CHECK-LABEL: func.func @a_matmul_lies_between
// CHECK-COUNT-3: kernel.dispatch ins(
func.func @a_matmul_lies_between(%x: !Square) -> !Square {
  %zeros = arith.constant dense<0.0> : !Square
  %e = math.exp %x : !Square
  %m = linalg.matmul ins(%e, %x : !Square, !Square) outs(%zeros : !Square) -> !Square
  // WHY: form_dispatches.mlir:[[@LINE+1]]:{{.*}}another op must run between them
  %y = arith.mulf %e, %m : !Square
  return %y : !Square
}

// CHECK-LABEL: func.func @a_matmul_keeps_overlapping_its_collective
// CHECK:       math.exp
// CHECK:       arith.mulf
// CHECK:       collective.wait
// CHECK:       math.tanh
func.func @a_matmul_keeps_overlapping_its_collective(%x: !Square, %z: !Square) -> (!Square, !Square, !Square)
    attributes {dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %zeros = arith.constant dense<0.0> : !Square
  %f = collective.all_reduce <sum> %z over ["tp"] : !Square -> !Square
  %a = math.exp %x : !Square
  %m = linalg.matmul ins(%a, %z : !Square, !Square) outs(%zeros : !Square) -> !Square
  %s = collective.wait %f : !Square
  // WHY: form_dispatches.mlir:[[@LINE+1]]:{{.*}}would hold up work that overlaps a collective
  %b = math.tanh %x : !Square
  return %m, %b, %s : !Square, !Square, !Square
}

// CHECK-LABEL: func.func @a_reduction_moves_ahead_of_a_collective
// CHECK:       math.exp
// CHECK-NEXT:  arith.addf
// CHECK:       collective.all_reduce
func.func @a_reduction_moves_ahead_of_a_collective(%x: !X) -> (!X, !Rows)
    attributes {dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %zeros = arith.constant dense<0.0> : !Rows
  %a = math.exp %x : !X
  %f = collective.all_reduce <sum> %a over ["tp"] : !X -> !X
  %sums = linalg.reduce { arith.addf } ins(%x : !X) outs(%zeros : !Rows) dimensions = [1]
  %s = collective.wait %f : !X
  return %s, %sums : !X, !Rows
}

// The update would need a copy of %x if the read of it moved past it.
// CHECK-LABEL: func.func @an_update_stays_after_the_reads
// CHECK:       math.exp
// CHECK:       math.tanh
// CHECK:       tensor.insert_slice
func.func @an_update_stays_after_the_reads(%x: !X, %row: tensor<1x32xf32>) -> (!X, !X, !X) {
  %a = math.exp %x : !X
  %new = tensor.insert_slice %row into %x[5, 0] [1, 32] [1, 1] : tensor<1x32xf32> into !X
  %b = math.tanh %a : !X
  return %a, %b, %new : !X, !X, !X
}
