//===- FormDispatches.cpp - Deciding what runs as one launch --------------===//

#include "LibraryMatmuls.h"
#include "LoopGroup.h"
#include "dtensor/Dialect/Utils/Elementwise.h"
#include "dtensor/Dialect/Utils/LocalSizes.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_FORMDISPATCHESPASS
#include "dtensor/Dialect/Kernel/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using linalg::GenericOp;

/// Whether `tensor` is only returned, perhaps in another shape.
static bool isOnlyReturned(Value tensor) {
  if (!tensor.hasOneUse())
    return false;
  Operation *user = *tensor.user_begin();
  return isa<func::ReturnOp>(user) ||
         (isa<tensor::ExpandShapeOp, tensor::CollapseShapeOp>(user) &&
          isOnlyReturned(user->getResult(0)));
}

/// A result needs memory of its own, so bufferization would copy each slice of
/// a bucket in a launch of its own. Copies that are made here can share one.
static void copyResultsOutOfBuckets(func::FuncOp function) {
  for (auto slice : function.getOps<tensor::ExtractSliceOp>()) {
    Operation *source = slice.getSource().getDefiningOp();
    if (!source || !isCollective(source) || !slice.getType().hasStaticShape() ||
        !isOnlyReturned(slice))
      continue;
    ImplicitLocOpBuilder builder(slice.getLoc(), slice->getNextNode());
    GenericOp copy = buildElementwise(
        builder, slice.getResult(),
        tensor::EmptyOp::create(builder, slice.getType(), ValueRange()),
        [](ImplicitLocOpBuilder &, ValueRange elements) {
          return elements.front();
        });
    slice.getResult().replaceAllUsesExcept(copy.getResult(0), copy);
  }
}

static void wrapAlone(GenericOp op) {
  SmallVector<Operation *> ops;
  for (OpOperand &init : op.getDpsInitsMutable())
    if (GenericOp fill = getStartingFill(init))
      ops.push_back(fill);
  ops.push_back(op);
  OpBuilder builder(op->getNextNode());
  kernel::wrapInDispatch(builder, ops);
}

namespace {

/// Grows a group from its first member, by the op that saves most each time.
class Grower {
public:
  Grower(GenericOp first, LoopGroup group, Shapes &shapes)
      : first(first), group(std::move(group)), gap(first, {first}),
        shapes(shapes) {}

  /// Adds one member. If none fits, it says why in remarks and returns false.
  bool grow();
  void finish() {
    if (gap.ordered.size() == 1)
      wrapAlone(first);
    else
      group.build(gap);
  }

private:
  /// The nearby generics that share something with the group, best first.
  SmallVector<GenericOp> findCandidates() const;
  const char *add(GenericOp op);

  GenericOp first;
  LoopGroup group;
  Gap gap;
  Shapes &shapes;
  /// The memory traffic that the group saves so far.
  double savedBytes = 0;
};

} // namespace

SmallVector<GenericOp> Grower::findCandidates() const {
  SmallVector<std::tuple<double, size_t, GenericOp>> found;
  size_t crossed = 0, membersLeft = gap.ordered.size();
  for (Operation *op = first; op && crossed < maxLaunchesCrossed;
       op = op->getNextNode()) {
    if (llvm::is_contained(gap.ordered, op)) {
      --membersLeft;
      continue;
    }
    if (!isLaunch(op))
      continue;
    crossed += membersLeft == 0;
    if (auto generic = dyn_cast<GenericOp>(op))
      if (std::optional<double> saved = group.getSavedBytes(generic))
        found.emplace_back(-*saved, found.size(), generic);
  }
  llvm::sort(found);
  return llvm::map_to_vector(
      found, [](const auto &candidate) { return std::get<2>(candidate); });
}

const char *Grower::add(GenericOp op) {
  LoopGroup grown = group;
  if (const char *reason = grown.add(op))
    return reason;
  Gap between(first, grown.getOps());
  // The schedule may have put a reduction behind a collective to overlap it. It
  // costs less in a kernel that reads its input anyway.
  if (between.crossesCollective && op.getNumReductionLoops() > 0 &&
      op.getNumResults() == 1 && gap.hoist(op))
    between = Gap(first, grown.getOps());
  if (between.obstacle)
    return between.obstacle;
  if (between.changesOverlap)
    return "that would hold up work that overlaps a collective";
  double saved = savedBytes + group.getSavedBytes(op).value_or(0);
  if (between.holdsTooMuch(shapes, saved))
    return "that would keep a much larger tensor alive";
  savedBytes = saved;
  group = std::move(grown);
  gap = std::move(between);
  return nullptr;
}

bool Grower::grow() {
  SmallVector<std::pair<GenericOp, const char *>> refusals;
  for (GenericOp op : findCandidates()) {
    const char *reason = add(op);
    if (!reason)
      return true;
    refusals.emplace_back(op, reason);
  }
  for (auto [op, reason] : refusals)
    remarkOnMissedFusion(op, first, reason);
  return false;
}

namespace {
struct FormDispatches : dtensor::impl::FormDispatchesPassBase<FormDispatches> {
  using Base::Base;

  void form(GenericOp first, LoopGroup group, Shapes &shapes) {
    const char *reason = joinsGenerics ? group.add(first) : "fusion is off";
    if (reason) {
      for (Operation *user : first->getUsers())
        if (isa<GenericOp>(user))
          remarkOnMissedFusion(first, user, reason);
      return wrapAlone(first);
    }
    Grower grower(first, std::move(group), shapes);
    while (grower.grow())
      ;
    grower.finish();
  }

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(verifyStraightLine(function)))
      return signalPassFailure();
    normalizeLinalgOps(function);
    eraseDeadOps(function);
    if (isForGpu)
      copyResultsOutOfBuckets(function);
    auto isOnTensors = [](GenericOp op) {
      return llvm::none_of(op->getOperandTypes(), llvm::IsaPred<MemRefType>);
    };
    Shapes shapes(function);
    FormDispatchesPassOptions options{isForGpu, joinsGenerics, joinsRows,
                                      joinsPieces, joinsEpilogues};
    const LoopGroup none(shapes, options);

    // Matmuls go first, so that no other kernel takes their epilogues.
    for (GenericOp op : llvm::filter_to_vector(function.getOps<GenericOp>(),
                                               needsMatmulKernel))
      if (isOnTensors(op) &&
          (!isForGpu || !joinsEpilogues || !wrapWithEpilogue(op, none, shapes)))
        wrapAlone(op);

    // Forming a dispatch moves and erases the ops around it, so the walk keeps
    // its place with an op of its own.
    OpBuilder builder(function.getBody());
    Operation *cursor = UnrealizedConversionCastOp::create(
        builder, function.getLoc(), TypeRange(), ValueRange());
    while (Operation *next = cursor->getNextNode()) {
      auto op = dyn_cast<GenericOp>(next);
      if (op && isOnTensors(op) && isLaunch(op))
        form(op, none, shapes);
      else if (next->hasTrait<OpTrait::IsTerminator>())
        break;
      else
        cursor->moveAfter(next);
    }
    cursor->erase();
    eraseDeadOps(function);
    // The tiles of column sums may have asked for the sizes of shards.
    if (failed(resolveSizes(function)))
      signalPassFailure();
  }
};
} // namespace
