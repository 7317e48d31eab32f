//===- FormScatters.cpp - Dispatches for short scatters -------------------===//

#include "../PassDetail.h"
#include "SkinnyGroup.h"
#include "ViewIndices.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_FORMSCATTERSPASS
#include "dtensor/Dialect/Kernel/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using compute::ScatterOp;
using linalg::GenericOp;

/// The thread of each update looks at all the later updates of its row.
static constexpr int64_t maxUpdates = 32;
/// Limits on the ops that are searched, and on code size.
static constexpr size_t maxOpsBefore = 96, maxGenerics = 8;

/// Whether `op` may be computed in the kernel of `scatter`.
static bool canJoin(Operation *op, ScatterOp scatter, SkinnySizes &sizes) {
  // Reading what the scatter writes would take a copy of all of it.
  Value written = kernel::getRoot(scatter.getOutputs()[0]);
  if (llvm::any_of(op->getOperands(), [&](Value operand) {
        return kernel::getRoot(operand) == written;
      }))
    return false;
  auto generic = dyn_cast<GenericOp>(op);
  if (!generic)
    return sizes.canTrace(op);
  // A matmul's epilogue is left to the library.
  return generic.getNumReductionLoops() == 0 && isTraceable(generic) &&
         llvm::none_of(generic.getInputs(), [](Value input) {
           auto producer = input.getDefiningOp<GenericOp>();
           return producer && isMatmul(producer);
         });
}

/// `scatter`, and the ops before it that nothing else needs.
static DenseSet<Operation *> findMembers(ScatterOp scatter,
                                         SkinnySizes &sizes) {
  DenseSet<Operation *> members = {scatter};
  size_t numSeen = 0, numGenerics = 0;
  for (Operation *op = scatter->getPrevNode();
       op && !isCollective(op) && ++numSeen <= maxOpsBefore &&
       numGenerics < maxGenerics;
       op = op->getPrevNode()) {
    auto isOnlyRead = [&](OpOperand &use) {
      auto user = dyn_cast<GenericOp>(use.getOwner());
      return members.contains(use.getOwner()) &&
             !(user && user.isDpsInit(&use) && !isPlainView(op));
    };
    // The dispatch would have to yield a result that nothing uses.
    if (op->use_empty() ||
        llvm::any_of(op->getResults(), std::mem_fn(&Value::use_empty)) ||
        !llvm::all_of(op->getUses(), isOnlyRead) ||
        !canJoin(op, scatter, sizes))
      continue;
    members.insert(op);
    numGenerics += isa<GenericOp>(op);
  }
  return members;
}

static void formDispatch(ScatterOp scatter, SkinnySizes &sizes) {
  DenseSet<Operation *> members = findMembers(scatter, sizes);
  if (SkinnyPlan().build(members, scatter.getResults()) ||
      getGap(members).obstacle)
    members = {scatter};
  for (Operation *op :
       llvm::filter_to_vector(members, llvm::IsaPred<GenericOp>))
    giveOwnInits(
        cast<GenericOp>(op), [](Value) { return true; },
        [&](Operation *slice) {
          members.erase(slice);
          sizes.shapes.erase(slice);
        });
  Gap gap = getGap(members);
  OpBuilder builder(gap.makeRoom());
  kernel::wrapInDispatch(builder, gap.ordered)
      .setStrategyAttr(kernel::StrategyAttr::get(
          builder.getContext(), kernel::StrategyKind::Scatter, 0, 0));
}

namespace {
struct FormScatters : dtensor::impl::FormScattersPassBase<FormScatters> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(verifyStraightLine(function)))
      return signalPassFailure();
    auto scatters =
        llvm::filter_to_vector(function.getOps<ScatterOp>(), [](ScatterOp op) {
          return op.hasPureTensorSemantics() && !op.getAccumulate();
        });
    if (scatters.empty())
      return markAllAnalysesPreserved();
    SkinnySizes sizes(function);
    for (ScatterOp op : scatters)
      if (sizes.isAtMost(sizes.getMaxSize(op.getInputs()[1],
                                          static_cast<int64_t>(op.getDim())),
                         maxUpdates))
        formDispatch(op, sizes);
  }
};
} // namespace
