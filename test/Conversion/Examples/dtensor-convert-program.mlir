// RUN: dtensor-opt %s --dtensor-convert-program | FileCheck %s

func.func @dtensor_main() {
  %x = program.buffer 0
  %y = program.buffer 1
  program.matmul sizes [1, 8, 8, 8] a %x [0, 8, 1] b %x [0, 8, 1] c %y [0, 8, 1] : bf16 -> bf16
  return
}
program.manifest {target = "gpu", arguments = [{name = "x"}], results = [{name = "y"}]}

// CHECK:      llvm.mlir.global external constant @dtensor_manifest(
// CHECK-SAME:   \22imports\22:[\22dtensorMatmul\22]
// CHECK:      llvm.func @dtensor_main(%{{.*}}: !llvm.ptr) -> i32
// CHECK:        %[[STATUS:.*]] = llvm.call @dtensorMatmul(
// CHECK:        %[[OK:.*]] = arith.cmpi eq, %[[STATUS]]
// CHECK-NEXT:   llvm.cond_br %[[OK]]
