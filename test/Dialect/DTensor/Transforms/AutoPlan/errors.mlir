// RUN: dtensor-opt %s --split-input-file --dtensor-auto-plan=memory-limit=100 --verify-diagnostics

// Half of the weight, and the whole result.
dtensor.plan #dtensor.mesh<tp = 2> {
}
// expected-error @below {{no plan fits in 100 bytes (0.00 GiB) a rank; the least that would do is 384 bytes}}
func.func @main(%w: tensor<8x8xf32> {dtensor.parameter = ["weight"]}) -> tensor<8x8xf32> {
  %y = math.exp %w : tensor<8x8xf32>
  return %y : tensor<8x8xf32>
}

// -----

// expected-error @below {{the graph has no plan to name its mesh}}
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  return %x : tensor<8xf32>
}

// -----

// expected-error @below {{a plan is found for one public function, but there are 2}}
module {
  dtensor.plan #dtensor.mesh<tp = 2> {
  }
  func.func @first() {
    return
  }
  func.func @second() {
    return
  }
}

// -----

dtensor.plan #dtensor.mesh<tp = 2> {
}
func.func private @part()
func.func @main() {
  // expected-error @below {{has not been inlined; run --dtensor-import first}}
  func.call @part() : () -> ()
  return
}

// -----

dtensor.plan #dtensor.mesh<tp = 2> {
  // expected-error @below {{matches no module}}
  dtensor.boundary "missing" outputs <wanted [replicate]>
}
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  return %x : tensor<8xf32>
}

// -----

// expected-error @below {{plan the graph as it was exported}}
func.func @main() attributes {dtensor.mesh = #dtensor.mesh<tp = 2>} {
  return
}

// -----

dtensor.plan #dtensor.mesh<tp = 2> {
}
func.func @main(%x: tensor<8xf32>, %flag: tensor<i1>) -> tensor<8xf32> {
  %condition = tensor.extract %flag[] : tensor<i1>
  // expected-error @below {{is a loop or a branch on tensors}}
  %y = scf.if %condition -> tensor<8xf32> {
    scf.yield %x : tensor<8xf32>
  } else {
    scf.yield %x : tensor<8xf32>
  }
  return %y : tensor<8xf32>
}
