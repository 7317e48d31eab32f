// RUN: dtensor-opt %s --dtensor-decompose --dtensor-form-dispatches=gpu --dtensor-choose-strategies=gpu \
// RUN:   --dtensor-group-dispatches=kernels | dtensor-opt | FileCheck %s

!Small = tensor<64x64xf32>
!Large = tensor<4096x4096xf32>

// CHECK-LABEL: func.func @adjacent_kernels_share_a_launch
// CHECK:       kernel.dispatch as <side_by_side, threads = 256> ins(%arg0, %arg1 :
func.func @adjacent_kernels_share_a_launch(%x: !Large, %y: !Large) -> (!Large, !Large) {
  %a = math.exp %x : !Large
  %b = math.exp %y : !Large
  return %a, %b : !Large, !Large
}

// CHECK-LABEL: func.func @a_small_kernel_waits_for_a_later_one
// CHECK:       kernel.dispatch as <library>
// CHECK:       kernel.dispatch as <side_by_side, threads = 256> ins(%arg0,
func.func @a_small_kernel_waits_for_a_later_one(%x: !Small, %w: !Large) -> (!Small, !Large) {
  %zeros = arith.constant dense<0.0> : !Large
  %a = math.exp %x : !Small
  %m = linalg.matmul ins(%w, %w : !Large, !Large) outs(%zeros : !Large) -> !Large
  %b = math.exp %m : !Large
  return %a, %b : !Small, !Large
}

// Waiting would keep its input alive for longer.
// CHECK-LABEL: func.func @a_large_kernel_does_not_wait
// CHECK-NOT:   side_by_side
// CHECK:       return
func.func @a_large_kernel_does_not_wait(%x: !Large, %w: !Large) -> (!Large, !Large) {
  %zeros = arith.constant dense<0.0> : !Large
  %a = math.exp %x : !Large
  %m = linalg.matmul ins(%w, %w : !Large, !Large) outs(%zeros : !Large) -> !Large
  %b = math.exp %m : !Large
  return %a, %b : !Large, !Large
}

// CHECK-LABEL: func.func @a_small_kernel_joins_an_earlier_one
// CHECK:       kernel.dispatch as <side_by_side, threads = 256> ins(%arg0, %arg1 :
// CHECK:       kernel.dispatch as <library>
func.func @a_small_kernel_joins_an_earlier_one(%x: !Small, %y: !Small) -> (!Small, !Small) {
  %zeros = arith.constant dense<0.0> : !Small
  %a = math.exp %x : !Small
  %m = linalg.matmul ins(%a, %a : !Small, !Small) outs(%zeros : !Small) -> !Small
  %b = math.exp %y : !Small
  return %m, %b : !Small, !Small
}

// CHECK-LABEL: func.func @results_leave_their_bucket_in_one_launch
// CHECK:       collective.wait
// CHECK:       %[[BOTH:.*]]:2 = kernel.dispatch as <side_by_side, threads = 256>
// CHECK:       return %[[BOTH]]#0, %[[BOTH]]#1
func.func @results_leave_their_bucket_in_one_launch(%x: tensor<96xf32>) -> (tensor<32xf32>, tensor<64xf32>)
    attributes {dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %f = collective.all_reduce <sum> %x over ["tp"] : tensor<96xf32> -> tensor<96xf32>
  %bucket = collective.wait %f : tensor<96xf32>
  %a = tensor.extract_slice %bucket[0] [32] [1] : tensor<96xf32> to tensor<32xf32>
  %b = tensor.extract_slice %bucket[32] [64] [1] : tensor<96xf32> to tensor<64xf32>
  return %a, %b : tensor<32xf32>, tensor<64xf32>
}
