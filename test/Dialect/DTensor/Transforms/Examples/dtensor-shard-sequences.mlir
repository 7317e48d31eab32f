// RUN: dtensor-opt %s --dtensor-shard-sequences --mlir-print-local-scope | FileCheck %s

#replicate = #dtensor.layout<<tp = 8>, [replicate]>
#partial = #dtensor.layout<<tp = 8>, [partial(sum)]>
!X = tensor<3x1024x512xf32, #replicate>
!P = tensor<3x1024x512xf32, #partial>
func.func @residual(%x: !X, %terms: !P) -> !X {
  %sum = dtensor.redistribute %terms : !P to #replicate
  %empty = tensor.empty() : !X
  %y = linalg.add ins(%x, %sum : !X, !X) outs(%empty : !X) -> !X
  return %y : !X
}

// CHECK:      dtensor.redistribute {{.*}} : tensor<3072x512xf32, {{.*}}[partial(sum)]>> to {{.*}}[shard(0)]
// CHECK:      %[[Y:.*]] = linalg.generic
// CHECK:      -> tensor<3072x512xf32, {{.*}}[shard(0)]>>
// CHECK-NEXT: %[[ALL:.*]] = dtensor.redistribute %[[Y]] for "sequence parallelism" {{.*}}[replicate]
// CHECK-NEXT: tensor.expand_shape %[[ALL]]
