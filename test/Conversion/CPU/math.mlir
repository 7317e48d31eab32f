// RUN: dtensor-opt %s --dtensor-cpu-math=vector-bits=128 | FileCheck %s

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

// A value has the same bits however many lanes compute it.
// CHECK-LABEL: @fewer_lanes_call_the_same_function
// CHECK:       %[[FULL:.*]] = vector.shuffle %arg0, %arg0 [0, 1, 0, 1]
// CHECK:       llvm.call @_ZGVbN4v_sinf(%[[FULL]])
// CHECK:       %[[ALL:.*]] = vector.broadcast %arg1
// CHECK:       llvm.call @_ZGVbN4v_sinf(%[[ALL]])
func.func @fewer_lanes_call_the_same_function(%x: vector<2xf32>, %s: f32)
    -> (vector<2xf32>, f32) {
  %y = math.sin %x : vector<2xf32>
  %t = math.sin %s : f32
  return %y, %t : vector<2xf32>, f32
}
