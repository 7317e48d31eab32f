// RUN: dtensor-opt %s --dtensor-to-cpu | FileCheck %s

// CHECK: llvm.mlir.global external constant @dtensor_manifest(
// CHECK-SAME: \22shape\22:[null,8]
// CHECK-SAME: \22bytes\22:384
// CHECK-SAME: \22shape\22:[null]
// CHECK-SAME: \22size_checks\22:[{{.*}}\22what\22:\22a slice is out of range\22}]
// CHECK-SAME: \22sizes\22:[{\22name\22:\22n\22,\22range\22:[1,4096],\22typical\22:12}]

// CHECK-LABEL: llvm.func @dtensor_main
// CHECK: llvm.call @ncclAllReduce
// CHECK: llvm.call @dtensorFallback

// CHECK-LABEL: llvm.func @dtensor_measure(%arg0: !llvm.ptr, %arg1: !llvm.ptr) -> i64
// CHECK: llvm.intr.smul.with.overflow
// CHECK-COUNT-2: llvm.store
// CHECK-NOT: llvm.store
// CHECK: llvm.return

#partial = #dtensor.layout<<tp = 2>, [partial(sum)]>
!T = tensor<?x8xf32>
func.func @f(%x: !T {dtensor.shape = affine_map<()[n] -> (n, 8)>, dtensor.layout = #partial},
    %n: index {dtensor.name = "n", dtensor.range = array<i64: 1, 4096>, dtensor.typical = 12}) -> tensor<?xf32> {
  %0 = math.exp %x : !T
  %1 = tensor.extract_slice %0[0, 0] [4, 8] [1, 1] : !T to tensor<4x8xf32>
  %2 = tensor.empty(%n) : tensor<?xf32>
  %y = compute.fallback "test.op" id 0 ins(%0, %1 : !T, tensor<4x8xf32>) outs(%2 : tensor<?xf32>) -> tensor<?xf32>
  return %y : tensor<?xf32>
}
