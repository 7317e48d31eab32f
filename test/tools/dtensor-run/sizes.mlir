// RUN: dtensor-compile %s -o %t.so
// RUN: dtensor-run %t.so | FileCheck %s --check-prefix=TYPICAL
// RUN: dtensor-run %s --check --size rows=9 --size columns=1 | FileCheck %s --check-prefix=GIVEN
// RUN: not dtensor-run %t.so --size rows 2>&1 | FileCheck %s --check-prefix=SYNTAX
// RUN: not dtensor-run %t.so --size row=4 2>&1 | FileCheck %s --check-prefix=NAME
// RUN: not dtensor-run %t.so --size rows=0 2>&1 | FileCheck %s --check-prefix=RANGE
// RUN: not dtensor-run %t.so --size rows=1 2>&1 | FileCheck %s --check-prefix=STRAYS
// RUN: not dtensor-run %t.so --size rows=4294967296 --size columns=4294967296 2>&1 | FileCheck %s --check-prefix=HUGE

// TYPICAL: result 0: 2x3xf32
// GIVEN: result 0: 7x1xf32
// GIVEN: check passed
// SYNTAX: error: a size is given as name=value, not as 'rows'
// NAME: error: the program has no size 'row'; its sizes are (rows, columns)
// RANGE: error: the size 'rows' is 0, but must be in [1,
// STRAYS: error: {{.*}}sizes.mlir:{{.*}}for these sizes, a tensor has a negative size
// HUGE: error: the workspace for these sizes is too large to address

#shard0 = #dtensor.layout<<tp = 2>, [shard(0)]>
!T = tensor<?x?xf32>
func.func @f(%x: !T {dtensor.shape = affine_map<()[r, c] -> (r, c)>, dtensor.layout = #shard0},
    %r: index {dtensor.name = "rows", dtensor.range = array<i64: 1, 1099511627776>, dtensor.typical = 4},
    %c: index {dtensor.name = "columns", dtensor.range = array<i64: 1, 1099511627776>, dtensor.typical = 3})
    -> (!T {dtensor.layout = #shard0}) {
  %c2 = arith.constant 2 : index
  %inner = arith.subi %r, %c2 : index
  %y = tensor.extract_slice %x[1, 0] [%inner, %c] [1, 1] : !T to !T
  return %y : !T
}
