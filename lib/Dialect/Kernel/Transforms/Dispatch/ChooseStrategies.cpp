//===- ChooseStrategies.cpp - Deciding how each dispatch runs -------------===//

#include "../PassDetail.h"
#include "dtensor/Dialect/Kernel/Transforms/Epilogue.h"
#include "dtensor/Support/ElementBytes.h"
#include "mlir/IR/TypeUtilities.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_CHOOSESTRATEGIESPASS
#include "dtensor/Dialect/Kernel/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using kernel::StrategyKind;
using linalg::GenericOp;

/// A block has `usualThreads`. Rows with more than `wideRow` columns get twice
/// as many, so that each thread's part still fits in its registers.
static constexpr int64_t usualThreads = 256, wideRow = 4096;
/// The widest access that a thread can make, and the most elements in one.
static constexpr int64_t vectorBytes = 16, maxLanes = 8;

static StrategyKind chooseKind(kernel::DispatchOp dispatch,
                               ArrayRef<GenericOp> sweeps) {
  if (!sweeps.empty() && isMatmul(sweeps.front()) &&
      (sweeps.size() == 1 ||
       (sweeps.size() == 2 && Epilogue::match(sweeps[0], sweeps[1]))))
    return StrategyKind::Library;
  if (dispatch.getRank())
    return StrategyKind::Rows;
  return llvm::any_of(sweeps,
                      [](GenericOp op) { return op.getNumReductionLoops(); })
             ? StrategyKind::Reduction
             : StrategyKind::Elementwise;
}

static int64_t chooseThreads(kernel::DispatchOp dispatch,
                             ArrayRef<GenericOp> sweeps) {
  std::optional<uint64_t> rank = dispatch.getRank();
  bool isWide = rank && llvm::any_of(sweeps, [&](GenericOp sweep) {
                  SmallVector<int64_t> extents = sweep.getStaticLoopRanges();
                  ArrayRef<int64_t> columns = ArrayRef(extents).drop_front(
                      std::min<size_t>(*rank, extents.size()));
                  return ShapedType::isStaticShape(columns) &&
                         ShapedType::getNumElements(columns) > wideRow;
                });
  return isWide ? 2 * usualThreads : usualThreads;
}

/// Enough lanes for the narrowest element to fill one access.
static int64_t chooseLanes(kernel::DispatchOp dispatch) {
  int64_t lanes = 1;
  for (Type type : dispatch->getOperandTypes())
    if (Type element = getElementTypeOrSelf(type);
        element.isIntOrIndexOrFloat())
      lanes = std::max(lanes, vectorBytes / getElementBytes(element));
  return std::min(static_cast<int64_t>(llvm::bit_floor<uint64_t>(lanes)),
                  maxLanes);
}

namespace {
struct ChooseStrategies
    : dtensor::impl::ChooseStrategiesPassBase<ChooseStrategies> {
  using Base::Base;

  void runOnOperation() override {
    for (auto dispatch : getOperation().getOps<kernel::DispatchOp>()) {
      if (dispatch.getStrategy())
        continue;
      auto sweeps = getSweeps(*dispatch.getBody());
      StrategyKind kind = chooseKind(dispatch, sweeps);
      bool hasBlocks = isForGpu && kind != StrategyKind::Library;
      dispatch.setStrategyAttr(kernel::StrategyAttr::get(
          &getContext(), kind, hasBlocks ? chooseThreads(dispatch, sweeps) : 0,
          hasBlocks ? chooseLanes(dispatch) : 0));
    }
  }
};
} // namespace
