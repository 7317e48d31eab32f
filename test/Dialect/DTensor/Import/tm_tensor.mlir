// RUN: dtensor-opt %s --dtensor-import-tm-tensor | FileCheck %s --implicit-check-not=tm_tensor.
// RUN: dtensor-run %s --check | FileCheck %s --check-prefix=VALUES

// CHECK: compute.top_k smallest dim 1 {{.*}} -> tensor<2x2xi64>, tensor<2x2xi64>
// CHECK: compute.scan <product> dim 1
// CHECK: compute.scatter accumulate dim 0

// VALUES: result 0: {{.*}} = [1, 1, 2, 4]
// VALUES: result 1: {{.*}} = [20, 30, 60, 50]
// VALUES: result 2: {{.*}} = [3, 3, 3, 5, 20, 40]
// VALUES: result 3: {{.*}} = [3, 1, 1, 55, 74, 92]
// VALUES: check passed: 2 rank(s)

!T = tensor<2x3xi64>
!K = tensor<2x2xi64>
func.func @main() -> (!K, !K, !T, !T {dtensor.layout = #dtensor.layout<<tp = 2>, [shard(1)]>}) {
  %x = arith.constant dense<[[3, 1, 1], [5, 4, 2]]> : !T
  %tags = arith.constant dense<[[10, 20, 30], [40, 50, 60]]> : !T
  %sorted:2 = tm_tensor.sort dimension(1) outs(%x, %tags : !T, !T) {
  ^bb0(%a: i64, %b: i64, %c: i64, %d: i64):
    %0 = arith.cmpi sle, %a, %b : i64
    tm_tensor.yield %0 : i1
  } -> !T, !T
  %least = tensor.extract_slice %sorted#0[0, 0] [2, 2] [1, 1] : !T to !K
  %theirs = tensor.extract_slice %sorted#1[0, 0] [2, 2] [1, 1] : !T to !K

  %ones = arith.constant dense<1> : tensor<2xi64>
  %products:2 = tm_tensor.scan dimension(1) inclusive(true) ins(%x : !T) outs(%x, %ones : !T, tensor<2xi64>) {
  ^bb0(%a: i64, %b: i64):
    %0 = arith.muli %a, %b : i64
    tm_tensor.yield %0 : i64
  } -> !T, tensor<2xi64>

  // Whole rows, both added to the last.
  %rows = arith.constant dense<[[1], [-1]]> : tensor<2x1xi32>
  %sums = tm_tensor.scatter {dimension_map = array<i64: 0>} unique_indices(false)
      ins(%tags, %rows : !T, tensor<2x1xi32>) outs(%x : !T) {
  ^bb0(%a: i64, %b: i64):
    %0 = arith.addi %b, %a : i64
    tm_tensor.yield %0 : i64
  } -> !T
  return %least, %theirs, %products#0, %sums : !K, !K, !T, !T
}
