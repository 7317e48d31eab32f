// RUN: dtensor-opt %s --dtensor-release-saved --dtensor-outline-cpu | FileCheck %s

// An empty reduction is only its fill. That must run before the next stage,
// since the caller may read the result from then on.
// CHECK-LABEL: func.func @dtensor_main
// CHECK:         llvm.call @kernel_0
// CHECK:         program.begin_stage 1
// CHECK:         llvm.call @kernel_1

#mesh = #dtensor.mesh<tp = 1>
!Rows = tensor<0x4xf32, #dtensor.layout<#mesh, [replicate]>>
!Row = tensor<4xf32, #dtensor.layout<#mesh, [replicate]>>

func.func @backward(%saved: memref<0x4xf32> {dtensor.global = !Rows, dtensor.saved = 1},
                    %dy: memref<4xf32> {dtensor.global = !Row})
    -> (memref<4xf32> {dtensor.global = !Row}, memref<4xf32> {dtensor.global = !Row})
    attributes {dtensor.backward, dtensor.mesh = #mesh, dtensor.per_rank} {
  %zero = arith.constant 0.0 : f32
  %sum = memref.alloc() : memref<4xf32>
  linalg.fill ins(%zero : f32) outs(%sum : memref<4xf32>)
  linalg.reduce { arith.addf } ins(%saved : memref<0x4xf32>) outs(%sum : memref<4xf32>) dimensions = [0]
  %other = memref.alloc() : memref<4xf32>
  linalg.negf ins(%dy : memref<4xf32>) outs(%other : memref<4xf32>)
  return %sum, %other : memref<4xf32>, memref<4xf32>
}
