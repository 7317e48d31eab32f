//===- GroupDispatches.cpp - Independent dispatches in one launch ---------===//

#include "../PassDetail.h"
#include "Cluster.h"
#include "dtensor/Analysis/Shapes.h"
#include "mlir/Dialect/Linalg/Utils/Utils.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_GROUPDISPATCHESPASS
#include "dtensor/Dialect/Kernel/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using kernel::DispatchOp;
using kernel::StrategyKind;
using linalg::GenericOp;

static constexpr size_t maxMatmuls = 32;

/// These keep the arguments and the code of a launch small.
static constexpr size_t maxKernels = 8, maxOperands = 48;
/// A kernel that moves at most this much takes little longer than its launch,
/// and may wait for a later one.
static constexpr double smallBytes = 20 << 20;

static bool hasKind(Operation *op, ArrayRef<StrategyKind> kinds) {
  auto dispatch = dyn_cast<DispatchOp>(op);
  return dispatch && dispatch.getStrategy() &&
         llvm::none_of(op->getOperandTypes(), llvm::IsaPred<MemRefType>) &&
         llvm::is_contained(kinds, dispatch.getStrategyAttr().getKind());
}

/// A copy stays by itself, since a later pass may find that it is not needed.
/// That cannot happen to a copy of a slice into a new tensor.
static bool isKernel(Operation *op) {
  return hasKind(op, {StrategyKind::Elementwise, StrategyKind::Reduction,
                      StrategyKind::Rows, StrategyKind::Scatter}) &&
         (!kernel::isCopy(op) ||
          (op->getOperand(0).getDefiningOp<tensor::ExtractSliceOp>() &&
           op->getOperand(1).getDefiningOp<tensor::EmptyOp>()));
}

namespace {

/// An input of a matmul, and for each of its dimensions whether it is summed.
using Factor = std::pair<Value, SmallVector<bool>>;

class Grouper {
public:
  explicit Grouper(func::FuncOp function) : shapes(function) {}

  void groupMatmuls(DispatchOp first);
  void groupKernels(DispatchOp first);

private:
  double countBytes(ValueRange tensors) {
    return dtensor::countBytes(tensors, shapes);
  }
  bool mayRunEarly(DispatchOp op);

  Shapes shapes;
};

} // namespace

static SmallVector<Factor> getFactors(DispatchOp dispatch) {
  SmallVector<Factor> factors;
  for (GenericOp matmul : getSweeps(*dispatch.getBody())) {
    auto kinds = matmul.getIteratorTypesArray();
    auto isSummed = [&](AffineExpr index) {
      auto loop = dyn_cast<AffineDimExpr>(index);
      return loop && linalg::isReductionIterator(kinds[loop.getPosition()]);
    };
    for (OpOperand *input : matmul.getDpsInputOperands())
      if (auto argument = dyn_cast<BlockArgument>(input->get());
          argument && argument.getOwner() == dispatch.getBody() &&
          isMatmul(matmul))
        factors.emplace_back(
            dispatch->getOperand(argument.getArgNumber()),
            llvm::map_to_vector(
                matmul.getMatchingIndexingMap(input).getResults(), isSummed));
  }
  return factors;
}

/// Returns the gap around `members` and `next`, if no member needs another.
static std::optional<Gap> findIndependent(SmallVector<Operation *> members,
                                          Operation *next) {
  if (!Gap::areIndependent(members, next))
    return std::nullopt;
  members.push_back(next);
  Gap gap(members.front(), members);
  return gap.obstacle ? std::nullopt : std::optional(gap);
}

static void wrapSideBySide(const Gap &gap) {
  if (gap.ordered.size() < 2)
    return;
  int64_t threads = 0;
  for (Operation *op : gap.ordered)
    threads =
        std::max(threads, cast<DispatchOp>(op).getStrategyAttr().getThreads());
  OpBuilder builder(gap.makeRoom());
  kernel::wrapInDispatch(builder, gap.ordered)
      .setStrategyAttr(kernel::StrategyAttr::get(
          builder.getContext(), StrategyKind::SideBySide, threads, 0));
}

