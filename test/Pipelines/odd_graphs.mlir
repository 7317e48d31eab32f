// Valid IR that the fuzzer has come up with. Each once crashed a pass, or made
// one leave invalid IR.

// RUN: dtensor-opt %s --split-input-file --verify-diagnostics --dtensor-to-cpu -o /dev/null
// RUN: dtensor-opt %s --split-input-file --verify-diagnostics --dtensor-to-gpu=device-code=llvm -o /dev/null

func.func @collective_in_a_global_graph(%x: tensor<8xf32>) -> tensor<8xf32>
    attributes {dtensor.mesh = #dtensor.mesh<tp = 2>} {
  // expected-error @+1 {{is a per-rank op, so it belongs in a local_map or in a per-rank function}}
  %future = collective.all_reduce <sum> %x over ["tp"] : tensor<8xf32> -> tensor<8xf32>
  %y = collective.wait %future : tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

!Rows = tensor<4x8xf32, #dtensor.layout<<tp = 2>, [shard(0)]>>
func.func @softmax_of_a_placed_tensor(%x: !Rows, %y: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %z = linalg.softmax dimension(0) ins(%x : !Rows) outs(%y : tensor<4x8xf32>) -> tensor<4x8xf32>
  return %z : tensor<4x8xf32>
}

// -----

!Rows = tensor<3xf32, #dtensor.layout<<tp = 2>, [shard(0)]>>
func.func @placed_constant() -> !Rows {
  %y = arith.constant dense<[1.0, 2.0, 3.0]> : !Rows
  return %y : !Rows
}

// -----

!Rows = tensor<3xf32, #dtensor.layout<<tp = 2>, [shard(0)]>>
func.func @placed_sparse_constant() -> !Rows {
  // expected-error @+1 {{only a dense constant can have a layout; redistribute this one}}
  %y = arith.constant sparse<[[0]], [1.0]> : !Rows
  return %y : !Rows
}

// -----

!Local = tensor<2xf32, #dtensor.piece<#dtensor.layout<<tp = 2>, [shard(0)]>>>
func.func @constant_shard() -> !Local {
  // expected-error @+1 {{cannot make a local shard; only to_local and local_map can}}
  %y = arith.constant dense<1.0> : !Local
  return %y : !Local
}

// -----

func.func @padding_of_nothing(%x: tensor<0xf32>) -> tensor<2xf32> {
  %one = arith.constant 1.0 : f32
  %y = tensor.pad %x low[2] high[0] {
  ^bb0(%i: index):
    tensor.yield %one : f32
  } : tensor<0xf32> to tensor<2xf32>
  return %y : tensor<2xf32>
}

// -----

#whole = #dtensor.layout<<tp = 2>, [replicate]>
!P = tensor<4xf32, #dtensor.piece<#whole>>
func.func @one_op_in_and_before_a_local_map(%x: tensor<4xf32>) -> tensor<4xf32, #whole> {
  %e = math.exp %x : tensor<4xf32>
  %placed = dtensor.redistribute %e : tensor<4xf32> to #whole
  %shard = dtensor.to_local %placed : tensor<4xf32, #whole>
  %mapped = dtensor.local_map %shard : (!P) -> !P {
  ^bb0(%local: tensor<4xf32>):
    %empty = tensor.empty() : tensor<4xf32>
    %s = linalg.exp ins(%local : tensor<4xf32>) outs(%empty : tensor<4xf32>) -> tensor<4xf32>
    dtensor.yield %s : tensor<4xf32>
  }
  %y = dtensor.from_local %mapped : !P -> tensor<4xf32, #whole>
  return %y : tensor<4xf32, #whole>
}

// -----

!Rows = tensor<5xf32, #dtensor.layout<<tp = 2>, [shard(0)]>>
func.func @placed_padding(%x: tensor<3xf32>) -> !Rows {
  %one = arith.constant 1.0 : f32
  %y = tensor.pad %x low[2] high[0] {
  ^bb0(%i: index):
    tensor.yield %one : f32
  } : tensor<3xf32> to !Rows
  return %y : !Rows
}

