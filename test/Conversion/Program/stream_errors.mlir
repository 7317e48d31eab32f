// RUN: dtensor-opt %s --dtensor-assign-streams --split-input-file --verify-diagnostics

// expected-error @+1 {{this is not an outlined program}}
module {}

// -----

func.func @dtensor_main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %p = program.workspace
  %x = program.view %p sizes [8] strides [1] : memref<8xf32>
  // expected-error @+1 {{a collective needs buffers and exactly one wait}}
  %f = collective.all_reduce <sum> %x into %x over ["tp"] : memref<8xf32> -> memref<8xf32>
  return
}
program.manifest {target = "gpu"}

// -----

func.func @dtensor_main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %p = program.workspace
  %x = program.view %p sizes [8] strides [1] : memref<8xf32>
  // expected-error @+1 {{a collective needs buffers and exactly one wait}}
  %f = collective.all_reduce <sum> %x into %x over ["tp"] : memref<8xf32> -> memref<8xf32>
  collective.wait %f : memref<8xf32>
  collective.wait %f : memref<8xf32>
  return
}
program.manifest {target = "gpu"}
