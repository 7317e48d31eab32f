// RUN: dtensor-opt %s --dtensor-simplify-indexing | FileCheck %s

!Ids = tensor<6xi64>
!Rows = tensor<6x4xf32>
func.func @main(%ids: !Ids, %rows: !Rows, %old: !Rows) -> !Rows {
  %e = tensor.empty() : !Ids
  %sorted, %order = compute.top_k smallest dim 0 ins(%ids : !Ids) outs(%e, %e : !Ids, !Ids) -> !Ids, !Ids
  %wide = tensor.empty() : tensor<6x4xi64>
  %at = linalg.broadcast ins(%order : !Ids) outs(%wide : tensor<6x4xi64>) dimensions = [1]
  %y = compute.scatter dim 0 ins(%at, %rows : tensor<6x4xi64>, !Rows) outs(%old : !Rows) -> !Rows
  return %y : !Rows
}

// CHECK: %[[INVERSE:.*]] = compute.scatter unique dim 0 {{.*}} -> tensor<6xi64>
// CHECK: %[[Y:.*]] = linalg.generic {{.*}} ins(%[[INVERSE]] :
// CHECK:   tensor.extract %arg1
// CHECK: return %[[Y]]
