// RUN: dtensor-opt %s --split-input-file --dtensor-explain -o /dev/null --remarks-filter='dtensor-(collective|unoptimized|fallback)' 2>&1 \
// RUN:   | FileCheck %s --implicit-check-not=remark:

#mesh = #dtensor.mesh<tp = 2>
#rows = #dtensor.layout<#mesh, [shard(0)]>
#columns = #dtensor.layout<#mesh, [shard(1)]>
#whole = #dtensor.layout<#mesh, [replicate]>

// CHECK: remark: [Analysis] unoptimized {{.*}} Function=a_reduction_names_the_sharding_that_avoids_it | Collectives=1, Phase=forward
// CHECK: model.py:7:3: remark: [Analysis] collective | Category:dtensor-collective
// CHECK-SAME: Axis=tp, Bytes=32, Element=f32, Kind=all_reduce, Module=down,
// CHECK-SAME: NextBest="all_gather of 4x8, all_gather of 8x2, compute it all on each rank", NextBestSeconds=4.{{[0-9]+}}e-06,
// CHECK-SAME: Phase=forward, Reason="result 0 of 'down'", Seconds={{1\.99|2\.00}}{{[0-9]+}}e-06
dtensor.plan #mesh { dtensor.boundary "down" outputs <wanted [replicate]> }
func.func @a_reduction_names_the_sharding_that_avoids_it(%x: tensor<4x8xf32, #columns>, %w: tensor<8x2xf32, #rows>) -> tensor<4x2xf32> {
  %y = dtensor.call "down"() -> (tensor<4x2xf32>) {
    %zero = arith.constant dense<0.0> : tensor<4x2xf32>
    %0 = linalg.matmul ins(%x, %w : tensor<4x8xf32, #columns>, tensor<8x2xf32, #rows>) outs(%zero : tensor<4x2xf32>) -> tensor<4x2xf32>
    dtensor.yield %0 : tensor<4x2xf32>
  } loc("model.py":7:3)
  return %y : tensor<4x2xf32>
}

// -----

#mesh = #dtensor.mesh<tp = 2>
#terms = #dtensor.layout<#mesh, [partial(sum)]>
#whole = #dtensor.layout<#mesh, [replicate]>

// CHECK: remark: [Analysis] unoptimized {{.*}} Collectives=1,
// CHECK: remark: {{.*}} Function=a_requested_redistribute_names_another_route {{.*}} Kind=all_reduce,
// CHECK-SAME: NextBest="reduce_scatter, then all_gather", NextBestSeconds=4.00{{[0-9]+}}e-06, {{.*}} Seconds=2.00{{[0-9]+}}e-06
func.func @a_requested_redistribute_names_another_route(%x: tensor<4xf32, #terms>) -> tensor<4xf32, #whole> {
  %0 = dtensor.redistribute %x : tensor<4xf32, #terms> to #whole
  return %0 : tensor<4xf32, #whole>
}

// -----

#mesh = #dtensor.mesh<tp = 2>
#terms = #dtensor.layout<#mesh, [partial(sum)]>
#whole = #dtensor.layout<#mesh, [replicate]>

// CHECK: remark: [Analysis] unoptimized {{.*}} Collectives=2,
// CHECK: remark: {{.*}} Function=a_merged_reduction_names_the_separate_ones
// CHECK-SAME: NextBest="reduce each term of the last sum", NextBestSeconds=4.00{{[0-9]+}}e-06, {{.*}} Seconds=2.00{{[0-9]+}}e-06
func.func @a_merged_reduction_names_the_separate_ones(%a: tensor<4xf32, #terms>, %b: tensor<4xf32, #terms>) -> tensor<4xf32> {
  %0 = dtensor.redistribute %a : tensor<4xf32, #terms> to #whole
  %1 = dtensor.redistribute %b : tensor<4xf32, #terms> to #whole
  %empty = tensor.empty() : tensor<4xf32>
  %2 = linalg.add ins(%0, %1 : tensor<4xf32, #whole>, tensor<4xf32, #whole>) outs(%empty : tensor<4xf32>) -> tensor<4xf32>
  return %2 : tensor<4xf32>
}

// -----

#mesh = #dtensor.mesh<dp = 2, tp = 2>
#terms = #dtensor.layout<#mesh, [partial(sum), partial(sum)]>
#whole = #dtensor.layout<#mesh, [replicate, replicate]>

// CHECK: remark: [Analysis] unoptimized {{.*}} Collectives=2,
// CHECK: remark: {{.*}} Function=a_bucket_names_its_members | Axis={{dp, Axis=tp|tp, Axis=dp}}, Bytes=32,
// CHECK-SAME: NextBest="send them one by one", NextBestSeconds=8.00{{[0-9]+}}e-06, {{.*}} Seconds=4.00{{[0-9]+}}e-06
func.func @a_bucket_names_its_members(%a: tensor<4xf32, #terms>, %b: tensor<4xf32, #terms>) -> (tensor<4xf32, #whole>, tensor<4xf32, #whole>) {
  %0 = dtensor.redistribute %a : tensor<4xf32, #terms> to #whole
  %1 = dtensor.redistribute %b : tensor<4xf32, #terms> to #whole
  return %0, %1 : tensor<4xf32, #whole>, tensor<4xf32, #whole>
}

// -----

#mesh = #dtensor.mesh<tp = 2>

// CHECK: remark: [Analysis] unoptimized {{.*}} Collectives=0,
// CHECK: remark: [Analysis] fallback {{.*}} Op=aten.lgamma.default, Phase=forward
func.func @a_fallback_is_named(%x: tensor<4xf32>) -> tensor<4xf32> attributes {dtensor.mesh = #mesh} {
  %empty = tensor.empty() : tensor<4xf32>
  %y = compute.fallback "aten.lgamma.default" id 0 ins(%x : tensor<4xf32>) outs(%empty : tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
