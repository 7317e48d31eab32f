// RUN: dtensor-opt %s --split-input-file --verify-diagnostics --allow-unregistered-dialect --dtensor-to-cpu

!T = tensor<4xf32>
func.func @each_kind_once(%x: !T) -> !T {
  // expected-error @+1 {{cannot compile 'stablehlo.abs'}}
  %0 = "stablehlo.abs"(%x) : (!T) -> !T
  %1 = "stablehlo.abs"(%0) : (!T) -> !T
  // expected-error @+1 {{cannot compile 'stablehlo.sine'}}
  %2 = "stablehlo.sine"(%1) : (!T) -> !T
  return %2 : !T
}

// -----

!T = tensor<4xf32>
func.func @tosa_that_upstream_does_not_convert(%x: !T) -> !T {
  // expected-error @+1 {{failed to legalize operation 'tosa.custom'}}
  %y = tosa.custom %x {operator_name = "a", domain_name = "b", implementation_attrs = ""} : (!T) -> !T
  return %y : !T
}

// -----

!T = tensor<4xf32>
func.func private @elsewhere(!T) -> !T
func.func @external_call(%x: !T) -> !T {
  // expected-error @+1 {{cannot compile 'func.call': 'elsewhere' has no body that can be inlined}}
  %y = func.call @elsewhere(%x) : (!T) -> !T
  return %y : !T
}

// -----

!T = tensor<4xf32>
func.func @loop_in_a_generic(%x: !T, %n: index) -> !T {
  %y = linalg.map ins(%x : !T) outs(%x : !T) (%in: f32, %out: f32) {
    // expected-error @+1 {{cannot compile 'scf.for': it is inside 'linalg.map'}}
    %last = scf.for %i = %n to %n step %n iter_args(%h = %in) -> f32 {
      %next = math.sin %h : f32
      scf.yield %next : f32
    }
    linalg.yield %last : f32
  }
  return %y : !T
}

// -----

!T = tensor<4xf32>
func.func @other_control_flow(%x: !T, %n: index) -> !T {
  // expected-error @+1 {{cannot compile 'affine.for'}}
  %y = affine.for %i = 0 to 3 iter_args(%h = %x) -> !T {
    %next = math.sin %h : !T
    affine.yield %next : !T
  }
  return %y : !T
}
