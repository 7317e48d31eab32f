// RUN: dtensor-opt %s --split-input-file --verify-diagnostics --flow-inline

func.func @result_with_no_out(%c: i1) {
  // expected-error @+1 {{must give a tensor like each out, and then scalars}}
  %y = flow.run @body if %c repeat -> tensor<4xf32>
  return
}

// -----

func.func @carried_scalar_with_no_start(%c: i1) {
  // expected-error @+1 {{must take the scalars that it carries as its first ins}}
  %i = flow.run @body if %c repeat -> index
  return
}

// -----

func.func @callee_that_is_no_region(%c: i1) {
  // expected-error @+1 {{to be a private function of one block, with 'flow.region'}}
  flow.run @callee_that_is_no_region if %c repeat
  return
}

// -----

func.func @body_with_no_condition(%c: i1) {
  // expected-error @+1 {{does not fit the signature of "body"}}
  flow.run @body if %c repeat
  return
}
func.func private @body() attributes {flow.region} {
  return
}

// -----

func.func @recursion(%c: i1) {
  flow.run @body if %c repeat ins(%c : i1)
  return
}
func.func private @body(%c: i1) -> i1 attributes {flow.region} {
  // expected-error @+1 {{calls "body" again; a region function has one caller}}
  flow.run @body if %c repeat ins(%c : i1)
  return %c : i1
}

// -----

!T = tensor<4xf32>
func.func @not_bufferized(%c: i1, %x: !T) {
  // expected-error @+1 {{run --dtensor-bufferize first}}
  %y = flow.run @body if %c repeat outs(%x : !T) -> !T
  return
}
func.func private @body(%x: !T) -> (!T, i1) attributes {flow.region} {
  %false = arith.constant false
  return %x, %false : !T, i1
}
