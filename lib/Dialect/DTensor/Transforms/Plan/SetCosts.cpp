//===- SetCosts.cpp - The machine that a graph is compiled for ------------===//

#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_SETCOSTSPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

namespace {
struct SetCostsPass : dtensor::impl::SetCostsPassBase<SetCostsPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    auto mark = [&](StringRef name, bool isSet) {
      if (isSet)
        module->setAttr(name, UnitAttr::get(&getContext()));
      else
        module->removeAttr(name);
    };
    mark(attr_names::gpu, isForGpu);
    mark(attr_names::noPeers, isForGpu && !hasPeers);
  }
};
} // namespace
