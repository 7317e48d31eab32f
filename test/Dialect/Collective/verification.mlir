// RUN: dtensor-opt %s --split-input-file --verify-diagnostics

func.func @no_such_axis(%x: tensor<8xf32>) attributes {dtensor.mesh = #dtensor.mesh<dp = 2, tp = 2>} {
  // expected-error @+1 {{names the axis 'pp', which #dtensor.mesh<dp = 2, tp = 2> does not have}}
  %0 = collective.all_reduce <sum> %x over ["pp"] : tensor<8xf32> -> tensor<8xf32>
  return
}

// -----

func.func @no_mesh() {
  // expected-error @+1 {{must be in a function with a 'dtensor.mesh'}}
  %0 = collective.coordinate "tp"
  return
}

// -----

func.func @axis_order(%x: tensor<8xf32>) attributes {dtensor.mesh = #dtensor.mesh<dp = 2, tp = 2>} {
  // expected-error @+1 {{must list its axes once each, in the mesh's order}}
  %0 = collective.all_reduce <sum> %x over ["tp", "dp"] : tensor<8xf32> -> tensor<8xf32>
  return
}

// -----

func.func @result_shape(%x: tensor<8xf32>) attributes {dtensor.mesh = #dtensor.mesh<dp = 2, tp = 2>} {
  // expected-error @+1 {{gives 'tensor<2x8xf32>' on 2 ranks, not 'tensor<16xf32>'}}
  %0 = collective.all_gather %x over ["tp"] : tensor<8xf32> -> tensor<16xf32>
  return
}

// -----

func.func @not_a_stack(%x: tensor<8xf32>) attributes {dtensor.mesh = #dtensor.mesh<dp = 2, tp = 2>} {
  // expected-error @+1 {{needs one block for each of the group's 2 ranks}}
  %0 = collective.all_to_all %x over ["tp"] : tensor<8xf32> -> tensor<8xf32>
  return
}

// -----

func.func @not_a_permutation(%x: tensor<8xf32>) attributes {dtensor.mesh = #dtensor.mesh<dp = 2, tp = 2>} {
  // expected-error @+1 {{needs a permutation of the group's 2 ranks, not [1, 1]}}
  %0 = collective.permute [1, 1] %x over ["tp"] : tensor<8xf32> -> tensor<8xf32>
  return
}

// -----

func.func @average_of_integers(%x: tensor<8xi64>) attributes {dtensor.mesh = #dtensor.mesh<dp = 2, tp = 2>} {
  // expected-error @+1 {{only floating-point values can be averaged}}
  %0 = collective.all_reduce <avg> %x over ["tp"] : tensor<8xi64> -> tensor<8xi64>
  return
}

// -----

func.func @no_destination(%x: memref<8xf32>) attributes {dtensor.mesh = #dtensor.mesh<dp = 2, tp = 2>} {
  // expected-error @+1 {{or from a memref into a memref}}
  %0 = collective.all_reduce <sum> %x over ["tp"] : memref<8xf32> -> memref<8xf32>
  return
}

// -----

func.func @stray_future(%f: !collective.future<tensor<8xf32>>) attributes {dtensor.mesh = #dtensor.mesh<dp = 2, tp = 2>} {
  // expected-error @+1 {{needs a future that comes straight from a collective}}
  %0 = collective.wait %f : tensor<8xf32>
  return
}

// -----

func.func @returned_future(%x: tensor<8xf32>) -> !collective.future<tensor<8xf32>>
    attributes {dtensor.mesh = #dtensor.mesh<dp = 2, tp = 2>} {
  // expected-error @+1 {{gives its future to 'func.return', which cannot take it}}
  %0 = collective.all_reduce <sum> %x over ["tp"] : tensor<8xf32> -> tensor<8xf32>
  return %0 : !collective.future<tensor<8xf32>>
}

// -----

func.func @exchange_on_tensors(%x: tensor<8xf32>) attributes {dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %0 = collective.all_reduce <sum> %x over ["tp"] : tensor<8xf32> -> tensor<8xf32>
  // expected-error @+1 {{takes only collectives of its own block that work on memrefs, and no permute}}
  collective.exchange %0 up_to 64 : !collective.future<tensor<8xf32>>
  return
}

// -----

func.func @exchange_of_two_groups(%x: memref<8xf32>) attributes {dtensor.mesh = #dtensor.mesh<dp = 2, tp = 2>} {
  %0 = collective.all_reduce <sum> %x into %x over ["tp"] : memref<8xf32> -> memref<8xf32>
  %1 = collective.all_reduce <sum> %x into %x over ["dp"] : memref<8xf32> -> memref<8xf32>
  // expected-error @+1 {{needs collectives over the same axes, in the order in which they start}}
  collective.exchange %0, %1 up_to 64 : !collective.future<memref<8xf32>>, !collective.future<memref<8xf32>>
  return
}

// -----

func.func @exchange_after_wait(%x: memref<8xf32>) attributes {dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %0 = collective.all_reduce <sum> %x into %x over ["tp"] : memref<8xf32> -> memref<8xf32>
  collective.wait %0 : memref<8xf32>
  // expected-error @+1 {{must be a collective's only exchange, and come before its wait}}
  collective.exchange %0 up_to 64 : !collective.future<memref<8xf32>>
  return
}
