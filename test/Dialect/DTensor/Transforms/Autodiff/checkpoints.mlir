// RUN: dtensor-opt %s --dtensor-normalize | FileCheck %s --check-prefix=NORMAL
// RUN: dtensor-opt %s --dtensor-normalize --cse --dtensor-decompose --dtensor-fuse | FileCheck %s --check-prefix=FUSED

!T = tensor<8xf32>

// NORMAL-LABEL: @unused_recomputation_is_erased
// NORMAL:       math.exp
// NORMAL-NOT:   math.sin
// NORMAL-NOT:   math.cos
// NORMAL:       return
func.func @unused_recomputation_is_erased(%x: !T) -> !T {
  %used = math.exp %x {dtensor.recomputation = 0} : !T
  %unused = math.sin %used {dtensor.recomputation = 0} : !T
  %after = math.cos %unused : !T
  return %used : !T
}

// FUSED-LABEL:   @two_runs_are_not_merged
// FUSED-COUNT-2: linalg.generic
// FUSED-NOT:     linalg.generic
// FUSED:         return
#id = affine_map<(d0) -> (d0)>
#first = {indexing_maps = [#id, #id], iterator_types = ["parallel"], dtensor.recomputation = 0}
#second = {indexing_maps = [#id, #id], iterator_types = ["parallel"], dtensor.recomputation = 1}
func.func @two_runs_are_not_merged(%x: !T) -> (!T, !T) {
  %empty = tensor.empty() : !T
  %a = linalg.generic #first ins(%x : !T) outs(%empty : !T) {
  ^bb0(%in: f32, %out: f32):
    %e = math.exp %in : f32
    linalg.yield %e : f32
  } -> !T
  %b = linalg.generic #second ins(%x : !T) outs(%empty : !T) {
  ^bb0(%in: f32, %out: f32):
    %e = math.exp %in : f32
    linalg.yield %e : f32
  } -> !T
  return %a, %b : !T, !T
}

// FUSED-LABEL: @a_sum_is_finished_before_the_next_run
// FUSED:       linalg.generic
// FUSED:       arith.addf
// FUSED:       linalg.generic
// FUSED:       math.exp
// FUSED-NEXT:  arith.mulf
// FUSED-NOT:   linalg.generic
func.func @a_sum_is_finished_before_the_next_run(%x: !T, %y: !T, %z: !T) -> !T {
  %sum = arith.addf %x, %y : !T
  %empty = tensor.empty() : !T
  %again = linalg.generic #first ins(%z : !T) outs(%empty : !T) {
  ^bb0(%in: f32, %out: f32):
    %e = math.exp %in : f32
    linalg.yield %e : f32
  } -> !T
  %result = arith.mulf %sum, %again : !T
  return %result : !T
}
