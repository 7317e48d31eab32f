// RUN: dtensor-opt %s --split-input-file --verify-diagnostics

func.func @a_captured_tensor(%x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{uses a tensor or a buffer that is not an operand}}
  %z = kernel.dispatch outs(%y : tensor<4xf32>) {
  ^bb0(%out: tensor<4xf32>):
    %copy = linalg.copy ins(%x : tensor<4xf32>) outs(%out : tensor<4xf32>) -> tensor<4xf32>
    kernel.yield %copy : tensor<4xf32>
  } -> tensor<4xf32>
  return %z : tensor<4xf32>
}

// -----

func.func @a_missing_argument(%y: memref<4xf32>) {
  // expected-error @below {{needs an argument for each operand}}
  kernel.dispatch outs(%y : memref<4xf32>) {
    kernel.yield
  }
  return
}

// -----

func.func @a_missing_result(%y: memref<4xf32>) {
  // expected-error @below {{must yield a new value for each of its outs}}
  kernel.dispatch outs(%y : memref<4xf32>) {
  ^bb0(%out: tensor<4xf32>):
    kernel.yield
  }
  return
}

// -----

func.func @an_odd_block() {
  // expected-error @below {{threads must be a power of two from 32 to 1024}}
  kernel.dispatch as <rows, threads = 48> {
  }
  return
}

// -----

func.func @too_few_targets(%updates: memref<9x8xf32>, %i: memref<1x8xi64>, %y: memref<5x8xf32>) {
  // expected-error @+1 {{needs targets and an order that broadcast to 'memref<9x8xf32>'}}
  kernel.sorted_scatter dim 0 %updates by %i, %i into %y
      : memref<9x8xf32>, memref<1x8xi64>, memref<1x8xi64>, memref<5x8xf32>
  return
}

// -----

func.func @other_rows(%updates: memref<9x8xf32>, %i: memref<9x1xi64>, %y: memref<5x7xf32>) {
  // expected-error @+1 {{cannot scatter 'memref<9x8xf32>' into 'memref<5x7xf32>'}}
  kernel.sorted_scatter dim 0 %updates by %i, %i into %y
      : memref<9x8xf32>, memref<9x1xi64>, memref<9x1xi64>, memref<5x7xf32>
  return
}
