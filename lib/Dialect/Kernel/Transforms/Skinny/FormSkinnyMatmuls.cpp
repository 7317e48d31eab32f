//===- FormSkinnyMatmuls.cpp - Dispatches for matmuls of a few tokens -----===//

#include "SkinnyGroup.h"
#include "ViewIndices.h"
#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"
#include "dtensor/Dialect/Kernel/Transforms/Passes.h"
#include "dtensor/Dialect/Kernel/Transforms/SkinnyExperts.h"
#include "dtensor/Dialect/Utils/Elementwise.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "dtensor/Dialect/Utils/Remarks.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_FORMSKINNYMATMULSPASS
#include "dtensor/Dialect/Kernel/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using linalg::GenericOp;

/// Whether `tensor` is a view of an argument to which the function gives no new
/// value. Bufferization never writes to such an argument, and never copies it
/// for a slice or for a reshape of contiguous elements.
static bool isConstant(Value tensor, const DenseSet<Value> &written) {
  for (bool isMerged = false; isPlainView(tensor.getDefiningOp());
       tensor = tensor.getDefiningOp()->getOperand(0)) {
    if (isMerged && tensor.getDefiningOp<tensor::ExtractSliceOp>())
      return false;
    isMerged |=
        static_cast<bool>(tensor.getDefiningOp<tensor::CollapseShapeOp>());
  }
  return isa<BlockArgument>(tensor) && !written.contains(tensor);
}

/// Each block looks through all the bounds of a grouped matmul, so it computes
/// them only if that takes at most so many ops each.
static constexpr size_t maxOpsOfBounds = 24;

namespace {

/// Turns a group whose members are chosen into a dispatch.
class DispatchBuilder {
public:
  DispatchBuilder(SkinnyGroup &group, Shapes &shapes)
      : group(group), members(group.members), shapes(shapes) {}

  void build();

private:
  bool isInside(OpOperand &use) const {
    return members.contains(use.getOwner());
  }
  void erase(Operation *op);
  void separateViews();
  bool tryToAdd(Operation *op);
  bool addCopy(GenericOp producer, ArrayRef<OpOperand *> uses);
  void addSideInputs(Operation *consumer);
  void addBounds();

  SkinnyGroup &group;
  DenseSet<Operation *> &members;
  Shapes &shapes;
};

} // namespace

void DispatchBuilder::erase(Operation *op) {
  members.erase(op);
  group.epilogue.erase(op);
  group.window.remove(op);
  shapes.erase(op);
}

/// Gives the other ops their own views of what the dispatch stores, so that no
/// view in it has a user outside.
void DispatchBuilder::separateViews() {
  auto views = llvm::filter_to_vector(group.window, [&](Operation *op) {
    return members.contains(op) && isPlainView(op);
  });
  IRMapping stored;
  SmallVector<Operation *> made;
  for (Operation *view : views) {
    ImplicitLocOpBuilder builder(view->getLoc(), view->getNextNode());
    Value value = view->getResult(0);
    if (group.results.contains(value)) {
      auto slice = cast<tensor::ExtractSliceOp>(view);
      GenericOp copy = buildElementwise(
          builder, value,
          tensor::EmptyOp::create(builder, slice.getType(), slice.getSizes()),
          [](ImplicitLocOpBuilder &, ValueRange elements) {
            return elements[0];
          });
      members.insert(copy);
      stored.map(value, copy.getResult(0));
    } else {
      made.push_back(builder.clone(*view, stored));
    }
    made.push_back(view);
    value.replaceUsesWithIf(stored.lookup(value),
                            [&](OpOperand &use) { return !isInside(use); });
  }
  for (Operation *op : llvm::reverse(made))
    if (op->use_empty())
      erase(op);
}

/// Makes `op` a member, unless the members could then not move together.
bool DispatchBuilder::tryToAdd(Operation *op) {
  members.insert(op);
  return !getGap(members).obstacle || !members.erase(op);
}

/// Makes `uses`, which are in order, read a new member that repeats `producer`.
bool DispatchBuilder::addCopy(GenericOp producer, ArrayRef<OpOperand *> uses) {
  Operation *copy = OpBuilder(uses.front()->getOwner()).clone(*producer);
  if (!tryToAdd(copy)) {
    erase(copy);
    return false;
  }
  for (OpOperand *use : uses)
    use->set(copy->getResult(0));
  if (producer->use_empty())
    erase(producer);
  return true;
}

/// The generic that makes `tensor`, if it is elementwise and writes a new one.
static GenericOp getElementwiseProducer(Value tensor, bool mayGather) {
  auto op = tensor.getDefiningOp<GenericOp>();
  return op && op.getNumResults() == 1 && op.getNumReductionLoops() == 0 &&
                 op.getOutputs()[0].getDefiningOp<tensor::EmptyOp>() &&
                 isTraceable(op, mayGather)
             ? op
             : nullptr;
}

/// Computes the bounds of grouped matmuls in the kernel, such as from offsets.
void DispatchBuilder::addBounds() {
  GenericOp producer = getElementwiseProducer(
      group.matmuls.front().bounds->get(), /*mayGather=*/true);
  if (producer && !members.contains(producer) &&
      llvm::hasNItemsOrLess(*producer.getBody(), maxOpsOfBounds))
    addCopy(producer,
            llvm::map_to_vector(group.matmuls, [](const SkinnyMatmul &matmul) {
              return matmul.bounds;
            }));
}

