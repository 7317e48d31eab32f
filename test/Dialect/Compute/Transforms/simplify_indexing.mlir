// RUN: dtensor-opt %s --dtensor-simplify-indexing | FileCheck %s

!Ids = tensor<6xi64>
!Spread = tensor<6x4xi64>
!Rows = tensor<6x4xf32>

// CHECK-LABEL: func.func @rows_added_at_a_quotient_are_a_sum_of_gathers
// CHECK:       %[[INVERSE:.*]] = compute.scatter unique
// CHECK:       %[[PAIRS:.*]] = tensor.expand_shape %[[INVERSE]] {{.*}} into tensor<3x2xi64>
// CHECK:       %[[TERMS:.*]] = linalg.generic {{.*}} ins(%[[PAIRS]] :
// CHECK:       linalg.generic {{.*}}["parallel", "reduction", "parallel"]} ins(%[[TERMS]] : {{.*}} outs(%arg2 :
// CHECK-NOT:   compute.scatter
func.func @rows_added_at_a_quotient_are_a_sum_of_gathers(%ids: !Ids, %rows: !Rows, %x: tensor<3x4xf32>, %wide: !Spread) -> tensor<3x4xf32> {
  %sorted, %order = compute.top_k smallest dim 0 ins(%ids : !Ids) outs(%ids, %ids : !Ids, !Ids) -> !Ids, !Ids
  %two = arith.constant 2 : i64
  %tokens = linalg.map ins(%order : !Ids) outs(%ids : !Ids) (%p: i64, %old: i64) {
    %token = arith.divsi %p, %two : i64
    linalg.yield %token : i64
  }
  %at = linalg.broadcast ins(%tokens : !Ids) outs(%wide : !Spread) dimensions = [1]
  %y = compute.scatter accumulate dim 0 ins(%at, %rows : !Spread, !Rows) outs(%x : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}

// CHECK-LABEL: func.func @a_remainder_repeats_indices
// CHECK:       compute.scatter accumulate dim 0
func.func @a_remainder_repeats_indices(%ids: !Ids, %rows: !Rows, %wide: !Spread) -> !Rows {
  %sorted, %order = compute.top_k smallest dim 0 ins(%ids : !Ids) outs(%ids, %ids : !Ids, !Ids) -> !Ids, !Ids
  %two = arith.constant 2 : i64
  %slots = linalg.map ins(%order : !Ids) outs(%ids : !Ids) (%p: i64, %old: i64) {
    %slot = arith.remsi %p, %two : i64
    linalg.yield %slot : i64
  }
  %at = linalg.broadcast ins(%slots : !Ids) outs(%wide : !Spread) dimensions = [1]
  %y = compute.scatter accumulate dim 0 ins(%at, %rows : !Spread, !Rows) outs(%rows : !Rows) -> !Rows
  return %y : !Rows
}

// CHECK-LABEL: func.func @a_longer_destination_keeps_some_rows
// CHECK:       compute.scatter unique dim 0 {{.*}} outs(%arg2 :
func.func @a_longer_destination_keeps_some_rows(%ids: !Ids, %rows: !Rows, %x: tensor<7x4xf32>, %wide: !Spread) -> tensor<7x4xf32> {
  %sorted, %order = compute.top_k smallest dim 0 ins(%ids : !Ids) outs(%ids, %ids : !Ids, !Ids) -> !Ids, !Ids
  %at = linalg.broadcast ins(%order : !Ids) outs(%wide : !Spread) dimensions = [1]
  %y = compute.scatter dim 0 ins(%at, %rows : !Spread, !Rows) outs(%x : tensor<7x4xf32>) -> tensor<7x4xf32>
  return %y : tensor<7x4xf32>
}

// CHECK-LABEL: func.func @indices_are_distinct_only_along_their_own_dimension
// CHECK:       compute.scatter unique dim 1
// CHECK:       compute.scatter dim 0
func.func @indices_are_distinct_only_along_their_own_dimension(%x: !Rows, %wide: !Spread) -> (!Rows, !Rows) {
  %sorted, %order = compute.top_k dim 1 ins(%x : !Rows) outs(%x, %wide : !Rows, !Spread) -> !Rows, !Spread
  %along = compute.scatter dim 1 ins(%order, %sorted : !Spread, !Rows) outs(%x : !Rows) -> !Rows
  %across = compute.scatter dim 0 ins(%order, %sorted : !Spread, !Rows) outs(%x : !Rows) -> !Rows
  return %along, %across : !Rows, !Rows
}

// CHECK-LABEL: func.func @sorting_a_permutation_inverts_it
// CHECK:       %[[SORT:.*]]:2 = compute.top_k
// CHECK:       %[[INVERSE:.*]] = compute.scatter unique dim 0 ins(%[[SORT]]#1,
// CHECK-NEXT:  return %[[INVERSE]], %[[SORT]]#1
func.func @sorting_a_permutation_inverts_it(%ids: !Ids) -> (!Ids, !Ids) {
  %a, %order = compute.top_k smallest dim 0 ins(%ids : !Ids) outs(%ids, %ids : !Ids, !Ids) -> !Ids, !Ids
  %b, %inverse = compute.top_k smallest dim 0 ins(%order : !Ids) outs(%ids, %ids : !Ids, !Ids) -> !Ids, !Ids
  %c, %again = compute.top_k smallest dim 0 ins(%inverse : !Ids) outs(%ids, %ids : !Ids, !Ids) -> !Ids, !Ids
  return %inverse, %again : !Ids, !Ids
}

// CHECK-LABEL: func.func @only_checks_that_cannot_fail_go
// CHECK-NOT:   "below 6"
// CHECK:       cf.assert {{.*}} "below 5"
func.func @only_checks_that_cannot_fail_go(%ids: !Ids) -> !Ids {
  %sorted, %order = compute.top_k smallest dim 0 ins(%ids : !Ids) outs(%ids, %ids : !Ids, !Ids) -> !Ids, !Ids
  %five = arith.constant 5 : i64
  %y = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      ins(%order : !Ids) outs(%ids : !Ids) {
  ^bb0(%p: i64, %old: i64):
    %always = arith.cmpi sle, %p, %five : i64
    cf.assert %always, "below 6"
    %sometimes = arith.cmpi slt, %p, %five : i64
    cf.assert %sometimes, "below 5"
    linalg.yield %p : i64
  } -> !Ids
  return %y : !Ids
}
