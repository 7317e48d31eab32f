//===- SkinnyGroup.cpp - The ops that join a skinny matmul ----------------===//

#include "SkinnyGroup.h"

#include "ViewIndices.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"
#include "dtensor/Dialect/Kernel/Transforms/SkinnyExperts.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::dtensor;
using linalg::GenericOp;

/// One block walks the whole depth, so a library that splits it among blocks
/// is faster for longer sums.
static constexpr int64_t maxDepth = 1 << 17;
/// A kernel with heads needs a counter for each tile. Half of the counters are
/// spare, since each part rounds its tiles up.
static constexpr int64_t maxColumnsWithHeads = 1 << 15;
/// Limits on code size, and on the ops that are searched for each matmul.
static constexpr size_t maxMatmuls = 6, maxOpsBefore = 96, maxOpsAfter = 256;
/// Every block repeats the prologue, so it must cost less than the wait for the
/// block's weights. The unit is one addition for each activation. The limit
/// admits a residual between two norms.
static constexpr int64_t maxPrologueCost = 40, reductionCost = 6, mathCost = 16;

//===----------------------------------------------------------------------===//
// Sizes
//===----------------------------------------------------------------------===//

AffineExpr SkinnySizes::getMaxCount(Operation *op, ArrayRef<unsigned> loops) {
  AffineExpr count = shapes.constant(1);
  SmallVector<AffineMap> maps = getLoopMaps(op);
  for (unsigned loop : loops) {
    // Each operand may give another bound, and the least is taken.
    AffineExpr extent;
    for (auto [operand, map] : llvm::zip_equal(op->getOperands(), maps)) {
      std::optional<unsigned> dim =
          map.getResultPosition(getAffineDimExpr(loop, op->getContext()));
      AffineExpr bound = dim ? getMaxSize(operand, *dim) : nullptr;
      if (bound && (!extent || isAtMost(bound, extent)))
        extent = bound;
    }
    if (!extent)
      return nullptr;
    count = count * extent;
  }
  return count;
}

AffineExpr SkinnySizes::getMaxCount(GenericOp op) {
  return getMaxCount(op, llvm::to_vector(llvm::seq(op.getNumLoops())));
}

bool SkinnySizes::isAtMost(AffineExpr count, AffineExpr limit) {
  return count && limit && shapes.isNonNegative(limit - count);
}

bool SkinnySizes::canTrace(Operation *op) {
  auto slice = dyn_cast<OffsetSizeAndStrideOpInterface>(op);
  if (!slice || !isTraceableView(op))
    return isTraceableView(op);
  Value whole = op->getOperand(isa<tensor::InsertSliceOp>(op) ? 1 : 0);
  return llvm::all_of(llvm::enumerate(slice.getMixedSizes()), [&](auto each) {
    if (isa<Attribute>(each.value()))
      return true;
    AffineExpr size = shapes.lift(each.value());
    AffineExpr all = shapes.getSize(whole, static_cast<int64_t>(each.index()));
    return size == all || (Shapes::dependsOnlyOnSizes(size - all) &&
                           shapes.areEqual(size, all));
  });
}

/// The fill that makes `init`, if nothing else uses it.
static GenericOp getOwnFill(Value init) {
  auto fill = init.getDefiningOp<GenericOp>();
  return fill && init.hasOneUse() && getFillValue(fill) &&
                 fill.getOutputs()[0].getDefiningOp<tensor::EmptyOp>()
             ? fill
             : nullptr;
}

static bool hasOwnFills(GenericOp op) {
  return llvm::all_of(op.getDpsInitsMutable(), [&](OpOperand &init) {
    return !op.payloadUsesValueFromOperand(&init) || getOwnFill(init.get());
  });
}

std::optional<SkinnyMatmul>
dtensor::matchSkinny(Operation *op, SkinnySizes &sizes, StringRef &reason) {
  auto refuse = [&](StringRef why) {
    reason = why;
    return std::nullopt;
  };
  auto generic = dyn_cast<GenericOp>(op);
  std::optional<SkinnyMatmul> matmul =
      generic ? SkinnyMatmul::match(generic, 0)
              : SkinnyMatmul::match(cast<compute::GroupedMatmulOp>(op));
  if (!matmul)
    return refuse("it is batched or empty, or is not in bf16 or f16");
  auto hasAtMost = [&](int64_t tokens) {
    return sizes.isAtMost(sizes.getMaxCount(op, matmul->tokenLoops), tokens);
  };
  if (!generic) {
    if (!hasAtMost(SkinnyExperts::getMaxRows(*matmul, sizes.shapes)))
      return refuse("it may have too many rows for its number of groups");
    return matmul;
  }
  if (!hasAtMost(maxSkinnyTokens))
    matmul = SkinnyMatmul::match(generic, 1);
  if (!matmul || !hasAtMost(maxSkinnyTokens))
    return refuse("it may have more than 16 tokens");
  if (!matmul->tokenDims.empty() &&
      matmul->tokenDims.back() > matmul->depthDims.back())
    return refuse("its activations are transposed");
  if (!sizes.isAtMost(sizes.getMaxCount(op, matmul->depthLoops), maxDepth))
    return refuse("its sums may be too long for one block");
  if (!getOwnFill(generic.getOutputs()[0]) || !matmul->startsFromZero())
    return refuse("it adds to another tensor");
  return matmul;
}

