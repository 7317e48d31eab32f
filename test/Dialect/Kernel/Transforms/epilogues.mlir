// RUN: dtensor-opt %s --dtensor-decompose --dtensor-fuse=gpu --dtensor-form-dispatches=gpu \
// RUN:   | dtensor-opt | FileCheck %s

!A = tensor<4x16xbf16>
!B = tensor<16x8xbf16>
!Wide = tensor<4x8xf32>
!Narrow = tensor<4x8xbf16>

// Fusion has moved the rounding into its user. It goes back to the matmul.
// CHECK-LABEL: func.func @rounding_is_taken_out
// CHECK:       kernel.dispatch rank 2 ins(%arg0, %arg1 : {{.*}} : tensor<4x8xbf16>)
// CHECK:         arith.truncf
// CHECK:       kernel.dispatch ins(%{{.*}} : tensor<4x8xbf16>)
// CHECK:         math.exp
func.func @rounding_is_taken_out(%a: !A, %b: !B) -> !Narrow {
  %zeros = arith.constant dense<0.0> : !Wide
  %sums = linalg.matmul ins(%a, %b : !A, !B) outs(%zeros : !Wide) -> !Wide
  %rounded = arith.truncf %sums : !Wide to !Narrow
  %y = math.exp %rounded : !Narrow
  return %y : !Narrow
}

// CHECK-LABEL: func.func @so_is_a_bias
// CHECK:       kernel.dispatch rank 2 ins(%arg0, %arg1, %arg2 : {{.*}} : tensor<4x8xbf16>)
// CHECK:       kernel.dispatch ins(%{{.*}} : tensor<4x8xbf16>
func.func @so_is_a_bias(%a: !A, %b: !B, %bias: tensor<8xbf16>, %init: !Narrow) -> !Narrow {
  %zeros = arith.constant dense<0.0> : !Wide
  %sums = linalg.matmul ins(%a, %b : !A, !B) outs(%zeros : !Wide) -> !Wide
  %rows = linalg.broadcast ins(%bias : tensor<8xbf16>) outs(%init : !Narrow) dimensions = [0]
  %wide = arith.extf %rows : !Narrow to !Wide
  %biased = arith.addf %sums, %wide : !Wide
  %rounded = arith.truncf %biased : !Wide to !Narrow
  %y = math.exp %rounded : !Narrow
  return %y : !Narrow
}

// CHECK-LABEL: func.func @the_sums_are_needed_too
// CHECK-NOT:   rank
// CHECK:       return
func.func @the_sums_are_needed_too(%a: !A, %b: !B) -> (!Narrow, !Wide) {
  %zeros = arith.constant dense<0.0> : !Wide
  %sums = linalg.matmul ins(%a, %b : !A, !B) outs(%zeros : !Wide) -> !Wide
  %rounded = arith.truncf %sums : !Wide to !Narrow
  return %rounded, %sums : !Narrow, !Wide
}

// CHECK-LABEL: func.func @rounded_results_accumulate
// CHECK:       %[[FIRST:.*]] = kernel.dispatch rank 2 ins(%arg0, %arg1 :
// CHECK:       %[[SUM:.*]] = kernel.dispatch rank 2 ins(%arg2, %arg1 : {{.*}} outs(%[[FIRST]] :
// CHECK:       return %[[SUM]]
func.func @rounded_results_accumulate(%a: !A, %b: !B, %c: !A) -> !Narrow {
  %zeros = arith.constant dense<0.0> : !Wide
  %ab = linalg.matmul ins(%a, %b : !A, !B) outs(%zeros : !Wide) -> !Wide
  %first = arith.truncf %ab : !Wide to !Narrow
  %cb = linalg.matmul ins(%c, %b : !A, !B) outs(%zeros : !Wide) -> !Wide
  %second = arith.truncf %cb : !Wide to !Narrow
  %sum = arith.addf %first, %second : !Narrow
  return %sum : !Narrow
}
