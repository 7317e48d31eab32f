// RUN: dtensor-opt %s --dtensor-to-gpu=device-code=ptx | FileCheck %s --implicit-check-not=approx

#mesh = #dtensor.mesh<tp = 1>
#whole = #dtensor.layout<#mesh, [replicate]>

// CHECK: sqrt.rn.f32{{.*}}div.rn.f32
func.func @main(%x: tensor<4096xf32> {dtensor.global = tensor<4096xf32, #whole>})
    -> (tensor<4096xf32> {dtensor.global = tensor<4096xf32, #whole>})
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %root = math.sqrt %x : tensor<4096xf32>
  %y = arith.divf %x, %root : tensor<4096xf32>
  return %y : tensor<4096xf32>
}
