//===- Passes.td - From tensors to planned buffers ---------*- tablegen -*-===//

#ifndef DTENSOR_DIALECT_COMPUTE_TRANSFORMS_PASSES_TD
#define DTENSOR_DIALECT_COMPUTE_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

def ResolveSizesPass : Pass<"dtensor-resolve-sizes", "::mlir::func::FuncOp"> {
  let summary =
      "Computes every `dim` from the symbolic sizes and the rank's coordinates";
  let description = [{
    Afterwards no size depends on a tensor. So a size keeps no tensor alive, and
    memory planning can bound it.

    A slice that drops a dimension of size 1, and keeps an earlier one that may
    also have size 1, becomes a slice and a reshape. `--canonicalize` would
    confuse the two dimensions.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::collective::CollectiveDialect"];
}

def DecomposePass : Pass<"dtensor-decompose", "::mlir::func::FuncOp"> {
  let summary = "Rewrites all arithmetic and data movement as `linalg.generic`";
  let description = [{
    Named ops, arithmetic on tensors and splats become generics. Concatenation,
    padding and slice insertion become copies into a slice of the destination,
    which fusion then merges with their producers.

    Each op gets its own copy of an empty or constant init. Collective
    reductions of `i16`, which NCCL lacks, are widened to `i32`.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::bufferization::BufferizationDialect",
                           "::mlir::collective::CollectiveDialect",
                           "::mlir::linalg::LinalgDialect",
                           "::mlir::tensor::TensorDialect"];
}

def RecognizeMasksPass
    : Pass<"dtensor-recognize-masks", "::mlir::func::FuncOp"> {
  let summary = "Replaces attention's masks by causality, windows and lengths";
  let description = [{
    The pass follows a mask back to the comparisons of positions that it is made
    of. Those that `compute.attention` can express become its options, and the
    others become a smaller mask.

    It runs before `--dtensor-propagate`, so that the original mask is neither
    built nor saved for a backward.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::linalg::LinalgDialect",
                           "::mlir::tensor::TensorDialect"];
}

def SimplifyIndexingPass
    : Pass<"dtensor-simplify-indexing", "::mlir::func::FuncOp"> {
  let summary = "Uses what is known about the indices of a sort or a top-k";
  let description = [{
    The indices `p` of a sort are a permutation, and so is their inverse `q`.

    | Before | After |
    | --- | --- |
    | A scatter of rows to `p` | A gather from `q` |
    | A scatter that adds rows at `p / k` | The sum of `k` rows, gathered from `q` |
    | A sort of `p`, or a scatter of positions to `p` | `q`, which is computed once |
    | Any other scatter to a top-k's indices | A `unique` scatter |
    | A bounds check that such indices always pass | Nothing |

    The pass runs on the joint graph, since a backward by itself would not know
    where its saved indices came from.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::linalg::LinalgDialect",
                           "::mlir::tensor::TensorDialect"];
}

def SortByCountingPass
    : Pass<"dtensor-sort-by-counting", "::mlir::func::FuncOp"> {
  let summary = "Sorts integers with a small known range by counting them";
  let description = [{
    This applies to a vector of a top-k's indices, such as the experts that
    tokens have chosen. An element's place is the number of elements that come
    before it, which generics can count in parallel. The places are the inverse
    of the sort's indices, so they also replace the scatter that inverts those.

    A count that does not depend on the order, such as a histogram, reads the
    unsorted vector, and so need not wait for the sort. The running sum of a
    histogram of up to 1024 keys, such as the offsets of the experts' rows,
    becomes a count of the keys up to each bin, which needs no scan.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::linalg::LinalgDialect",
                           "::mlir::tensor::TensorDialect"];
}

def FuseGathersPass : Pass<"dtensor-fuse-gathers", "::mlir::func::FuncOp"> {
  let summary = "Computes gathered elements where they are read";
  let description = [{
    If only one gather reads an elementwise generic's result, and it reads no
    more elements than there are, it computes each of them itself.

    A sum of a few gathered rows is unrolled. It is then elementwise, so it can
    be fused into the op that uses it.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::tensor::TensorDialect"];
}

def ShrinkScattersPass
    : Pass<"dtensor-shrink-scatters", "::mlir::func::FuncOp"> {
  let summary = "Makes the indices and the result of a scatter smaller";
  let description = [{
    Indices that are the same for many rows, as in an embedding's gradient, are
    computed once and broadcast.

    If a scatter adds to zeros, and only a slice of static size is used, it
    computes only that slice. So a rank makes only its shard of that gradient.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::linalg::LinalgDialect",
                           "::mlir::tensor::TensorDialect"];
}

def NarrowResultsPass : Pass<"dtensor-narrow-results", "::mlir::func::FuncOp"> {
  let summary = "Lets library calls and scatters round their own results";
  let description = [{
    If an `f32` result is only rounded to the operands' type, the op produces
    that type directly. This saves a buffer and a kernel. The same holds for a
    scatter that adds to zeros, or to a tensor of the rounded type.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::tensor::TensorDialect"];
}

def DecomposeAttentionPass
    : Pass<"dtensor-decompose-attention", "::mlir::func::FuncOp"> {
  let summary = "Rewrites attention and its backward as matmuls and a softmax";
  let description = [{
    The program then needs no attention kernel, but stores all the scores. Run
    before `--dtensor-propagate`, this makes dropout the same on any mesh.
  }];
  let options = [Option<"onlyF64", "only-f64", "bool", "false",
                        "Decompose only f64, which cuDNN cannot take">,
                 Option<"onlyDropout", "only-dropout", "bool", "false",
                        "Decompose only attention that has dropout">];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::linalg::LinalgDialect",
                           "::mlir::math::MathDialect",
                           "::mlir::tensor::TensorDialect"];
}

def LowerConvolutionsPass
    : Pass<"dtensor-lower-convolutions", "::mlir::func::FuncOp"> {
  let summary = "Rewrites convolutions as matmuls, or prepares them for cuDNN";
  let description = [{
    A convolution becomes a matmul over a copy of the image's windows (im2col).

    With `cudnn`, it stays, and its operands are transposed to have their channels
    last, as tensor cores need. Those transposes are generics, so they fuse with
    their neighbours, and cancel between two convolutions. It still becomes a
    matmul if it is in `f64`, if a sum of `bf16` or `f16` is needed unrounded, or if
    its windows are patches that do not overlap.
  }];
  let options = [Option<"cudnn", "cudnn", "bool", "false",
                        "Keep the convolutions that suit cuDNN">];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::linalg::LinalgDialect",
                           "::mlir::tensor::TensorDialect"];
}

def FoldTransposesPass
    : Pass<"dtensor-fold-transposes", "::mlir::func::FuncOp"> {
  let summary = "Folds transposes into attention and grouped matmuls";
  let description = [{
    A transpose of an operand, or one that is a result's only user, becomes part
    of the op's `storage_maps`, so that the library gets strides instead of a
    copy. If the heads of the keys and values were repeated for an attention op,
    it reads the original heads instead.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::tensor::TensorDialect"];
}

def FusePass : Pass<"dtensor-fuse", "::mlir::func::FuncOp"> {
  let summary = "Fuses elementwise generics into their consumers";
  let description = [{
    Fusion repeats no costly arithmetic:

    - A transpose, broadcast or fill is folded into the indexing maps of all its
      consumers. Nothing else is fused into a matmul.
    - Any other producer is fused into its only consumer, unless that broadcasts
      it and it is more than one fast op.
    - A cheap producer with several consumers is computed again in each, if that
      moves fewer bytes than storing it. Otherwise `--dtensor-form-dispatches`
      may put it in one consumer's kernel, which stores it for the others.
    - Matmuls whose results are only added accumulate into one tensor. On a GPU,
      that holds for results that are rounded to bf16 or f16 too.
    - A producer that reads more than it writes is not fused into a consumer
      beyond the start of a `dtensor.recomputation`.
  }];
  let options = [Option<"isForGpu", "gpu", "bool", "false", "Fuse for a GPU">];
}

def PrepareUpdatesPass
    : Pass<"dtensor-prepare-updates", "::mlir::func::FuncOp"> {
  let summary = "Lets updates bufferize in place, and in linear time";
  let description = [{
    An argument that the program writes is copied once, at the start. An updated
    slice goes back into its tensor with no copy, and later reads take it from
    there.

    One-Shot Bufferize takes at least cubic time in the number of updates of one
    tensor, such as a cache that all layers write. So after every `max-updates`
    updates, a `to_buffer` and a `to_tensor` hand the buffer over to a new
    tensor. That costs nothing at run time.

    No pass that folds may run between this one and `--dtensor-bufferize`.
  }];
  let options = [Option<"maxUpdates", "max-updates", "unsigned", "8",
                        "The most updates in one chain of tensors">];
  let dependentDialects = ["::mlir::bufferization::BufferizationDialect",
                           "::mlir::memref::MemRefDialect"];
}

def BufferizePass : Pass<"dtensor-bufferize", "::mlir::ModuleOp"> {
  let summary = "Converts tensors to buffers";
  let description = [{
    Runs One-Shot Bufferize under the rules of a compiled program: arguments are
    read-only, each result is a dense allocation of its own, and collectives and
    fallbacks get dense buffers.
  }];
  let dependentDialects = ["::mlir::affine::AffineDialect",
                           "::mlir::arith::ArithDialect",
                           "::mlir::bufferization::BufferizationDialect",
                           "::mlir::collective::CollectiveDialect",
                           "::mlir::linalg::LinalgDialect",
                           "::mlir::memref::MemRefDialect"];
}

def AliasResultsPass : Pass<"dtensor-alias-results", "::mlir::func::FuncOp"> {
  let summary =
      "Marks the results that may share a buffer with the argument that they update";
  let description = [{
    A result with `dtensor.writes` gets `compute.in_place` if the program is
    still correct when its caller passes one buffer for both. That holds if the
    last read of the old value precedes the first write of the new one, or if
    one op does both, element by element. If that op is a copy it is marked too,
    and is skipped when the buffers are the same. An update then touches only
    what it changes.

    A result with `dtensor.extends` is marked if its first rows are a copy of
    that argument and are not written again. That copy is skipped in the same
    way.

    No later pass may move or merge ops.
  }];
}

def ReleaseSavedPass : Pass<"dtensor-release-saved", "::mlir::func::FuncOp"> {
  let summary = "Releases a backward's saved values after their last use";
  let description = [{
    Gradients can then reuse the memory of activations that are no longer
    needed. A release helps only the next allocation of a result, so releases
    are gathered just before those. Each such run of `memref.dealloc` ops begins
    a stage of the program.
  }];
  let options = [
    Option<"maxStages", "max-stages", "unsigned", "0",
           "The maximum number of stages, spread evenly; 0 for no limit">
  ];
  let dependentDialects = ["::mlir::memref::MemRefDialect"];
}

def PlanMemoryPass : Pass<"dtensor-plan-memory", "::mlir::func::FuncOp"> {
  let summary = "Places all temporary buffers in one workspace";
  let description = [{
    Buffers that are never live at the same time share memory. A buffer whose
    size differs between ranks gets room for the largest. With symbolic sizes, a
    prologue computes the offsets and the size of the workspace.

    Some buffers go into *regions*, which lie apart from the workspace:

    - A GPU's backward may need more than the 256 MiB that are kept between
      calls. If it lowers the peak, the buffers that only its earlier stages use
      then get a region that is released when the next stage begins.
    - The buffers of large all-gathers, and of large sums of floats, get a region
      marked `compute.registered`, for NCCL's symmetric kernels. Such a
      collective works in place where that saves memory. Nothing is copied, so
      one that reads an argument or writes a result stays outside the region.

    The allocations that remain, which are the workspace, the regions and the
    results, stand for memory that the program's caller or the runtime provides.
  }];
  let options = [
    Option<"isForGpu", "gpu", "bool", "false",
           "Grow buffers in steps of 64 KiB, so that offsets seldom change and "
           "runs of nearby sizes can be replayed">,
    Option<"minRegisteredBytes", "min-registered-bytes", "int64_t", "0",
           "The smallest collective that gets registered buffers; 0 for none">
  ];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::memref::MemRefDialect"];
}

#endif // DTENSOR_DIALECT_COMPUTE_TRANSFORMS_PASSES_TD