//===----------------------------------------------------------------------===//
// Taking ops
//===----------------------------------------------------------------------===//

Gap dtensor::getGap(const DenseSet<Operation *> &members) {
  SmallVector<Operation *> all(members.begin(), members.end());
  return {*llvm::min_element(all, std::mem_fn(&Operation::isBeforeInBlock)),
          all};
}

void dtensor::giveOwnInits(GenericOp op, function_ref<bool(Value)> isPrivate,
                           function_ref<void(Operation *)> erase) {
  for (OpResult result : op->getResults()) {
    OpOperand *init = kernel::getDestination(result);
    auto slice = init->get().getDefiningOp<tensor::ExtractSliceOp>();
    if (!slice || !isPrivate(result))
      continue;
    OpBuilder builder(op);
    init->set(tensor::EmptyOp::create(builder, slice.getLoc(), slice.getType(),
                                      slice.getSizes()));
    if (slice->use_empty())
      erase(slice);
  }
}

/// No work moves across a collective, which must stay where the schedule put
/// it, or across an op with effects other than the checks of a kernel.
static bool endsWindow(Operation *op) {
  return !op || op->hasTrait<OpTrait::IsTerminator>() ||
         isa<collective::StartOpInterface, collective::WaitOp>(op) ||
         !(isa<GenericOp, kernel::DispatchOp, compute::ScatterOp>(op) ||
           isMemoryEffectFree(op));
}

SkinnyGroup::SkinnyGroup(const SkinnyMatmul &first, SkinnySizes &sizes)
    : first(first), sizes(sizes) {
  Operation *op = first.op;
  size_t limit = maxOpsAfter;
  for (; limit < maxOpsAfter + maxOpsBefore && !endsWindow(op->getPrevNode());
       ++limit)
    op = op->getPrevNode();
  for (; window.size() < limit && !endsWindow(op); op = op->getNextNode())
    window.insert(op);
}

/// A reduction comes with the fills that it starts from.
void SkinnyGroup::addMember(Operation *op) {
  members.insert(op);
  if (auto generic = dyn_cast<GenericOp>(op))
    for (auto [total, init] :
         llvm::zip(generic.getRegionOutputArgs(), generic.getOutputs()))
      if (!total.use_empty())
        members.insert(init.getDefiningOp());
}

void SkinnyGroup::addMatmuls() {
  matmuls = {first};
  // An earlier sibling has had its own turn.
  for (Operation *op : llvm::drop_begin(
           llvm::make_range(llvm::find(window, first.op), window.end()))) {
    if (op->getName() != first.op->getName() || !isAvailable(op) ||
        matmuls.size() == maxMatmuls ||
        !llvm::is_contained(op->getOperands(), first.activations->get()))
      continue;
    StringRef reason;
    std::optional<SkinnyMatmul> other = matchSkinny(op, sizes, reason);
    if (other && other->sharesActivationsWith(first))
      matmuls.push_back(*other);
  }
  for (SkinnyMatmul &matmul : matmuls) {
    epilogue.insert(matmul.op);
    addMember(matmul.op);
  }
}

/// Adds the cost of `op` to the prologue's, unless every block cannot afford to
/// compute it.
bool SkinnyGroup::chargeFor(GenericOp op) {
  Dims rows, activations = first.tokenLoops;
  activations.append(first.depthLoops);
  op.getParallelDims(rows);
  if (!sizes.isAtMost(sizes.getMaxCount(op),
                      sizes.getMaxCount(first.op, activations)))
    return false;
  int64_t cost = reductionCost * llvm::count_if(op.getRegionOutputArgs(),
                                                [](BlockArgument total) {
                                                  return !total.use_empty();
                                                });
  AffineExpr maxRows = first.bounds
                           ? sizes.getMaxCount(first.op, first.tokenLoops)
                           : sizes.shapes.constant(maxSkinnyTokens);
  if (cost > 0 && !(hasOwnFills(op) &&
                    sizes.isAtMost(sizes.getMaxCount(op, rows), maxRows)))
    return false;
  if (!sizes.isAtMost(sizes.getMaxCount(op), maxSkinnyTokens))
    for (Operation &each : op.getBody()->without_terminator())
      cost += isa<math::MathDialect>(each.getDialect())   ? mathCost
              : isa<arith::ExtFOp, arith::TruncFOp>(each) ? 0
                                                          : 1;
  if (prologueCost + cost > maxPrologueCost)
    return false;
  prologueCost += cost;
  return true;
}

