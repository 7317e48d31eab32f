// RUN: dtensor-opt %s --dtensor-spmd --dtensor-to-buffers --dtensor-outline-cpu=vector-bits=256 \
// RUN:   | FileCheck %s

!T = tensor<8x8xf32, #dtensor.layout<<tp = 2>, [shard(0)]>>
func.func @main(%x: !T) -> !T {
  %y = arith.negf %x : !T
  return %y : !T
}

// CHECK:      func.func @dtensor_main
// CHECK:      %[[IN:.*]] = program.buffer 0
// CHECK:      %[[OUT:.*]] = program.buffer 1
// CHECK:      llvm.call @kernel_0(%[[IN]], %[[OUT]])
// CHECK:      llvm.func internal @kernel_0
// CHECK:      scf.for %{{.*}} = %c0_i64 to %c32_i64 step %c8_i64
// CHECK:      %[[X:.*]] = llvm.load {{.*}} -> vector<8xf32>
// CHECK:      %[[Y:.*]] = arith.negf %[[X]]
// CHECK:      llvm.store %[[Y]]
