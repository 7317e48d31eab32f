// RUN: dtensor-opt %s --dtensor-sort-by-counting | FileCheck %s

!Best = tensor<3x2xf32>
!Chosen = tensor<3x2xi64>
!Ids = tensor<6xi64>
func.func @main(%scores: tensor<3x8xf32>, %b: !Best, %c: !Chosen, %e: !Ids) -> !Ids {
  %best, %chosen = compute.top_k dim 1 ins(%scores : tensor<3x8xf32>)
      outs(%b, %c : !Best, !Chosen) -> !Best, !Chosen
  %ids = tensor.collapse_shape %chosen [[0, 1]] : !Chosen into !Ids
  %sorted, %order = compute.top_k smallest dim 0 ins(%ids : !Ids) outs(%e, %e : !Ids, !Ids) -> !Ids, !Ids
  return %order : !Ids
}

// CHECK:     %[[IDS:.*]] = tensor.collapse_shape
// CHECK-NOT: compute.top_k
// CHECK:     %[[PLACES:.*]] = linalg.generic {{.*}}"reduction"]} ins(%[[IDS]], %[[IDS]] :
// CHECK:     %[[ORDER:.*]] = linalg.generic {{.*}}"reduction"]} ins(%[[PLACES]] :
// CHECK:     return %[[ORDER]]
