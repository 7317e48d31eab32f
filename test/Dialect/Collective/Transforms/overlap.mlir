// RUN: dtensor-opt %s --collective-overlap=gpu | FileCheck %s
// RUN: dtensor-opt %s --collective-overlap | FileCheck %s --check-prefix=CPU

// CPU-COUNT-7: collective.all_reduce {{.*[[:space:]].*}} collective.wait

#mesh = #dtensor.mesh<tp = 2>
!M = tensor<1024x1024xf32>

// CHECK-LABEL: @earlier_work_is_postponed
// CHECK-NEXT: %[[DX:.*]] = linalg.matmul ins(%arg0, %arg1
// CHECK-NEXT: collective.all_reduce <sum> %[[DX]]
// CHECK-NEXT: linalg.matmul ins(%arg0, %arg2
// CHECK-NEXT: collective.wait
func.func @earlier_work_is_postponed(%dy: !M, %w: !M, %x: !M) -> (!M, !M)
    attributes {dtensor.mesh = #mesh, collective.uniform} {
  %dw = linalg.matmul ins(%dy, %x : !M, !M) outs(%x : !M) -> !M
  %dx = linalg.matmul ins(%dy, %w : !M, !M) outs(%x : !M) -> !M
  %f = collective.all_reduce <sum> %dx over ["tp"] : !M -> !M
  %0 = collective.wait %f : !M
  return %0, %dw : !M, !M
}

// CHECK-LABEL: @later_work_overtakes_the_wait_and_its_users
// CHECK-NEXT: collective.all_reduce
// CHECK-NEXT: linalg.matmul
// CHECK-NEXT: collective.wait
// CHECK-NEXT: math.exp
func.func @later_work_overtakes_the_wait_and_its_users(%a: !M, %b: !M) -> (!M, !M)
    attributes {dtensor.mesh = #mesh, collective.uniform} {
  %f = collective.all_reduce <sum> %a over ["tp"] : !M -> !M
  %0 = collective.wait %f : !M
  %1 = math.exp %0 : !M
  %2 = linalg.matmul ins(%b, %b : !M, !M) outs(%b : !M) -> !M
  return %1, %2 : !M, !M
}

// CHECK-LABEL: @no_further_than_it_takes
// CHECK-NEXT: linalg.matmul
// CHECK-NEXT: collective.all_reduce
// CHECK-NEXT: linalg.matmul
// CHECK-NEXT: collective.wait
// CHECK-NEXT: linalg.matmul
func.func @no_further_than_it_takes(%a: !M, %b: !M) -> (!M, !M)
    attributes {dtensor.mesh = #mesh, collective.uniform,
                dtensor.cost_model = #dtensor.cost_model<flops = 1.0e9>} {
  %0 = linalg.matmul ins(%b, %b : !M, !M) outs(%b : !M) -> !M
  %1 = linalg.matmul ins(%0, %b : !M, !M) outs(%b : !M) -> !M
  %f = collective.all_reduce <sum> %a over ["tp"] : !M -> !M
  %2 = collective.wait %f : !M
  %3 = linalg.matmul ins(%1, %b : !M, !M) outs(%b : !M) -> !M
  return %2, %3 : !M, !M
}

// The sum takes 4 MiB, and the matmul's operand as much again.
// CHECK-LABEL: @within_the_memory_budget
// CHECK-NEXT: math.exp
// CHECK-NEXT: linalg.matmul ins(%0, %arg1
// CHECK-NEXT: collective.all_reduce
// CHECK-NEXT: linalg.matmul ins(%arg1, %arg1
// CHECK-NEXT: collective.wait
func.func @within_the_memory_budget(%a: !M, %b: !M) -> (!M, !M, !M)
    attributes {dtensor.mesh = #mesh, collective.uniform,
                dtensor.cost_model = #dtensor.cost_model<schedule_memory = 6000000>} {
  %0 = math.exp %b : !M
  %1 = linalg.matmul ins(%0, %b : !M, !M) outs(%b : !M) -> !M
  %2 = linalg.matmul ins(%b, %b : !M, !M) outs(%b : !M) -> !M
  %f = collective.all_reduce <sum> %a over ["tp"] : !M -> !M
  %3 = collective.wait %f : !M
  %4 = math.exp %3 : !M
  return %1, %2, %4 : !M, !M, !M
}

