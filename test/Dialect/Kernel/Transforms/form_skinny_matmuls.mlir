// RUN: dtensor-opt %s --dtensor-decompose --dtensor-form-skinny-matmuls --remarks-filter-missed=dtensor-fusion 2>%t \
// RUN:   | FileCheck %s
// RUN: FileCheck %s --check-prefix=WHY < %t

// CHECK-LABEL: func.func @too_many_tokens
// CHECK-NOT:   kernel.dispatch
// WHY:         :[[@LINE+3]]:{{.*}}not a skinny matmul: it may have more than 16 tokens
func.func @too_many_tokens(%x: tensor<17x64xbf16>, %w: tensor<64x32xbf16>) -> tensor<17x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<17x32xf32>
  %y = linalg.matmul ins(%x, %w : tensor<17x64xbf16>, tensor<64x32xbf16>) outs(%zero : tensor<17x32xf32>) -> tensor<17x32xf32>
  return %y : tensor<17x32xf32>
}

// CHECK-LABEL: func.func @f32
// CHECK-NOT:   kernel.dispatch
// WHY:         :[[@LINE+3]]:{{.*}}not a skinny matmul: {{.*}} is not in bf16 or f16
func.func @f32(%x: tensor<2x64xf32>, %w: tensor<64x32xf32>) -> tensor<2x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<2x32xf32>
  %y = linalg.matmul ins(%x, %w : tensor<2x64xf32>, tensor<64x32xf32>) outs(%zero : tensor<2x32xf32>) -> tensor<2x32xf32>
  return %y : tensor<2x32xf32>
}

// CHECK-LABEL: func.func @a_symbolic_count_whose_range_ends_at_16
// CHECK:       kernel.dispatch as <skinny_matmul>
func.func @a_symbolic_count_whose_range_ends_at_16(
    %x: tensor<?x64xbf16> {dtensor.shape = affine_map<()[n] -> (n, 64)>}, %w: tensor<64x32xbf16>,
    %n: index {dtensor.name = "n", dtensor.range = array<i64: 2, 17>, dtensor.typical = 4}) -> tensor<?x32xf32> {
  %zero = arith.constant 0.0 : f32
  %zeros = tensor.splat %zero[%n] : tensor<?x32xf32>
  %y = linalg.matmul ins(%x, %w : tensor<?x64xbf16>, tensor<64x32xbf16>) outs(%zeros : tensor<?x32xf32>) -> tensor<?x32xf32>
  return %y : tensor<?x32xf32>
}

// CHECK-LABEL: func.func @a_symbolic_count_that_may_be_17
// CHECK-NOT:   kernel.dispatch
// WHY:         :[[@LINE+6]]:{{.*}}not a skinny matmul: it may have more than 16 tokens
func.func @a_symbolic_count_that_may_be_17(
    %x: tensor<?x64xbf16> {dtensor.shape = affine_map<()[n] -> (n, 64)>}, %w: tensor<64x32xbf16>,
    %n: index {dtensor.name = "n", dtensor.range = array<i64: 2, 18>, dtensor.typical = 4}) -> tensor<?x32xf32> {
  %zero = arith.constant 0.0 : f32
  %zeros = tensor.splat %zero[%n] : tensor<?x32xf32>
  %y = linalg.matmul ins(%x, %w : tensor<?x64xbf16>, tensor<64x32xbf16>) outs(%zeros : tensor<?x32xf32>) -> tensor<?x32xf32>
  return %y : tensor<?x32xf32>
}

// CHECK-LABEL: func.func @computed_weights_are_not_loaded_early
// CHECK:       math.absf
// CHECK:       kernel.dispatch as <skinny_matmul>
// CHECK-NOT:   constant_weights
func.func @computed_weights_are_not_loaded_early(%x: tensor<2x64xbf16>, %w: tensor<64x32xbf16>) -> tensor<2x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<2x32xf32>
  %v = math.absf %w : tensor<64x32xbf16>
  %y = linalg.matmul ins(%x, %v : tensor<2x64xbf16>, tensor<64x32xbf16>) outs(%zero : tensor<2x32xf32>) -> tensor<2x32xf32>
  return %y : tensor<2x32xf32>
}

// CHECK-LABEL: func.func @three_rows_of_weights_for_one_element
// CHECK:       %[[SUMS:.*]]:2 = kernel.dispatch as <skinny_matmul>
// CHECK:         arith.maximumf
// CHECK:         kernel.yield
// CHECK:       arith.minimumf
// WHY:         :[[@LINE+7]]:{{.*}}not fused with a skinny matmul: an element needs more than two rows of weights
func.func @three_rows_of_weights_for_one_element(%x: tensor<2x64xbf16>, %a: tensor<64x32xbf16>, %b: tensor<64x32xbf16>, %c: tensor<64x32xbf16>) -> tensor<2x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<2x32xf32>
  %0 = linalg.matmul ins(%x, %a : tensor<2x64xbf16>, tensor<64x32xbf16>) outs(%zero : tensor<2x32xf32>) -> tensor<2x32xf32>
  %1 = linalg.matmul ins(%x, %b : tensor<2x64xbf16>, tensor<64x32xbf16>) outs(%zero : tensor<2x32xf32>) -> tensor<2x32xf32>
  %2 = linalg.matmul ins(%x, %c : tensor<2x64xbf16>, tensor<64x32xbf16>) outs(%zero : tensor<2x32xf32>) -> tensor<2x32xf32>
  %3 = arith.maximumf %0, %1 : tensor<2x32xf32>
  %4 = arith.minimumf %3, %2 : tensor<2x32xf32>
  return %4 : tensor<2x32xf32>
}

// CHECK-LABEL: func.func @blocks_pass_the_sums_of_a_head_in_memory
// CHECK:       kernel.dispatch as <skinny_matmul> {{.*}} outs(%{{.*}} : tensor<2x32xf32>, tensor<2x2xf32>)
func.func @blocks_pass_the_sums_of_a_head_in_memory(%x: tensor<2x64xbf16>, %w: tensor<64x32xbf16>) -> tensor<2x2xf32> {
  %zero = arith.constant dense<0.0> : tensor<2x32xf32>
  %start = arith.constant dense<0.0> : tensor<2x2xf32>
  %y = linalg.matmul ins(%x, %w : tensor<2x64xbf16>, tensor<64x32xbf16>) outs(%zero : tensor<2x32xf32>) -> tensor<2x32xf32>
  %heads = tensor.expand_shape %y [[0], [1, 2]] output_shape [2, 2, 16] : tensor<2x32xf32> into tensor<2x2x16xf32>
  %sums = linalg.reduce { arith.addf } ins(%heads : tensor<2x2x16xf32>) outs(%start : tensor<2x2xf32>) dimensions = [2]
  return %sums : tensor<2x2xf32>
}
