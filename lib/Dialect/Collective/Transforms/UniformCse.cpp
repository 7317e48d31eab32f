//===- UniformCse.cpp - Merging equal ops that all ranks have -------------===//

#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/Collective/Transforms/Passes.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/Dominance.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/Transforms/CSE.h"

#include <deque>

namespace mlir::collective {
#define GEN_PASS_DEF_UNIFORMCSEPASS
#include "dtensor/Dialect/Collective/Transforms/Passes.h.inc"
} // namespace mlir::collective

using namespace mlir;
using namespace mlir::collective;

namespace {
struct UniformCse : collective::impl::UniformCsePassBase<UniformCse> {
  void runOnOperation() override {
    // Upstream's cannot be told to skip a region, so the bodies step aside.
    auto locals = llvm::to_vector(getOperation().getOps<LocalOp>());
    std::deque<Region> bodies;
    for (LocalOp local : locals)
      bodies.emplace_back().takeBody(local.getRegion());
    IRRewriter rewriter(&getContext());
    DominanceInfo dominance;
    eliminateCommonSubExpressions(rewriter, dominance, getOperation());
    for (auto [local, body] : llvm::zip_equal(locals, bodies))
      local.getRegion().takeBody(body);
  }
};
} // namespace
