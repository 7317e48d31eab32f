// RUN: dtensor-opt %s --cse | FileCheck %s

!T = tensor<8xf32>

// CHECK-LABEL: @a_local_keeps_its_own_ops
// CHECK-NEXT: %[[OUTER:.*]] = tensor.empty
// CHECK-NEXT: %[[LOCAL:.*]] = collective.local
// CHECK-NEXT: %[[INNER:.*]] = tensor.empty
// CHECK-NEXT: collective.yield %[[INNER]]
// CHECK: return %[[OUTER]], %[[OUTER]], %[[LOCAL]]
func.func @a_local_keeps_its_own_ops() -> (!T, !T, !T) {
  %a = tensor.empty() : !T
  %b = tensor.empty() : !T
  %c = collective.local : () -> !T {
    %inner = tensor.empty() : !T
    collective.yield %inner : !T
  }
  return %a, %b, %c : !T, !T, !T
}
