// RUN: dtensor-opt %s --dtensor-normalize --dtensor-propagate --dtensor-merge-low-rank-sums --dtensor-simplify --dtensor-verify-layouts | FileCheck %s

#partial = #dtensor.layout<<tp = 2>, [partial(sum)]>
#replicate = #dtensor.layout<<tp = 2>, [replicate]>
!H = tensor<6x2xf32>
!B = tensor<2x16xf32>
!Y = tensor<6x16xf32>
!Narrow = tensor<6x16xbf16>

// CHECK-LABEL: @a_cast_back_to_the_type_of_the_base_rounds_each_term
// CHECK-NOT: to #replicate
// CHECK: arith.truncf {{.*}} fastmath<contract>
// CHECK: tensor<6x16xbf16, #partial> to #replicate
// CHECK-NEXT: return
func.func @a_cast_back_to_the_type_of_the_base_rounds_each_term(
    %base: !Narrow {dtensor.layout = #partial}, %h: !H {dtensor.layout = #partial},
    %b: !B {dtensor.parameter = ["b"]}) -> (!Narrow {dtensor.layout = #replicate}) {
  %c = arith.constant 0.0 : f32
  %empty = tensor.empty() : !Y
  %zeros = linalg.fill ins(%c : f32) outs(%empty : !Y) -> !Y
  %branch = linalg.matmul ins(%h, %b : !H, !B) outs(%zeros : !Y) -> !Y
  %wide = arith.extf %base : !Narrow to !Y
  %sum = arith.addf %wide, %branch : !Y
  %y = arith.truncf %sum : !Y to !Narrow
  return %y : !Narrow
}

// CHECK-LABEL: @a_forward_does_not_multiply_terms_by_an_activation
// CHECK: tensor<6x2xf32, #partial> to #replicate
// CHECK: linalg.matmul
func.func @a_forward_does_not_multiply_terms_by_an_activation(
    %base: !Y {dtensor.layout = #partial}, %h: !H {dtensor.layout = #partial}, %b: !B)
    -> (!Y {dtensor.layout = #replicate}) {
  %c = arith.constant 0.0 : f32
  %empty = tensor.empty() : !Y
  %zeros = linalg.fill ins(%c : f32) outs(%empty : !Y) -> !Y
  %branch = linalg.matmul ins(%h, %b : !H, !B) outs(%zeros : !Y) -> !Y
  %y = arith.addf %base, %branch : !Y
  return %y : !Y
}

// CHECK-LABEL: @a_branch_with_no_reduction_to_join_is_reduced_while_narrow
// CHECK-NOT: cf.assert
// CHECK: tensor<6x2xf32, #partial> to #replicate
// CHECK: linalg.matmul
func.func @a_branch_with_no_reduction_to_join_is_reduced_while_narrow(
    %base: !Y, %h: !H {dtensor.layout = #partial}, %b: !B {dtensor.parameter = ["b"]}) -> !Y {
  %c = arith.constant 0.0 : f32
  %empty = tensor.empty() : !Y
  %zeros = linalg.fill ins(%c : f32) outs(%empty : !Y) -> !Y
  %branch = linalg.matmul ins(%h, %b : !H, !B) outs(%zeros : !Y) -> !Y
  %y = arith.addf %base, %branch : !Y
  return %y : !Y
}

// CHECK-LABEL: @a_gradient_is_reduced_after_its_matmul_with_no_check
// CHECK-NOT: cf.assert
// CHECK: linalg.matmul
// CHECK-NEXT: tensor<2x16xf32, #partial> to #replicate
func.func @a_gradient_is_reduced_after_its_matmul_with_no_check(
    %b: !B {dtensor.parameter = ["b"]}, %y: !Y,
    %h: tensor<2x6xf32> {dtensor.layout = #partial}, %dy: !Y {dtensor.tangent_of = 0})
    -> (!Y, !B {dtensor.gradient_of = 0}) {
  %c = arith.constant 0.0 : f32
  %empty = tensor.empty() : !B
  %zeros = linalg.fill ins(%c : f32) outs(%empty : !B) -> !B
  %db = linalg.matmul ins(%h, %dy : tensor<2x6xf32>, !Y) outs(%zeros : !B) -> !B
  return %y, %db : !Y, !B
}

// CHECK-LABEL: @a_dead_reader_does_not_count
// CHECK: linalg.matmul
// CHECK-NEXT: tensor<2x16xf32, #partial> to #replicate
func.func @a_dead_reader_does_not_count(
    %b: !B {dtensor.parameter = ["b"]}, %y: !Y,
    %h: tensor<2x6xf32> {dtensor.layout = #partial}, %dy: !Y {dtensor.tangent_of = 0})
    -> (!Y, !B {dtensor.gradient_of = 0}) {
  %c = arith.constant 0.0 : f32
  %empty = tensor.empty() : !B
  %zeros = linalg.fill ins(%c : f32) outs(%empty : !B) -> !B
  %db = linalg.matmul ins(%h, %dy : tensor<2x6xf32>, !Y) outs(%zeros : !B) -> !B
  %dead = math.exp %h : tensor<2x6xf32>
  return %y, %db : !Y, !B
}
