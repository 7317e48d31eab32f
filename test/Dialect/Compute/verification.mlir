// RUN: dtensor-opt %s --split-input-file --verify-diagnostics

func.func @k_too_large(%x: tensor<4x8xf32>, %v: tensor<4x9xf32>, %i: tensor<4x9xi64>) {
  // expected-error @+1 {{cannot take 9 of 8 values}}
  %0:2 = compute.top_k dim 1 ins(%x : tensor<4x8xf32>) outs(%v, %i : tensor<4x9xf32>, tensor<4x9xi64>) -> tensor<4x9xf32>, tensor<4x9xi64>
  return
}

// -----

func.func @no_such_dimension(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{works along dimension 2, which 'tensor<4x8xf32>' does not have}}
  %0 = compute.scan <sum> dim 2 ins(%x : tensor<4x8xf32>) outs(%x : tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @running_max(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{takes a sum or a product, not max}}
  %0 = compute.scan <max> dim 1 ins(%x : tensor<4x8xf32>) outs(%x : tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @rows_differ(%x: tensor<4x8xf32>, %v: tensor<4x9xf32>, %i: tensor<4x9xi64>) {
  // expected-error @+1 {{has operands that differ outside dimension 0}}
  %0 = compute.scatter dim 0 ins(%i, %v : tensor<4x9xi64>, tensor<4x9xf32>) outs(%x : tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @float_indices(%x: tensor<4x8xf32>, %v: tensor<4x9xf32>, %i: tensor<4x9xi64>) {
  // expected-error @+1 {{needs elements of type 'i64'}}
  %0 = compute.scatter dim 1 ins(%v, %v : tensor<4x9xf32>, tensor<4x9xf32>) outs(%x : tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}
