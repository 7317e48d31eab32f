// RUN: dtensor-opt %s | dtensor-opt --mlir-print-op-generic | dtensor-opt | FileCheck %s

llvm.func @kernel(i64, i64, !llvm.ptr)

// CHECK-LABEL: @what_the_caller_provides
// CHECK-NEXT:  %buffer = program.buffer 2
// CHECK-NEXT:  %size = program.size 0 typically 16
// CHECK-NEXT:  %coordinate = program.coordinate 1
// CHECK-NEXT:  %site = program.site "out of range"
// CHECK-NEXT:  %view = program.view %buffer sizes [%size, 8] strides [8, 1] : memref<?x8xf32>
func.func @what_the_caller_provides() {
  %0 = program.buffer 2
  %1 = program.size 0 typically 16
  %2 = program.coordinate 1
  %3 = program.site "out of range"
  %4 = program.view %0 sizes [%1, 8] strides [8, 1] : memref<?x8xf32>
  return
}

// CHECK-LABEL: @calls
// CHECK-NEXT:  program.matmul_group {
// CHECK-NEXT:    program.matmul sizes [1, %arg1, 48, 32] a %arg0 [0, 32, 1] b %arg0 [0, 1, 32] c %arg0 [0, %arg1, 1]
// CHECK-SAME:      accumulate bias %arg0 activation "gelu" : bf16 -> f32
// CHECK-NEXT:  }
// CHECK-NEXT:  program.radix_sort %arg1 of %arg1 bits %arg1 to %arg1
// CHECK-NEXT:  program.parallel_call @kernel(%arg0) iterations %arg1 work %arg1 : !llvm.ptr
// CHECK-NEXT:  program.begin_stage 1
func.func @calls(%p: !llvm.ptr, %n: i64) {
  program.matmul_group {
    program.matmul sizes [1, %n, 48, 32] a %p [0, 32, 1] b %p [0, 1, 32] c %p [0, %n, 1]
        accumulate bias %p activation "gelu" : bf16 -> f32
  }
  program.radix_sort %n of %n bits %n to %n
  program.parallel_call @kernel(%p) iterations %n work %n : !llvm.ptr
  program.begin_stage 1
  return
}

// CHECK-LABEL: @streams
// CHECK-NEXT:  program.record_event 3 on "compute"
// CHECK-NEXT:  program.wait_event 3 on "collective"
// CHECK-NEXT:  program.on_collective_stream grouped {
func.func @streams() {
  program.record_event 3 on "compute"
  program.wait_event 3 on "collective"
  program.on_collective_stream grouped {
    program.begin_stage 1
  }
  return
}

// CHECK-LABEL: @descriptions
// CHECK-NEXT:  program.launch_info "kernel" "exp_f32_0" of f32 if %arg0 ["Bytes"] (%arg1)
// CHECK:       program.manifest {target = "gpu"}
func.func @descriptions(%runs: i1, %n: i64) {
  program.launch_info "kernel" "exp_f32_0" of f32 if %runs ["Bytes"] (%n)
  return
}
program.manifest {target = "gpu"}
