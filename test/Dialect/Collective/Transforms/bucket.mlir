// RUN: dtensor-opt %s --collective-bucket | FileCheck %s

#mesh = #dtensor.mesh<dp = 2, tp = 2>
!V = tensor<8xf32>
!M = tensor<8x8xf32>
!Modest = tensor<512x512xf32>
!Large = tensor<1024x1024xf32>

// CHECK-LABEL: @light_users_are_postponed
// CHECK-NEXT: %[[MATMUL:.*]] = linalg.matmul
// CHECK-NEXT: %[[ROW:.*]] = tensor.collapse_shape %[[MATMUL]]
// CHECK-NEXT: %[[BOTH:.*]] = tensor.concat dim(0) %arg0, %[[ROW]]
// CHECK-NEXT: collective.all_reduce <sum> %[[BOTH]] over ["tp"] for "first; second (a bucket of 2)"
// CHECK-NEXT: %[[ALL:.*]] = collective.wait
// CHECK-NEXT: %[[FIRST:.*]] = tensor.extract_slice %[[ALL]][0] [8]
// CHECK-NEXT: tensor.extract_slice %[[ALL]][8] [64]
// CHECK-NEXT: %[[SECOND:.*]] = tensor.expand_shape
// CHECK-NEXT: %[[EXP:.*]] = math.exp %[[FIRST]]
// CHECK-NEXT: return %[[EXP]], %[[SECOND]]
func.func @light_users_are_postponed(%a: !V, %m: !M) -> (!V, !M)
    attributes {dtensor.mesh = #mesh, collective.uniform} {
  %f = collective.all_reduce <sum> %a over ["tp"] for "first" : !V -> !V
  %0 = collective.wait %f : !V
  %1 = math.exp %0 : !V
  %2 = linalg.matmul ins(%m, %m : !M, !M) outs(%m : !M) -> !M
  %g = collective.all_reduce <sum> %2 over ["tp"] for "second" : !M -> !M
  %3 = collective.wait %g : !M
  return %1, %3 : !V, !M
}

// CHECK-LABEL: @stacks_are_joined_block_by_block
// CHECK: tensor.concat dim(1) {{.*}} -> tensor<2x7xf32>
// CHECK-NEXT: collective.all_to_all
// CHECK-NOT: collective.all_to_all
// CHECK: tensor.extract_slice %{{.*}}[0, 1] [2, 6]
func.func @stacks_are_joined_block_by_block(%a: tensor<2xf32>, %b: tensor<2x2x3xf32>)
    -> (tensor<2xf32>, tensor<2x2x3xf32>) attributes {dtensor.mesh = #mesh, collective.uniform} {
  %f = collective.all_to_all %a over ["tp"] : tensor<2xf32> -> tensor<2xf32>
  %0 = collective.wait %f : tensor<2xf32>
  %g = collective.all_to_all %b over ["tp"] : tensor<2x2x3xf32> -> tensor<2x2x3xf32>
  %1 = collective.wait %g : tensor<2x2x3xf32>
  return %0, %1 : tensor<2xf32>, tensor<2x2x3xf32>
}

// CHECK-LABEL: @a_matmul_is_not_kept_waiting
// CHECK-NOT: bucket of
func.func @a_matmul_is_not_kept_waiting(%a: !V, %m: !M) -> (!V, !M)
    attributes {dtensor.mesh = #mesh, collective.uniform} {
  %f = collective.all_reduce <sum> %m over ["tp"] : !M -> !M
  %0 = collective.wait %f : !M
  %1 = linalg.matmul ins(%0, %m : !M, !M) outs(%m : !M) -> !M
  %g = collective.all_reduce <sum> %a over ["tp"] : !V -> !V
  %2 = collective.wait %g : !V
  return %2, %1 : !V, !M
}

// The two all-reduces cannot merge: the second depends on the first through the all-gather.
// CHECK-LABEL: @no_cycle_through_another_collective
// CHECK-NOT: bucket of
func.func @no_cycle_through_another_collective(%a: !V) -> tensor<2x8xf32>
    attributes {dtensor.mesh = #mesh, collective.uniform} {
  %f = collective.all_reduce <sum> %a over ["tp"] : !V -> !V
  %0 = collective.wait %f : !V
  %g = collective.all_gather %0 over ["dp"] : !V -> tensor<2x8xf32>
  %1 = collective.wait %g : tensor<2x8xf32>
  %h = collective.all_reduce <sum> %1 over ["tp"] : tensor<2x8xf32> -> tensor<2x8xf32>
  %2 = collective.wait %h : tensor<2x8xf32>
  return %2 : tensor<2x8xf32>
}

