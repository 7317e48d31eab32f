// RUN: dtensor-opt %s --dtensor-to-buffers --dtensor-outline-cpu=vector-bits=256 --split-input-file \
// RUN:   | FileCheck %s

// Two dense loops become one, of two whole vectors and a masked tail.
// CHECK-LABEL: func.func @dtensor_main
// CHECK:       llvm.func internal @kernel_0
// CHECK:       scf.for %{{.*}} = %c0{{.*}} to %c16{{.*}} step %c8
// CHECK-NOT:   scf.for
// CHECK:         arith.negf %{{.*}} : vector<8xf32>
// CHECK:       llvm.intr.masked.load
// CHECK:       llvm.intr.masked.store
#whole = #dtensor.layout<#dtensor.mesh<tp = 1>, [replicate]>
func.func @tail(%x: tensor<3x7xf32> {dtensor.global = tensor<3x7xf32, #whole>})
    -> (tensor<3x7xf32> {dtensor.global = tensor<3x7xf32, #whole>})
    attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 1>} {
  %y = arith.negf %x : tensor<3x7xf32>
  return %y : tensor<3x7xf32>
}

// -----

// A sum has a vector of partial sums, and needs no kernel to zero its result.
// CHECK-LABEL: func.func @dtensor_main
// CHECK:       llvm.func internal @kernel_0
// CHECK:       scf.for {{.*}} iter_args({{.*}}) -> (vector<32xf32>)
// CHECK:       vector.shuffle
// CHECK-NOT:   @kernel_1
#whole = #dtensor.layout<#dtensor.mesh<tp = 1>, [replicate]>
func.func @rows(%x: tensor<4x256xf32> {dtensor.global = tensor<4x256xf32, #whole>})
    -> (tensor<4xf32> {dtensor.global = tensor<4xf32, #whole>})
    attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 1>} {
  %zero = arith.constant dense<0.0> : tensor<4xf32>
  %y = linalg.reduce { arith.addf } ins(%x : tensor<4x256xf32>) outs(%zero : tensor<4xf32>) dimensions = [1]
  return %y : tensor<4xf32>
}

// -----

// Two layers share a kernel, and a matmul needs no kernel to zero its result.
// CHECK-LABEL: func.func @dtensor_main
// CHECK:       llvm.call @kernel_0
// CHECK:       program.matmul
// CHECK:       llvm.call @kernel_0
// CHECK-NOT:   @kernel_1
#whole = #dtensor.layout<#dtensor.mesh<tp = 1>, [replicate]>
!matrix = tensor<16x16xf32>
func.func @layers(%x: !matrix {dtensor.global = tensor<16x16xf32, #whole>})
    -> (!matrix {dtensor.global = tensor<16x16xf32, #whole>})
    attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 1>} {
  %zero = arith.constant dense<0.0> : !matrix
  %a = math.tanh %x : !matrix
  %b = linalg.matmul ins(%a, %x : !matrix, !matrix) outs(%zero : !matrix) -> !matrix
  %y = math.tanh %b : !matrix
  return %y : !matrix
}

// -----

// A norm is one kernel, which takes a range of rows.
// CHECK-LABEL: func.func @dtensor_main
// CHECK:       program.parallel_call @kernel_0(
// CHECK:       llvm.func internal @kernel_0
// CHECK:         math.rsqrt %{{.*}} : f32
// CHECK-NOT:   @kernel_1
#whole = #dtensor.layout<#dtensor.mesh<tp = 1>, [replicate]>
!matrix = tensor<256x256xf32>
func.func @norm(%x: !matrix {dtensor.global = tensor<256x256xf32, #whole>})
    -> (!matrix {dtensor.global = tensor<256x256xf32, #whole>})
    attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 1>} {
  %zero = arith.constant dense<0.0> : tensor<256xf32>
  %squares = arith.mulf %x, %x : !matrix
  %sum = linalg.reduce { arith.addf } ins(%squares : !matrix) outs(%zero : tensor<256xf32>) dimensions = [1]
  %scale = math.rsqrt %sum : tensor<256xf32>
  %wide = linalg.broadcast ins(%scale : tensor<256xf32>) outs(%x : !matrix) dimensions = [1]
  %y = arith.mulf %x, %wide : !matrix
  return %y : !matrix
}

// -----

// Matmuls that share an input are one call, with no kernel to zero their results.
// CHECK-LABEL: func.func @dtensor_main
// CHECK-NOT:   llvm.call
// CHECK:       program.matmul_group {
// CHECK-NEXT:    program.matmul
// CHECK-NEXT:    program.matmul
// CHECK-NEXT:  }
// CHECK-NEXT:  return
#whole = #dtensor.layout<#dtensor.mesh<tp = 1>, [replicate]>
!matrix = tensor<16x16xf32>
!placed = tensor<16x16xf32, #whole>
func.func @shared(%x: !matrix {dtensor.global = !placed}, %w: !matrix {dtensor.global = !placed})
    -> (!matrix {dtensor.global = !placed}, !matrix {dtensor.global = !placed})
    attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 1>} {
  %zero = arith.constant dense<0.0> : !matrix
  %a = linalg.matmul ins(%x, %w : !matrix, !matrix) outs(%zero : !matrix) -> !matrix
  %b = linalg.matmul ins(%x, %x : !matrix, !matrix) outs(%zero : !matrix) -> !matrix
  return %a, %b : !matrix, !matrix
}

// -----

// Threads share the rows, though the first sweep alone would be too little work.
// CHECK-LABEL: func.func @dtensor_main
// CHECK:       program.parallel_call @kernel_0(
// CHECK-NOT:   @kernel_1
#whole = #dtensor.layout<#dtensor.mesh<tp = 1>, [replicate]>
!short = tensor<64x16xf32>
!long = tensor<64x8192xf32>
!placed = tensor<64x8192xf32, #whole>
func.func @scale(%x: !short {dtensor.global = tensor<64x16xf32, #whole>}, %y: !long {dtensor.global = !placed})
    -> (!long {dtensor.global = !placed})
    attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 1>} {
  %zero = arith.constant dense<0.0> : tensor<64xf32>
  %sum = linalg.reduce { arith.addf } ins(%x : !short) outs(%zero : tensor<64xf32>) dimensions = [1]
  %wide = linalg.broadcast ins(%sum : tensor<64xf32>) outs(%y : !long) dimensions = [1]
  %z = arith.mulf %y, %wide : !long
  return %z : !long
}
