//===- Passes.td - From tensors to planned buffers ---------*- tablegen -*-===//

#ifndef DTENSOR_DIALECT_COMPUTE_TRANSFORMS_PASSES_TD
#define DTENSOR_DIALECT_COMPUTE_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

def ResolveSizesPass : Pass<"dtensor-resolve-sizes", "::mlir::func::FuncOp"> {
  let summary = "Computes every `dim` from the sizes and the rank's coordinates";
  let description = [{
    Afterwards no size depends on a tensor, so a query keeps nothing alive and
    memory planning can bound it. For a piece of 5 rows on 2 ranks:

    ```mlir
    %n = tensor.dim %piece, %c0 : tensor<?xf32>
    ```
    becomes
    ```mlir
    %i = collective.coordinate "tp"
    %n = ... // min(3, 5 - 3 * %i)
    ```

    A slice that drops one dimension of size 1 and may keep an earlier one becomes
    a slice and a reshape, since `--canonicalize` would confuse the two.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::collective::CollectiveDialect"];
}

def DecomposePass : Pass<"dtensor-decompose", "::mlir::func::FuncOp"> {
  let summary = "Spells all arithmetic and data movement as `linalg.generic`";
  let description = [{
    Named ops, arithmetic on tensors and splats become generics. Concatenation,
    padding and slice insertion become copies into a slice of the destination,
    which fusion then merges with their producers:

    ```mlir
    %y = tensor.insert_slice %x into %t[4] [4] [1]
    ```
    becomes
    ```mlir
    %slice = tensor.extract_slice %t[4] [4] [1]
    %copy = linalg.generic ins(%x) outs(%slice)
    %y = tensor.insert_slice %copy into %t[4] [4] [1]
    ```

    Each op gets its own copy of an empty or constant init, and reductions of
    `i16`, which NCCL lacks, are widened.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::bufferization::BufferizationDialect",
                           "::mlir::collective::CollectiveDialect",
                           "::mlir::linalg::LinalgDialect",
                           "::mlir::tensor::TensorDialect"];
}

def RecognizeMasksPass
    : Pass<"dtensor-recognize-masks", "::mlir::func::FuncOp"> {
  let summary = "Turns attention's masks into causality, windows and lengths";
  let description = [{
    The pass follows a mask back to the comparisons of positions that it is made
    of. Those that `compute.attention` can state become its options, and the
    others a smaller mask.

    ```mlir
    %mask = linalg.generic ins(%padding) // key <= query + %past && %padding[key]
    %y, %lse = compute.attention scale 0.25 ins(%q, %k, %v, %mask)
    ```
    becomes
    ```mlir
    %y, %lse = compute.attention causal offset scale 0.25 ins(%q, %k, %v, %padding, %past)
    ```

    It runs before `--dtensor-propagate`, so that the old mask is neither built
    nor saved for a backward.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::linalg::LinalgDialect",
                           "::mlir::tensor::TensorDialect"];
}

def NarrowResultsPass : Pass<"dtensor-narrow-results", "::mlir::func::FuncOp"> {
  let summary = "Lets attention and grouped matmuls round their own results";
  let description = [{
    An `f32` result that is only rounded to the operands' type gets that type,
    which saves a buffer and a kernel.

    ```mlir
    %wide = compute.grouped_matmul ins(%x, %w, %bounds) -> tensor<9x8xf32>
    %y = linalg.generic ins(%wide) { arith.truncf } -> tensor<9x8xbf16>
    ```
    becomes
    ```mlir
    %y = compute.grouped_matmul ins(%x, %w, %bounds) -> tensor<9x8xbf16>
    ```
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::tensor::TensorDialect"];
}

def DecomposeAttentionPass
    : Pass<"dtensor-decompose-attention", "::mlir::func::FuncOp"> {
  let summary = "Spells attention and its backward as products and a softmax";
  let description = [{
    The program then needs no attention kernel, at the price of storing all the
    scores. Before `--dtensor-propagate`, this makes dropout the same on any mesh.

    ```mlir
    %y, %lse = compute.attention scale 0.25 ins(%q, %k, %v)
    ```
    becomes
    ```mlir
    %scores = linalg.generic ins(%q, %k) { arith.mulf, arith.addf }
    %weights = ... // exp(0.25 * %scores - %lse)
    %y = linalg.generic ins(%weights, %v) { arith.mulf, arith.addf }
    ```
  }];
  let options = [Option<"onlyF64", "only-f64", "bool", "false",
                        "Leave the types that a GPU's fused kernels take">,
                 Option<"onlyDropout", "only-dropout", "bool", "false",
                        "Leave attention that has no dropout">];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::linalg::LinalgDialect",
                           "::mlir::math::MathDialect",
                           "::mlir::tensor::TensorDialect"];
}

def FoldTransposesPass
    : Pass<"dtensor-fold-transposes", "::mlir::func::FuncOp"> {
  let summary = "Gives attention and grouped products strides, not copies";
  let description = [{
    A transpose of an operand, or one that is a result's only user, becomes part
    of the op's `storage_maps`. Keys and values whose heads were repeated for an
    attention are shared instead.

    ```mlir
    %t = linalg.generic ins(%w : tensor<3x8x4xf32>) // a transpose
    %y = compute.grouped_matmul ins(%x, %t, %bounds)
    ```
    becomes
    ```mlir
    %y = compute.grouped_matmul
        {storage_maps = [..., affine_map<(d0, d1, d2) -> (d0, d2, d1)>, ...]}
        ins(%x, %w, %bounds)
    ```
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::tensor::TensorDialect"];
}

def FusePass : Pass<"dtensor-fuse", "::mlir::func::FuncOp"> {
  let summary = "Merges elementwise generics into their consumers";
  let description = [{
    ```mlir
    %e = linalg.generic ins(%x) { math.exp }
    %s = linalg.generic ins(%e) outs(%zero) { arith.addf }
    ```
    becomes
    ```mlir
    %s = linalg.generic ins(%x) outs(%zero) { math.exp, arith.addf }
    ```

    No arithmetic is done twice. A transpose, broadcast or fill goes into the
    maps of all its consumers, and only those go into a matrix product. Any other
    producer goes into its only consumer, unless that broadcasts it, or into a
    reduction that is its first consumer, which then also stores its value.
    One that only widens, or selects among broadcast values, goes into each
    consumer. Matrix products that are only summed accumulate into one tensor.
  }];
}

def PrepareUpdatesPass
    : Pass<"dtensor-prepare-updates", "::mlir::func::FuncOp"> {
  let summary = "Lets updates bufferize in place, and in linear time";
  let description = [{
    An argument that the program writes is copied once, up front. A slice that is
    updated goes back into its tensor with no copy, and is read from there.

    One-Shot Bufferize takes at least cubic time in the updates of one tensor,
    such as a cache that all layers write. So after every few updates the buffer
    is handed over to a new tensor, which costs nothing at run time:

    ```mlir
    %eighth = tensor.insert_slice %row into %seventh[7, 0] [1, 8] [1, 1]
    %buffer = bufferization.to_buffer %eighth
    %cache = bufferization.to_tensor %buffer restrict writable
    ```

    Nothing may fold before `--dtensor-bufferize`.
  }];
  let options = [Option<"maxUpdates", "max-updates", "unsigned", "8",
                        "The updates after which a buffer is handed over">];
  let dependentDialects = ["::mlir::bufferization::BufferizationDialect",
                           "::mlir::memref::MemRefDialect"];
}

def BufferizePass : Pass<"dtensor-bufferize", "::mlir::ModuleOp"> {
  let summary = "Turns tensors into buffers";
  let description = [{
    This is One-Shot Bufferize under the rules of a compiled program. Arguments
    are only read, each result is a dense allocation of its own, and collectives
    and fallbacks get dense buffers.

    ```mlir
    %f = collective.all_reduce <sum> %x over ["tp"] : tensor<8xf32> -> tensor<8xf32>
    %y = collective.wait %f : tensor<8xf32>
    ```
    becomes
    ```mlir
    %y = memref.alloc() : memref<8xf32>
    %f = collective.all_reduce <sum> %x into %y over ["tp"] : memref<8xf32> -> memref<8xf32>
    collective.wait %f keeping(%x, %y : memref<8xf32>, memref<8xf32>) : memref<8xf32>
    ```
  }];
  let dependentDialects = ["::mlir::affine::AffineDialect",
                           "::mlir::arith::ArithDialect",
                           "::mlir::bufferization::BufferizationDialect",
                           "::mlir::collective::CollectiveDialect",
                           "::mlir::linalg::LinalgDialect",
                           "::mlir::memref::MemRefDialect"];
}

def AliasResultsPass : Pass<"dtensor-alias-results", "::mlir::func::FuncOp"> {
  let summary = "Marks the results that may share the argument that they write";
  let description = [{
    A result with `dtensor.writes` gets `compute.in_place` if the program is
    also right when its caller passes one buffer for both. That holds if the old
    value is last read before the new one is first written, or by the same op
    and element by element. If that op is a copy it is marked too, and is
    skipped when the buffers are one, so an update touches only what it changes:

    ```mlir
    %new = memref.alloc() : memref<64x8xf32>
    linalg.generic ins(%cache) outs(%new) attrs = {compute.in_place} // a copy
    compute.scatter dim 0 ins(%indices, %row) outs(%new)
    ```

    A result with `dtensor.extends` is marked if its first rows are a copy of
    that argument and are not written again. That copy is skipped likewise.

    No op may be moved or merged afterwards.
  }];
}

def ReleaseSavedPass : Pass<"dtensor-release-saved", "::mlir::func::FuncOp"> {
  let summary = "Hands a backward's saved values back after their last use";
  let description = [{
    Gradients can then take the memory of the activations that have been
    consumed. A release only matters to the next allocation of a result, so
    releases are gathered there, and each such run begins a stage of the program.

    ```mlir
    linalg.generic ins(%saved, %dy) outs(%dw1)
    memref.dealloc %saved : memref<8x4xf32>
    %dw0 = memref.alloc() : memref<4x4xf32>
    ```
  }];
  let options = [
    Option<"maxStages", "max-stages", "unsigned", "0",
           "The most stages, spread evenly; 0 for no limit">
  ];
  let dependentDialects = ["::mlir::memref::MemRefDialect"];
}

def PlanMemoryPass : Pass<"dtensor-plan-memory", "::mlir::func::FuncOp"> {
  let summary = "Places all temporary buffers in one workspace";
  let description = [{
    Buffers that are never live together share bytes. One whose size differs
    between ranks gets room for the largest. With symbolic sizes, a prologue
    computes the offsets and the size of the workspace.

    ```mlir
    %a = memref.alloc() : memref<64xf32>
    %b = memref.alloc() : memref<64xf32>
    ```
    becomes
    ```mlir
    %workspace = memref.alloc() : memref<512xi8>
    %a = memref.view %workspace[%c0][] : memref<512xi8> to memref<64xf32>
    %b = memref.view %workspace[%c256][] : memref<512xi8> to memref<64xf32>
    ```

    The allocations that remain, the workspace and the results, stand for memory
    that the program's caller provides.
  }];
  let options = [
    Option<"isForGpu", "gpu", "bool", "false",
           "Grow buffers in steps of 64 KiB, so that offsets seldom change and "
           "runs of nearby sizes can be replayed">
  ];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::memref::MemRefDialect"];
}

#endif // DTENSOR_DIALECT_COMPUTE_TRANSFORMS_PASSES_TD
