// RUN: dtensor-opt %s --dtensor-propagate --dtensor-verify-layouts | FileCheck %s

#mesh = #dtensor.mesh<tp = 2>
#replicate = #dtensor.layout<#mesh, [replicate]>
#shard0 = #dtensor.layout<#mesh, [shard(0)]>
#shard1 = #dtensor.layout<#mesh, [shard(1)]>
#shard2 = #dtensor.layout<#mesh, [shard(2)]>
!X = tensor<9x4xf32>
!W = tensor<3x4x4xf32>
!B = tensor<3x2xi64>

// CHECK-LABEL: @each_rank_has_its_own_experts_bounds
// CHECK: compute.grouped_matmul ins(%arg0, %arg1, {{.*}} tensor<3x2xi64, #shard0>) {{.*}} -> tensor<9x4xf32, #partial>
func.func @each_rank_has_its_own_experts_bounds(%x: !X, %w: !W {dtensor.layout = #shard0}, %b: !B)
    -> (!X {dtensor.distributed}) {
  %y = compute.grouped_matmul ins(%x, %w, %b : !X, !W, !B) outs(%x : !X) -> !X
  return %y : !X
}

// CHECK-LABEL: @columns_then_terms
// CHECK: %[[H:.*]] = compute.grouped_matmul ins(%arg0, %arg1, %arg3 {{.*}} -> tensor<9x4xf32, #shard1>
// CHECK: compute.grouped_matmul ins(%[[H]], %arg2, %arg3 {{.*}} -> tensor<9x4xf32, #partial>
func.func @columns_then_terms(%x: !X, %up: !W {dtensor.layout = #shard2},
    %down: !W {dtensor.layout = #shard1}, %b: !B) -> (!X {dtensor.distributed}) {
  %h = compute.grouped_matmul ins(%x, %up, %b : !X, !W, !B) outs(%x : !X) -> !X
  %y = compute.grouped_matmul ins(%h, %down, %b : !X, !W, !B) outs(%x : !X) -> !X
  return %y : !X
}

// CHECK-LABEL: @grouped_rows_stay_whole
// CHECK: compute.grouped_matmul ins({{.*}} : tensor<9x4xf32, #replicate>,
func.func @grouped_rows_stay_whole(%x: !X {dtensor.layout = #shard0}, %w: !W, %b: !B)
    -> (!X {dtensor.distributed}) {
  %y = compute.grouped_matmul ins(%x, %w, %b : !X, !W, !B) outs(%x : !X) -> !X
  return %y : !X
}

!Q = tensor<1x4x6x8xf32>
!K = tensor<1x1x6x8xf32>
!L = tensor<1x4x6xf32>
!M = tensor<1x1x6x6xi1>

// CHECK-LABEL: @heads_that_share_keys_give_terms_of_their_gradient
// CHECK: compute.attention_backward {{.*}} ins(%arg0, %arg1, %arg1, %arg0, %arg2, %arg0, %arg3
// CHECK-SAME: -> tensor<1x4x6x8xf32, #shard1>, tensor<1x1x6x8xf32, #partial>, tensor<1x1x6x8xf32, #partial>
func.func @heads_that_share_keys_give_terms_of_their_gradient(%q: !Q {dtensor.layout = #shard1}, %k: !K,
    %l: !L {dtensor.layout = #shard1}, %mask: !M) -> (!K {dtensor.distributed}) {
  %d:3 = compute.attention_backward scale 1.0 ins(%q, %k, %k, %q, %l, %q, %mask : !Q, !K, !K, !Q, !L, !Q, !M)
      outs(%q, %k, %k : !Q, !K, !K) -> !Q, !K, !K
  return %d#1 : !K
}

// CHECK-LABEL: @queries_split_unless_causal
// CHECK: compute.attention scale {{.*}} tensor<1x1x6x6xi1, #shard2>) {{.*}} -> tensor<1x4x6x8xf32, #shard2>
// CHECK: compute.attention causal {{.*}} -> tensor<1x4x6x8xf32, #replicate>
func.func @queries_split_unless_causal(%q: !Q {dtensor.layout = #shard2}, %k: !K, %l: !L, %mask: !M)
    -> (!Q {dtensor.distributed}, !Q {dtensor.distributed}) {
  %a:2 = compute.attention scale 1.0 ins(%q, %k, %k, %mask : !Q, !K, !K, !M) outs(%q, %l : !Q, !L) -> !Q, !L
  %b:2 = compute.attention causal scale 1.0 ins(%q, %k, %k : !Q, !K, !K) outs(%q, %l : !Q, !L) -> !Q, !L
  return %a#0, %b#0 : !Q, !Q
}

!I = tensor<2x1x4x6xf32>
!F = tensor<1x4x4x3xf32>

// CHECK-LABEL: @output_channels_then_input_channels
// CHECK: %[[H:.*]] = compute.convolution {{.*}} ins(%arg0, %arg1 {{.*}} -> tensor<2x1x4x6xf32, #shard2>
// CHECK: compute.convolution {{.*}} ins(%[[H]], %arg2 {{.*}} -> tensor<2x1x4x6xf32, #partial>
func.func @output_channels_then_input_channels(%x: !I, %up: !F {dtensor.layout = #shard1},
    %down: !F {dtensor.layout = #shard2}) -> (!I {dtensor.distributed}) {
  %h = compute.convolution strides [1] padding [1] dilations [1] ins(%x, %up : !I, !F) outs(%x : !I) -> !I
  %y = compute.convolution strides [1] padding [1] dilations [1] ins(%h, %down : !I, !F) outs(%x : !I) -> !I
  return %y : !I
}

// CHECK-LABEL: @a_sharded_batch_gives_terms_of_the_weights_gradient
// CHECK: compute.convolution for_weight {{.*}} ins(%arg0, %arg0 {{.*}} -> tensor<1x4x4x3xf32, #partial>
func.func @a_sharded_batch_gives_terms_of_the_weights_gradient(%x: !I {dtensor.layout = #shard0}, %w: !F)
    -> (!F {dtensor.distributed}) {
  %d = compute.convolution for_weight strides [1] padding [1] dilations [1] ins(%x, %x : !I, !I) outs(%w : !F) -> !F
  return %d : !F
}

// CHECK-LABEL: @windows_do_not_cross_shards
// CHECK: %[[MOVED:.*]] = dtensor.redistribute %arg0
// CHECK: compute.convolution {{.*}} ins(%[[MOVED]],
func.func @windows_do_not_cross_shards(%x: !I {dtensor.layout = #dtensor.layout<#mesh, [shard(3)]>}, %w: !F)
    -> (!I {dtensor.distributed}) {
  %y = compute.convolution strides [1] padding [1] dilations [1] ins(%x, %w : !I, !F) outs(%x : !I) -> !I
  return %y : !I
}
