// RUN: dtensor-opt %s --collective-form-exchanges | FileCheck %s

!Row = memref<4096xbf16>
!Rows = memref<4096x4096xbf16>
func.func @main(%x: !Row, %y: !Row, %large: !Rows)
    attributes {dtensor.mesh = #dtensor.mesh<tp = 8>, dtensor.per_rank, collective.scheduled} {
  %f = collective.all_reduce <sum> %x into %x over ["tp"] : !Row -> !Row
  %g = collective.all_reduce <sum> %large into %large over ["tp"] : !Rows -> !Rows
  %h = collective.all_reduce <max> %y into %y over ["tp"] : !Row -> !Row
  collective.wait %g : !Rows
  collective.wait %f : !Row
  collective.wait %h : !Row
  return
}

// CHECK:      %[[F:.*]] = collective.all_reduce <sum> %arg0
// CHECK:      %[[H:.*]] = collective.all_reduce <max> %arg1
// CHECK-NEXT: collective.wait
// CHECK-NEXT: collective.exchange %[[F]], %[[H]] up_to 262144
// CHECK-NEXT: collective.wait %[[F]]
