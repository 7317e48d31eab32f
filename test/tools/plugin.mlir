// A stock mlir-opt with our one library gives just what dtensor-opt gives.

// DEFINE: %{flag} = --dtensor-insert-boundaries
// DEFINE: %{pipeline} = dtensor-insert-boundaries
// DEFINE: %{compare} = dtensor-opt %s %{flag} -o %t.ours && \
// DEFINE:   mlir-opt %s --load-dialect-plugin=%plugin --load-pass-plugin=%plugin \
// DEFINE:     --pass-pipeline='builtin.module(%{pipeline})' -o %t.stock && \
// DEFINE:   diff %t.ours %t.stock

// RUN: %{compare} && FileCheck %s --check-prefix=BOUNDARIES < %t.stock
// BOUNDARIES-COUNT-2: dtensor.to_local

// REDEFINE: %{flag} = --dtensor-spmd
// REDEFINE: %{pipeline} = dtensor-spmd
// RUN: %{compare} && FileCheck %s --check-prefix=SPMD < %t.stock
// SPMD: collective.all_reduce

// REDEFINE: %{flag} = --dtensor-to-cpu
// REDEFINE: %{pipeline} = dtensor-to-cpu
// RUN: %{compare} && FileCheck %s --check-prefix=CPU < %t.stock
// CPU: llvm.call @ncclAllReduce

// REDEFINE: %{flag} = --dtensor-to-gpu=chip=sm_90
// REDEFINE: %{pipeline} = dtensor-to-gpu{chip=sm_90}
// RUN: %{compare} && FileCheck %s --check-prefix=GPU < %t.stock
// GPU-DAG: llvm.call @ncclAllReduce
// GPU-DAG: llvm.call @dtensorMatmul(

dtensor.plan #dtensor.mesh<tp = 2> {
  dtensor.boundary "down" parameters {weight = [shard(0)]}
      inputs <declared [shard(-1)] wanted [shard(-1)]> outputs <wanted [replicate] local>
}

!M = tensor<8x8xf32>
func.func @forward(%x: !M, %w: !M {dtensor.parameter = ["down.weight"]}) -> (!M, !M) {
  %r:2 = dtensor.call "down"(%a = %x : !M) -> (!M, !M) {
    %zero = arith.constant dense<0.0> : !M
    %y = linalg.matmul ins(%a, %w : !M, !M) outs(%zero : !M) -> !M
    %z = math.exp %y : !M
    dtensor.yield %y, %z : !M, !M
  }
  return %r#0, %r#1 : !M, !M
}
