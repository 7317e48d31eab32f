// RUN: dtensor-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{the mesh has two axes named "tp"}}
#mesh = #dtensor.mesh<tp = 2, tp = 2>

// -----

// expected-error @+1 {{mesh axis "tp" has size 0; it must be at least 1}}
#mesh = #dtensor.mesh<tp = 0>

// -----

// expected-error @+1 {{a mesh has at most 1048576 ranks}}
#mesh = #dtensor.mesh<a = 4294967296, b = 4294967296>

// -----

// expected-error @+1 {{the layout has 2 placements, but its mesh has 1 axes}}
#layout = #dtensor.layout<<tp = 2>, [replicate, replicate]>

// -----

// expected-error @+2 {{expected sum, avg, max, min or product, not 'mean'}}
// expected-error @+1 {{failed to parse}}
#layout = #dtensor.layout<<tp = 2>, [partial(mean)]>

// -----

// expected-error @+1 {{a layout cannot shard dimension -1}}
#layout = #dtensor.layout<<tp = 2>, [shard(-1)]>

// -----

// expected-error @+1 {{the tensor cannot be shard(2): it has 2 dimensions (16x8)}}
func.func private @no_such_dimension(tensor<16x8xf32, #dtensor.layout<<tp = 2>, [shard(2)]>>)

// -----

// expected-error @+1 {{the tensor cannot be shard(1): it has 1 dimension (4)}}
func.func private @local_tensor(tensor<4xf32, #dtensor.piece<#dtensor.layout<<tp = 2>, [shard(1)]>>>)

// -----

// expected-error @+2 {{a shard's outer and unit are at least 1, not 0}}
// expected-error @+1 {{failed to parse}}
func.func private @no_unit(tensor<16xf32, #dtensor.layout<<tp = 2>, [shard(0, unit = 0)]>>)

// -----

// expected-error @+2 {{its outer and unit multiply to more than 2^50}}
// expected-error @+1 {{failed to parse}}
func.func private @huge_block(tensor<?xf32, #dtensor.layout<<tp = 2>, [shard(0, outer = 4294967296, unit = 4294967296)]>>)

// -----

// expected-error @+1 {{dimension 0 has size 16, which is not a multiple of 3}}
func.func private @outer(tensor<16xf32, #dtensor.layout<<tp = 2>, [shard(0, outer = 3)]>>)

// -----

// expected-error @+1 {{only floating-point values can be averaged}}
func.func private @average(tensor<4xi64, #dtensor.layout<<tp = 2>, [partial(avg)]>>)

// -----

// expected-error @+1 {{argument 0: 'dtensor.layout' cannot be shard(0): it is a scalar}}
func.func private @argument(tensor<f32> {dtensor.layout = #dtensor.layout<<tp = 2>, [shard(0)]>})

// -----

// expected-error @+1 {{result 0: 'dtensor.writes' must be the index of an argument}}
func.func private @writes(tensor<f32>) -> (tensor<f32> {dtensor.writes = 1})

// -----

// expected-error @+1 {{argument 0: 'dtensor.layuot' is not an attribute that it can have}}
func.func private @misspelt(tensor<f32> {dtensor.layuot})

// -----

// expected-error @+1 {{a bandwidth cannot be 0}}
#costs = #dtensor.cost_model<bandwidth = [0.0]>

// -----

dtensor.plan #dtensor.mesh<tp = 2> {
  // expected-error @+1 {{gives [replicate, shard(0)] for a mesh of 1 axis}}
  dtensor.boundary "gate" outputs <wanted [replicate, shard(0)]>
}

// -----

dtensor.plan #dtensor.mesh<tp = 2> {
  // expected-error @+1 {{has the invalid pattern 'layers.[0'}}
  dtensor.boundary "layers.[0"
}

// -----

dtensor.plan #dtensor.mesh<tp = 2> {
  // expected-error @+1 {{has a 'local' setting with no declared or wanted layout}}
  dtensor.boundary "gate" outputs <local>
}

// -----

// expected-note @+1 {{the first is here}}
dtensor.plan #dtensor.mesh<tp = 2> {^bb0:}
// expected-error @+1 {{is the module's second plan}}
dtensor.plan #dtensor.mesh<tp = 4> {^bb0:}

// -----

func.func @yield(%x: tensor<4xf32>) {
  // expected-error @+1 {{has results of types 'tensor<4xf32>', 'tensor<4xf32>', but its body yields 'tensor<4xf32>'}}
  %r:2 = dtensor.call "gate"() -> (tensor<4xf32>, tensor<4xf32>) {
    dtensor.yield %x : tensor<4xf32>
  }
  return
}

// -----

func.func @names(%x: tensor<4xf32>) {
  // expected-error @+1 {{has 2 output names for 1 outputs}}
  %r = dtensor.call "gate"() -> tensor<4xf32> attributes {output_names = ["a", "b"]} {
    dtensor.yield %x : tensor<4xf32>
  }
  return
}

// -----

#shard0 = #dtensor.layout<<tp = 2>, [shard(0)]>
func.func @wrong_shard(%x: tensor<3xf32, #dtensor.piece<#shard0>>) {
  // expected-error @+1 {{but the result's local shards are 'tensor<2xf32}}
  %0 = dtensor.from_local %x : tensor<3xf32, #dtensor.piece<#shard0>> -> tensor<4xf32, #shard0>
  return
}

// -----

#shard0 = #dtensor.layout<<tp = 2>, [shard(0)]>
func.func @shard_in_global_code(%x: tensor<4xf32, #shard0>) {
  %0 = dtensor.to_local %x : tensor<4xf32, #shard0>
  // expected-error @+1 {{cannot use a local shard; only from_local, local_map and return can}}
  %1 = math.exp %0 : tensor<2xf32, #dtensor.piece<#shard0>>
  return
}

// -----

#shard0 = #dtensor.layout<<tp = 2>, [shard(0)]>
func.func @other_mesh(%x: tensor<4xf32, #shard0>) {
  // expected-error @+1 {{cannot redistribute from #dtensor.mesh<tp = 2> to #dtensor.mesh<tp = 4>}}
  %0 = dtensor.redistribute %x : tensor<4xf32, #shard0> to #dtensor.layout<<tp = 4>, [replicate]>
  return
}

// -----

#local = #dtensor.piece<#dtensor.layout<<tp = 2>, [shard(0)]>>
func.func @global_in_local_map(%x: tensor<2xf32>) {
  %0 = dtensor.local_map : () -> tensor<2xf32, #local> {
    // expected-error @+1 {{uses a tensor from outside its local_map}}
    dtensor.yield %x : tensor<2xf32>
  }
  return
}

// -----

// expected-error @+1 {{expected non-function type}}
func.func private @no_element_type(tensor<4x, #dtensor.layout<<tp = 2>, [partial(sum)]>>)

// -----

// expected-error @+1 {{'dtensor.layout' is for a global graph; a per-rank function has 'dtensor.global'}}
func.func @layout_of_a_shard(%x: tensor<2xf32> {dtensor.layout = #dtensor.layout<<tp = 2>, [shard(0)]>})
    attributes {dtensor.mesh = #dtensor.mesh<tp = 2>, dtensor.per_rank} {
  return
}

// -----

// expected-error @+1 {{'dtensor.global' is for a function that has 'dtensor.per_rank'}}
func.func @global_of_a_whole(%x: tensor<2xf32> {dtensor.global = tensor<2xf32, #dtensor.layout<<tp = 2>, [replicate]>>}) {
  return
}

// -----

// expected-error @+1 {{requires attribute 'function_type'}}
"func.func"() <{sym_name = "minima_before_a_type"}> ({}) {dtensor.minima = []} : () -> ()

// -----

func.func @a_shape_for_no_result(%x: tensor<2xf32>) {
  // expected-error @+1 {{requires one result}}
  "dtensor.from_local"(%x) {dtensor.shape = affine_map<() -> (2)>} : (tensor<2xf32>) -> ()
  return
}

// -----

dtensor.plan #dtensor.mesh<tp = 2> {
  // expected-error @+1 {{expected declared, wanted, local or gradient, in that order and at most once each, not 'want'}}
  dtensor.boundary "gate" outputs <want [replicate]>
}

// -----

// expected-error @+1 {{needs a number from 0 up in 'dtensor.recomputation'}}
%0 = tensor.empty() {dtensor.recomputation = -1} : tensor<4xf32>