/// Returns whether the op that makes `tensor` is now a member.
bool SkinnyGroup::addProducer(Value tensor) {
  Operation *op = tensor.getDefiningOp();
  if (members.contains(op) || !isAvailable(op))
    return members.contains(op);
  auto generic = dyn_cast<GenericOp>(op);
  if (!generic)
    return !isa<tensor::InsertSliceOp>(op) && sizes.canTrace(op) &&
           addProducer(op->getOperand(0)) && members.insert(op).second;
  if (isMatmul(generic) || !isTraceable(generic, first.bounds) ||
      !chargeFor(generic))
    return false;
  addMember(op);
  // The terms of a row's reduction may come from the rows of other groups.
  if (first.bounds && generic.getNumReductionLoops() > 0)
    return true;
  for (Value input : generic.getInputs())
    addProducer(input);
  return true;
}

/// Whether a matmul's prologue might take `op`, with the ops between the two.
bool SkinnyGroup::leadsToMatmul(Operation *op) {
  SetVector<Operation *> reached;
  reached.insert(op);
  for (size_t done = 0; done < reached.size(); ++done) {
    auto generic = dyn_cast<GenericOp>(reached[done]);
    if (generic && isMatmul(generic))
      return true;
    if (window.contains(reached[done]) &&
        (generic || isPlainView(reached[done])))
      reached.insert_range(reached[done]->getUsers());
  }
  return false;
}

/// Whether the reduction `op` has the size of a head. The norm of a lone
/// matmul's whole rows is left to the next matmul's prologue, if there is one,
/// since it waits for no other block there.
bool SkinnyGroup::reducesHeads(GenericOp op) {
  Dims terms;
  op.getReductionDims(terms);
  auto width =
      dyn_cast_if_present<AffineConstantExpr>(sizes.getMaxCount(op, terms));
  AffineExpr columns = sizes.shapes.constant(0);
  for (const SkinnyMatmul &matmul : matmuls) {
    AffineExpr own = sizes.getMaxCount(matmul.op, matmul.columnLoops);
    if (!own)
      return false;
    columns = columns + own;
  }
  return width && width.getValue() <= maxHeadWidth &&
         (columns == width ? !leadsToMatmul(op)
                           : width.getValue() % headWidthUnit == 0) &&
         sizes.isAtMost(columns, maxColumnsWithHeads) && hasOwnFills(op);
}

/// The last block of each tile of columns computes all that is gathered from
/// that tile, so `op` must be no larger than the grouped matmul's result.
bool SkinnyGroup::fitsGroups(GenericOp op) {
  AffineExpr columns = sizes.getMaxCount(first.op, first.columnLoops);
  return op.getNumReductionLoops() == 0 &&
         sizes.isAtMost(columns, maxColumnsWithHeads / std::ssize(matmuls)) &&
         sizes.isAtMost(sizes.getMaxCount(op),
                        sizes.getMaxCount(first.op, first.tokenLoops) *
                            columns);
}

bool SkinnyGroup::joinsEpilogue(Operation *op) {
  auto follows = [&](Value tensor) {
    return epilogue.contains(tensor.getDefiningOp()) &&
           !tensor.getDefiningOp<compute::ScatterOp>();
  };
  if (auto generic = dyn_cast<GenericOp>(op)) {
    bool gathers = llvm::any_of(
        generic.getOps<tensor::ExtractOp>(),
        [&](tensor::ExtractOp each) { return follows(each.getTensor()); });
    if (!(gathers || llvm::any_of(generic.getInputs(), follows)) ||
        isMatmul(generic) || !isTraceable(generic, first.bounds))
      return false;
    if (first.bounds)
      return fitsGroups(generic);
    return generic.getNumReductionLoops() == 0 || reducesHeads(generic);
  }
  if (auto scatter = dyn_cast<compute::ScatterOp>(op))
    return follows(scatter.getInputs()[1]);
  return op->getNumOperands() > 0 && follows(op->getOperand(0)) &&
         sizes.canTrace(op);
}

//===----------------------------------------------------------------------===//
// Checking the group
//===----------------------------------------------------------------------===//

