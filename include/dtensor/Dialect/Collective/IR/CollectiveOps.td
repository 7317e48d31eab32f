//===- CollectiveOps.td - Communication between ranks ------*- tablegen -*-===//

#ifndef DTENSOR_DIALECT_COLLECTIVE_IR_COLLECTIVEOPS_TD
#define DTENSOR_DIALECT_COLLECTIVE_IR_COLLECTIVEOPS_TD

include "dtensor/Dialect/DTensor/IR/DTensorAttrs.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/Interfaces/ControlFlowInterfaces.td"
include "mlir/Interfaces/InferIntRangeInterface.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Collective_Dialect : Dialect {
  let name = "collective";
  let cppNamespace = "::mlir::collective";
  let summary = "Communication in the program that every rank runs";
  let description = [{
    These ops have NCCL's meaning: all ranks of a group pass equal shapes, and
    the ranks' blocks are stacked along a leading dimension. Any packing or
    padding is ordinary tensor code around them.

    `axes` names axes of the enclosing function's `dtensor.mesh`, in the mesh's
    order. A group is the ranks that differ only along them, in row-major order.

    A collective op starts the communication and returns a future, which
    `collective.wait` completes. On memrefs it writes the buffer after `into`,
    which has the future's value type. A collective is never erased as dead: the
    bodies of `local_map`s may differ between ranks, so one rank may ignore a
    result that another needs.
  }];
  let dependentDialects = ["::mlir::dtensor::DTensorDialect"];
  let useDefaultTypePrinterParser = 1;
}

def Collective_FutureType : TypeDef<Collective_Dialect, "Future"> {
  let mnemonic = "future";
  let summary = "The result of a collective that may still be running";
  let parameters = (ins "::mlir::ShapedType":$valueType);
  let assemblyFormat = "`<` $valueType `>`";
  let builders = [
    TypeBuilderWithInferredContext<(ins "::mlir::ShapedType":$valueType), [{
      return $_get(valueType.getContext(), valueType);
    }]>
  ];
}

def Collective_Data : AnyTypeOf<[AnyRankedTensor, AnyMemRef],
                                "ranked tensor or memref", "::mlir::ShapedType">;

def Collective_StartOpInterface : OpInterface<"StartOpInterface"> {
  let cppNamespace = "::mlir::collective";
  let description = "An op that starts a collective.";
  let methods = [
    InterfaceMethod<"What this rank sends.",
                    "::mlir::TypedValue<::mlir::ShapedType>", "getInput">,
    InterfaceMethod<"The buffer that receives the result; null on tensors.",
                    "::mlir::TypedValue<::mlir::MemRefType>", "getOutput">,
    InterfaceMethod<"The future.",
                    "::mlir::TypedValue<FutureType>", "getFuture">,
    InterfaceMethod<"The names of the group's mesh axes.",
                    "::mlir::ArrayAttr", "getAxes">,
    InterfaceMethod<"Why the collective is needed, for reports.",
                    "std::optional<::llvm::StringRef>", "getReason">,
  ];
}

class Collective_Op<string mnemonic, list<Trait> traits = []>
    : Op<Collective_Dialect, mnemonic, traits>;

class Collective_StartOp<string mnemonic, dag extra = (ins), string format = "">
    : Collective_Op<mnemonic, [Collective_StartOpInterface,
        DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let arguments = !con((ins Collective_Data:$input, Optional<AnyMemRef>:$output,
                            StrArrayAttr:$axes),
                       extra, (ins OptionalAttr<StrAttr>:$reason));
  let results = (outs Collective_FutureType:$future);
  let assemblyFormat = format # [{
    $input (`into` $output^)? `over` $axes (`for` $reason^)? attr-dict `:`
    type($input) `->`
    custom<FutureTypes>(ref($output), type($output), type($future))
  }];
  let hasVerifier = 1;
}

def Collective_AllReduceOp : Collective_StartOp<"all_reduce",
    (ins DTensor_ReductionAttr:$reduction), "$reduction"> {
  let summary = "Gives every rank the reduction of all ranks' tensors";
  let description = [{
    ```mlir
    %f = collective.all_reduce <sum> %x over ["tp"] : tensor<8xf32> -> tensor<8xf32>
    ```
  }];
}

def Collective_AllGatherOp : Collective_StartOp<"all_gather"> {
  let summary = "Gives every rank the stack of all ranks' tensors";
  let description = [{
    ```mlir
    %f = collective.all_gather %x over ["tp"] : tensor<8xf32> -> tensor<2x8xf32>
    ```
  }];
}

def Collective_ReduceScatterOp : Collective_StartOp<"reduce_scatter",
    (ins DTensor_ReductionAttr:$reduction), "$reduction"> {
  let summary = "Gives rank `i` the reduction of all ranks' block `i`";
  let description = [{
    ```mlir
    %f = collective.reduce_scatter <sum> %x over ["tp"] : tensor<2x8xf32> -> tensor<8xf32>
    ```
  }];
}

def Collective_AllToAllOp : Collective_StartOp<"all_to_all"> {
  let summary = "Gives rank `i` the stack of all ranks' block `i`";
  let description = [{
    ```mlir
    %f = collective.all_to_all %x over ["tp"] : tensor<2x8xf32> -> tensor<2x8xf32>
    ```
  }];
}

def Collective_PermuteOp : Collective_StartOp<"permute",
    (ins DenseI64ArrayAttr:$sources), "$sources"> {
  let summary = "Gives rank `i` the tensor of rank `sources[i]`";
  let description = [{
    `sources` is a permutation of the group's ranks.

    ```mlir
    %f = collective.permute [0, 2, 1, 3] %x over ["dp", "tp"] : tensor<8xf32> -> tensor<8xf32>
    ```
  }];
}

