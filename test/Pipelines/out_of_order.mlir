// A pass that comes too early names what is missing. test/fuzz/order.test tries
// every pass at every step.

// RUN: not dtensor-opt %s --dtensor-fuse 2>&1 | FileCheck %s --check-prefix=GLOBAL
// RUN: not dtensor-opt %s --dtensor-bufferize 2>&1 | FileCheck %s --check-prefix=GLOBAL
// RUN: echo 'func.func @forward(%%x: tensor<f32> {dtensor.layout = #dtensor.layout<<tp = 2>, [replicate]>}) { return }' \
// RUN:   | not dtensor-opt --dtensor-bufferize 2>&1 | FileCheck %s --check-prefix=GLOBAL
// GLOBAL: error: 'forward' is not partitioned; run --dtensor-spmd first

// RUN: not dtensor-opt %s --dtensor-spmd --dtensor-lower-to-llvm 2>&1 | FileCheck %s --check-prefix=FUNCTION
// FUNCTION: error: this is not a converted program; outline it and run --dtensor-convert-program first

// RUN: not dtensor-opt %s --dtensor-spmd --dtensor-to-buffers=gpu --dtensor-emit-gpu --dtensor-cpu-math 2>&1 \
// RUN:   | FileCheck %s --check-prefix=TARGET
// TARGET: error: this is a GPU program; --dtensor-cpu-math follows --dtensor-outline-cpu

#rows = #dtensor.layout<<tp = 2>, [shard(0)]>
func.func @forward(%x: tensor<4xf32>) -> tensor<4xf32, #rows> {
  %sine = math.sin %x : tensor<4xf32>
  %y = dtensor.redistribute %sine : tensor<4xf32> to #rows
  return %y : tensor<4xf32, #rows>
}
