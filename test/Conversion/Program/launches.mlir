// RUN: dtensor-opt %s --dtensor-convert-program --split-input-file | FileCheck %s

// A choice between two variants becomes one call, with no branch before it. The
// manifest numbers the kernels.
// CHECK:       \22kernels\22:[\22general\22,\22fast\22]
// CHECK-LABEL: llvm.func @dtensor_main
// CHECK-NOT:   cond_br
// CHECK:       %[[KERNEL:.*]] = llvm.select %[[FAST:.*]], %c1_i64{{.*}}, %c0_i64
// CHECK-NOT:   cond_br
// CHECK:       llvm.call @dtensorLaunchKernel(%{{[0-9]+}}, %[[KERNEL]],
// CHECK-NOT:   llvm.call
// CHECK:       gpu.module
module attributes {gpu.container_module} {
  func.func @dtensor_main() {
    %one = arith.constant 1 : i64
    %n = program.size 0 typically 8
    %p = program.workspace
    %isFast = arith.cmpi sgt, %n, %one : i64
    scf.if %isFast {
      gpu.launch_func @device::@fast blocks in (%n, %one, %one) threads in (%one, %one, %one) : i64 args(%p : !llvm.ptr)
    } else {
      gpu.launch_func @device::@general blocks in (%one, %one, %one) threads in (%one, %one, %one) : i64
    }
    return
  }
  gpu.module @device {
    gpu.func @fast(%p: !llvm.ptr) kernel { gpu.return }
    gpu.func @general() kernel { gpu.return }
  }
  program.manifest {target = "gpu", sizes = [{name = "n"}]}
}

// -----

// The runtime's threads call a function that takes the kernel's arguments out of their words.
// CHECK-LABEL: llvm.func @dtensor_main
// CHECK:       %[[ENTRY:.*]] = llvm.mlir.addressof @kernel_unpack
// CHECK:       llvm.call @dtensorParallelFor(%{{[0-9]+}}, %[[ENTRY]],
// CHECK:       llvm.func internal @kernel_unpack(%[[WORDS:.*]]: !llvm.ptr, %[[BEGIN:.*]]: i64, %[[END:.*]]: i64)
// CHECK:         %[[P:.*]] = llvm.load %[[WORDS]]
// CHECK:         llvm.call @kernel(%[[BEGIN]], %[[END]], %[[P]])
llvm.func @kernel(i64, i64, !llvm.ptr)
func.func @dtensor_main() {
  %n = arith.constant 64 : i64
  %p = program.workspace
  program.parallel_call @kernel(%p) iterations %n work %n : !llvm.ptr
  return
}
program.manifest {target = "cpu"}