// CHECK-LABEL: @checks_and_locals_are_not_passed
// CHECK: cf.assert
// CHECK-NEXT: collective.all_reduce
// CHECK-NEXT: collective.wait
// CHECK-NEXT: collective.local
func.func @checks_and_locals_are_not_passed(%a: !M, %b: !M, %holds: i1) -> (!M, !M, !M)
    attributes {dtensor.mesh = #mesh, collective.uniform} {
  %0 = linalg.matmul ins(%b, %b : !M, !M) outs(%b : !M) -> !M
  cf.assert %holds, "a check"
  %f = collective.all_reduce <sum> %a over ["tp"] : !M -> !M
  %1 = collective.wait %f : !M
  collective.local : () -> () {
    collective.yield
  }
  %2 = linalg.matmul ins(%b, %b : !M, !M) outs(%b : !M) -> !M
  return %0, %1, %2 : !M, !M, !M
}

// CHECK-LABEL: @memory_of_unknown_size_is_not_held
// CHECK-NEXT: collective.all_reduce
// CHECK-NEXT: collective.wait
func.func @memory_of_unknown_size_is_not_held(%a: tensor<?xf32>, %b: !M) -> !M
    attributes {dtensor.mesh = #mesh, collective.uniform} {
  %f = collective.all_reduce <sum> %a over ["tp"] : tensor<?xf32> -> tensor<?xf32>
  %0 = collective.wait %f : tensor<?xf32>
  %1 = linalg.matmul ins(%b, %b : !M, !M) outs(%b : !M) -> !M
  return %1 : !M
}

// CHECK-LABEL: @an_uneven_shard_counts_as_the_largest
// CHECK: collective.all_reduce
// CHECK-NEXT: linalg.matmul
// CHECK-NEXT: collective.wait
func.func @an_uneven_shard_counts_as_the_largest(%a: tensor<9xf32>, %b: !M) -> !M
    attributes {dtensor.mesh = #mesh, collective.uniform,
                dtensor.cost_model = #dtensor.cost_model<schedule_memory = 20>} {
  %five = arith.constant 5 : index
  %rank = collective.coordinate "tp"
  %size = arith.subi %five, %rank : index
  %shard = tensor.extract_slice %a[0] [%size] [1] : tensor<9xf32> to tensor<?xf32>
  %f = collective.all_reduce <sum> %shard over ["tp"] : tensor<?xf32> -> tensor<?xf32>
  %0 = collective.wait %f : tensor<?xf32>
  %1 = linalg.matmul ins(%b, %b : !M, !M) outs(%b : !M) -> !M
  return %1 : !M
}

// Either gradient is enough for the first sum, so one is left for the second.
// CHECK-LABEL: @spare_matmuls_are_shared_out
// CHECK:      collective.reduce_scatter
// CHECK-NEXT: linalg.matmul
// CHECK-NEXT: collective.wait
// CHECK-NEXT: math.exp
// CHECK-NEXT: collective.all_gather
// CHECK-NEXT: linalg.matmul
// CHECK-NEXT: collective.wait
!Stack = tensor<2x1024x1024xf32>
func.func @spare_matmuls_are_shared_out(%dx: !Stack, %a: !M, %b: !M) -> (!Stack, !M, !M)
    attributes {dtensor.mesh = #mesh, collective.uniform} {
  %da = linalg.matmul ins(%a, %a : !M, !M) outs(%a : !M) -> !M
  %db = linalg.matmul ins(%b, %b : !M, !M) outs(%b : !M) -> !M
  %f = collective.reduce_scatter <sum> %dx over ["tp"] : !Stack -> !M
  %0 = collective.wait %f : !M
  %1 = math.exp %0 : !M
  %g = collective.all_gather %1 over ["tp"] : !M -> !Stack
  %2 = collective.wait %g : !Stack
  return %2, %da, %db : !Stack, !M, !M
}
