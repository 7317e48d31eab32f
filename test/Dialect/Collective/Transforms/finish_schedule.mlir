// RUN: dtensor-opt %s --cse --collective-finish-schedule | FileCheck %s

// On another rank the two bodies may differ, so they are not merged.
// CHECK-LABEL: @locals_are_inlined
// CHECK-SAME: attributes {collective.scheduled}
// CHECK-NEXT: %[[A:.*]] = math.exp %arg0
// CHECK-NEXT: %[[B:.*]] = math.exp %arg0
// CHECK-NEXT: return %[[A]], %[[B]]
!V = tensor<8xf32>
func.func @locals_are_inlined(%x: !V) -> (!V, !V) attributes {collective.uniform} {
  %0 = collective.local %x : (!V) -> !V {
  ^bb0(%a: !V):
    %e = math.exp %a : !V
    collective.yield %e : !V
  }
  %1 = collective.local %x : (!V) -> !V {
  ^bb0(%a: !V):
    %e = math.exp %a : !V
    collective.yield %e : !V
  }
  return %0, %1 : !V, !V
}
