//===- KernelOps.td - Work that one kernel does ------------*- tablegen -*-===//

#ifndef DTENSOR_DIALECT_KERNEL_IR_KERNELOPS_TD
#define DTENSOR_DIALECT_KERNEL_IR_KERNELOPS_TD

include "mlir/IR/EnumAttr.td"
include "mlir/Interfaces/DestinationStyleOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Kernel_Dialect : Dialect {
  let name = "kernel";
  let cppNamespace = "::mlir::kernel";
  let summary = "What runs as one launch";
  let description = [{
    A dispatch is formed on tensors, and says what one kernel or library call
    computes. Its strategy says how. Bufferization and memory planning treat it
    as a single step.
  }];
  let useDefaultAttributePrinterParser = 1;
}

def Kernel_StrategyKind : I32Enum<"StrategyKind", "a kind of kernel", [
    I32EnumCase<"Elementwise", 0, "elementwise">,
    I32EnumCase<"Reduction", 1, "reduction">,
    I32EnumCase<"Rows", 2, "rows">,
    I32EnumCase<"Library", 3, "library">,
    I32EnumCase<"SkinnyMatmul", 4, "skinny_matmul">,
    I32EnumCase<"SideBySide", 5, "side_by_side">,
    I32EnumCase<"Scatter", 6, "scatter">]> {
  let cppNamespace = "::mlir::kernel";
}

def Kernel_StrategyAttr : AttrDef<Kernel_Dialect, "Strategy"> {
  let mnemonic = "strategy";
  let summary = "How a dispatch runs";
  let description = [{
    | Kind | The body has | It runs as |
    | --- | --- | --- |
    | `elementwise` | One generic that reduces nothing | A thread or a vector lane for each element |
    | `reduction` | One generic that reduces | Threads or lanes that share each result |
    | `rows` | Generics that have their rows in common | Each row goes through all of them at once |
    | `library` | A matmul and its epilogue | A library call, or a generated kernel if no library takes its strides |
    | `skinny_matmul` | Matmuls of a few tokens, or a grouped matmul of a few rows, with a prologue and epilogues | One kernel on tensor cores |
    | `scatter` | A scatter of a few updates in each row, and what computes them | A GPU thread for each update |
    | `side_by_side` | Independent dispatches | One kernel that gives each its own blocks, or one group of library calls |

    `threads` is the size of a GPU's block. `lanes` is the most elements that a
    thread accesses at once; a kernel takes fewer if its strides do not allow so
    many. Where they are left out, the kernel's generator chooses.
  }];
  let parameters = (ins EnumParameter<Kernel_StrategyKind>:$kind,
                        OptionalParameter<"int64_t">:$threads,
                        OptionalParameter<"int64_t">:$lanes);
  let assemblyFormat = [{
    `<` $kind (`,` `threads` `=` $threads^ (`,` `lanes` `=` $lanes^)?)? `>`
  }];
  let genVerifyDecl = 1;
}

def Kernel_Data : AnyTypeOf<[AnyRankedTensor, AnyMemRef],
                            "ranked tensor or memref", "::mlir::ShapedType">;