def Collective_WaitOp : Collective_Op<"wait", [
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let summary = "Completes a collective";
  let description = [{
    On tensors it returns the collective's result. If the collective changes
    nothing, as in a group of one rank, it simplifies to the collective's input.
    On memrefs it has no result, and the collective's buffers must not be touched
    until it has run. Listing them after `keeping` tells that to bufferization
    and memory planning.

    ```mlir
    %y = collective.wait %f : tensor<8xf32>
    collective.wait %g keeping(%in, %out : memref<8xf32>, memref<8xf32>) : memref<8xf32>
    ```

    The future must come directly from a collective op.
  }];
  let arguments = (ins Collective_FutureType:$future,
                       Variadic<Collective_Data>:$kept);
  let results = (outs Optional<AnyRankedTensor>:$result);
  let builders = [OpBuilder<(ins "::mlir::Value":$future,
                                 CArg<"::mlir::ValueRange", "{}">:$kept)>];
  let assemblyFormat = [{
    $future (`keeping` `(` $kept^ `:` type($kept) `)`)? attr-dict `:`
    custom<WaitTypes>(type($future), type($result))
  }];
  let hasVerifier = 1;
  let hasCanonicalizeMethod = 1;
  let extraClassDeclaration = [{
    StartOpInterface getStart() {
      return getFuture().getDefiningOp<StartOpInterface>();
    }
  }];
}

def Collective_ExchangeOp : Collective_Op<"exchange", [
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let summary = "Carries out small collectives together, over peer memory";
  let description = [{
    The GPUs of the group write to each other's memory, from kernels that run
    anyway: the one that makes an input, or the one that follows this op. A
    reduction combines its terms in rank order, with bf16 and f16 in f32.

    ```mlir
    %f = collective.all_reduce <sum> %x into %y over ["tp"] : memref<8xf32> -> memref<8xf32>
    %g = collective.all_gather %a into %b over ["tp"] : memref<4xi64> -> memref<2x4xi64>
    collective.exchange %f, %g up_to 65536 : !collective.future<memref<8xf32>>, !collective.future<memref<2x4xi64>>
    collective.wait %f keeping(%x, %y : memref<8xf32>, memref<8xf32>) : memref<8xf32>
    ```

    A rank sends each peer at most `up_to` bytes. A collective that does not fit
    beside those before it goes through NCCL, and so do all where the GPUs cannot
    reach each other. Both are decided when the program runs.

    The collectives work on memrefs, have the same axes, and are listed in the
    order in which they start. None is a permute, is in another exchange, or has
    been waited for. All ranks must have the same exchanges in the same order.
  }];
  let arguments = (ins Variadic<Collective_FutureType>:$futures,
                       ConfinedAttr<I64Attr, [IntNonNegative]>:$limit);
  let assemblyFormat = "$futures `up_to` $limit attr-dict `:` type($futures)";
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// The exchange that carries out `start`, or null.
    static ExchangeOp find(StartOpInterface start);
    ::llvm::SmallVector<StartOpInterface> getStarts();
  }];
}

def Collective_SkipOp : Collective_Op<"skip"> {
  let summary = "Leaves a collective out if kernels do its work";
  let description = [{
    Outlining turns an exchange into code in kernels, and puts this op straight
    after each of its collectives. If the condition holds, neither the collective
    nor its wait does anything.

    ```mlir
    collective.skip %f if %over_peers : !collective.future<memref<8xf32>>
    ```
  }];
  let arguments = (ins Collective_FutureType:$future, I1:$condition);
  let assemblyFormat = "$future `if` $condition attr-dict `:` qualified(type($future))";
}

def Collective_LocalOp : Collective_Op<"local", [IsolatedFromAbove,
    SingleBlockImplicitTerminator<"YieldOp">]> {
  let summary = "Code that may differ from rank to rank";
  let description = [{
    Each rank may compile a different body, yet all ranks must reach the same
    collectives in the same order. So the passes that change collectives do not
    look inside. The op also has unknown memory effects, so that no rank merges
    or erases it because of what its own body does.

    ```mlir
    %r = collective.local %shard : (tensor<8xf32>) -> tensor<8xf32> {
    ^bb0(%x: tensor<8xf32>):
      ...
      collective.yield %y : tensor<8xf32>
    }
    ```

    The body takes the operands and yields the results. It is isolated from
    above, so that CSE cannot share values between it and the code around it.
  }];
  let arguments = (ins Variadic<AnyType>:$inputs);
  let results = (outs Variadic<AnyType>:$results);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    $inputs attr-dict `:` functional-type($inputs, $results) $region
  }];
  let hasRegionVerifier = 1;
}

def Collective_YieldOp : Collective_Op<"yield", [Pure, ReturnLike, Terminator,
    HasParent<"LocalOp">]> {
  let summary = "Gives the results of a `local`";
  let arguments = (ins Variadic<AnyType>:$values);
  let builders = [OpBuilder<(ins), [{ /* Nothing is yielded. */ }]>];
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

def Collective_CoordinateOp : Collective_Op<"coordinate", [Pure,
    DeclareOpInterfaceMethods<InferIntRangeInterface, ["inferResultRanges"]>]> {
  let summary = "This rank's position along a mesh axis";
  let description = [{
    ```mlir
    %i = collective.coordinate "tp"
    ```
  }];
  let arguments = (ins StrAttr:$axis);
  let results = (outs Index:$result);
  let assemblyFormat = "$axis attr-dict";
  let hasVerifier = 1;
}

#endif // DTENSOR_DIALECT_COLLECTIVE_IR_COLLECTIVEOPS_TD
