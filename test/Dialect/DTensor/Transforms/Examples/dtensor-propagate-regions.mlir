// RUN: dtensor-opt %s --flow-outline --dtensor-propagate-regions | FileCheck %s

#mesh = #dtensor.mesh<tp = 2>
!T = tensor<4x4xf32>
func.func @main(%a: !T {dtensor.layout = #dtensor.layout<#mesh, [shard(1)]>},
                %b: !T {dtensor.layout = #dtensor.layout<#mesh, [shard(0)]>}, %n: index)
    -> (!T {dtensor.layout = #dtensor.layout<#mesh, [replicate]>}) {
  %c1 = arith.constant 1 : index
  %y = scf.for %i = %c1 to %n step %c1 iter_args(%sum = %a) -> !T {
    %more = linalg.matmul ins(%a, %b : !T, !T) outs(%sum : !T) -> !T
    scf.yield %more : !T
  }
  return %y : !T
}

// The sum stays partial until the loop has ended.
// CHECK:     flow.run @main.loop
// CHECK:     dtensor.redistribute {{.*}} : tensor<4x4xf32, #partial> to #replicate
// CHECK:     func.func private @main.loop(%arg0: tensor<4x4xf32, #partial>
// CHECK-NOT: dtensor.redistribute
