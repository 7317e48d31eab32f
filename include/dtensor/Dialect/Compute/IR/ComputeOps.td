//===- ComputeOps.td - Tensor ops that linalg cannot say ---*- tablegen -*-===//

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
                 list<Trait> traits = []>
    : Op<Compute_Dialect, mnemonic, !listconcat(traits, [
        AttrSizedOperandSegments, DestinationStyleOpInterface,
        DeclareOpInterfaceMethods<MemoryEffectsOpInterface>])> {
  let arguments = !con((ins Variadic<Compute_Data>:$inputs,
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

// An op that works on each row along `dim` by itself.
class Compute_RowOp<string mnemonic, dag attributes, string format>
    : Compute_Op<mnemonic, attributes, format,
                 [DeclareOpInterfaceMethods<ShardingRuleOpInterface>]>;

def Compute_TopKOp : Compute_RowOp<"top_k",
    (ins I64Attr:$dim, UnitAttr:$smallest),
    "(`smallest` $smallest^)? `dim` $dim"> {
  let summary = "The largest or smallest values along a dimension, in order";
  let description = [{
    `k` is the outputs' size along `dim`; with all of it, this is a stable sort.
    Of equal values the lower index comes first, and NaN is larger than any number.

    ```mlir
    %values, %indices = compute.top_k dim 1 ins(%x : tensor<4x8xf32>)
        outs(%v, %i : tensor<4x2xf32>, tensor<4x2xi64>) -> tensor<4x2xf32>, tensor<4x2xi64>
    ```

    The outputs have one shape, which is the input's but along `dim`, where it is
    no larger. The indices are `i64`.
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
    (ins I64Attr:$dim, UnitAttr:$accumulate),
    "(`accumulate` $accumulate^)? `dim` $dim"> {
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

    The inputs have one shape, which is the output's but along `dim`. The indices
    are `i64`.
  }];
}

def Compute_FallbackOp : Compute_Op<"fallback",
    (ins StrAttr:$callee, I64Attr:$id), "$callee `id` $id"> {
  let summary = "An op that the program's caller runs for it";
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
