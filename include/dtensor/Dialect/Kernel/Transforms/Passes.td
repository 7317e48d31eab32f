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

def FusePiecesPass : KernelPass<"dtensor-fuse-pieces"> {
  let summary =
      "Merges adjacent generics that write equally shaped slices of one buffer";
  let description = [{
    The merged generic has all their outputs, so it takes one launch, and an
    input that they share is read from memory once.
  }];
}

def FuseEpiloguesPass : KernelPass<"dtensor-fuse-epilogues"> {
  let summary =
      "Groups each matmul with the elementwise ops that a library can apply to it";
  let description = [{
    An epilogue may add a bias, apply ReLU or the tanh approximation of GELU,
    and round to the inputs' type. The fill, the matmul and the epilogue go into
    a `kernel.rows` whose rows are the elements of the result. If the matmul's
    only user rounds and then does more than that, only the rounding is moved
    into the group.
  }];
}

def FuseRowsPass : KernelPass<"dtensor-fuse-rows"> {
  let summary = "Groups reductions along rows with the ops around them";
  let description = [{
    A norm, a softmax or its gradient becomes one `kernel.rows`. A reduction of
    a few very long rows is left alone, so that the target can split each row
    among more threads.
  }];
}

def GroupProductsPass : KernelPass<"dtensor-group-products"> {
  let summary = "Groups the matmuls that share an operand";
  let description = [{
    Examples are the projections to queries, keys and values, those of all
    experts, and in a backward the gradients of their weights. The ops between
    them that depend on a matmul move after the group.

    No matmul is moved across a collective, or in a way that keeps much more
    memory alive.
  }];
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

    Nothing moves across a collective. A missed remark in the category
    `dtensor-fusion` says why a matmul is not skinny, or why an op did not join.
  }];
}

def SortScattersPass : KernelPass<"dtensor-sort-scatters"> {
  let summary =
      "Sorts the indices of scatters that have many updates in each row";
  let description = [{
    With sorted indices, many threads can share a row and still apply the
    updates of each element in order. A `unique` scatter needs no sorting.
  }];
}

#endif // DTENSOR_DIALECT_KERNEL_TRANSFORMS_PASSES_TD
