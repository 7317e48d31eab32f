//===- ComputeOps.td - Ops that linalg cannot express ------*- tablegen -*-===//

#ifndef DTENSOR_DIALECT_COMPUTE_IR_COMPUTEOPS_TD
#define DTENSOR_DIALECT_COMPUTE_IR_COMPUTEOPS_TD

include "dtensor/Dialect/DTensor/IR/DTensorAttrs.td"
include "dtensor/Dialect/DTensor/IR/ShardingRule.td"
include "mlir/Interfaces/DestinationStyleOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Compute_Dialect : Dialect {
  let name = "compute";
  let cppNamespace = "::mlir::compute";
  let summary = "The few tensor ops that no indexing map describes";
  let description = [{
    Like linalg's, these ops are in destination-passing style and work on tensors
    or on memrefs. Integers are signed.
  }];
  let dependentDialects = ["::mlir::dtensor::DTensorDialect"];
}

def Compute_Data : AnyTypeOf<[AnyRankedTensor, AnyMemRef],
                             "ranked tensor or memref", "::mlir::ShapedType">;

class Compute_Op<string mnemonic, dag attributes, string format,
                 list<Trait> traits = [], Type input = Compute_Data>
    : Op<Compute_Dialect, mnemonic, !listconcat(traits, [
        AttrSizedOperandSegments, DestinationStyleOpInterface,
        DeclareOpInterfaceMethods<MemoryEffectsOpInterface>])> {
  let arguments = !con((ins Variadic<input>:$inputs,
                            Variadic<Compute_Data>:$outputs), attributes);
  let results = (outs Variadic<AnyRankedTensor>:$results);
  let assemblyFormat = format # [{
    attr-dict (`ins` `(` $inputs^ `:` type($inputs) `)`)?
    (`outs` `(` $outputs^ `:` type($outputs) `)`)? (`->` type($results)^)?
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    ::mlir::MutableOperandRange getDpsInitsMutable() {
      return getOutputsMutable();
    }
  }];
}

// A property that was added in graph format 2. When older bytecode is read, it
// keeps its default.
class Compute_SinceFormat2<Property base, string default>
    : DefaultValuedProp<base, default> {
  let readFromMlirBytecode =
      "if (::mlir::dtensor::getGraphFormat($_reader, \"compute\") >= 2) {" #
      base.readFromMlirBytecode # "}";
}

// An op that works on each row independently. A row is a line along `dim`.
class Compute_RowOp<string mnemonic, dag attributes, string format>
    : Compute_Op<mnemonic, attributes, format,
                 [DeclareOpInterfaceMethods<ShardingRuleOpInterface>]>;

def Compute_TopKOp : Compute_RowOp<"top_k",
    (ins I64Attr:$dim, UnitAttr:$smallest),
    "(`smallest` $smallest^)? `dim` $dim"> {
  let summary = "The largest or smallest values along a dimension, in order";
  let description = [{
    `k` is the outputs' size along `dim`. If it equals the input's, this is a
    stable sort. Among equal values the lower index comes first, and NaN is
    larger than any number.

    ```mlir
    %values, %indices = compute.top_k dim 1 ins(%x : tensor<4x8xf32>)
        outs(%v, %i : tensor<4x2xf32>, tensor<4x2xi64>) -> tensor<4x2xf32>, tensor<4x2xi64>
    ```

    Both outputs have the input's shape, except that they may be smaller along
    `dim`. The indices are `i64`.
  }];
}

def Compute_ScanOp : Compute_RowOp<"scan",
    (ins DTensor_ReductionAttr:$reduction, I64Attr:$dim),
    "$reduction `dim` $dim"> {
  let summary = "The running sum or product along a dimension";
  let description = [{
    ```mlir
    %y = compute.scan <sum> dim 1 ins(%x : tensor<4x8xf32>)
        outs(%init : tensor<4x8xf32>) -> tensor<4x8xf32>
    ```

    The input and output have one shape and element type.
  }];
}

def Compute_ScatterOp : Compute_RowOp<"scatter",
    (ins I64Attr:$dim, UnitAttr:$accumulate,
         Compute_SinceFormat2<UnitProp, "false">:$unique),
    "(`accumulate` $accumulate^)? (`unique` $unique^)? `dim` $dim"> {
  let summary = "Writes or adds values at indices along a dimension";
  let description = [{
    As `torch.scatter` and `torch.scatter_add`: along `dim` 1,
    `out[i][indices[i][j]] = updates[i][j]`, in ascending `j`. An index out of
    range is an error when the program runs.

    ```mlir
    %y = compute.scatter accumulate dim 1
        ins(%indices, %updates : tensor<4x2xi64>, tensor<4x2xf32>)
        outs(%x : tensor<4x8xf32>) -> tensor<4x8xf32>
    ```

    The updates have the output's shape except along `dim`. The `i64` indices have theirs, but a
    static 1 outside `dim` broadcasts. `unique` promises that no row has an index twice. With
    `accumulate`, `f32` updates may go to a `bf16` or `f16` output. Each sum is then rounded once.
  }];
}

