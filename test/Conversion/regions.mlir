// RUN: dtensor-opt %s --dtensor-outline-cpu --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func.func @dtensor_main
// CHECK:         program.region 0
// CHECK:         program.begin_stage 1
// CHECK:       program.manifest {{.*}} regions = [{bytes = 512 : i64, stage = 1 : i64}]
// CHECK-SAME:    workspace_bytes = 256
func.func @main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 1>} {
  %region = memref.alloc() : memref<512xi8>
  %workspace = memref.alloc() : memref<256xi8>
  %zero = arith.constant 0 : i8
  linalg.fill ins(%zero : i8) outs(%region : memref<512xi8>)
  memref.dealloc %region : memref<512xi8>
  return
}

// -----

// The block of a gather may lie at an offset that has the rank in it.
// CHECK: program.manifest {{.*}} regions = [{bytes = 8 : i64, registered = "{{[0-9A-F]+}}"}]
func.func @main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %region = memref.alloc() {compute.registered} : memref<8xi8>
  %zero = arith.constant 0 : index
  %rank = collective.coordinate "tp"
  %in = memref.view %region[%rank][] : memref<8xi8> to memref<1xi8>
  %out = memref.view %region[%zero][] : memref<8xi8> to memref<2x1xi8>
  %f = collective.all_gather %in into %out over ["tp"] : memref<1xi8> -> memref<2x1xi8>
  collective.wait %f : memref<2x1xi8>
  return
}

// -----

// Any other such offset keeps the region from being registered.
// CHECK: program.manifest {{.*}} regions = [{bytes = 8 : i64}]
func.func @main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
  %region = memref.alloc() {compute.registered} : memref<8xi8>
  %rank = collective.coordinate "tp"
  %x = memref.view %region[%rank][] : memref<8xi8> to memref<1xi8>
  %f = collective.all_reduce <sum> %x into %x over ["tp"] : memref<1xi8> -> memref<1xi8>
  collective.wait %f : memref<1xi8>
  return
}

// -----

func.func @main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 1>} {
  // expected-error @+1 {{this region is used after it has been released}}
  %region = memref.alloc() : memref<512xi8>
  %zero = arith.constant 0 : i8
  memref.dealloc %region : memref<512xi8>
  linalg.fill ins(%zero : i8) outs(%region : memref<512xi8>)
  return
}

// -----

func.func @main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 1>} {
  // expected-error @+1 {{a registered region cannot be released}}
  %region = memref.alloc() {compute.registered} : memref<512xi8>
  memref.dealloc %region : memref<512xi8>
  return
}
