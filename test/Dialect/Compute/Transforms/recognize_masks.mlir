// RUN: dtensor-opt %s --dtensor-recognize-masks --canonicalize | FileCheck %s

#all = affine_map<(b, h, q, k) -> (b, h, q, k)>
#keys = affine_map<(b, h, q, k) -> (b, k)>
!Q = tensor<2x4x3x8xf32>
!K = tensor<2x4x9x8xf32>
!L = tensor<2x4x3xf32>
!Mask = tensor<2x1x3x9xi1>

// 0 <= query + 6 - key < 4, and the key is not padding.
// CHECK-LABEL: @a_window_over_padded_keys
// CHECK:       %[[PAST:.*]] = arith.constant 6 : index
// CHECK:       %[[MASK:.*]] = linalg.generic {{.*}} outs(%{{.*}} : tensor<2x1x1x9xi1>)
// CHECK:       tensor.extract %arg2
// CHECK-NOT:   linalg.generic
// CHECK:       compute.attention causal window 4 offset {{.*}} ins(%arg0, %arg1, %arg1, %[[MASK]], %[[PAST]] :
func.func @a_window_over_padded_keys(%q: !Q, %k: !K, %padding: tensor<2x9xi1>) -> !Q {
  %m0 = tensor.empty() : !Mask
  %mask = linalg.generic {indexing_maps = [#keys, #all],
      iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
      ins(%padding : tensor<2x9xi1>) outs(%m0 : !Mask) {
  ^bb0(%is_token: i1, %out: i1):
    %query = linalg.index 2 : index
    %key = linalg.index 3 : index
    %c2 = arith.constant 2 : index
    %c6 = arith.constant 6 : index
    %ahead = arith.subi %key, %query : index
    %is_past = arith.cmpi sle, %ahead, %c6 : index
    %is_recent = arith.cmpi sgt, %ahead, %c2 : index
    %in_window = arith.andi %is_past, %is_recent : i1
    %visible = arith.andi %in_window, %is_token : i1
    linalg.yield %visible : i1
  } -> !Mask
  %l0 = tensor.empty() : !L
  %y:2 = compute.attention scale 0.5 ins(%q, %k, %k, %mask : !Q, !K, !K, !Mask)
      outs(%q, %l0 : !Q, !L) -> !Q, !L
  return %y#0 : !Q
}

// CHECK-LABEL: @a_mask_that_is_data_stays
// CHECK-NOT:   linalg.generic
// CHECK:       compute.attention scale {{.*}} ins(%arg0, %arg1, %arg1, %arg2 :
func.func @a_mask_that_is_data_stays(%q: !Q, %k: !K, %mask: !Mask) -> !Q {
  %l0 = tensor.empty() : !L
  %y:2 = compute.attention scale 0.5 ins(%q, %k, %k, %mask : !Q, !K, !K, !Mask)
      outs(%q, %l0 : !Q, !L) -> !Q, !L
  return %y#0 : !Q
}
