//===- Passes.td - Graphs that other tools wrote -----------*- tablegen -*-===//

#ifndef DTENSOR_DIALECT_DTENSOR_IMPORT_PASSES_TD
#define DTENSOR_DIALECT_DTENSOR_IMPORT_PASSES_TD

include "mlir/Pass/PassBase.td"

def ImportTmTensorPass : Pass<"dtensor-import-tm-tensor", "::mlir::ModuleOp"> {
  let summary = "Turns torch-mlir's sorts, scans and scatters into compute ops";
  let description = [{
    torch-mlir leaves these in its own dialect, `tm_tensor`. A sort of which only
    the start is read becomes a top-k. Any other op of that dialect, and a body
    that the compute op cannot express, is an error.

    ```mlir
    %r:2 = tm_tensor.sort dimension(1) outs(%x, %iota : ...) { ... arith.cmpf oge ... }
    %v = tensor.extract_slice %r#0[0, 0] [4, 2] [1, 1] : tensor<4x8xf32> to tensor<4x2xf32>
    // becomes
    %r:2 = compute.top_k dim 1 ins(%x : tensor<4x8xf32>) ... -> tensor<4x2xf32>, tensor<4x2xi64>
    ```
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::compute::ComputeDialect", "::mlir::linalg::LinalgDialect",
      "::mlir::tensor::TensorDialect"];
}

def ImportCallsPass : Pass<"dtensor-import-calls", "::mlir::ModuleOp"> {
  let summary = "Makes each func.call a module call that a plan can match";
  let description = [{
    The module's path is the callee's name, and its leaves are named by the
    `dtensor.name`s of the callee's arguments and results. A `dtensor.layout` on
    one of those asks for that layout in each call. A function that is called is
    no entry point, so it becomes private.

    `--dtensor-insert-boundaries` does this too.

    ```mlir
    %r:2 = func.call @gate(%x) : (!X) -> (!L, !E)
    // becomes, if there is a plan
    %r:2 = dtensor.call "gate"(%a = %x : !X) -> (!L, !E) {
      %0:2 = func.call @gate(%a) : (!X) -> (!L, !E)
      dtensor.yield %0#0, %0#1 : !L, !E
    }
    ```
  }];
  let dependentDialects = ["::mlir::dtensor::DTensorDialect",
                           "::mlir::tensor::TensorDialect"];
}

def ImportShardPass : Pass<"dtensor-import-shard", "::mlir::ModuleOp"> {
  let summary = "Turns upstream's shard annotations into layouts";
  let description = [{
    The grid becomes the mesh. An annotation of an argument or of a returned
    value becomes its `dtensor.layout`, and any other a request for a layout.

    ```mlir
    shard.grid @grid(shape = 2x2)
    %s = shard.sharding @grid split_axes = [[], [1, 0]] : !shard.sharding
    %y = shard.shard %x to %s : tensor<4x8xf32>
    // becomes
    %y = dtensor.redistribute %x : tensor<4x8xf32>
        to #dtensor.layout<<grid0 = 2, grid1 = 2>, [shard(1, order = 1), shard(1)]>
    ```

    These have no equivalent, and are errors: a second grid, a grid with a `?`,
    halos, offsets other than those of `torch.chunk`, and the ops of code that is
    partitioned already.
  }];
  let dependentDialects = ["::mlir::dtensor::DTensorDialect",
                           "::mlir::tensor::TensorDialect"];
}

def ImportGlobalsPass : Pass<"dtensor-import-globals", "::mlir::ModuleOp"> {
  let summary = "Turns ml_program globals into constants, arguments and results";
  let description = [{
    A program keeps no state. So a global that is written, such as torch-mlir's
    random seed, or that has no value becomes an argument with its name, and its
    last value becomes a result.

    ```mlir
    func.func @main() {
      %0 = ml_program.global_load @seed : !S
      ml_program.global_store @seed = %1 : !S
    // becomes
    func.func @main(%0: !S {dtensor.name = "seed"})
        -> (!S {dtensor.name = "seed", dtensor.writes = 0}) {
      return %1 : !S
    ```
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::dtensor::DTensorDialect"];
}

def ImportLinalgPass : Pass<"dtensor-import-linalg", "::mlir::func::FuncOp"> {
  let summary = "Respells what torch-mlir's linalg has no good sharding rule for";
  let description = [{
    - If the function declares no sizes, each `?` of an argument becomes one.
    - Arithmetic on sizes, in `i64` or `affine.apply`, becomes `index` arithmetic,
      and its choices are made where the sizes' ranges settle them.
    - A `tensor.reshape` becomes a collapse and an expansion.
    - A broadcast from a `?` to the same `?` is dropped.
    - A structured op loses the results that nothing reads, such as the position
      that comes with each maximum.

    ```mlir
    %shape = tensor.from_elements %n, %c2, %c4 : tensor<3xi64>
    %y = tensor.reshape %x(%shape) : (tensor<?x8xf32>, tensor<3xi64>) -> tensor<?x2x4xf32>
    // becomes
    %y = tensor.expand_shape %x [[0], [1, 2]] output_shape [%size, 2, 4] : ...
    ```
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::dtensor::DTensorDialect", "::mlir::linalg::LinalgDialect",
      "::mlir::tensor::TensorDialect"];
}

#endif // DTENSOR_DIALECT_DTENSOR_IMPORT_PASSES_TD
