// RUN: dtensor-opt %s --dtensor-cpu-math | FileCheck %s

// CHECK-LABEL: @exp_is_inline
// CHECK-NOT:   llvm.call
// CHECK:       llvm.intr.fmuladd
// CHECK-NOT:   llvm.call
func.func @exp_is_inline(%x: vector<8xf32>) -> vector<8xf32> {
  %y = math.exp %x : vector<8xf32>
  return %y : vector<8xf32>
}

// CHECK-LABEL: @a_vector_calls_libmvec
// CHECK:       llvm.call @_ZGVbN4v_sinf(%arg0)
func.func @a_vector_calls_libmvec(%x: vector<4xf32>) -> vector<4xf32> {
  %y = math.sin %x : vector<4xf32>
  return %y : vector<4xf32>
}

// CHECK-LABEL:   @less_than_a_register_calls_libm
// CHECK-COUNT-2: llvm.call @log1pf
func.func @less_than_a_register_calls_libm(%x: vector<2xf32>) -> vector<2xf32> {
  %y = math.log1p %x : vector<2xf32>
  return %y : vector<2xf32>
}
