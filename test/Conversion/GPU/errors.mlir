// RUN: dtensor-opt %s --dtensor-outline-gpu --verify-diagnostics

#mesh = #dtensor.mesh<tp = 2>
func.func @main(%x: memref<f32> {dtensor.global = tensor<f32, #dtensor.layout<#mesh, [replicate]>>})
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  // expected-error @+1 {{the host of a GPU program cannot read a tensor's elements}}
  %value = memref.load %x[] : memref<f32>
  return
}