// An op that becomes a library call on strided buffers; see LibraryOps.h.
class Compute_LibraryOp<string mnemonic, dag attributes, string format,
                        Type input = Compute_Data>
    : Compute_Op<mnemonic,
                 !con(attributes,
                      (ins OptionalAttr<AffineMapArrayAttr>:$storage_maps)),
                 format, [DeclareOpInterfaceMethods<ShardingRuleOpInterface>],
                 input>;

def Compute_GroupedMatmulOp : Compute_LibraryOp<"grouped_matmul", (ins), ""> {
  let summary = "A matmul for each group of rows, or of the reduction dimension";
  let description = [{
    Row `g` of the `i64` bounds holds the begin and the end of group `g`. The
    ranks of the operands determine what is grouped:

    | Left | Right | Result | Meaning |
    | --- | --- | --- | --- |
    | `m x k` | `g x k x n` | `m x n` | `c[begin:end] = a[begin:end] b[g]`; rows in no group are zero |
    | `m x k` | `k x n` | `g x m x n` | `c[g] = a[:, begin:end] b[begin:end]` |

    ```mlir
    %y = compute.grouped_matmul
        ins(%x, %w, %bounds : tensor<9x4xbf16>, tensor<3x4x8xbf16>, tensor<3x2xi64>)
        outs(%init : tensor<9x8xf32>) -> tensor<9x8xf32>
    ```

    Matmuls of `bf16` or `f16` accumulate in `f32`. The result is `f32`, or on a
    GPU may have the operands' type. Groups that are out of range, out of order
    or overlapping are an error at run time. Groups may leave gaps, so when rows
    are grouped, a rank that has only some of the groups computes a partial sum
    of the result.

    `storage_maps`, if present, permutes the dimensions of each operand.
  }];
}

def Compute_ConvolutionOp : Compute_LibraryOp<"convolution",
    (ins UnitAttr:$for_image, UnitAttr:$for_weight, DenseI64ArrayAttr:$strides,
         DenseI64ArrayAttr:$padding, DenseI64ArrayAttr:$dilations), [{
    (`for_image` $for_image^)? (`for_weight` $for_weight^)?
    `strides` $strides `padding` $padding `dilations` $dilations
  }]> {
  let summary = "A grouped convolution, or one of its two gradients";
  let description = [{
    A convolution relates three tensors, with one to three spatial dimensions:

    | Tensor | Shape |
    | --- | --- |
    | image | `batch x groups x input channels x size...` |
    | weight | `groups x output channels x input channels x window...` |
    | output | `batch x groups x output channels x stops...` |

    Along each spatial dimension, element `w` of the window at stop `s` meets
    element `s * stride + w * dilation - padding` of the image, or zero if there
    is none. There are as many stops as fit into the padded image.

    The op computes the output, or with `for_image` or `for_weight` that tensor,
    as the sum of the products of the other two. Those are its ins, in the order
    of the table. So `for_image` is also a transposed convolution.

    ```mlir
    %y = compute.convolution strides [2] padding [1] dilations [1]
        ins(%x, %w : tensor<2x1x4x9xbf16>, tensor<1x8x4x3xbf16>)
        outs(%init : tensor<2x1x8x5xf32>) -> tensor<2x1x8x5xf32>
    ```

    Sums of `bf16` or `f16` are taken in `f32`, and the result has either type.
    The spatial dimensions cannot be sharded. `storage_maps`, if present, permutes
    the dimensions of each operand.
  }];
}

def Compute_F64Prop : Property<"double", "64-bit float"> {
  let convertToAttribute =
      "return ::mlir::Builder($_ctxt).getF64FloatAttr($_storage);";
  let convertFromAttribute = [{
    auto number = ::llvm::dyn_cast<::mlir::FloatAttr>($_attr);
    if (!number)
      return $_diag() << "expected a float";
    $_storage = number.getValueAsDouble();
    return ::mlir::success();
  }];
  let hashProperty = "::llvm::hash_value(::llvm::APFloat($_storage))";
  let parser = [{
    if ($_parser.parseFloat($_storage))
      return ::mlir::failure();
  }];
  // ODS needs this to put the property in an optional group, even if the group
  // begins with a keyword.
  let optionalParser = parser;
  let printer = "$_printer.printFloat(::llvm::APFloat($_storage))";
  let writeToMlirBytecode =
      "$_writer.writeVarInt(::llvm::bit_cast<uint64_t>($_storage));";
  let readFromMlirBytecode = [{
    uint64_t bits = 0;
    if (::mlir::failed($_reader.readVarInt(bits)))
      return ::mlir::failure();
    $_storage = ::llvm::bit_cast<double>(bits);
  }];
}