// -----

func.func @reshape_to_more_elements(%x: tensor<?x4xf32>) -> tensor<?x5xf32> {
  %zero = arith.constant 0 : index
  %five = arith.constant 5 : index
  %rows = tensor.dim %x, %zero : tensor<?x4xf32>
  %shape = tensor.from_elements %rows, %five : tensor<2xindex>
  // expected-error @+1 {{this reshape changes the number of elements}}
  %y = tensor.reshape %x(%shape) : (tensor<?x4xf32>, tensor<2xindex>) -> tensor<?x5xf32>
  return %y : tensor<?x5xf32>
}

// -----

func.func @softmax_of_integers(%x: tensor<5xi64>) -> tensor<5xi64> {
  // expected-error @+1 {{must take and give floats of one type}}
  %y = linalg.softmax dimension(0) ins(%x : tensor<5xi64>) outs(%x : tensor<5xi64>) -> tensor<5xi64>
  return %y : tensor<5xi64>
}

// -----

func.func @collapse_beyond_32_bits(%x: tensor<2x3xf32>) -> tensor<6xf32> {
  // expected-error @+1 {{has no dimension -9223372036854775808}}
  %y = tensor.collapse_shape %x [[-9223372036854775808, 1]] : tensor<2x3xf32> into tensor<6xf32>
  return %y : tensor<6xf32>
}

// -----

func.func @expand_beyond_32_bits(%x: tensor<6xf32>) -> tensor<2x3xf32> {
  // expected-error @+1 {{has no dimension 4294967296}}
  %y = tensor.expand_shape %x [[4294967296, 1]] output_shape [2, 3] : tensor<6xf32> into tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}

// -----

func.func @expand_to_another_size(%x: tensor<?xf32> {dtensor.shape = affine_map<()[n] -> (n)>},
                                  %n: index {dtensor.range = array<i64: 1, 8>, dtensor.typical = 4})
    -> tensor<?x1xf32> {
  // expected-error @+1 {{cannot give dimension 1 of 'tensor<?x1xf32>' the size 9}}
  %y = tensor.expand_shape %x [[0, 1]] output_shape [%n, 9] : tensor<?xf32> into tensor<?x1xf32>
  return %y : tensor<?x1xf32>
}

// -----

func.func @insert_outside(%x: tensor<3x0xf32>, %s: tensor<f32>) -> tensor<3x0xf32> {
  %zero = arith.constant 0 : index
  %element = tensor.extract %s[] : tensor<f32>
  // expected-error @+1 {{index 0 is outside dimension 1 of 'tensor<3x0xf32>'}}
  %y = tensor.insert %element into %x[%zero, %zero] : tensor<3x0xf32>
  return %y : tensor<3x0xf32>
}

// -----

func.func @extract_outside(%x: tensor<3xf32>) -> tensor<1xf32> {
  %before = arith.constant -1 : index
  // expected-error @+1 {{index -1 is outside dimension 0 of 'tensor<3xf32>'}}
  %element = tensor.extract %x[%before] : tensor<3xf32>
  %y = tensor.from_elements %element : tensor<1xf32>
  return %y : tensor<1xf32>
}

// -----

func.func @negative_padding(%x: tensor<5xf32>) -> tensor<4xf32> {
  %zero = arith.constant 0.0 : f32
  // expected-error @+1 {{cannot pad by -2; crop with tensor.extract_slice}}
  %y = tensor.pad %x low[1] high[-2] {
  ^bb0(%i: index):
    tensor.yield %zero : f32
  } : tensor<5xf32> to tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

!Buffer = memref<2xf32, #dtensor.layout<<tp = 2>, [shard(0)]>>
func.func @layout_on_a_buffer() -> !Buffer {
  // expected-error @+1 {{cannot make a buffer in the memory space}}
  %y = arith.constant dense<[1.0, 2.0]> : !Buffer
  return %y : !Buffer
}

// -----

#rows = #dtensor.layout<<tp = 2>, [shard(0)]>
!Terms = tensor<5xui8, #dtensor.layout<<tp = 2>, [partial(max)]>>
// expected-error @+1 {{'tensor<5xui8>' needs signless integers}}
func.func @unsigned_integers(%x: !Terms) -> tensor<5xui8, #rows> {
  %y = dtensor.redistribute %x : !Terms to #rows
  return %y : tensor<5xui8, #rows>
}

