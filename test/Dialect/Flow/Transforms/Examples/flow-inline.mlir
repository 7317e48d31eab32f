// RUN: dtensor-opt %s --flow-inline | FileCheck %s

!B = memref<4xf32>
func.func @main(%x: !B, %y: !B, %which: i1) {
  flow.run @exp if %which else @log ins(%x : !B) outs(%y : !B)
  return
}
func.func private @exp(%x: !B) -> !B attributes {flow.region} {
  %y = memref.alloc() : !B
  linalg.exp ins(%x : !B) outs(%y : !B)
  return %y : !B
}
func.func private @log(%x: !B) -> !B attributes {flow.region} {
  %y = memref.alloc() : !B
  linalg.log ins(%x : !B) outs(%y : !B)
  return %y : !B
}

// CHECK:      scf.if %arg2 {
// CHECK-NEXT:   ins(%arg0 : memref<4xf32>) outs(%arg1 : memref<4xf32>)
// CHECK:        math.exp
// CHECK:      } else {
// CHECK-NEXT:   ins(%arg0 : memref<4xf32>) outs(%arg1 : memref<4xf32>)
// CHECK:        math.log
// CHECK:      } {flow.region}
// CHECK-NOT:  func.func
