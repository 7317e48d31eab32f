//===- ApplyPlan.cpp - Another plan or mesh for an exported graph ---------===//
//
// Replaces a graph's mesh, its `dtensor.plan`, or both. Each entry of the plan
// file is matched against the graph's modules, and becomes one or more
// `dtensor.boundary` ops with its placements on the new mesh.
//
//===----------------------------------------------------------------------===//

#include "Plan/PlanEntries.h"
#include "Plan/Remesh.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Dialect/Utils/FunctionCalls.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_APPLYPLANPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// Removes the old plan's boundaries and the layouts of parameters. The
/// boundaries that stand for the model's own `to_local()` or `full_tensor()`
/// stay.
static void forgetPlan(ModuleOp graph) {
  graph.walk([](BoundaryOp entry) {
    if (!isUnwrapping(entry.getPattern()))
      entry.erase();
  });
  auto layout = StringAttr::get(graph.getContext(), attr_names::layout);
  for (func::FuncOp function : graph.getOps<func::FuncOp>())
    for (unsigned index : llvm::seq(function.getNumArguments()))
      if (function.getArgAttr(index, attr_names::parameter))
        function.removeArgAttr(index, layout);
}

static PlanOp getOrCreatePlan(ModuleOp graph, MeshAttr mesh) {
  if (auto plans = graph.getOps<PlanOp>(); !plans.empty())
    return *plans.begin();
  auto builder = OpBuilder::atBlockBegin(graph.getBody());
  auto plan = PlanOp::create(builder, graph.getLoc(), mesh, /*strict=*/false);
  plan.getEntries().emplaceBlock();
  return plan;
}

namespace {
struct ApplyPlanPass : dtensor::impl::ApplyPlanPassBase<ApplyPlanPass> {
  using Base::Base;

  void getDependentDialects(DialectRegistry &registry) const override {
    Base::getDependentDialects(registry);
    registry.insert<tensor::TensorDialect>(); // For markFunctionCalls.
  }

  void runOnOperation() override {
    if (failed(apply(getOperation())))
      signalPassFailure();
  }

  LogicalResult apply(ModuleOp graph) {
    for (func::FuncOp function : graph.getOps<func::FuncOp>())
      if (function->hasAttr(attr_names::mesh))
        return emitError(function.getLoc())
               << "the boundaries of '" << function.getName()
               << "' have been inserted; plan the graph as it was exported";
    MeshAttr old = findMesh(graph);
    if (!old && meshText.empty())
      return emitError(graph.getLoc())
             << "the graph has no mesh; give one, as in mesh=tp=2";
    MeshAttr mesh = meshText.empty() ? old : parseMesh(meshText, &getContext());
    if (!mesh)
      return failure();

    FailureOr<std::vector<PlanFileEntry>> entries =
        std::vector<PlanFileEntry>();
    if (!planPath.empty()) {
      entries = readPlanFile(planPath, &getContext());
      forgetPlan(graph);
    }
    if (failed(entries) ||
        (old && old != mesh && failed(remesh(graph, old, mesh))))
      return failure();
    PlanOp plan = getOrCreatePlan(graph, mesh);
    plan.setStrict(strict || plan.getStrict());
    markFunctionCalls(graph);
    ModuleTree modules = findModules(graph);
    return success(llvm::all_of(*entries, [&](const PlanFileEntry &entry) {
      return succeeded(addEntry(plan, entry, modules));
    }));
  }
};
} // namespace
