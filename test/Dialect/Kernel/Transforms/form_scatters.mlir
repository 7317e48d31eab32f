// RUN: dtensor-opt %s --dtensor-decompose --dtensor-form-scatters | FileCheck %s

!Cache = tensor<100x64xf32>
!Rows = tensor<2x64xf32>
!At = tensor<2x1xi64>
#same = affine_map<(a, b) -> (a, b)>

// CHECK-LABEL: @a_producer_that_others_need_stays
// CHECK: math.absf
// CHECK: kernel.dispatch as <scatter>
func.func @a_producer_that_others_need_stays(%x: !Rows, %at: !At, %cache: !Cache) -> (!Cache, !Rows) {
  %0 = math.absf %x : !Rows
  %1 = compute.scatter dim 0 ins(%at, %0 : !At, !Rows) outs(%cache : !Cache) -> !Cache
  return %1, %0 : !Cache, !Rows
}

// CHECK-LABEL: @a_producer_that_reads_the_destination_stays
// CHECK: math.absf
// CHECK: kernel.dispatch as <scatter>
func.func @a_producer_that_reads_the_destination_stays(%at: !At, %cache: !Cache) -> !Cache {
  %old = tensor.extract_slice %cache[0, 0] [2, 64] [1, 1] : !Cache to !Rows
  %0 = math.absf %old : !Rows
  %1 = compute.scatter dim 0 ins(%at, %0 : !At, !Rows) outs(%cache : !Cache) -> !Cache
  return %1 : !Cache
}

// CHECK-LABEL: @long_and_adding_scatters_stay_bare
// CHECK-NOT: kernel.dispatch
func.func @long_and_adding_scatters_stay_bare(%x: !Rows, %at: !At, %many: tensor<33x64xf32>, %all: tensor<33x1xi64>,
                                              %cache: !Cache) -> !Cache {
  %0 = compute.scatter accumulate dim 0 ins(%at, %x : !At, !Rows) outs(%cache : !Cache) -> !Cache
  %1 = compute.scatter dim 0 ins(%all, %many : tensor<33x1xi64>, tensor<33x64xf32>) outs(%0 : !Cache) -> !Cache
  return %1 : !Cache
}

// CHECK-LABEL: @a_producer_with_an_unused_result_stays
// CHECK: arith.negf
// CHECK: kernel.dispatch
func.func @a_producer_with_an_unused_result_stays(%x: !Rows, %at: !At, %cache: !Cache) -> !Cache {
  %e = tensor.empty() : !Rows
  %0:2 = linalg.generic {indexing_maps = [#same, #same, #same], iterator_types = ["parallel", "parallel"]}
      ins(%x : !Rows) outs(%e, %e : !Rows, !Rows) {
  ^bb0(%a: f32, %b: f32, %c: f32):
    %n = arith.negf %a : f32
    %q = math.absf %a : f32
    linalg.yield %n, %q : f32, f32
  } -> (!Rows, !Rows)
  %1 = compute.scatter dim 0 ins(%at, %0#0 : !At, !Rows) outs(%cache : !Cache) -> !Cache
  return %1 : !Cache
}