/// Takes the elementwise producers that only the epilogue needs, such as the
/// position in a cache. A broadcast, or a few integers, are computed again if
/// others need them too, or if a collective lies in between.
void DispatchBuilder::addSideInputs(Operation *consumer) {
  auto styled = dyn_cast<DestinationStyleOpInterface>(consumer);
  if (!isa<GenericOp, compute::ScatterOp>(consumer))
    return;
  for (OpOperand *input : styled.getDpsInputOperands()) {
    GenericOp producer =
        getElementwiseProducer(input->get(), /*mayGather=*/false);
    if (!producer || members.contains(producer))
      continue;
    auto isOnlyForEpilogue = [&] {
      return group.window.contains(producer) &&
             llvm::all_of(producer->getUsers(), [&](Operation *user) {
               auto generic = dyn_cast<GenericOp>(user);
               return group.epilogue.contains(user) &&
                      !(generic && isMatmul(generic)) &&
                      !(isa<compute::ScatterOp, tensor::InsertSliceOp>(user) &&
                        kernel::getDestination(user->getResult(0))->get() ==
                            producer.getResult(0));
             });
    };
    auto type = cast<ShapedType>(input->get().getType());
    bool isCheap =
        llvm::hasSingleElement(*producer.getBody()) ||
        (type.getElementType().isInteger() && type.hasStaticShape() &&
         type.getNumElements() <= maxSkinnyTokens &&
         producer.getNumDpsInputs() <= 1);
    if (isCheap ? addCopy(producer, input)
                : isOnlyForEpilogue() && tryToAdd(producer)) {
      group.epilogue.insert(input->get().getDefiningOp());
      addSideInputs(input->get().getDefiningOp());
    }
  }
}

void DispatchBuilder::build() {
  for (Operation *op : llvm::filter_to_vector(group.window, [&](Operation *op) {
         return isa<GenericOp>(op) && members.contains(op);
       }))
    giveOwnInits(
        cast<GenericOp>(op),
        [&](Value result) { return !group.results.contains(result); },
        [&](Operation *slice) { erase(slice); });
  separateViews();
  for (Operation *op : llvm::filter_to_vector(group.window, [&](Operation *op) {
         return group.epilogue.contains(op) &&
                llvm::none_of(group.matmuls, [&](const SkinnyMatmul &matmul) {
                  return matmul.op == op;
                });
       }))
    addSideInputs(op);
  if (group.matmuls.front().bounds)
    addBounds();
  Gap gap = getGap(members);
  if (gap.obstacle)
    return;
  OpBuilder builder(gap.makeRoom());
  kernel::DispatchOp dispatch =
      kernel::wrapInDispatch(builder, gap.ordered, group.staged.getArrayRef());
  dispatch->setLoc(group.matmuls.front().op->getLoc());
  dispatch.setStrategyAttr(kernel::StrategyAttr::get(
      builder.getContext(), kernel::StrategyKind::SkinnyMatmul, 0, 0));
}

/// Moves the updates that need only arguments to the end of `function`. There
/// the lengths of all layers' caches can be advanced in one launch.
static void sinkUpdatesOfArguments(func::FuncOp function) {
  Operation *terminator = function.front().getTerminator();
  for (Value result : terminator->getOperands())
    if (auto op = result.getDefiningOp<GenericOp>();
        op && op->hasOneUse() && getWrittenArgument(*op->use_begin()) &&
        llvm::all_of(op.getInputs(), llvm::IsaPred<BlockArgument>))
      op->moveBefore(terminator);
}

static void remarkOnMiss(Operation *op, StringRef what, StringRef reason) {
  remark::missed(op->getLoc(),
                 remark::RemarkOpts::name("skinny").category("dtensor-fusion"))
      << remark::reason("{0}: {1}", what, reason);
}

namespace {
struct FormSkinnyMatmuls
    : dtensor::impl::FormSkinnyMatmulsPassBase<FormSkinnyMatmuls> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(verifyStraightLine(function)))
      return signalPassFailure();
    DenseSet<Value> written;
    for (OpOperand &use : function.front().getTerminator()->getOpOperands())
      written.insert(getWrittenArgument(use));
    if (flow::isRegion(function))
      for (BlockArgument argument : function.getArguments())
        if (!function.getArgAttr(argument.getArgNumber(), flow::inputAttrName))
          written.insert(argument);

    SkinnySizes sizes(function);
    SmallVector<Operation *> matmuls;
    for (Operation &op : function.front())
      if (auto generic = dyn_cast<GenericOp>(op);
          generic ? needsMatmulKernel(generic)
                  : isa<compute::GroupedMatmulOp>(op) && op.getNumResults() > 0)
        matmuls.push_back(&op);
    for (Operation *op : matmuls) {
      if (op->getParentOp() != function)
        continue;
      constexpr StringRef isNotSkinny = "not a skinny matmul";
      StringRef reason;
      std::optional<SkinnyMatmul> first = matchSkinny(op, sizes, reason);
      if (!first) {
        remarkOnMiss(op, isNotSkinny, reason);
        continue;
      }
      SkinnyGroup group(*first, sizes);
      if (!group.choose([&](const SkinnyGroup::Obstacle &obstacle) {
            remarkOnMiss(obstacle.op,
                         obstacle.op == op
                             ? isNotSkinny
                             : StringRef("not fused with a skinny matmul"),
                         obstacle.reason);
          }))
        continue;
      for (SkinnyMatmul &matmul : group.matmuls)
        matmul.mark(isConstant(matmul.weights->get(), written));
      DispatchBuilder(group, sizes.shapes).build();
    }
    for (auto op : function.getOps<compute::GroupedMatmulOp>())
      if (std::optional<SkinnyMatmul> matmul = SkinnyMatmul::match(op))
        SkinnyExperts::mark(*matmul, sizes.shapes,
                            isConstant(matmul->weights->get(), written));
    if (!function.getOps<kernel::DispatchOp>().empty())
      sinkUpdatesOfArguments(function);
  }
};
} // namespace
