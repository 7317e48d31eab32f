//===- FlowOps.td - Loops and branches as calls ------------*- tablegen -*-===//

#ifndef DTENSOR_DIALECT_FLOW_IR_FLOWOPS_TD
#define DTENSOR_DIALECT_FLOW_IR_FLOWOPS_TD

include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"

def Flow_Dialect : Dialect {
  let name = "flow";
  let cppNamespace = "::mlir::flow";
  let summary = "Loops and branches whose bodies are functions";
  let description = [{
    Most passes work on a function of one block. So `--flow-outline` makes each
    body of an `scf.for`, `scf.while` or `scf.if` a *region function*, and leaves
    a `flow.run` in its place. Those passes then take the functions one by one.
    After bufferization, `--flow-inline` puts the bodies back.

    | Attribute | On | Meaning |
    | --- | --- | --- |
    | `flow.region` | private function | It is a region function, which one `flow.run` calls |
    | `flow.region` | `scf.while`, `scf.if` | The host runs it, and its blocks launch kernels and collectives |
    | `flow.input` | argument of a region function | It is an argument of the program to which nothing gives a new value |
  }];
}

def Flow_Data : AnyTypeOf<[AnyRankedTensor, AnyMemRef], "ranked tensor or memref",
                          "::mlir::ShapedType">;
def Flow_Scalar : AnyTypeOf<[AnySignlessIntegerOrIndex, AnyFloat]>;

class Flow_Op<string mnemonic, list<Trait> traits = []>
    : Op<Flow_Dialect, mnemonic, traits>;

def Flow_RunOp : Flow_Op<"run", [AttrSizedOperandSegments,
    DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "Runs a region function as a loop, or one of two as a branch";
  let description = [{
    The results are a tensor for each out, and then scalars. On buffers, the outs
    are written instead. A region function also takes its caller's symbolic
    sizes, as its last arguments.

    A branch passes the ins to one of its functions. Its outs give only shapes.

    ```mlir
    %y = flow.run @then if %c else @else ins(%x : tensor<4xf32>)
        outs(%empty : tensor<4xf32>) -> tensor<4xf32>
    ```

    A loop passes the outs and then the ins. It carries the outs, and as many of
    the first ins as it has scalar results. Its function returns their next
    values, and then whether to run again. Costs are estimated for `trips`
    iterations.

    ```mlir
    %y, %end = flow.run @body if %c repeat ins(%i, %w : index, tensor<8x4xf32>)
        outs(%x : tensor<4xf32>) -> tensor<4xf32>, index
    ```
  }];
  let arguments = (ins I1:$condition,
      Variadic<AnyTypeOf<[Flow_Data, Flow_Scalar]>>:$inputs,
      Variadic<Flow_Data>:$outputs, FlatSymbolRefAttr:$callee,
      OptionalAttr<FlatSymbolRefAttr>:$otherwise,
      DefaultValuedOptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>, "1">:$trips);
  let results = (outs Variadic<AnyTypeOf<[AnyRankedTensor, Flow_Scalar]>>:$results);
  let assemblyFormat = [{
    $callee `if` $condition (`else` $otherwise^):(`repeat`)? attr-dict
    (`ins` `(` $inputs^ `:` type($inputs) `)`)?
    (`outs` `(` $outputs^ `:` type($outputs) `)`)? (`->` type($results)^)?
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    bool isLoop() { return !getOtherwiseAttr(); }
    /// The body of a loop, or the two sides of a branch.
    ::llvm::SmallVector<::mlir::StringAttr, 2> getCallees();
    /// What the functions take, but for the sizes.
    ::llvm::SmallVector<::mlir::Value> getArguments();
    ::mlir::ResultRange getScalarResults();
  }];
}

def Flow_ReadOp : Flow_Op<"read"> {
  let summary = "Waits for the GPU, and reads a scalar from its memory";
  let description = [{
    It is host code, for a condition or a bound that a kernel has computed.
  }];
  let arguments = (ins AnyType:$address);
  let results = (outs AnyTypeOf<[I8, I16, I32, I64, F32, F64]>:$result);
  let assemblyFormat = "$address attr-dict `:` type($address) `->` type($result)";
}

def Flow_MeasuringOp : Flow_Op<"measuring"> {
  let summary = "Whether this run only measures a GPU's scratch memory";
  let description = [{
    Such a run launches nothing. It must reach every library call, so it takes
    both sides of each branch, and runs each loop once.
  }];
  let results = (outs I1:$result);
  let assemblyFormat = "attr-dict";
}

#endif // DTENSOR_DIALECT_FLOW_IR_FLOWOPS_TD
