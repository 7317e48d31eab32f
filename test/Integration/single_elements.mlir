// RUN: dtensor-run %s --check | FileCheck %s
// RUN: %run-on-double %s --check | FileCheck %s

// CHECK: result 0: 2x2xi64 {{.*}} = [1, 2, 3, 4]
// CHECK: result 1: 2x2xi64 [shard(1)] = [1, 2, 4, 4]
// CHECK: check passed: 2 rank(s)

!T = tensor<2x2xi64>
func.func @main() -> (!T, !T {dtensor.layout = #dtensor.layout<<tp = 2>, [shard(1)]>}) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %1 = arith.constant 1 : i64
  %2 = arith.constant 2 : i64
  %3 = arith.constant 3 : i64
  %4 = arith.constant 4 : i64
  %x = tensor.from_elements %1, %2, %3, %4 : !T
  %last = tensor.extract %x[%c1, %c1] : !T
  %y = tensor.insert %last into %x[%c1, %c0] : !T
  return %x, %y : !T, !T
}