void Grouper::groupMatmuls(DispatchOp first) {
  SmallVector<Factor> shared = getFactors(first);
  Gap gap(first, {first});
  size_t crossed = 0;
  for (Operation *op = first->getNextNode();
       op && !isCollective(op) && crossed < maxLaunchesCrossed / 2 &&
       gap.ordered.size() < maxMatmuls;
       op = op->getNextNode()) {
    crossed += isLaunch(op);
    if (!hasKind(op, StrategyKind::Library))
      continue;
    auto common = llvm::filter_to_vector(
        getFactors(cast<DispatchOp>(op)), [&](const Factor &factor) {
          return llvm::is_contained(shared, factor);
        });
    std::optional<Gap> grown =
        common.empty() ? std::nullopt : findIndependent(gap.ordered, op);
    if (!grown || grown->holdsTooMuch(shapes))
      continue;
    shared = common;
    gap = *grown;
    crossed = 0;
  }
  wrapSideBySide(gap);
}

/// Whether running `op` earlier takes little memory: its results are new, and
/// are small or no larger than the inputs that only it reads.
bool Grouper::mayRunEarly(DispatchOp op) {
  std::function<bool(Value)> isOnlyForOp = [&](Value tensor) {
    return llvm::all_of(tensor.getUsers(), [&](Operation *user) {
      return user == op || (isa<tensor::ExtractSliceOp>(user) &&
                            isOnlyForOp(user->getResult(0)));
    });
  };
  SetVector<Value> freed;
  for (Value input : op.getInputs()) {
    while (auto slice = input.getDefiningOp<tensor::ExtractSliceOp>())
      input = slice.getSource();
    if (input.getDefiningOp() && isOnlyForOp(input))
      freed.insert(input);
  }
  return llvm::all_of(op.getOutputs(),
                      [](Value output) {
                        return output.getDefiningOp<tensor::EmptyOp>();
                      }) &&
         countBytes(op.getResults()) <=
             std::max(countBytes(freed.getArrayRef()), maxBytesKeptAlive);
}

void Grouper::groupKernels(DispatchOp first) {
  Gap gap(first, {first});
  size_t numOperands = first->getNumOperands(), crossed = 0;
  bool mayWait = countBytes(first->getOperands()) <= smallBytes;
  bool isAdjacent = true;
  for (Operation *op = first->getNextNode(), *next = nullptr;
       op && crossed < maxLaunchesCrossed && gap.ordered.size() < maxKernels;
       op = next) {
    next = op->getNextNode();
    if (!isLaunch(op) && !isCollective(op))
      continue;
    std::optional<Gap> grown;
    if (isKernel(op) && numOperands + op->getNumOperands() <= maxOperands)
      grown = findIndependent(gap.ordered, op);
    // The group moves down to `op` if it can, and otherwise `op` moves up.
    if (grown && (mayWait || isAdjacent) &&
        llvm::none_of(grown->deferred, isLaunch))
      isAdjacent = true;
    else if (grown && !grown->crossesCollective &&
             mayRunEarly(cast<DispatchOp>(op)) && gap.hoist(op))
      grown = findIndependent(gap.ordered, op);
    else
      grown.reset();
    if (!grown) {
      isAdjacent = false;
      ++crossed;
      continue;
    }
    gap = *grown;
    numOperands += op->getNumOperands();
    mayWait &= countBytes(op->getOperands()) <= smallBytes;
  }
  wrapSideBySide(gap);
}

namespace {
struct GroupDispatches
    : dtensor::impl::GroupDispatchesPassBase<GroupDispatches> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(verifyStraightLine(function)))
      return signalPassFailure();
    Grouper grouper(function);
    for (DispatchOp op : llvm::to_vector(function.getOps<DispatchOp>()))
      if (groupsMatmuls && op->getParentOp() == function &&
          hasKind(op, StrategyKind::Library))
        grouper.groupMatmuls(op);
    for (DispatchOp op : llvm::to_vector(function.getOps<DispatchOp>()))
      if (groupsKernels && op->getParentOp() == function && isKernel(op))
        grouper.groupKernels(op);
    eraseDeadOps(function);
  }
};
} // namespace
