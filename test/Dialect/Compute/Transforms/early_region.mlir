// RUN: dtensor-opt %s --dtensor-plan-memory=gpu | FileCheck %s
// RUN: dtensor-opt %s --dtensor-plan-memory | FileCheck %s --check-prefix=CPU

// CPU-NOT: memref.dealloc %alloc

#mesh = #dtensor.mesh<tp = 1>
#whole = #dtensor.layout<#mesh, [replicate]>
// 1, 100 and 400 MiB.
!small = memref<256x1024xf32>
!middle = memref<25600x1024xf32>
!large = memref<102400x1024xf32>
!Small = tensor<256x1024xf32, #whole>
!Large = tensor<102400x1024xf32, #whole>

// %gap is dead before %late is written, so it takes no room in the region.
// CHECK-LABEL: @early_buffers_are_released_before_a_large_gradient
// CHECK:       %[[WORKSPACE:.*]] = memref.alloc() : memref<1048576xi8>
// CHECK:       %[[REGION:.*]] = memref.alloc() : memref<419430400xi8>
// CHECK:       memref.view %[[REGION]]{{.*}} to memref<102400x1024xf32>
// CHECK:       memref.view %[[WORKSPACE]]
// CHECK:       memref.view %[[WORKSPACE]]
// CHECK:       memref.dealloc %[[REGION]]
// CHECK-NEXT:  memref.dealloc %arg0
func.func @early_buffers_are_released_before_a_large_gradient(
    %saved: !small {dtensor.global = !Small}, %x: f32) -> (!large {dtensor.global = !Large})
    attributes {dtensor.mesh = #mesh, dtensor.per_rank} {
  %early = memref.alloc() : !large
  %gap = memref.alloc() : !small
  %late = memref.alloc() : !small
  linalg.fill ins(%x : f32) outs(%early : !large)
  memref.copy %saved, %gap : !small to !small
  linalg.fill ins(%x : f32) outs(%early : !large)
  memref.copy %saved, %late : !small to !small
  memref.dealloc %saved : !small
  %gradient = memref.alloc() : !large
  linalg.fill ins(%x : f32) outs(%late : !small)
  return %gradient : !large
}

// CHECK-LABEL: @an_early_peak_needs_no_region
// CHECK-NOT:   memref.dealloc %alloc
func.func @an_early_peak_needs_no_region(
    %saved: !large {dtensor.global = !Large}) -> (!small {dtensor.global = !Small})
    attributes {dtensor.mesh = #mesh, dtensor.per_rank} {
  %early = memref.alloc() : !large
  memref.copy %saved, %early : !large to !large
  memref.dealloc %saved : !large
  %gradient = memref.alloc() : !small
  return %gradient : !small
}

// CHECK-LABEL: @a_workspace_that_is_kept_stays_whole
// CHECK-NOT:   memref.dealloc %alloc
func.func @a_workspace_that_is_kept_stays_whole(
    %saved: !small {dtensor.global = !Small}, %x: f32) -> (!large {dtensor.global = !Large})
    attributes {dtensor.mesh = #mesh, dtensor.per_rank} {
  %early = memref.alloc() : !middle
  linalg.fill ins(%x : f32) outs(%early : !middle)
  memref.dealloc %saved : !small
  %gradient = memref.alloc() : !large
  return %gradient : !large
}
