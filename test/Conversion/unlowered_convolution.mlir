// RUN: not dtensor-opt %s --dtensor-emit-cpu 2>&1 | FileCheck %s --check-prefix=CPU
// RUN: not dtensor-opt %s --dtensor-emit-gpu 2>&1 | FileCheck %s --check-prefix=GPU

// CPU: error: 'compute.convolution' op runs on the CPU only as a matmul; run --dtensor-lower-convolutions
// GPU: error: 'compute.convolution' op needs dense operands of one type with their channels last

#mesh = #dtensor.mesh<tp = 1>
!X = memref<1x1x1x3xf32>
func.func @main(%x: !X {dtensor.global = tensor<1x1x1x3xf32, #dtensor.layout<#mesh, [replicate]>>})
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  compute.convolution strides [1] padding [1] dilations [1] ins(%x, %x : !X, !X) outs(%x : !X)
  return
}
