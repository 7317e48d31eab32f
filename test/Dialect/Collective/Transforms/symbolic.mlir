// RUN: dtensor-opt %s --dtensor-spmd | FileCheck %s
// RUN: dtensor-run %s --check --size n=37 | FileCheck %s --check-prefix=RUNS
// RUN: dtensor-run %s --check --size n=1 | FileCheck %s --check-prefix=RUNS
// RUN: %run-on-double %s --check --size n=37 | FileCheck %s --check-prefix=RUNS
// RUN: %run-on-double %s --check --size n=1 | FileCheck %s --check-prefix=RUNS

// RUNS: check passed

#mesh = #dtensor.mesh<tp = 3>
#replicate = #dtensor.layout<#mesh, [replicate]>
#rows = #dtensor.layout<#mesh, [shard(0)]>
#columns = #dtensor.layout<#mesh, [shard(1)]>
#partial = #dtensor.layout<#mesh, [partial(sum)]>
#costs = #dtensor.cost_model<latency = [0.1], bandwidth = [1.0e3], flops = 4.0e3, overlap = true>
!X = tensor<?x8xf32>
!H = tensor<?x12xf32>
!Small = tensor<?x1xi8>

// The rows of the all-gather are chunked, and the columns of the reduce-scatter.
// CHECK:     collective.all_gather {{.*}} for "rows (chunk 1 of {{.}})" : tensor<?x8xf32>
// CHECK-NOT: tensor.extract %
// CHECK:     collective.reduce_scatter <sum> {{.*}} for "sum (chunk 1 of {{.}})" : tensor<3x?x{{[24]}}xf32>
// CHECK-NOT: tensor.extract %
// CHECK:     collective.all_reduce <sum> {{.*}} (a bucket of 2)" : tensor<?xi8>
func.func @main(%x: !X {dtensor.layout = #rows, dtensor.shape = affine_map<()[n] -> (n, 8)>},
                %up: tensor<8x12xf32> {dtensor.layout = #columns},
                %down: tensor<12x8xf32> {dtensor.layout = #rows},
                %a: !Small {dtensor.layout = #partial, dtensor.shape = affine_map<()[n] -> (n, 1)>},
                %b: !Small {dtensor.layout = #partial, dtensor.shape = affine_map<()[n] -> (n, 1)>},
                %n: index {dtensor.name = "n", dtensor.range = array<i64: 1, 4096>, dtensor.typical = 48})
    -> (tensor<?x8xf32, #rows>, tensor<?x1xi8, #replicate>, tensor<?x1xi8, #replicate>)
    attributes {dtensor.cost_model = #costs} {
  %zero = arith.constant 0.0 : f32
  %whole = dtensor.redistribute %x for "rows" : !X to #replicate
  %0 = tensor.empty(%n) : !H
  %1 = linalg.fill ins(%zero : f32) outs(%0 : !H) -> !H
  %2 = linalg.matmul ins(%whole, %up : tensor<?x8xf32, #replicate>, tensor<8x12xf32>) outs(%1 : !H) -> !H
  %h = math.tanh %2 : !H
  %3 = tensor.empty(%n) : !X
  %4 = linalg.fill ins(%zero : f32) outs(%3 : !X) -> !X
  %5 = linalg.matmul ins(%h, %down : !H, tensor<12x8xf32>) outs(%4 : !X) -> !X
  %y = dtensor.redistribute %5 for "sum" : !X to #rows
  %6 = dtensor.redistribute %a : !Small to #replicate
  %7 = dtensor.redistribute %b : !Small to #replicate
  return %y, %6, %7 : tensor<?x8xf32, #rows>, tensor<?x1xi8, #replicate>, tensor<?x1xi8, #replicate>
}
