//===- Passes.td - Shaping a program into kernels ----------*- tablegen -*-===//

#ifndef DTENSOR_DIALECT_KERNEL_TRANSFORMS_PASSES_TD
#define DTENSOR_DIALECT_KERNEL_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

class KernelPass<string name> : Pass<name, "::mlir::func::FuncOp"> {
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::compute::ComputeDialect",
                           "::mlir::kernel::KernelDialect",
                           "::mlir::linalg::LinalgDialect",
                           "::mlir::memref::MemRefDialect",
                           "::mlir::tensor::TensorDialect"];
}

def OrderFloatsPass : KernelPass<"dtensor-order-floats"> {
  let summary =
      "Reduces the maximum or minimum of floats across ranks as integers";
  let description = [{
    NCCL does not promise to propagate NaN. So the floats are mapped to integers
    that have the same order, with NaN as the one that wins the reduction, and
    are mapped back afterwards.
  }];
}

def SinkScalarsPass : KernelPass<"dtensor-sink-scalars"> {
  let summary = "Moves every read of a tensor's element into a generic";
  let description = [{
    The host of a GPU program cannot read a tensor. So each generic that uses a
    scalar derived from one computes that scalar in its own body. An assertion
    on such a scalar, or a slice at such an offset, becomes a generic too.
  }];
}

def FoldReshapesPass : KernelPass<"dtensor-fold-reshapes"> {
  let summary = "Splits loops, so that no reshape is left between two generics";
  let description = [{
    If a reshape splits or merges dimensions, the generics on both sides get a
    loop for each part, and so do their neighbours in turn. Fusion then sees
    through `view` and `flatten`. Code generation merges the loops again wherever
    the strides allow.

    A reshape stays if its two shapes have no common refinement, as 2x3 and 3x2,
    or if a size differs between ranks.
  }];
}

def SinkConcatsPass : KernelPass<"dtensor-sink-concats"> {
  let summary =
      "Moves concatenations after elementwise ops, and slices before them";
  let description = [{
    Fusion cannot see through a concatenation or a slice. After this pass each
    slice is computed on its own, and goes straight from the inputs to its place
    in the result. RoPE is the main case.

    A slice that is inserted into a constant, as a slice's gradient is, counts
    as a concatenation with constants. No costly arithmetic is repeated, and
    slices too short to fill a vector are left alone.
  }];
  let options = [
    Option<"keepsEpilogues", "keep-epilogues", "bool", "false",
           "Do not slice the rounding of a matmul, which a library call can do">
  ];
}

def FormDispatchesPass : KernelPass<"dtensor-form-dispatches"> {
  let summary = "Puts each generic into a dispatch, with those that share its launch";
  let description = [{
    A dispatch grows from its first generic, each time by the nearby one that
    saves the most bytes: a user, a producer, a sibling that reads the same
    tensor, or the next slice of a concatenation.

    - Generics with the same loops become one, with several results.
    - Generics with the same rows become the sweeps of a dispatch with a `rank`,
      as for a residual and its norm, or a softmax. A few very long rows are left
      alone, so that the target can split each among more threads.
    - On a GPU, such a dispatch also takes sums over all its rows, as a norm's
      backward needs. It leaves one for each tile of rows, and a small dispatch
      adds those up.
    - On a GPU, a matmul takes what a library can apply to its result: a bias or
      an earlier result to add to, ReLU or GELU, and rounding.

    No collective moves, and no other launch moves across one. A missed remark in
    the category `dtensor-fusion` says why two ops are not fused.
  }];
  let options = [
    Option<"isForGpu", "gpu", "bool", "false", "Form them for a GPU">,
    Option<"joinsGenerics", "join", "bool", "true",
           "Let generics other than matmuls share a dispatch">,
    Option<"joinsRows", "rows", "bool", "true", "Join generics by their rows">,
    Option<"joinsPieces", "pieces", "bool", "true",
           "Join generics that write slices of one tensor">,
    Option<"joinsEpilogues", "epilogues", "bool", "true",
           "Join matmuls and their epilogues">
  ];
}

def ChooseStrategiesPass : KernelPass<"dtensor-choose-strategies"> {
  let summary = "Says how each dispatch runs";
  let description = [{
    Each dispatch gets the kind of kernel that its body needs, and on a GPU a
    block size and a vector width. One that has a strategy keeps it.
  }];
  let options = [
    Option<"isForGpu", "gpu", "bool", "false", "Choose for a GPU">
  ];
}

def GroupDispatchesPass : KernelPass<"dtensor-group-dispatches"> {
  let summary = "Lets independent dispatches share a launch";
  let description = [{
    Matmuls that share an input become one `side_by_side` dispatch. Examples are
    the projections to queries, keys and values, and in a backward the gradients
    of their weights. None moves across a collective, or in a way that keeps much
    more memory alive.

    With `kernels`, so do adjacent generated kernels, such as RoPE on queries and
    on keys. A small kernel also waits for a later one, if no launch before that
    needs its result. A kernel joins an earlier one if that takes little memory.
  }];
  let options = [
    Option<"groupsMatmuls", "matmuls", "bool", "true", "Group library calls">,
    Option<"groupsKernels", "kernels", "bool", "false",
           "Group generated kernels, which only a GPU gains from">
  ];
}

def FormSkinnyMatmulsPass : KernelPass<"dtensor-form-skinny-matmuls"> {
  let summary = "Makes one GPU kernel of matmuls of a few tokens and the ops around them";
  let description = [{
    A matmul in bf16 or f16 is *skinny* if it has no batch and at most 16
    tokens, on every rank and for every value of the symbolic sizes. Its time is
    that of reading its weights. It becomes a `skinny_matmul` dispatch, with:

    - the other matmuls of the same activations;
    - a prologue, which every block repeats: cheap elementwise ops, and
      reductions of each token's row, as in a norm;
    - an epilogue: elementwise ops, reshapes, slices, concatenations and
      scatters. Each element may need two rows of weights, as in RoPE or SwiGLU.
      It may also reduce *heads* of adjacent columns, whose width is a multiple
      of 16 up to 256, or short rows that no matmul reads. The matmul's sums are
      then a result of the dispatch too, since blocks pass them to each other in
      memory.

    A grouped matmul that always has only a few rows becomes such a dispatch too.
    Its prologue may gather its rows, and compute its bounds. Its epilogue has no
    heads, but may gather rows of what it has stored, as the weighted sum of a
    token's experts does.

    One that has a few rows only for some sizes gets `kernel.skinny_rows`. Up to
    so many, it runs as a generated kernel instead of calling the library.

    Nothing moves across a collective. A missed remark in the category
    `dtensor-fusion` says why a matmul is not skinny, or why an op did not join.
  }];
}

def FormScattersPass : KernelPass<"dtensor-form-scatters"> {
  let summary = "Makes one GPU kernel of a short scatter and the ops before it";
  let description = [{
    A scatter that overwrites, and has at most 32 updates in each row, becomes a
    `scatter` dispatch. It takes the elementwise ops, views and concatenations
    that only it needs, such as RoPE on the keys that go into a cache. Unlike a
    bare scatter, the dispatch can share a launch with others.
  }];
}

def SortScattersPass : KernelPass<"dtensor-sort-scatters"> {
  let summary =
      "Sorts the indices of scatters that have many updates in each row";
  let description = [{
    With sorted indices, many threads can share a row and still apply the
    updates of each element in order. A `unique` scatter needs no sorting. One
    that rounds its sums is sorted however few updates it has.
  }];
}

#endif // DTENSOR_DIALECT_KERNEL_TRANSFORMS_PASSES_TD
