// RUN: dtensor-opt %s --dtensor-import-shard --split-input-file --mlir-print-local-scope \
// RUN:   | FileCheck %s --implicit-check-not=shard.

shard.grid @grid(shape = 2x3)

// CHECK-LABEL: func.func @axes_split_in_their_order
// CHECK-SAME:  dtensor.layout = #dtensor.layout<<grid0 = 2, grid1 = 3>, [shard(1, order = 1), shard(1)]>}) ->
// CHECK-SAME:  dtensor.layout = #dtensor.layout<<grid0 = 2, grid1 = 3>, [replicate, replicate]>})
// CHECK:       %[[SINE:.*]] = math.sin
// CHECK:       dtensor.redistribute %[[SINE]] for "a shard annotation" : {{.*}} [replicate, replicate]>
func.func @axes_split_in_their_order(%x: tensor<4x12xf32>) -> tensor<4x12xf32> {
  %columns = shard.sharding @grid split_axes = [[], [1, 0]] : !shard.sharding
  %whole = shard.sharding @grid split_axes = [[]] : !shard.sharding
  %0 = shard.shard %x to %columns : tensor<4x12xf32>
  %1 = math.sin %0 : tensor<4x12xf32>
  %2 = shard.shard %1 to %whole annotate_for_users : tensor<4x12xf32>
  return %2 : tensor<4x12xf32>
}

// -----

shard.grid @grid(shape = 4)
dtensor.plan #dtensor.mesh<tp = 4> {}

// CHECK-LABEL: func.func @a_plan_names_the_axes
// CHECK-SAME:  #dtensor.layout<<tp = 4>, [shard(0)]>
func.func @a_plan_names_the_axes(%x: tensor<9xf32>) -> tensor<9xf32> {
  %s = shard.sharding @grid split_axes = [[0]] sharded_dims_offsets = [0, 3, 6, 9, 9] : !shard.sharding
  %0 = shard.shard %x to %s : tensor<9xf32>
  return %0 : tensor<9xf32>
}
