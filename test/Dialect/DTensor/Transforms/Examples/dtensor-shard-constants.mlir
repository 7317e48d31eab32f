// RUN: dtensor-opt %s --dtensor-shard-constants | FileCheck %s

#shard = #dtensor.layout<<tp = 2>, [shard(0)]>
!Whole = tensor<2xf32, #dtensor.layout<<tp = 2>, [replicate]>>
func.func @main(%w: !Whole {dtensor.constant = dense<[1.0, 2.0]> : tensor<2xf32>}) -> tensor<2xf32, #shard> {
  %own = dtensor.redistribute %w : !Whole to #shard
  return %own : tensor<2xf32, #shard>
}

// CHECK:      func.func @main(%arg0: tensor<2xf32, #shard0> {dtensor.constant
// CHECK-NEXT: return %arg0
