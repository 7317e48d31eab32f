// RUN: dtensor-opt %s --dtensor-normalize --dtensor-propagate --dtensor-merge-low-rank-sums --dtensor-simplify | FileCheck %s

#partial = #dtensor.layout<<tp = 2>, [partial(sum)]>
#replicate = #dtensor.layout<<tp = 2>, [replicate]>
!Y = tensor<6x16xf32>
func.func @one_all_reduce(%base: !Y {dtensor.layout = #partial},
                          %h: tensor<6x2xf32> {dtensor.layout = #partial},
                          %b: tensor<2x16xf32> {dtensor.parameter = ["b"]})
    -> (!Y {dtensor.layout = #replicate}) {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : !Y
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !Y) -> !Y
  %branch = linalg.matmul ins(%h, %b : tensor<6x2xf32>, tensor<2x16xf32>) outs(%zeros : !Y) -> !Y
  %y = arith.addf %base, %branch : !Y
  return %y : !Y
}

// CHECK:     cf.assert {{.*}} "a weight of a low-rank matmul is infinite
// CHECK-NOT: to #replicate
// CHECK:     dtensor.redistribute {{.*}} tensor<6x16xf32, #partial> to #replicate
// CHECK-NEXT: return
