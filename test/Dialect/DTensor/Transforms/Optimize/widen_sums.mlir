// RUN: dtensor-opt %s --dtensor-normalize --dtensor-propagate --dtensor-simplify --dtensor-verify-layouts | FileCheck %s
// RUN: dtensor-opt %s --dtensor-normalize --dtensor-propagate --dtensor-simplify="widen-sums=false" | FileCheck %s --check-prefix=OFF

#mesh = #dtensor.mesh<tp = 2>
#partial = #dtensor.layout<#mesh, [partial(sum)]>
#same = affine_map<(i) -> (i)>
#binary = {indexing_maps = [#same, #same, #same], iterator_types = ["parallel"]}
!Wide = tensor<8xf32>
!BF16 = tensor<8xbf16>
!F16 = tensor<8xf16>

// Without this request, bf16 terms would be rounded before they are sent.
module attributes {dtensor.reduce_dtype = f32} {

// CHECK-LABEL: @only_the_sum_is_rounded
// CHECK-NOT: arith.truncf
// CHECK: tensor<8xf32, #partial> to #replicate
// CHECK-NOT: dtensor.redistribute
// CHECK: arith.truncf
// OFF-LABEL: @only_the_sum_is_rounded
// OFF-COUNT-2: tensor<8xf32, #partial> to #replicate
func.func @only_the_sum_is_rounded(%a: tensor<2x4xf32> {dtensor.layout = #partial},
                                   %b: !Wide {dtensor.layout = #partial}) -> !BF16 {
  %0 = arith.truncf %a fastmath<contract> : tensor<2x4xf32> to tensor<2x4xbf16>
  %1 = tensor.collapse_shape %0 [[0, 1]] : tensor<2x4xbf16> into !BF16
  %2 = arith.truncf %b fastmath<contract> : !Wide to !BF16
  %3 = tensor.empty() : !BF16
  %4 = linalg.generic #binary ins(%1, %2 : !BF16, !BF16) outs(%3 : !BF16) {
  ^bb0(%x: bf16, %y: bf16, %unused: bf16):
    %l = arith.extf %x : bf16 to f32
    %r = arith.extf %y : bf16 to f32
    %sum = arith.addf %l, %r : f32
    %rounded = arith.truncf %sum fastmath<contract> : f32 to bf16
    linalg.yield %rounded : bf16
  } -> !BF16
  return %4 : !BF16
}

// CHECK-LABEL: @factors_are_rounded_as_written
// CHECK: tensor<8xf32, #partial> to #replicate
// CHECK: arith.truncf
// CHECK: tensor<8xf32, #partial> to #replicate
// CHECK: arith.truncf
// CHECK: arith.mulf
func.func @factors_are_rounded_as_written(%a: !Wide {dtensor.layout = #partial},
                                          %b: !Wide {dtensor.layout = #partial}) -> !Wide {
  %0 = arith.truncf %a fastmath<contract> : !Wide to !BF16
  %1 = arith.truncf %b fastmath<contract> : !Wide to !BF16
  %2 = arith.extf %0 : !BF16 to !Wide
  %3 = arith.extf %1 : !BF16 to !Wide
  %4 = arith.mulf %2, %3 : !Wide
  return %4 : !Wide
}

// CHECK-LABEL: @rounding_stays_where_nothing_merges
// CHECK: arith.truncf
// CHECK: arith.extf
// CHECK: arith.addf
func.func @rounding_stays_where_nothing_merges(%a: !Wide {dtensor.layout = #partial}, %b: !Wide) -> !Wide {
  %0 = arith.truncf %a fastmath<contract> : !Wide to !BF16
  %1 = arith.extf %0 : !BF16 to !Wide
  %2 = arith.addf %1, %b : !Wide
  return %2 : !Wide
}

// CHECK-LABEL: @a_cast_stays
// CHECK: tensor<8xf32, #partial> to #replicate
// CHECK: arith.truncf
// CHECK: arith.extf
// CHECK: tensor<8xf32, #partial> to #replicate
func.func @a_cast_stays(%a: !Wide {dtensor.layout = #partial}, %b: !Wide {dtensor.layout = #partial}) -> !Wide {
  %0 = arith.truncf %a : !Wide to !BF16
  %1 = arith.extf %0 : !BF16 to !Wide
  %2 = arith.addf %1, %b : !Wide
  return %2 : !Wide
}

// CHECK-LABEL: @an_overflow_is_kept_where_f16_is_converted
// CHECK: tensor<8xf32, #partial> to #replicate
// CHECK: arith.truncf
// CHECK: arith.extf
// CHECK: arith.addf
func.func @an_overflow_is_kept_where_f16_is_converted(%a: !Wide {dtensor.layout = #partial},
                                                      %b: !Wide {dtensor.layout = #partial}) -> !Wide {
  %0 = arith.truncf %a fastmath<contract> : !Wide to !F16
  %1 = arith.extf %0 : !F16 to !Wide
  %2 = arith.addf %1, %b : !Wide
  return %2 : !Wide
}

// CHECK-LABEL: @an_overflow_is_kept_where_f16_is_added
// CHECK: xf32, #partial> to #replicate
// CHECK: arith.truncf
// CHECK: xf32, #partial> to #replicate
// CHECK: arith.truncf
// CHECK: arith.addf
func.func @an_overflow_is_kept_where_f16_is_added(%a: tensor<2x4xf32> {dtensor.layout = #partial},
                                                  %b: !Wide {dtensor.layout = #partial}) -> !F16 {
  %0 = arith.truncf %a fastmath<contract> : tensor<2x4xf32> to tensor<2x4xf16>
  %1 = tensor.collapse_shape %0 [[0, 1]] : tensor<2x4xf16> into !F16
  %2 = arith.truncf %b fastmath<contract> : !Wide to !F16
  %3 = tensor.empty() : !F16
  %4 = linalg.generic #binary ins(%1, %2 : !F16, !F16) outs(%3 : !F16) {
  ^bb0(%x: f16, %y: f16, %unused: f16):
    %l = arith.extf %x : f16 to f32
    %r = arith.extf %y : f16 to f32
    %sum = arith.addf %l, %r : f32
    %rounded = arith.truncf %sum fastmath<contract> : f32 to f16
    linalg.yield %rounded : f16
  } -> !F16
  return %4 : !F16
}

// CHECK-LABEL: @f16_is_rounded_after_a_slice
// CHECK: tensor<2xf32, #partial> to #replicate
// CHECK: arith.truncf
func.func @f16_is_rounded_after_a_slice(%a: tensor<8192xf32> {dtensor.layout = #partial}) -> tensor<2xf16> {
  %0 = arith.truncf %a fastmath<contract> : tensor<8192xf32> to tensor<8192xf16>
  %1 = tensor.extract_slice %0[3] [2] [1] : tensor<8192xf16> to tensor<2xf16>
  return %1 : tensor<2xf16>
}

}
