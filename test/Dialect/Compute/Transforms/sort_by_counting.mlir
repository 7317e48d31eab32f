// RUN: dtensor-opt %s --dtensor-sort-by-counting | FileCheck %s

!Ids = tensor<1500xi64>

// CHECK-LABEL: func.func @a_long_vector_is_counted_in_blocks
// CHECK-NOT:   compute.top_k smallest
// CHECK:       compute.scan {{.*}} -> tensor<9x12xi64>
// CHECK:       %[[ORDER:.*]] = compute.scatter unique
// CHECK-NEXT:  return %[[ORDER]]
func.func @a_long_vector_is_counted_in_blocks(%scores: tensor<1500x8xf32>, %b: tensor<1500x1xf32>,
    %c: tensor<1500x1xi64>, %e: !Ids) -> !Ids {
  %best, %chosen = compute.top_k dim 1 ins(%scores : tensor<1500x8xf32>)
      outs(%b, %c : tensor<1500x1xf32>, tensor<1500x1xi64>) -> tensor<1500x1xf32>, tensor<1500x1xi64>
  %ids = tensor.collapse_shape %chosen [[0, 1]] : tensor<1500x1xi64> into !Ids
  %sorted, %order = compute.top_k smallest dim 0 ins(%ids : !Ids) outs(%e, %e : !Ids, !Ids) -> !Ids, !Ids
  return %order : !Ids
}

// CHECK-LABEL: func.func @keys_of_any_value_are_still_sorted
// CHECK:       compute.top_k smallest
func.func @keys_of_any_value_are_still_sorted(%ids: !Ids) -> !Ids {
  %sorted, %order = compute.top_k smallest dim 0 ins(%ids : !Ids) outs(%ids, %ids : !Ids, !Ids) -> !Ids, !Ids
  return %order : !Ids
}

!Few = tensor<4xi64>

// CHECK-LABEL: func.func @a_sum_reads_the_unsorted_keys
// CHECK:       %[[TOP:.*]]:2 = compute.top_k
// CHECK-NEXT:  linalg.generic {{.*}} ins(%[[TOP]]#1 : {{.*}} outs(%arg3 :
func.func @a_sum_reads_the_unsorted_keys(%scores: tensor<8xf32>, %b: tensor<4xf32>, %e: !Few, %zero: tensor<i64>) -> tensor<i64> {
  %best, %ids = compute.top_k dim 0 ins(%scores : tensor<8xf32>) outs(%b, %e : tensor<4xf32>, !Few) -> tensor<4xf32>, !Few
  %sorted, %order = compute.top_k smallest dim 0 ins(%ids : !Few) outs(%e, %e : !Few, !Few) -> !Few, !Few
  %sum = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> ()>], iterator_types = ["reduction"]}
      ins(%sorted : !Few) outs(%zero : tensor<i64>) {
  ^bb0(%key: i64, %total: i64):
    %next = arith.addi %total, %key : i64
    linalg.yield %next : i64
  } -> tensor<i64>
  return %sum : tensor<i64>
}

// CHECK-LABEL: func.func @the_running_sum_of_a_histogram_counts_the_keys_up_to_each_bin
// CHECK:       arith.cmpi ule
// CHECK-NOT:   compute.scan
// CHECK:       return
func.func @the_running_sum_of_a_histogram_counts_the_keys_up_to_each_bin(%keys: tensor<6xi64>) -> !Few {
  %zero = arith.constant 0 : i64
  %empty = tensor.empty() : !Few
  %zeros = linalg.fill ins(%zero : i64) outs(%empty : !Few) -> !Few
  %counts = linalg.generic {indexing_maps = [affine_map<(b, i) -> (i)>, affine_map<(b, i) -> (b)>],
                            iterator_types = ["parallel", "reduction"]} ins(%keys : tensor<6xi64>) outs(%zeros : !Few) {
  ^bb0(%key: i64, %count: i64):
    %index = linalg.index 0 : index
    %bin = arith.index_cast %index : index to i64
    %hit = arith.cmpi eq, %key, %bin : i64
    %one = arith.extui %hit : i1 to i64
    %more = arith.addi %count, %one : i64
    linalg.yield %more : i64
  } -> !Few
  %ends = compute.scan <sum> dim 0 ins(%counts : !Few) outs(%zeros : !Few) -> !Few
  return %ends : !Few
}
