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
  let summary = "Takes the maximum or minimum of floats across ranks on integers";
  let description = [{
    NCCL does not promise to propagate NaN. These integers have the floats' order,
    with NaN at the end that wins.

    ```mlir
    %f = collective.all_reduce <max> %x over ["tp"] : tensor<8xf32> -> tensor<8xf32>
    %y = collective.wait %f : tensor<8xf32>
    ```
    becomes
    ```mlir
    %keys = linalg.generic ins(%x) ...
    %f = collective.all_reduce <max> %keys over ["tp"] : tensor<8xi32> -> tensor<8xi32>
    %largest = collective.wait %f : tensor<8xi32>
    %y = linalg.generic ins(%largest) ...
    ```
  }];
}

def SinkScalarsPass : KernelPass<"dtensor-sink-scalars"> {
  let summary = "Moves all reading of elements into generics";
  let description = [{
    The host of a GPU program cannot read a tensor. So each generic that uses a
    scalar that comes from one computes it for itself, and a check on such a
    scalar, or a slice at such an offset, becomes a generic.

    ```mlir
    %s = tensor.extract %t[] : tensor<f32>
    %y = linalg.generic ins(%x) { arith.mulf %in, %s }
    ```
    becomes
    ```mlir
    %y = linalg.generic ins(%x) { %s = tensor.extract %t[]; arith.mulf %in, %s }
    ```
  }];
}

def SinkConcatsPass : KernelPass<"dtensor-sink-concats"> {
  let summary = "Moves concatenations after elementwise ops, and slices before them";
  let description = [{
    Fusion cannot see through either. Once each piece is computed on its own, it
    goes straight from the inputs to its place in the result, as in RoPE:

    ```mlir
    %turned = tensor.concat dim(0) %minusHigh, %low
    %y = linalg.generic ins(%turned, %sin) { arith.mulf }
    ```
    becomes
    ```mlir
    %first = linalg.generic ins(%minusHigh, %sinLow) { arith.mulf }
    %second = linalg.generic ins(%low, %sinHigh) { arith.mulf }
    %y = tensor.concat dim(0) %first, %second
    ```

    No arithmetic is done twice, and pieces too short for a vector are left alone.
  }];
}

def FusePiecesPass : KernelPass<"dtensor-fuse-pieces"> {
  let summary = "Merges neighbouring generics that fill like pieces of one buffer";
  let description = [{
    What they both read is then read once.

    ```mlir
    linalg.generic ins(%low, %high) outs(%firstHalf) { arith.subf }
    linalg.generic ins(%low, %high) outs(%secondHalf) { arith.addf }
    ```
    becomes one generic with both outputs.
  }];
}

def FuseEpiloguesPass : KernelPass<"dtensor-fuse-epilogues"> {
  let summary = "Groups each matrix product with what a library can do after it";
  let description = [{
    That is adding a bias, ReLU or GELU's tanh form, and rounding to the inputs'
    type. Where the only user does more than that after rounding, the rounding is
    taken out of it.

    ```mlir
    linalg.generic outs(%c) { 0.0 }
    linalg.generic ins(%a, %b) outs(%c) { arith.mulf, arith.addf }
    linalg.generic ins(%c, %bias) outs(%y) { arith.addf, arith.truncf }
    ```
    becomes the same three in a `kernel.rows`, whose rows are the elements of `%y`.
  }];
}

def FuseRowsPass : KernelPass<"dtensor-fuse-rows"> {
  let summary = "Groups reductions along rows with the ops around them";
  let description = [{
    A norm, a softmax or its gradient becomes one `kernel.rows`.

    ```mlir
    linalg.generic outs(%sum) { 0.0 }
    linalg.generic ins(%x) outs(%sum) { arith.addf }
    %column = memref.expand_shape %sum [[0, 1]] ...
    linalg.generic ins(%x, %column) outs(%y) { arith.divf }
    ```
    becomes
    ```mlir
    kernel.rows 1 {
      linalg.generic outs(%sum) { 0.0 }
      linalg.generic ins(%x) outs(%sum) { arith.addf }
      linalg.generic ins(%x, %sum) outs(%y) { arith.divf }
    }
    ```

    A few very long rows are left alone, since a target will want to split them.
  }];
}

def GroupProductsPass : KernelPass<"dtensor-group-products"> {
  let summary = "Groups the matrix products that share an operand";
  let description = [{
    Such are the projections to queries, keys and values, those of all experts,
    and in a backward the gradients of their weights.

    ```mlir
    linalg.generic ins(%x, %w1) outs(%gate) { arith.mulf, arith.addf }
    linalg.generic ins(%gate) outs(%active) { math.tanh }
    linalg.generic ins(%x, %w2) outs(%up) { arith.mulf, arith.addf }
    ```
    becomes
    ```mlir
    kernel.products {
      linalg.generic ins(%x, %w1) outs(%gate) { arith.mulf, arith.addf }
      linalg.generic ins(%x, %w2) outs(%up) { arith.mulf, arith.addf }
    }
    linalg.generic ins(%gate) outs(%active) { math.tanh }
    ```

    No product moves past a collective, or so that it keeps much memory alive.
  }];
}

def SortScattersPass : KernelPass<"dtensor-sort-scatters"> {
  let summary = "Sorts the indices of scatters that have many for each row";
  let description = [{
    Indices that are the same for many rows, as in an embedding's gradient, are
    computed and sorted once.

    ```mlir
    compute.scatter accumulate dim 0 ins(%indices, %updates) outs(%y)
    ```
    becomes
    ```mlir
    compute.top_k smallest dim 0 ins(%indices) outs(%targets, %order)
    kernel.sorted_scatter accumulate dim 0 %updates by %targets, %order into %y
    ```
  }];
}

#endif // DTENSOR_DIALECT_KERNEL_TRANSFORMS_PASSES_TD
