// RUN: dtensor-opt %s --dtensor-import-globals | FileCheck %s --implicit-check-not=ml_program

!T = tensor<2xi64>
ml_program.global private mutable @count(dense<0> : !T) : !T
ml_program.global private @step(dense<[1, 2]> : !T) : !T
ml_program.global private @weight(#ml_program.extern<!T>) : !T

// CHECK:      func.func @main(%[[COUNT:.*]]: tensor<2xi64> {dtensor.name = "count"},
// CHECK-SAME:   %[[WEIGHT:.*]]: tensor<2xi64> {dtensor.name = "weight"})
// CHECK-SAME:   -> (tensor<2xi64>, tensor<2xi64> {dtensor.name = "count", dtensor.writes = 0 : i64})
// CHECK:      %[[STEP:.*]] = arith.constant {dtensor.parameter = ["step"]} dense<[1, 2]>
// CHECK:      %[[NEXT:.*]] = arith.addi %[[COUNT]], %[[STEP]]
// CHECK:      %[[Y:.*]] = arith.muli %[[NEXT]], %[[WEIGHT]]
// CHECK:      return %[[Y]], %[[NEXT]]
func.func @main() -> !T {
  %count = ml_program.global_load @count : !T
  %step = ml_program.global_load_const @step : !T
  %next = arith.addi %count, %step : !T
  ml_program.global_store @count = %next : !T
  %again = ml_program.global_load @count : !T
  %weight = ml_program.global_load_const @weight : !T
  %y = arith.muli %again, %weight : !T
  return %y : !T
}
