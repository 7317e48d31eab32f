//===- ProgramOps.td - The host code of a program ----------*- tablegen -*-===//

#ifndef DTENSOR_DIALECT_PROGRAM_IR_PROGRAMOPS_TD
#define DTENSOR_DIALECT_PROGRAM_IR_PROGRAMOPS_TD

include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/RegionKindInterface.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Program_Dialect : Dialect {
  let name = "program";
  let cppNamespace = "::mlir::program";
  let summary = "What the host does in one run of a program";
  let description = [{
    Outlining replaces the planned function with `@dtensor_main`, which launches
    kernels and calls libraries. These ops are the parts of it that upstream has
    no op for. Buffers are bare pointers, and sizes and strides are `i64` counts
    of elements. `--dtensor-convert-program` turns each op into loads from the
    frame and calls into the runtime.

    On a GPU, everything runs on the compute stream unless it is inside a
    `program.on_collective_stream`.
  }];
  let dependentDialects = ["::mlir::LLVM::LLVMDialect"];
}

def Program_Pointer
    : Type<CPred<"$_self == ::mlir::LLVM::LLVMPointerType::get($_self.getContext())">,
           "pointer", "::mlir::Type">,
      BuildableType<"::mlir::LLVM::LLVMPointerType::get($_builder.getContext())">;

def Program_Count : ConfinedAttr<I64Attr, [IntNonNegative, IntMaxValue<16777216>]>;

class Program_OneOf<string first, string second> : StringBasedAttr<
    CPred<"::llvm::isa<::mlir::StringAttr>($_self) && ::llvm::is_contained<::llvm::StringRef>({\"" #
          first # "\", \"" # second # "\"}, ::llvm::cast<::mlir::StringAttr>($_self).getValue())">,
    "`" # first # "` or `" # second # "`">;

class Program_Op<string mnemonic, list<Trait> traits = []>
    : Op<Program_Dialect, mnemonic, traits>;

//===----------------------------------------------------------------------===//
// What the caller provides
//===----------------------------------------------------------------------===//

// An op whose result is printed with the op's name.
class Program_ValueOp<string mnemonic, Type type, list<Trait> traits = [Pure]>
    : Program_Op<mnemonic, traits # [
        DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmResultNames"]>]> {
  let results = (outs type:$result);
  let assemblyFormat = "attr-dict";
  let extraClassDefinition = [{
    void $cppClass::getAsmResultNames(::mlir::OpAsmSetValueNameFn setName) {
      setName(getResult(), getOperation()->getName().stripDialect());
    }
  }];
}

def Program_BufferOp : Program_ValueOp<"buffer", Program_Pointer,
                                       [MemoryEffects<[MemRead]>]> {
  let summary = "The address of an argument or a result";
  let description = [{
    The arguments are numbered first, and then the results. The op reads memory,
    since the caller may provide a result only when a stage begins.
  }];
  let arguments = (ins Program_Count:$position);
  let assemblyFormat = "$position attr-dict";
}

def Program_SizeOp : Program_ValueOp<"size", I64> {
  let summary = "The value of a symbolic size";
  let arguments = (ins Program_Count:$position, I64Attr:$typical);
  let assemblyFormat = "$position `typically` $typical attr-dict";
}

def Program_CoordinateOp : Program_ValueOp<"coordinate", I64> {
  let summary = "This rank's position along the mesh axis with this index";
  let arguments = (ins Program_Count:$axis);
  let assemblyFormat = "$axis attr-dict";
}

def Program_WorkspaceOp : Program_ValueOp<"workspace", Program_Pointer> {
  let summary = "The memory that holds the planned buffers";
}

def Program_RegionOp : Program_ValueOp<"region", Program_Pointer> {
  let summary = "Planned buffers that lie apart from the workspace";
  let description = [{
    The position is an index into the manifest's `regions`. A region is either
    released when a stage begins, or registered with NCCL.
  }];
  let arguments = (ins Program_Count:$position);
  let assemblyFormat = "$position attr-dict";
}

def Program_ConstantsOp : Program_ValueOp<"constants", Program_Pointer> {
  let summary = "The bytes of `@dtensor_constants`, on the device that runs";
}

def Program_ScratchOp : Program_ValueOp<"scratch", Program_Pointer> {
  let summary = "GPU memory that kernels may use between two library calls";
}

def Program_ArrivalsOp : Program_ValueOp<"arrivals", Program_Pointer, []> {
  let summary = "Counters with which a kernel's blocks learn which of them is the last";
  let description = [{
    There are 8192 of 32 bits. They are zero once a kernel has waited for its
    inputs, and it must leave them so. The op must come before that launch.
  }];
}

