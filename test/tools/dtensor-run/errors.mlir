// RUN: rm -rf %t && split-file %s %t && mkdir %t/tmp
// DEFINE: %{fails} = env TMPDIR=%t/tmp not dtensor-run

// RUN: %{fails} %t/absent.mlir 2>&1 | FileCheck %s --check-prefix=ABSENT
// ABSENT: error: '{{.*}}absent.mlir': No such file or directory

// RUN: %{fails} %t/broken.mlir 2>&1 | FileCheck %s --check-prefix=BROKEN
// BROKEN: broken.mlir:1:{{[0-9]+}}: error:
// BROKEN: error: cannot compile '{{.*}}broken.mlir'

// RUN: %{fails} %t/assert.mlir 2>&1 | FileCheck %s --check-prefix=ASSERT
// ASSERT: error: rank {{[01]}}: model.py:3:4: must be negative

// RUN: dtensor-compile %t/gather.mlir -o %t/cpu.so
// RUN: %{fails} %t/cpu.so --check 2>&1 | FileCheck %s --check-prefix=PROGRAM
// PROGRAM: error: a compiled program has no unsharded form; name its graph with --reference

// RUN: %{fails} %t/cpu.so --reference=%t/assert.mlir 2>&1 | FileCheck %s --check-prefix=OTHER
// OTHER: error: argument 0 is 4xf32 [shard(0)], but 4xi64 {{.*}} in the reference

// RUN: %{fails} %t/cpu.so --backward 2>&1 | FileCheck %s --check-prefix=HALF
// HALF: error: '{{.*}}cpu.so': --backward needs the graph

// RUN: %{fails} %t/gather.mlir --backward 2>&1 | FileCheck %s --check-prefix=FORWARD
// FORWARD: error: there is no backward

// With no device, a GPU program resolves, but does not run.
// RUN: dtensor-compile %t/gather.mlir --target=gpu --chip=sm_90 -o %t/gpu.so
// RUN: dtensor-run %t/gpu.so --resolve | FileCheck %s --check-prefix=RESOLVE
// RUN: env CUDA_VISIBLE_DEVICES= %{fails} %t/gpu.so 2>&1 | FileCheck %s --check-prefix=GPU
// RESOLVE: ncclAllGather => {{.*}}libnccl.so.2
// GPU: error: rank {{[01]}}: cudaGetDeviceCount failed

// Nothing is left behind.
// RUN: rmdir %t/tmp

//--- broken.mlir
func.func forward

//--- gather.mlir
#mesh = #dtensor.mesh<tp = 2>
func.func @forward(%x: tensor<4xf32> {dtensor.layout = #dtensor.layout<#mesh, [shard(0)]>})
    -> (tensor<4xf32> {dtensor.layout = #dtensor.layout<#mesh, [replicate]>}) {
  return %x : tensor<4xf32>
}

//--- assert.mlir
#rows = #dtensor.layout<#dtensor.mesh<tp = 2>, [shard(0)]>
func.func @forward(%x: tensor<4xi64> {dtensor.layout = #rows}) -> tensor<4xi64> {
  %empty = tensor.empty() : tensor<4xi64>
  %y = linalg.map ins(%x : tensor<4xi64>) outs(%empty : tensor<4xi64>) (%in: i64, %out: i64) {
    %zero = arith.constant 0 : i64
    %negative = arith.cmpi slt, %in, %zero : i64
    cf.assert %negative, "must be negative" loc("model.py":3:4)
    linalg.yield %in : i64
  }
  return %y : tensor<4xi64>
}