class Compute_AttentionBase<string mnemonic> : Compute_LibraryOp<mnemonic,
    (ins F64Attr:$scale, UnitAttr:$causal,
         Compute_SinceFormat2<I64Prop, "0">:$window,
         Compute_SinceFormat2<UnitProp, "false">:$has_offset,
         Compute_SinceFormat2<UnitProp, "false">:$has_offsets,
         Compute_SinceFormat2<UnitProp, "false">:$has_lengths,
         Compute_SinceFormat2<Compute_F64Prop, "0.0">:$dropout), [{
    (`causal` $causal^)? (`window` $window^)? (`offset` $has_offset^)?
    (`offsets` $has_offsets^)? (`lengths` $has_lengths^)?
    (`dropout` $dropout^)? `scale` $scale
  }], AnyTypeOf<[Compute_Data, Index]>>;

def Compute_AttentionOp : Compute_AttentionBase<"attention"> {
  let summary = "Scaled dot-product attention, and each row's log-sum-exp";
  let description = [{
    `softmax(scale * query key' + mask) value`, for each batch and head.

    | Operand | Shape | Elements |
    | --- | --- | --- |
    | query | `batch x heads x queries x width` | any float type |
    | key | `batch x key heads x keys x width` | the query's |
    | value | `batch x key heads x keys x value width` | the query's |
    | mask, optional | `batch x heads x queries x keys`; a static 1 broadcasts | `i1`, the query's or wide |
    | offset, with `offset` | a scalar | `index` |
    | offsets, with `offsets` | `batch`; a static 1 broadcasts | `i64` |
    | lengths, with `lengths` | `batch`; a static 1 broadcasts | `i64` |
    | seed, with `dropout` | no dimensions | `i64` |
    | output | `batch x heads x queries x value width` | the query's |
    | log-sum-exp | `batch x heads x queries` | wide: `f32` for `bf16` and `f16`, else the query's |

    ```mlir
    %y, %lse = compute.attention causal scale 0.25
        ins(%q, %k, %v : tensor<1x4x8x16xf32>, tensor<1x2x8x16xf32>, tensor<1x2x8x16xf32>)
        outs(%y0, %lse0 : tensor<1x4x8x16xf32>, tensor<1x4x8xf32>)
        -> tensor<1x4x8x16xf32>, tensor<1x4x8xf32>
    ```

    Consecutive heads share a key head. Query `i` of sequence `b` is at the
    position `p = i + offset + offsets[b]`, and sees key `j` if all of these hold:

    | With | Condition |
    | --- | --- |
    | `causal` | `j <= p` |
    | `window w` | `j > p - w` |
    | `lengths` | `j < lengths[b]` |
    | an `i1` mask | it is true there |

    Only causal attention has a window or offsets, and its queries can be sharded
    only if it has an `offset`. A query that sees no key gives zeros, and a
    log-sum-exp of 0, as in PyTorch.

    `dropout p` zeros each weight with probability `p`, and divides the others by
    `1 - p`. Ops with the same seed and shapes drop the same weights.

    `storage_maps`, if present, permutes the dimensions of each operand.
  }];
}

def Compute_AttentionBackwardOp : Compute_AttentionBase<"attention_backward"> {
  let summary = "The gradients of attention's query, key and value";
  let description = [{
    The ins are the query, key and value of a `compute.attention`, its two
    results, its output's gradient, and its optional ins. Each gradient has the
    query's type or the wide type. A gradient that will be summed over ranks
    should be wide.

    ```mlir
    %dq, %dk, %dv = compute.attention_backward causal scale 0.25
        ins(%q, %k, %v, %y, %lse, %dy : ...) outs(%dq0, %dk0, %dv0 : ...) -> ...
    ```
  }];
}

def Compute_FallbackOp : Compute_Op<"fallback",
    (ins StrAttr:$callee, I64Attr:$id), "$callee `id` $id"> {
  let summary = "An op that the program's caller executes, such as with PyTorch";
  let description = [{
    The program calls its fallback handler with `id` and dense buffers, and the
    handler fills the outputs. It has no sharding rule, so it runs replicated.

    ```mlir
    %y = compute.fallback "aten.lgamma.default" id 0 ins(%x : tensor<4xf32>)
        outs(%init : tensor<4xf32>) -> tensor<4xf32>
    ```
  }];
}

#endif // DTENSOR_DIALECT_COMPUTE_IR_COMPUTEOPS_TD