def Program_PeersOp : Program_ValueOp<"peers", Program_Pointer> {
  let summary = "The peer memory of the group along the mesh axes with these indices";
  let description = [{
    It is a `DTensorPeers` on the device, or null if the group must use NCCL.
  }];
  let arguments = (ins DenseI64ArrayAttr:$axes);
  let assemblyFormat = "$axes attr-dict";
}

def Program_FirstSiteOp : Program_ValueOp<"first_site", I64> {
  let summary = "What kernels add to a collective's index to say that they wait for it";
}

def Program_FailedSiteOp : Program_ValueOp<"failed_site", Program_Pointer> {
  let summary = "Where code on the CPU stores the site of a failed check";
}

def Program_FailedCheckOp : Program_ValueOp<"failed_check", Program_Pointer> {
  let summary = "Where a GPU kernel stores the site of a failed check";
}

def Program_SiteOp : Program_ValueOp<"site", I64, []> {
  let summary = "The number under which the runtime knows a check";
  let description = [{
    If the check fails, the error has this op's message and location. Each op
    gets a new number, so two with equal messages are not merged.
  }];
  let arguments = (ins StrAttr:$message);
  let results = (outs Res<I64, "", [MemAlloc]>:$result);
  let assemblyFormat = "$message attr-dict";
}

