// One wrong element on the last rank fails the check.
// RUN: sed 's/FLOAT/1.0/; s/INTEGER/9007199254740992/' %s > %t.mlir
// RUN: sed 's/FLOAT/1.001/; s/INTEGER/9007199254740993/' %s > %t.other.mlir
// RUN: not dtensor-run %t.mlir --reference=%t.other.mlir 2>&1 \
// RUN:   | FileCheck %s --check-prefixes=FLOATS,INTEGERS --implicit-check-not=passed
// FLOATS: error: result 0 differs from the unsharded result in 1 of 3 elements: at [2] rank 1 has 1 for 1.001
// INTEGERS: error: result 1 differs {{.*}} rank 1 has 9007199254740992 for 9007199254740993

// The tolerance is for floats only.
// RUN: not dtensor-run %t.mlir --reference=%t.other.mlir --tolerance=0.1 2>&1 \
// RUN:   | FileCheck %s --check-prefix=INTEGERS --implicit-check-not="result 0 differs"

// NaN matches only on request, and then only NaN.
// RUN: sed 's/FLOAT/0x7FC00000/; s/INTEGER/9007199254740992/' %s > %t.nan.mlir
// RUN: not dtensor-run %t.nan.mlir --check 2>&1 | FileCheck %s --check-prefix=NAN
// RUN: dtensor-run %t.nan.mlir --check --allow-nan
// RUN: not dtensor-run %t.nan.mlir --reference=%t.mlir --allow-nan
// RUN: not dtensor-run %t.mlir --reference=%t.nan.mlir --allow-nan
// NAN: rank 1 has nan for nan, and NaN only matches with --allow-nan

#rows = #dtensor.layout<#dtensor.mesh<tp = 2>, [shard(0)]>
func.func @forward()
    -> (tensor<3xf32> {dtensor.layout = #rows}, tensor<3xi64> {dtensor.layout = #rows}) {
  %floats = arith.constant dense<[3.0, 2.0, FLOAT]> : tensor<3xf32>
  %integers = arith.constant dense<[3, 2, INTEGER]> : tensor<3xi64>
  return %floats, %integers : tensor<3xf32>, tensor<3xi64>
}
