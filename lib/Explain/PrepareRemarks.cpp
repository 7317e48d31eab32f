//===- PrepareRemarks.cpp - Marks a function for remarks ------------------===//

#include "dtensor/Dialect/DTensor/IR/Locations.h"
#include "dtensor/Dialect/DTensor/IR/RecomputationAttrs.h"
#include "dtensor/Dialect/Utils/Remarks.h"
#include "dtensor/Explain/Passes.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_PREPAREREMARKSPASS
#include "dtensor/Explain/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

static void addProbes(OpBuilder &builder, CallOp call, StringRef role,
                      ValueRange values, ArrayAttr names) {
  for (auto [index, value] : llvm::enumerate(values)) {
    if (!isGlobal(value.getType()))
      continue;
    std::string name =
        names ? cast<StringAttr>(names[index]).str() : std::to_string(index);
    auto probe =
        tensor::CastOp::create(builder, inModule(call.getLoc(), call.getPath()),
                               value.getType(), value);
    probe->setAttr(probeAttrName, builder.getStrArrayAttr({role, name}));
  }
}

/// Adds probes (see Remarks.h) on the values that each module's body receives
/// and on those that its caller gets back. The root module needs none, since
/// the function's signature gives its layouts.
static void probeCalls(Block &block) {
  for (Operation &op : block)
    if (isa<scf::ForOp, scf::WhileOp, scf::IfOp>(op))
      for (Region &region : op.getRegions())
        llvm::for_each(region, probeCalls);
  for (CallOp call : block.getOps<CallOp>()) {
    if (call->hasAttr(attr_names::recomputation))
      continue;
    probeCalls(*call.getBody());
    if (call.getPath().empty())
      continue;
    auto builder = OpBuilder::atBlockBegin(call.getBody());
    addProbes(builder, call, "input", call.getBody()->getArguments(),
              call.getInputNamesAttr());
    builder.setInsertionPointAfter(call);
    addProbes(builder, call, "result", call.getOutputs(),
              call.getOutputNamesAttr());
  }
}

namespace {
struct PrepareRemarks : dtensor::impl::PrepareRemarksPassBase<PrepareRemarks> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (function.isExternal() || !function.isPublic() ||
        areRemarksEnabled(function))
      return;
    int64_t outputs =
        llvm::count_if(llvm::seq(function.getNumResults()), [&](unsigned i) {
          return !function.getResultAttr(i, attr_names::gradientOf);
        });
    function->setAttr(explainedAttrName,
                      Builder(function).getI64IntegerAttr(outputs));
    probeCalls(function.front());
  }
};
} // namespace