def Program_ViewOp : Program_ValueOp<"view", AnyMemRef,
                                     [Pure, AttrSizedOperandSegments]> {
  let summary = "Makes a memref for an op that outlining keeps";
  let description = [{
    Collectives, attention, grouped matmuls and fallbacks take their buffers
    from this op.

    ```mlir
    %x = program.view %buffer sizes [%n, 8] strides [8, 1] : memref<?x8xf32>
    ```
  }];
  let arguments = (ins Program_Pointer:$pointer,
                       Variadic<I64>:$sizes, DenseI64ArrayAttr:$static_sizes,
                       Variadic<I64>:$strides, DenseI64ArrayAttr:$static_strides);
  let assemblyFormat = [{
    $pointer `sizes` custom<DynamicIndexList>($sizes, $static_sizes)
    `strides` custom<DynamicIndexList>($strides, $static_strides)
    attr-dict `:` type($result)
  }];
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Calls
//===----------------------------------------------------------------------===//

def Program_MatmulOp : Program_Op<"matmul", [AttrSizedOperandSegments]> {
  let summary = "A batch of matmuls, as one call to a library";
  let description = [{
    `c = activation(a b + bias)`, where `accumulate` also adds the old `c`. The
    sizes are the batch, m, n and k. Each matrix has its strides for the batch,
    the rows and the columns. Only a GPU takes a bias or an activation.

    ```mlir
    program.matmul sizes [1, 16, 48, 32] a %x [0, 32, 1] b %w [0, 1, 32]
        c %y [0, 48, 1] bias %bias activation "gelu" : bf16 -> f32
    ```
  }];
  let arguments = (ins
      Variadic<I64>:$sizes, DenseI64ArrayAttr:$static_sizes,
      Program_Pointer:$a, Variadic<I64>:$a_strides, DenseI64ArrayAttr:$static_a_strides,
      Program_Pointer:$b, Variadic<I64>:$b_strides, DenseI64ArrayAttr:$static_b_strides,
      Program_Pointer:$c, Variadic<I64>:$c_strides, DenseI64ArrayAttr:$static_c_strides,
      UnitAttr:$accumulate, Optional<Program_Pointer>:$bias,
      OptionalAttr<Program_OneOf<"relu", "gelu">>:$activation,
      TypeAttrOf<AnyTypeOf<[F16, BF16, F32, F64]>>:$input_type,
      TypeAttrOf<AnyTypeOf<[F16, BF16, F32, F64]>>:$result_type);
  let assemblyFormat = [{
    `sizes` custom<DynamicIndexList>($sizes, $static_sizes)
    `a` $a custom<DynamicIndexList>($a_strides, $static_a_strides)
    `b` $b custom<DynamicIndexList>($b_strides, $static_b_strides)
    `c` $c custom<DynamicIndexList>($c_strides, $static_c_strides)
    (`accumulate` $accumulate^)? (`bias` $bias^)? (`activation` $activation^)?
    attr-dict `:` $input_type `->` $result_type
  }];
  let hasVerifier = 1;
}

def Program_MatmulGroupOp : Program_Op<"matmul_group", [SingleBlock,
    NoTerminator, NoRegionArguments]> {
  let summary = "Independent matmuls, as one call to a library";
  let description = [{
    The body holds only `program.matmul` ops. None of them may write memory that
    another reads or writes.
  }];
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "attr-dict-with-keyword $region";
  let hasRegionVerifier = 1;
}

def Program_RadixSortOp : Program_Op<"radix_sort"> {
  let summary = "Sorts the unsigned integers at the start of the scratch memory";
  let description = [{
    The sort is stable, and compares only the bits from `first_bit` up to
    `end_bit`. The result directly follows the input.
  }];
  let arguments = (ins I64:$count, I64:$word_bytes, I64:$first_bit, I64:$end_bit);
  let assemblyFormat = [{
    $count `of` $word_bytes `bits` $first_bit `to` $end_bit attr-dict
  }];
}

def Program_ParallelCallOp : Program_Op<"parallel_call", [
    DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "Splits the iterations of a CPU kernel among threads";
  let description = [{
    Each thread calls the kernel with the begin and the end of its part of the
    iterations, followed by `args`. `work` estimates how many elements the whole
    call reads and writes, which decides how many threads it gets.

    ```mlir
    program.parallel_call @kernel_0(%x, %y) iterations %rows work %w : !llvm.ptr, !llvm.ptr
    ```
  }];
  let arguments = (ins FlatSymbolRefAttr:$kernel,
                       Variadic<AnyTypeOf<[I1, I8, I16, I32, I64, F32, F64,
                                           Program_Pointer]>>:$args,
                       I64:$iterations, I64:$work);
  let assemblyFormat = [{
    $kernel `(` $args `)` `iterations` $iterations `work` $work attr-dict
    (`:` type($args)^)?
  }];
}

def Program_BeginStageOp : Program_Op<"begin_stage"> {
  let summary = "Lets the caller free saved values and provide more results";
  let arguments = (ins Program_Count:$stage);
  let assemblyFormat = "$stage attr-dict";
}

//===----------------------------------------------------------------------===//
// Streams
//===----------------------------------------------------------------------===//

class Program_EventOp<string mnemonic> : Program_Op<mnemonic> {
  let arguments = (ins Program_Count:$event,
                       Program_OneOf<"compute", "collective">:$stream);
  let assemblyFormat = "$event `on` $stream attr-dict";
}

def Program_RecordEventOp : Program_EventOp<"record_event"> {
  let summary = "Marks the work that a stream has been given so far";
}

def Program_WaitEventOp : Program_EventOp<"wait_event"> {
  let summary = "Makes a stream wait for the latest record of an event";
}

def Program_OnCollectiveStreamOp : Program_Op<"on_collective_stream", [
    SingleBlock, NoTerminator, NoRegionArguments]> {
  let summary = "Runs collectives on their own stream";
  let description = [{
    With `grouped`, the collectives in the body form one NCCL group.

    ```mlir
    program.record_event 0 on "compute"
    program.wait_event 0 on "collective"
    program.on_collective_stream {
      %f = collective.all_reduce <sum> %x into %y over ["tp"] : memref<8xf32> -> memref<8xf32>
    }
    program.record_event 0 on "collective"
    ```
  }];
  let arguments = (ins UnitAttr:$grouped);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "(`grouped` $grouped^)? attr-dict-with-keyword $region";
}

//===----------------------------------------------------------------------===//
// Descriptions
//===----------------------------------------------------------------------===//

def Program_ManifestOp : Program_Op<"manifest", [HasParent<"::mlir::ModuleOp">]> {
  let summary = "The entries of the manifest that the planned function decides";
  let description = [{
    These are the target, the mesh, the sizes, the arguments and the results.
    Converting the program adds its imports, kernels, events and sites, and
    writes the whole as JSON. A unit attribute stands for JSON's null.
  }];
  let arguments = (ins DictionaryAttr:$entries);
  let assemblyFormat = "$entries attr-dict-with-keyword";
}

def Program_LaunchInfoOp : Program_Op<"launch_info"> {
  let summary = "Describes a launch for `--dtensor-list-launches`";
  let description = [{
    It has one count for each key, and does nothing when the program runs.

    ```mlir
    program.launch_info "kernel" "exp_f32_0" of f32 if %true ["Bytes", "Flops"] (%bytes, %flops)
    ```
  }];
  let arguments = (ins StrAttr:$kind, StrAttr:$launch_name,
                       OptionalAttr<TypeAttr>:$element, I1:$condition,
                       StrArrayAttr:$keys, Variadic<I64>:$counts);
  let assemblyFormat = [{
    $kind $launch_name (`of` $element^)? `if` $condition $keys ` ` `(` $counts `)`
    attr-dict
  }];
  let hasVerifier = 1;
}

#endif // DTENSOR_DIALECT_PROGRAM_IR_PROGRAMOPS_TD
