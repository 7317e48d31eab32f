// RUN: dtensor-opt %s --dtensor-explain="gpu disable=peers" -o /dev/null --remarks-filter='dtensor-(launch|estimate)' 2>&1 \
// RUN:   | FileCheck %s --implicit-check-not=remark:
// RUN: dtensor-opt %s --dtensor-explain=gpu -o /dev/null --remarks-filter='dtensor-(launch|estimate)' 2>&1 \
// RUN:   | FileCheck %s --check-prefix=PEERS --implicit-check-not=remark:
// RUN: dtensor-opt %s --dtensor-explain -o /dev/null --remarks-filter=dtensor-launch 2>&1 | count 0

#mesh = #dtensor.mesh<tp = 2>
#rows = #dtensor.layout<#mesh, [shard(0)]>
#columns = #dtensor.layout<#mesh, [shard(1)]>

// The fill is part of the matmul, and of the two kernels for `exp` only the one with vectors runs.
// CHECK: remark: [Analysis] launch {{.*}} Bytes=49152, Element=f32, Flops=524288, K=64, Kind=matmul, M=64, {{.*}} N=64,
// CHECK: remark: [Analysis] launch {{.*}} Buffer=16384, {{.*}} Kind=collective, {{.*}} Name=all_reduce, Phase=forward, Ranks=2
// CHECK: remark: [Analysis] launch {{.*}} Bytes=32768, Element=f32, Flops=4096, Kind=kernel, Lanes=4, {{.*}} Name=exp_f32x4_1,
// Nothing hides the all-reduce, which takes 22 us and then sends 16384 bytes at 370 GB/s.
// CHECK: remark: [Analysis] estimate {{.*}} Communication=2.204428e-05, Exposed=2.204428e-05,

// Over peer memory it is no launch. It takes 3 us, and sends twice the bytes.
// PEERS: remark: [Analysis] launch {{.*}} Kind=matmul,
// PEERS: remark: [Analysis] launch {{.*}} Kind=kernel,
// PEERS: remark: [Analysis] estimate {{.*}} Communication=3.088562e-06, Exposed=3.088562e-06,
func.func @main(%x: tensor<64x128xf32, #columns>, %w: tensor<128x64xf32, #rows>) -> tensor<64x64xf32> {
  %zero = arith.constant dense<0.0> : tensor<64x64xf32>
  %h = linalg.matmul ins(%x, %w : tensor<64x128xf32, #columns>, tensor<128x64xf32, #rows>)
      outs(%zero : tensor<64x64xf32>) -> tensor<64x64xf32>
  %y = math.exp %h : tensor<64x64xf32>
  return %y : tensor<64x64xf32>
}
