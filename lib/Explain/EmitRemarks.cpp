//===- EmitRemarks.cpp - Remarks on the finished program ------------------===//

#include "MemoryUse.h"
#include "dtensor/Analysis/BufferBounds.h"
#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Analysis/CostModels.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/Compute/IR/Compute.h"
#include "dtensor/Dialect/DTensor/IR/Locations.h"
#include "dtensor/Dialect/Utils/Remarks.h"
#include "dtensor/Explain/Passes.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_EMITREMARKSPASS
#include "dtensor/Explain/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using remark::metric;

static LogicalResult remarkOnMesh(func::FuncOp function, Sizes &sizes) {
  FailureOr<CostModel> model = getCostModel(function);
  if (failed(model))
    return failure();
  CostModelAttr given = findCostModel(function);
  for (auto [name, axis] :
       llvm::zip_equal(getEnclosingMesh(function).getNames(), model->axes))
    startRemark("dtensor-axis", function.getLoc(), function)
        << metric("Name", name.getValue()) << metric("Ranks", axis.ranks)
        << metric("Link", stringifyLink(axis.link))
        << metric("Assumed", !given || !given.getLinks())
        << metric("Latency", axis.latency)
        << metric("Bandwidth", axis.bandwidth);
  for (const SymbolicSize &size : sizes.getDeclared())
    startRemark("dtensor-size", function.getLoc(), function)
        << metric("Name", size.name) << metric("Typical", size.typical);
  return success();
}

static void remarkOnSignature(func::FuncOp function, Sizes &sizes) {
  auto remarkOn = [&](StringRef role, unsigned index, DictionaryAttr attrs) {
    RankedTensorType globalType = getTypicalGlobalType(attrs, sizes);
    if (!globalType)
      return;
    Location loc = function.getLoc();
    if (auto paths = attrs.getAs<ArrayAttr>(attr_names::parameter)) {
      for (StringRef path : paths.getAsValueRange<StringAttr>()) {
        auto [module, name] = path.contains('.') ? path.rsplit('.')
                                                 : std::pair(StringRef(), path);
        Attribute own = attrs.get(attr_names::kept);
        remarkOnLayout(loc, function, module, "parameter", name,
                       own ? globalType.cloneWithEncoding(own) : globalType);
        if (own)
          remarkOnLayout(loc, function, module, "parameter",
                         (name + " (kept copy)").str(), globalType);
      }
      return;
    }
    auto name = attrs.getAs<StringAttr>(attr_names::name);
    remarkOnLayout(loc, function, "", role,
                   name && !name.empty() ? name.str() : std::to_string(index),
                   globalType);
  };
  for (unsigned index : llvm::seq(function.getNumArguments()))
    remarkOn("input", index, function.getArgAttrDict(index));
  for (unsigned index : llvm::seq(getNumOutputs(function)))
    remarkOn("result", index, function.getResultAttrDict(index));
}

static LogicalResult remarkOnCollectives(func::FuncOp function,
                                         Shapes &shapes) {
  BufferBounds bounds(function, shapes);
  SmallVector<collective::StartOpInterface> starts;
  function.walk(
      [&](collective::StartOpInterface start) { starts.push_back(start); });
  for (collective::StartOpInterface start : starts) {
    if (!start.getOutput())
      return start.emitError("this is on tensors; run --dtensor-to-buffers "
                             "before --dtensor-emit-remarks");
    FailureOr<int64_t> bytes = bounds.getTypicalBytes(start);
    if (failed(bytes))
      return failure();

    auto remark = startRemark("dtensor-collective", start.getLoc(), function);
    remark << metric("Phase", getPhase(function))
           << metric("Kind", start->getName().stripDialect());
    for (StringRef axis : start.getAxes().getAsValueRange<StringAttr>())
      remark << metric("Axis", axis);
    remark << metric("Bytes", *bytes)
           << metric("OverPeers",
                     collective::ExchangeOp::find(start) != nullptr)
           << metric("Element", start.getInput().getType().getElementType())
           << metric("Module", getModulePath(start.getLoc()).value_or(""))
           << metric("Reason", start.getReason().value_or(""));
    if (std::optional<Choice> choice = getChoice(start.getLoc());
        choice && !choice->nextBest.empty())
      remark << metric("Seconds", choice->seconds)
             << metric("NextBest", choice->nextBest)
             << metric("NextBestSeconds", choice->nextBestSeconds);
  }
  return success();
}

static void remarkOnFallbacks(func::FuncOp function) {
  function.walk([&](compute::FallbackOp op) {
    startRemark("dtensor-fallback", op.getLoc(), function)
        << metric("Phase", getPhase(function)) << metric("Op", op.getCallee())
        << metric("Module", getModulePath(op.getLoc()).value_or(""));
  });
}

static void remarkOnMemory(func::FuncOp function, const MemoryUse &peak) {
  auto bytes = [](StringRef key, double count) {
    return metric(key, llvm::formatv("{0:f0}", count).str());
  };
  startRemark("dtensor-memory", function.getLoc(), function)
      << metric("Phase", getPhase(function)) << bytes("Peak", peak.total())
      << bytes("Parameters", peak.parameters) << bytes("Inputs", peak.inputs)
      << bytes("Results", peak.results) << bytes("Saved", peak.saved)
      << bytes("Gradients", peak.gradients)
      << bytes("Workspace", peak.workspace + peak.registered)
      << bytes("Kept", peak.kept);
}

namespace {
struct EmitRemarks : dtensor::impl::EmitRemarksPassBase<EmitRemarks> {
  /// Emits the remarks for `function`. `forward` carries a forward's memory use
  /// to its backward, which --dtensor-split-backward puts right after it.
  LogicalResult describe(func::FuncOp function,
                         std::optional<MemoryUse> &forward) {
    if (!function->hasAttr(attr_names::perRank))
      return function.emitError("'")
             << function.getName()
             << "' is not a per-rank function; use --dtensor-explain";
    if (failed(verifyStraightLine(function)))
      return failure();
    Shapes shapes(function);
    bool isBackward = function->hasAttr(attr_names::backward);
    if ((!isBackward || !forward) && failed(remarkOnMesh(function, shapes)))
      return failure();
    if (!isBackward) {
      forward.reset();
      remarkOnSignature(function, shapes);
    }
    if (failed(remarkOnCollectives(function, shapes)))
      return failure();
    remarkOnFallbacks(function);
    FailureOr<MemoryUse> peak = findPeak(function, shapes, forward);
    if (failed(peak))
      return failure();
    remarkOnMemory(function, *peak);
    forward = *peak;
    return success();
  }

  void runOnOperation() override {
    std::optional<MemoryUse> forward;
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (function.isPublic() && !function.isExternal() &&
          failed(describe(function, forward)))
        return signalPassFailure();
    if (!forward) {
      emitError(getOperation().getLoc(), "there is no function to explain");
      return signalPassFailure();
    }
    markAllAnalysesPreserved();
  }
};
} // namespace
