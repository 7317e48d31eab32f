// A GPU gets only its own shard of a constant, so the next constant moves up.

// RUN: dtensor-opt %s --dtensor-spmd=gpu --dtensor-to-buffers=gpu --dtensor-outline-gpu | FileCheck %s

// CHECK:     func.func @dtensor_main
// CHECK-NOT: program.coordinate
// CHECK:     arith.constant 256 : i64
// CHECK:     program.manifest {arguments = [], {{.*}}constant_bytes = 1040 : i64, constant_shards = [{axes = [0], bytes = 256 : i64, offset = 0 : i64}]

#mesh = #dtensor.mesh<tp = 4>
!T = tensor<4xf32>
func.func @main() -> (!T, !T) {
  %sharded = arith.constant {dtensor.layout = #dtensor.layout<#mesh, [shard(0)]>} dense<[1.0, 2.0, 3.0, 4.0]> : !T
  %whole = arith.constant {dtensor.parameter = ["whole"]} dense<[5.0, 6.0, 7.0, 8.0]> : !T
  return %sharded, %whole : !T, !T
}
