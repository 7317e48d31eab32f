//===- Passes.td - Graphs that other tools wrote -----------*- tablegen -*-===//

#ifndef DTENSOR_DIALECT_DTENSOR_IMPORT_PASSES_TD
#define DTENSOR_DIALECT_DTENSOR_IMPORT_PASSES_TD

include "mlir/Pass/PassBase.td"

def ImportTmTensorPass : Pass<"dtensor-import-tm-tensor", "::mlir::ModuleOp"> {
  let summary =
      "Converts torch-mlir's sorts, scans and scatters to compute ops";
  let description = [{
    torch-mlir leaves these ops in its own dialect, `tm_tensor`. A sort whose
    result is only sliced from the start becomes a top-k. Any other op of that
    dialect is an error, and so is a body that the compute op cannot express.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::compute::ComputeDialect", "::mlir::linalg::LinalgDialect",
      "::mlir::tensor::TensorDialect"];
}

def ImportCallsPass : Pass<"dtensor-import-calls", "::mlir::ModuleOp"> {
  let summary = "Wraps each func.call in a module call that a plan can match";
  let description = [{
    The callee's name becomes the module's path, and the `dtensor.name`s of its
    arguments and results name the module's inputs and outputs. A
    `dtensor.layout` on one of those requests that layout in each call. A
    function that is called is not an entry point, so it becomes private. The
    calls are wrapped only if there is a plan.

    `--dtensor-insert-boundaries` does all this too.
  }];
  let dependentDialects = ["::mlir::dtensor::DTensorDialect",
                           "::mlir::tensor::TensorDialect"];
}

def ImportShardPass : Pass<"dtensor-import-shard", "::mlir::ModuleOp"> {
  let summary =
      "Converts the annotations of upstream's shard dialect to layouts";
  let description = [{
    The grid becomes the mesh. An annotation on an argument or on a returned
    value becomes its `dtensor.layout`. Any other becomes a
    `dtensor.redistribute`.

    These have no equivalent, and are errors: a second grid, a grid with a `?`,
    halos, offsets other than those of `torch.chunk`, and the ops of code that
    is already partitioned.
  }];
  let dependentDialects = ["::mlir::dtensor::DTensorDialect",
                           "::mlir::tensor::TensorDialect"];
}

def ImportGlobalsPass : Pass<"dtensor-import-globals", "::mlir::ModuleOp"> {
  let summary =
      "Converts ml_program globals to constants, arguments and results";
  let description = [{
    A compiled program keeps no state. A global that is written, such as
    torch-mlir's random seed, or that has no value becomes an argument with the
    global's name. The last value written becomes a result. Any other global
    becomes a constant.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::dtensor::DTensorDialect"];
}

def ImportConstantsPass
    : Pass<"dtensor-import-constants", "::mlir::func::FuncOp"> {
  let summary = "Makes constant weights arguments, so that they can be sharded";
  let description = [{
    It takes each constant that has a `dtensor.layout` or a `dtensor.parameter`,
    each `dense_resource` of several elements, and each dense constant of at
    least 4096 floats that are not all equal. The argument's `dtensor.constant`
    has the value, and no caller passes it. Unless the constant has a
    `dtensor.parameter`, the name of its resource is its path in a plan.

    The constants of a joint graph stay as they are.
  }];
  let dependentDialects = ["::mlir::dtensor::DTensorDialect"];
}

def ImportTosaPass : Pass<"dtensor-import-tosa", "::mlir::func::FuncOp"> {
  let summary = "Converts TOSA to linalg and scf, with upstream's passes";
  let description = [{
    `tosa.cond_if` becomes an `scf.if`, and `tosa.while_loop` an `scf.while`. The
    graph is not canonicalized, and not validated against a profile of TOSA.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::index::IndexDialect", "::mlir::linalg::LinalgDialect",
      "::mlir::math::MathDialect", "::mlir::scf::SCFDialect",
      "::mlir::tensor::TensorDialect"];
}

def VerifySupportedPass
    : Pass<"dtensor-verify-supported", "::mlir::func::FuncOp"> {
  let summary = "Refuses the ops for which there is no code generation";
  let description = [{
    It names each kind of op once, where it first occurs. The pipelines that
    compile or explain a graph run it straight after `--dtensor-import`.
    `--dtensor-spmd` does not, because other passes may lower its result.
  }];
}

def ImportLinalgPass : Pass<"dtensor-import-linalg", "::mlir::func::FuncOp"> {
  let summary = "Rewrites the idioms of torch-mlir's linalg that shard badly";
  let description = [{
    - If the function declares no symbolic sizes, each `?` of an argument
      becomes one.
    - Arithmetic on sizes, in `i64` or `affine.apply`, becomes `index`
      arithmetic. A selection is folded if the ranges of the sizes decide it.
    - A `tensor.reshape` becomes a collapse and an expansion.
    - A broadcast from a `?` to the same `?` is dropped.
    - A structured op loses the results that nothing reads, such as the position
      that comes with each maximum.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::dtensor::DTensorDialect", "::mlir::linalg::LinalgDialect",
      "::mlir::tensor::TensorDialect"];
}

#endif // DTENSOR_DIALECT_DTENSOR_IMPORT_PASSES_TD
