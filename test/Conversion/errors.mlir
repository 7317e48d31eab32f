// RUN: dtensor-opt %s --dtensor-outline-cpu --split-input-file --verify-diagnostics
// RUN: dtensor-opt %s --dtensor-outline-gpu --split-input-file --verify-diagnostics

// expected-error @+1 {{a program needs exactly one public function, not 0}}
module {}

// -----

// expected-error @+1 {{'main' is not a per-rank function with a mesh; run --dtensor-spmd first}}
func.func @main() {
  return
}

// -----

// expected-error @+1 {{argument 0 is 'f32', but a program takes and gives only tensors}}
func.func @main(%x: f32) attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  return
}

// -----

#mesh = #dtensor.mesh<tp = 2>
// expected-error @+1 {{argument 0 must be a dense memref; run --dtensor-bufferize first}}
func.func @main(%x: tensor<f32> {dtensor.global = tensor<f32, #dtensor.layout<#mesh, [replicate]>>})
    attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  return
}

// -----

func.func @main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  // expected-error @+1 {{a program allocates no memory; run --dtensor-plan-memory first}}
  %a = memref.alloc() : memref<4xf32>
  return
}

// -----

func.func @main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  // expected-error @+1 {{cannot generate code for values of type 'f128'}}
  %a = arith.constant 1.0 : f128
  return
}

// -----

func.func private @elsewhere()
func.func @main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  // expected-error @+1 {{cannot compile a call; --dtensor-spmd inlines all but}}
  call @elsewhere() : () -> ()
  return
}

// -----

func.func @main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %a = memref.alloc() : memref<4xi8>
  // expected-error @+1 {{cannot generate code for the indexing map affine_map<(d0) -> (d0 mod 2)>: it is not linear}}
  linalg.generic {indexing_maps = [affine_map<(i) -> (i mod 2)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      ins(%a : memref<4xi8>) outs(%a : memref<4xi8>) {
  ^bb0(%x: i8, %y: i8):
    linalg.yield %x : i8
  }
  return
}

// -----

func.func @main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  // expected-error @+1 {{cannot generate code for 'vector.print'}}
  vector.print str "text"
  return
}

// -----

func.func @main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  // expected-error @+1 {{is too large: its sizes multiply to more than 2^50}}
  %a = memref.alloc() : memref<9223372036854775807x8xf32>
  return
}