// CHECK-LABEL: @only_like_small_static_ones_merge
// CHECK-NOT: bucket of
func.func @only_like_small_static_ones_merge(%a: !V, %wide: tensor<8xf64>,
    %large: tensor<65536xf32>, %uneven: tensor<?xf32>, %empty: tensor<0xf32>)
    attributes {dtensor.mesh = #mesh, collective.uniform} {
  %0 = collective.all_reduce <sum> %a over ["tp"] : !V -> !V
  %1 = collective.wait %0 : !V
  %2 = collective.all_reduce <max> %a over ["tp"] : !V -> !V
  %3 = collective.wait %2 : !V
  %4 = collective.all_reduce <sum> %a over ["dp"] : !V -> !V
  %5 = collective.wait %4 : !V
  %6 = collective.all_reduce <sum> %wide over ["tp"] : tensor<8xf64> -> tensor<8xf64>
  %7 = collective.wait %6 : tensor<8xf64>
  %8 = collective.all_reduce <sum> %large over ["tp"] : tensor<65536xf32> -> tensor<65536xf32>
  %9 = collective.wait %8 : tensor<65536xf32>
  %10 = collective.all_reduce <sum> %uneven over ["tp"] : tensor<?xf32> -> tensor<?xf32>
  %11 = collective.wait %10 : tensor<?xf32>
  %12 = collective.all_reduce <sum> %empty over ["tp"] : tensor<0xf32> -> tensor<0xf32>
  %13 = collective.wait %12 : tensor<0xf32>
  return
}

// On another rank, the body of a collective.local may read an operand that it ignores here.
// CHECK-LABEL: @a_local_needs_all_its_operands
// CHECK-NOT: bucket of
func.func @a_local_needs_all_its_operands(%a: !V, %b: !V) -> !V
    attributes {dtensor.mesh = #mesh, collective.uniform} {
  %f = collective.all_reduce <sum> %a over ["tp"] : !V -> !V
  %0 = collective.wait %f : !V
  %1 = collective.local %0, %b : (!V, !V) -> !V {
  ^bb0(%ignored: !V, %kept: !V):
    collective.yield %kept : !V
  }
  %g = collective.all_reduce <sum> %1 over ["tp"] : !V -> !V
  %2 = collective.wait %g : !V
  return %2 : !V
}

// CHECK-LABEL: @other_ranks_may_have_other_functions
// CHECK-NOT: bucket of
func.func @other_ranks_may_have_other_functions(%a: !V, %b: !V) -> (!V, !V)
    attributes {dtensor.mesh = #mesh} {
  %f = collective.all_reduce <sum> %a over ["tp"] : !V -> !V
  %0 = collective.wait %f : !V
  %g = collective.all_reduce <sum> %b over ["tp"] : !V -> !V
  %1 = collective.wait %g : !V
  return %0, %1 : !V, !V
}

// Each takes far longer to send than its latency.
// CHECK-LABEL: @modest_results_wait_for_each_other
// CHECK: collective.all_reduce {{.*}} (a bucket of 2)
// CHECK: collective.all_reduce {{.*}} : tensor<1024x1024xf32>
func.func @modest_results_wait_for_each_other(%a: !Modest, %b: !Modest, %c: !Large)
    -> (!Modest, !Modest, !Large) attributes {dtensor.mesh = #mesh, collective.uniform} {
  %f = collective.all_reduce <sum> %a over ["tp"] : !Modest -> !Modest
  %0 = collective.wait %f : !Modest
  %g = collective.all_reduce <sum> %b over ["tp"] : !Modest -> !Modest
  %1 = collective.wait %g : !Modest
  %h = collective.all_reduce <sum> %c over ["tp"] : !Large -> !Large
  %2 = collective.wait %h : !Large
  return %0, %1, %2 : !Modest, !Modest, !Large
}