def Kernel_DispatchOp : Op<Kernel_Dialect, "dispatch", [
    AttrSizedOperandSegments, DestinationStyleOpInterface,
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>, RecursiveMemoryEffects,
    SingleBlockImplicitTerminator<"YieldOp">]> {
  let summary = "Work that one launch does";
  let description = [{
    The body gets the operands as tensors, and yields the new values of the
    outs. Bufferization turns the operands into buffers, and leaves the body as
    it is.

    ```mlir
    %y = kernel.dispatch as <rows> rank 1
        ins(%x : tensor<4x8xf32>) outs(%y0 : tensor<4x8xf32>) {
    ^bb0(%in: tensor<4x8xf32>, %out: tensor<4x8xf32>):
      %empty = tensor.empty() : tensor<4xf32>
      %zeros = linalg.generic outs(%empty) { 0.0 }
      %sums = linalg.generic ins(%in) outs(%zeros) { arith.addf }
      %shares = linalg.generic ins(%in, %sums) outs(%out) { arith.divf }
      kernel.yield %shares : tensor<4x8xf32>
    } -> tensor<4x8xf32>
    ```

    An op whose init comes from one of the outs writes there, in place. One
    whose init comes from a `tensor.empty` in the body has a *private* result,
    which takes no memory. The body may use scalars from outside, but no tensors.

    With `rank`, the first so many loops of all the generics are the same, and
    select a row. A generic's other loops select a column, and may differ from
    those of the others. No row depends on another, so a kernel may take each row
    through all the generics, which are called *sweeps*.

    - A result has an element for each row or for each row and column. A GPU also
      takes one for each column and tile of rows, indexed by `row floordiv n`.
    - A reduction is by an associative op, and starts from a fill in the body.
    - A sweep indexes the result of another as that one does.
  }];
  let arguments = (ins Variadic<Kernel_Data>:$inputs,
                       Variadic<Kernel_Data>:$outputs,
                       OptionalAttr<Kernel_StrategyAttr>:$strategy,
                       OptionalAttr<ConfinedAttr<I64Attr, [IntNonNegative]>>:$rank);
  let results = (outs Variadic<AnyRankedTensor>:$results);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    (`as` $strategy^)? (`rank` $rank^)? attr-dict-with-keyword
    (`ins` `(` $inputs^ `:` type($inputs) `)`)?
    (`outs` `(` $outputs^ `:` type($outputs) `)`)? $region
    (`->` type($results)^)?
  }];
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    ::mlir::MutableOperandRange getDpsInitsMutable() {
      return getOutputsMutable();
    }
    /// The argument that stands for `operand` in the body.
    ::mlir::BlockArgument getArgument(::mlir::OpOperand &operand) {
      return getBody()->getArgument(operand.getOperandNumber());
    }
    /// Whether the body may use the elements that `operand` comes with.
    bool reads(::mlir::OpOperand &operand);
  }];
}

def Kernel_YieldOp : Op<Kernel_Dialect, "yield", [
    HasParent<"DispatchOp">, Pure, Terminator]> {
  let summary = "Gives the new values of a dispatch's outs";
  let arguments = (ins Variadic<AnyRankedTensor>:$values);
  let builders = [OpBuilder<(ins), [{ /* It yields nothing. */ }]>];
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

def Kernel_SortedScatterOp : Op<Kernel_Dialect, "sorted_scatter"> {
  let summary = "`compute.scatter` with its indices sorted";
  let description = [{
    Along `dim`, `targets` has the indices in ascending order, and `order` has
    their original positions, as a stable sort gives them. All updates of one
    element are then adjacent, so threads can share a row and still apply them in
    order.

    ```mlir
    kernel.sorted_scatter accumulate dim 0 %updates by %targets, %order into %y
        : memref<99x8xf32>, memref<99x1xi64>, memref<99x1xi64>, memref<50x8xf32>
    ```

    `targets` and `order` have the shape of `updates`, except that a dimension
    other than `dim` may have size 1, and is then broadcast.
  }];
  let arguments = (ins Arg<AnyMemRef, "", [MemRead]>:$updates,
                       Arg<MemRefOf<[I64]>, "", [MemRead]>:$targets,
                       Arg<MemRefOf<[I64]>, "", [MemRead]>:$order,
                       Arg<AnyMemRef, "", [MemRead, MemWrite]>:$output,
                       I64Attr:$dim, UnitAttr:$accumulate);
  let assemblyFormat = [{
    (`accumulate` $accumulate^)? `dim` $dim $updates `by` $targets `,` $order
    `into` $output attr-dict `:` type(operands)
  }];
  let hasVerifier = 1;
}

#endif // DTENSOR_DIALECT_KERNEL_IR_KERNELOPS_TD
