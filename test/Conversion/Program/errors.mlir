// RUN: dtensor-opt %s --dtensor-convert-program --split-input-file --verify-diagnostics

// expected-error @+1 {{this is not an outlined program; run --dtensor-outline-cpu or --dtensor-outline-gpu first}}
module {}

// -----

func.func @dtensor_main() {
  // expected-error @+1 {{is out of range: the manifest has 0 arguments and results}}
  %x = program.buffer 0
  return
}
program.manifest {target = "gpu"}

// -----

func.func @dtensor_main() {
  // expected-error @+1 {{is out of range: the manifest has 0 sizes}}
  %n = program.size 0 typically 8
  return
}
program.manifest {target = "gpu"}

// -----

func.func @dtensor_main() {
  // expected-error @+1 {{is out of range: the manifest has 0 mesh axes}}
  %i = program.coordinate 0
  return
}
program.manifest {target = "gpu"}

// -----

func.func @dtensor_main() {
  %p = program.workspace
  // expected-error @+1 {{has elements that a program cannot hold}}
  %x = program.view %p sizes [8] strides [1] : memref<8xf128>
  return
}
program.manifest {target = "gpu"}

// -----

func.func @dtensor_main() {
  %p = program.workspace
  // expected-error @+1 {{is too large: its sizes multiply to more than 2^50}}
  %x = program.view %p sizes [4294967296, 4294967296] strides [1, 1] : memref<?x?xf32>
  return
}
program.manifest {target = "gpu"}

// -----

func.func @dtensor_main() {
  // expected-error @+1 {{cannot be in a program for the CPU}}
  program.record_event 0 on "compute"
  return
}
program.manifest {target = "cpu"}

// -----

llvm.func @kernel(i64, i64)
func.func @dtensor_main() {
  %n = arith.constant 8 : i64
  // expected-error @+1 {{cannot be in a program for a GPU}}
  program.parallel_call @kernel() iterations %n work %n
  return
}
program.manifest {target = "gpu"}

// -----

func.func @dtensor_main() {
  %p = program.workspace
  // expected-error @+1 {{cannot have an epilogue on the CPU}}
  program.matmul sizes [1, 8, 8, 8] a %p [0, 8, 1] b %p [0, 8, 1] c %p [0, 8, 1] bias %p : f32 -> f32
  return
}
program.manifest {target = "cpu"}

// -----

func.func @dtensor_main() {
  %x = memref.alloc() : memref<8xf32>
  // expected-error @+1 {{needs each buffer to come from a 'program.view'}}
  compute.fallback "op" id 0 ins(%x : memref<8xf32>) outs(%x : memref<8xf32>)
  return
}
program.manifest {target = "gpu"}

// -----

func.func @dtensor_main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %p = program.workspace
  %x = program.view %p sizes [8] strides [1] : memref<8xf32>
  // expected-error @+1 {{this collective has no stream of its own; run --dtensor-assign-streams first}}
  %f = collective.all_reduce <sum> %x into %x over ["tp"] : memref<8xf32> -> memref<8xf32>
  collective.wait %f : memref<8xf32>
  return
}
program.manifest {target = "gpu"}

// -----

func.func @dtensor_main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %p = program.workspace
  %x = program.view %p sizes [8] strides [1] : memref<8xf32>
  // expected-error @+1 {{this collective still has a 'collective.wait'}}
  %f = collective.all_reduce <sum> %x into %x over ["tp"] : memref<8xf32> -> memref<8xf32>
  collective.wait %f : memref<8xf32>
  return
}
program.manifest {target = "cpu"}

// -----

func.func @dtensor_main() {
  // expected-error @+1 {{cannot convert 'vector.print' for this target}}
  vector.print str "text"
  return
}
program.manifest {target = "gpu"}
