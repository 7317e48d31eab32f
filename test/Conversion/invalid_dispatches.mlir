// RUN: dtensor-opt %s --split-input-file --verify-diagnostics --dtensor-outline-cpu
// RUN: dtensor-opt %s --split-input-file --verify-diagnostics --dtensor-outline-gpu

!X = tensor<4x4xf32>
!Placed = tensor<4x4xf32, #dtensor.layout<<tp = 1>, [replicate]>>
func.func @no_strategy(%x: memref<4x4xf32> {dtensor.global = !Placed})
    attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 1>} {
  // expected-error @below {{has no strategy; run --dtensor-choose-strategies}}
  kernel.dispatch outs(%x : memref<4x4xf32>) {
  ^bb0(%out: !X):
    kernel.yield %out : !X
  }
  return
}

// -----

!X = tensor<4x4xf32>
!Placed = tensor<4x4xf32, #dtensor.layout<<tp = 1>, [replicate]>>
func.func @a_result_in_other_memory(%x: memref<4x4xf32> {dtensor.global = !Placed})
    attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 1>} {
  kernel.dispatch as <elementwise> outs(%x : memref<4x4xf32>) {
  ^bb0(%out: !X):
    %other = tensor.empty() : !X
    // expected-error @below {{must yield values that are computed in the outs}}
    kernel.yield %other : !X
  }
  return
}

// -----

!X = tensor<4x4xf32>
!Placed = tensor<4x4xf32, #dtensor.layout<<tp = 1>, [replicate]>>
func.func @a_private_input(%x: memref<4x4xf32> {dtensor.global = !Placed})
    attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 1>} {
  kernel.dispatch as <elementwise> outs(%x : memref<4x4xf32>) {
  ^bb0(%out: !X):
    %other = tensor.empty() : !X
    // expected-error @below {{needs memory for operand 0, which is private}}
    %y = linalg.exp ins(%other : !X) outs(%out : !X) -> !X
    kernel.yield %y : !X
  }
  return
}

// -----

!X = tensor<4x4xf32>
!Placed = tensor<4x4xf32, #dtensor.layout<<tp = 1>, [replicate]>>
func.func @two_generics_and_no_rank(%x: memref<4x4xf32> {dtensor.global = !Placed})
    attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 1>} {
  // expected-error @below {{needs a rank, unless it is a single generic}}
  kernel.dispatch as <elementwise> outs(%x : memref<4x4xf32>) {
  ^bb0(%out: !X):
    %a = linalg.exp ins(%out : !X) outs(%out : !X) -> !X
    %b = linalg.exp ins(%a : !X) outs(%a : !X) -> !X
    kernel.yield %b : !X
  }
  return
}

// -----

!X = tensor<4x4xf32>
!Placed = tensor<4x4xf32, #dtensor.layout<<tp = 1>, [replicate]>>
func.func @a_row_that_reads_others(%x: memref<4x4xf32> {dtensor.global = !Placed})
    attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 1>} {
  kernel.dispatch as <rows> rank 1 outs(%x : memref<4x4xf32>) {
  ^bb0(%out: !X):
    %other = tensor.empty() : !X
    %a = linalg.exp ins(%out : !X) outs(%other : !X) -> !X
    // expected-error @below {{must read operand 0 from outside the dispatch, or as an earlier sweep writes it}}
    %b = linalg.transpose ins(%a : !X) outs(%out : !X) permutation = [1, 0]
    kernel.yield %b : !X
  }
  return
}

// -----

!X = tensor<4x4xf32>
!Placed = tensor<4x4xf32, #dtensor.layout<<tp = 1>, [replicate]>>
func.func @a_sum_with_no_start(%x: memref<4x4xf32> {dtensor.global = !Placed})
    attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 1>} {
  kernel.dispatch as <rows> rank 1 outs(%x : memref<4x4xf32>) {
  ^bb0(%out: !X):
    %sums = tensor.empty() : tensor<4xf32>
    // expected-error @below {{must reduce by an associative op, starting from a fill}}
    %a = linalg.reduce { arith.addf } ins(%out : !X) outs(%sums : tensor<4xf32>) dimensions = [1]
    kernel.yield %out : !X
  }
  return
}

// -----

!X = tensor<4x4xf32>
!Placed = tensor<4x4xf32, #dtensor.layout<<tp = 1>, [replicate]>>
func.func @a_sum_over_all_rows(%x: memref<4x4xf32> {dtensor.global = !Placed})
    attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 1>} {
  kernel.dispatch as <rows> rank 1 outs(%x : memref<4x4xf32>) {
  ^bb0(%out: !X):
    %sums = tensor.empty() : tensor<4xf32>
    // expected-error @below {{must write one element for each row or each column}}
    %a = linalg.reduce { arith.addf } ins(%out : !X) outs(%sums : tensor<4xf32>) dimensions = [0]
    kernel.yield %out : !X
  }
  return
}

// -----

!X = tensor<4x4xf32>
!Placed = tensor<4x4xf32, #dtensor.layout<<tp = 1>, [replicate]>>
func.func @a_generic_side_by_side(%x: memref<4x4xf32> {dtensor.global = !Placed})
    attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 1>} {
  kernel.dispatch as <side_by_side> outs(%x : memref<4x4xf32>) {
  ^bb0(%out: !X):
    // expected-error @below {{only dispatches on the operands can}}
    %a = linalg.exp ins(%out : !X) outs(%out : !X) -> !X
    kernel.yield %a : !X
  }
  return
}

// -----

!X = tensor<4x4xf32>
!Placed = tensor<4x4xf32, #dtensor.layout<<tp = 1>, [replicate]>>
#each = affine_map<(i, j) -> (i, j)>
func.func @a_value_in_an_input(%x: memref<4x4xf32> {dtensor.global = !Placed}, %y: memref<4x4xf32> {dtensor.global = !Placed})
    attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 1>} {
  kernel.dispatch as <rows> rank 1 ins(%x : memref<4x4xf32>) outs(%y : memref<4x4xf32>) {
  ^bb0(%in: !X, %out: !X):
    // expected-error @below {{must not write one of the dispatch's ins}}
    %negated = linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel", "parallel"]} ins(%in : !X) outs(%in : !X) {
    ^bb0(%a: f32, %old: f32):
      %b = arith.negf %a : f32
      linalg.yield %b : f32
    } -> !X
    %copied = linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel", "parallel"]} ins(%negated : !X) outs(%out : !X) {
    ^bb0(%a: f32, %old: f32):
      linalg.yield %a : f32
    } -> !X
    kernel.yield %copied : !X
  }
  return
}
