//===- Passes.td - Into region functions, and back ---------*- tablegen -*-===//

#ifndef DTENSOR_DIALECT_FLOW_TRANSFORMS_PASSES_TD
#define DTENSOR_DIALECT_FLOW_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

def OutlinePass : Pass<"flow-outline", "::mlir::ModuleOp"> {
  let summary = "Makes each body of a loop or a branch a function";
  let description = [{
    It takes every `scf.for` and `scf.while` of a global graph, and each `scf.if`
    that computes a tensor or holds a loop. Both kinds of loop become one that
    tests its condition after its body. A value that a loop passes on unchanged
    is no longer carried. Constants, fills, views and scalar arithmetic from
    outside are repeated in the function.

    These are errors: control flow in a joint graph, a carried tensor whose shape
    changes, a branch whose sides give different shapes, and nesting more than 8
    deep.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::cf::ControlFlowDialect", "::mlir::flow::FlowDialect",
      "::mlir::tensor::TensorDialect"];
}

def InlinePass : Pass<"flow-inline", "::mlir::ModuleOp"> {
  let summary = "Turns region functions on buffers into an scf.while or scf.if";
  let description = [{
    A region computes its results in the outs of its `flow.run`. A loop's result
    that `--dtensor-alias-results` has not put in place is copied there at the end
    of each iteration. No collective is left in flight across a loop or a branch.

    A region's checks of the symbolic sizes move to its start. If one fails, the
    rest of the region is skipped.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::linalg::LinalgDialect", "::mlir::memref::MemRefDialect",
      "::mlir::scf::SCFDialect"];
}

#endif // DTENSOR_DIALECT_FLOW_TRANSFORMS_PASSES_TD
