// RUN: dtensor-opt %s --dtensor-spmd | FileCheck %s
// RUN: dtensor-opt %s --dtensor-spmd --dtensor-to-buffers | FileCheck %s --check-prefix=BUFFERS
// RUN: dtensor-opt %s --dtensor-to-gpu="device-code=llvm" | FileCheck %s --check-prefix=GPU
// RUN: dtensor-run %s --check | FileCheck %s --check-prefix=RUNS
// RUN: %run-on-double %s --check | FileCheck %s --check-prefix=RUNS

// RUN: dtensor-opt %s --dtensor-spmd="disable=chunk" | FileCheck %s --check-prefix=WHOLE
// RUN: sed 's/, overlap = true//' %s | dtensor-opt --dtensor-spmd | FileCheck %s --check-prefix=WHOLE
// RUN: sed 's/latency = .0.0./latency = [1.0e3]/' %s | dtensor-opt --dtensor-spmd | FileCheck %s --check-prefix=WHOLE

// RUNS: check passed
// WHOLE: collective.all_gather
// WHOLE-NOT: chunk

// CHECK:      %[[F0:.*]] = collective.all_gather {{.*}} for "rows (chunk 1 of 2)" : tensor<3x5xf32>
// CHECK-NEXT: collective.wait %[[F0]]
// CHECK:      %[[F1:.*]] = collective.all_gather {{.*}} for "rows (chunk 2 of 2)"
// CHECK-NOT:  collective
// CHECK:      linalg.matmul {{.*}} -> tensor<6x7xf32>
// CHECK:      collective.wait %[[F1]]
// CHECK:      linalg.matmul {{.*}} -> tensor<6x7xf32>
// CHECK:      tensor.insert_slice {{.*}} into tensor<2x6x7xf32>
// CHECK:      linalg.matmul {{.*}} -> tensor<6x5xf32>
// CHECK:      collective.reduce_scatter <sum> {{.*}} for "sum (chunk 1 of 2)"
// CHECK-NOT:  collective
// CHECK:      linalg.matmul {{.*}} -> tensor<6x5xf32>
// CHECK:      collective.reduce_scatter <sum> {{.*}} for "sum (chunk 2 of 2)"
// CHECK-COUNT-2: collective.wait

// Fusion and bufferization keep a matmul between each collective and its wait.
// BUFFERS-COUNT-2: collective.all_gather
// BUFFERS-NOT:     collective.wait
// BUFFERS:         "reduction"
// BUFFERS:         collective.wait
// BUFFERS:         collective.reduce_scatter
// BUFFERS-NOT:     collective.wait
// BUFFERS:         "reduction"
// BUFFERS:         collective.reduce_scatter

// The compute stream does not wait for the collective before that matmul.
// GPU-LABEL:   llvm.func @dtensor_main
// GPU-NOT:     call @ncclGroupStart
// GPU-COUNT-2: call @ncclAllGather
// GPU-NOT:     call @cudaStreamWaitEvent
// GPU:         call @{{dtensorMatmul|dtensorLaunchKernel}}(
// GPU:         call @ncclReduceScatter
// GPU-NOT:     call @cudaStreamWaitEvent
// GPU:         call @{{dtensorMatmul|dtensorLaunchKernel}}(
// GPU:         call @ncclReduceScatter

#mesh = #dtensor.mesh<tp = 2>
#replicate = #dtensor.layout<#mesh, [replicate]>
#rows = #dtensor.layout<#mesh, [shard(0)]>
#columns = #dtensor.layout<#mesh, [shard(1)]>
#costs = #dtensor.cost_model<latency = [0.0], bandwidth = [1.0e3], flops = 1.0e4, overlap = true>
!X = tensor<12x5xf32>
!H = tensor<12x14xf32>

func.func @main(%x: !X {dtensor.layout = #rows}, %up: tensor<5x14xf32> {dtensor.layout = #columns},
                %down: tensor<14x5xf32> {dtensor.layout = #rows}) -> tensor<12x5xf32, #rows>
    attributes {dtensor.cost_model = #costs} {
  %zero = arith.constant 0.0 : f32
  %whole = dtensor.redistribute %x for "rows" : !X to #replicate
  %0 = tensor.empty() : !H
  %1 = linalg.fill ins(%zero : f32) outs(%0 : !H) -> !H
  %2 = linalg.matmul ins(%whole, %up : tensor<12x5xf32, #replicate>, tensor<5x14xf32>) outs(%1 : !H) -> !H
  %h = math.tanh %2 : !H
  %3 = tensor.empty() : !X
  %4 = linalg.fill ins(%zero : f32) outs(%3 : !X) -> !X
  %5 = linalg.matmul ins(%h, %down : !H, tensor<14x5xf32>) outs(%4 : !X) -> !X
  %y = dtensor.redistribute %5 for "sum" : !X to #rows
  return %y : tensor<12x5xf32, #rows>
}
