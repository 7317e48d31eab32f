// RUN: dtensor-opt %s --split-input-file --verify-diagnostics

func.func @arguments(%x: tensor<8xf32>) {
  // expected-error @+1 {{has operands of types 'tensor<8xf32>', but its body takes 'tensor<4xf32>'}}
  collective.local %x : (tensor<8xf32>) -> () {
  ^bb0(%a: tensor<4xf32>):
    collective.yield
  }
  return
}

// -----

func.func @results(%x: tensor<8xf32>) {
  // expected-error @+1 {{gives 'tensor<4xf32>', but its body yields 'tensor<8xf32>'}}
  %0 = collective.local %x : (tensor<8xf32>) -> tensor<4xf32> {
  ^bb0(%a: tensor<8xf32>):
    collective.yield %a : tensor<8xf32>
  }
  return
}

// -----

func.func @tensor_from_above(%x: tensor<8xf32>) {
  // expected-note @+1 {{required by region isolation constraints}}
  %0 = collective.local : () -> tensor<8xf32> {
    // expected-error @+1 {{using value defined outside the region}}
    collective.yield %x : tensor<8xf32>
  }
  return
}