/// A view takes no memory, so what is stored for it is the tensor beneath. But
/// if only slices of that tensor are needed outside, they alone are stored.
void SkinnyGroup::findResults() {
  SmallVector<std::pair<Value, Value>> needed;
  DenseSet<Value> wholes;
  for (Operation *op : llvm::make_filter_range(
           window, [&](Operation *each) { return members.contains(each); })) {
    for (Value value : op->getResults()) {
      if (value.use_empty()
              ? isPlainView(op)
              : llvm::all_of(value.getUsers(), [&](Operation *user) {
                  return members.contains(
                      op->getBlock()->findAncestorOpInBlock(*user));
                }))
        continue;
      Value base = value, slice;
      for (; isPlainView(base.getDefiningOp());
           base = base.getDefiningOp()->getOperand(0))
        if (!slice && base.getDefiningOp<tensor::ExtractSliceOp>())
          slice = base;
      needed.emplace_back(base, slice);
      if (!slice)
        wholes.insert(base);
    }
  }
  results.clear();
  for (auto [base, slice] : needed)
    results.insert(wholes.contains(base) ? base : slice);
}

/// Finds a member that needs another through an op that is not a member, or as
/// its weights.
std::optional<SkinnyGroup::Obstacle> SkinnyGroup::findCycle() {
  constexpr StringLiteral reason =
      "an op between it and the matmul must run in another kernel";
  // For each op that depends on a member, one such member.
  DenseMap<Operation *, Operation *> origins;
  for (Operation *op : window) {
    bool isMember = members.contains(op);
    Operation *origin = nullptr;
    op->walk([&](Operation *nested) {
      for (OpOperand &use : nested->getOpOperands()) {
        Operation *source = use.get().getDefiningOp();
        bool isWeights = llvm::any_of(matmuls, [&](const SkinnyMatmul &each) {
          return each.weights == &use;
        });
        if (!origin && (!isMember || isWeights || !members.contains(source)))
          origin = origins.lookup(source);
      }
    });
    if (isMember && origin)
      return {{epilogue.contains(op) && op != first.op ? op : origin, reason}};
    if (isMember || origin)
      origins[op] = isMember ? op : origin;
  }
  return std::nullopt;
}

/// Each result needs memory of its own, which comes from outside.
std::optional<SkinnyGroup::Obstacle> SkinnyGroup::findSharedDestination() {
  DenseSet<Value> taken(results.begin(), results.end());
  for (Value result : results) {
    if (isPlainView(result.getDefiningOp()))
      continue;
    for (Value value = kernel::getDestination(result)->get();
         members.contains(value.getDefiningOp());
         value = kernel::getDestination(value)->get()) {
      auto fill = value.getDefiningOp<GenericOp>();
      bool continuesChain = result.getDefiningOp<tensor::InsertSliceOp>() &&
                            value.getDefiningOp<tensor::InsertSliceOp>();
      if (!(continuesChain || (fill && getFillValue(fill))) ||
          !taken.insert(value).second)
        return {{result.getDefiningOp(), "it updates another op's result"}};
    }
  }
  return std::nullopt;
}

/// Finds a member that the others cannot move down to.
std::optional<SkinnyGroup::Obstacle> SkinnyGroup::findFixedOp() {
  Gap gap = getGap(members);
  if (!gap.obstacle)
    return std::nullopt;
  Operation *op = gap.ordered.back();
  if (op->isBeforeInBlock(gap.deferred.back()))
    for (op = gap.deferred.back(); !members.contains(op);)
      op = op->getNextNode();
  // A matmul's fill goes with it, and the first matmul can do without the ops
  // before it.
  if (auto fill = dyn_cast<GenericOp>(op);
      fill && getOwnFill(fill.getResult(0)))
    op = op->getBlock()->findAncestorOpInBlock(**op->user_begin());
  return {{op == first.op ? gap.ordered.front() : op, gap.obstacle}};
}

bool SkinnyGroup::choose(function_ref<void(const Obstacle &)> onLeftOut) {
  while (true) {
    members.clear();
    epilogue.clear();
    prologueCost = 0;
    addMatmuls();
    addProducer(first.activations->get());
    for (Operation *op : window)
      if (isAvailable(op) && !members.contains(op) && joinsEpilogue(op)) {
        addMember(op);
        epilogue.insert(op);
      }
    findResults();

    std::optional<Obstacle> obstacle = findCycle();
    if (!obstacle)
      obstacle = findSharedDestination();
    if (!obstacle)
      obstacle = findFixedOp();
    if (!obstacle) {
      SkinnyPlan plan;
      plan.matmuls = matmuls;
      obstacle = plan.build(members, results.getArrayRef());
      staged = plan.staged;
    }
    if (!obstacle)
      return true;
    if (!obstacle->op || !leftOut.insert(obstacle->op).second)
      obstacle->op = first.op;
    onLeftOut(*obstacle);
    if (obstacle->op == first.op)
      return false;
  }
}