// -----

!Terms = tensor<8xf32, #dtensor.layout<<tp = 2>, [partial(sum)]>>
func.func @loop_that_carries_a_layout(%x: !Terms) -> !Terms {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %y = scf.for %i = %zero to %one step %one iter_args(%carried = %x) -> !Terms {
    scf.yield %carried : !Terms
  }
  return %y : !Terms
}

// -----

func.func @fills_joined_into_a_vaguer_type() -> tensor<?x?xf32> {
  %one = arith.constant 1.0 : f32
  %empty = tensor.empty() : tensor<5x4xf32>
  %ones = linalg.fill ins(%one : f32) outs(%empty : tensor<5x4xf32>) -> tensor<5x4xf32>
  %y = tensor.concat dim(1) %ones, %ones : (tensor<5x4xf32>, tensor<5x4xf32>) -> tensor<?x?xf32>
  return %y : tensor<?x?xf32>
}

// -----

func.func @constant_of_unknown_size() -> tensor<?xf32> {
  // expected-error @+1 {{needs a static shape}}
  %y = arith.constant dense_resource<absent> : tensor<?xf32>
  return %y : tensor<?xf32>
}

// -----

#whole = #dtensor.layout<<tp = 2>, [replicate]>
!Rows = tensor<2xcomplex<f32>, #dtensor.layout<<tp = 2>, [shard(0)]>>
// expected-error @+1 {{'tensor<2xcomplex<f32>>' needs signless integers or floats}}
func.func @complex_numbers(%x: !Rows) -> tensor<2xcomplex<f32>, #whole> {
  %y = dtensor.redistribute %x : !Rows to #whole
  return %y : tensor<2xcomplex<f32>, #whole>
}

// -----

// Joining the two dimensions gives a layout with an `outer` of 2^40.
#whole = #dtensor.layout<<tp = 2>, [replicate]>
#columns = #dtensor.layout<<tp = 2>, [shard(1)]>
func.func @very_many_slabs(%x: tensor<1099511627776x2xi8> {dtensor.layout = #columns})
    -> (tensor<2199023255552xi8> {dtensor.layout = #whole}) {
  %y = tensor.collapse_shape %x [[0, 1]] : tensor<1099511627776x2xi8> into tensor<2199023255552xi8>
  return %y : tensor<2199023255552xi8>
}

// -----

func.func @padding_that_does_not_fit(%x: tensor<8xf32>) -> tensor<8xf32> {
  %zero = arith.constant 0.0 : f32
  %two = arith.constant 2 : index
  // expected-error @+1 {{does not pad dimension 0 to 8}}
  %y = tensor.pad %x low[0] high[%two] {
  ^bb0(%i: index):
    tensor.yield %zero : f32
  } : tensor<8xf32> to tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

func.func @collapse_of_nothing(%x: tensor<0x?xf32>) -> tensor<?xf32> {
  %y = tensor.collapse_shape %x [[0, 1]] : tensor<0x?xf32> into tensor<?xf32>
  return %y : tensor<?xf32>
}

// -----

// This number is ShapedType::kDynamic, which stands for an operand that the op lacks.
func.func @padding_by_a_missing_operand(%x: tensor<8xf32>) -> tensor<8xf32> {
  %zero = arith.constant 0.0 : f32
  // expected-error @+1 {{expected 1 dynamic low values}}
  %y = tensor.pad %x low[-9223372036854775808] high[0] {
  ^bb0(%i: index):
    tensor.yield %zero : f32
  } : tensor<8xf32> to tensor<8xf32>
  return %y : tensor<8xf32>
}
