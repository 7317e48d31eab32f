//===- FormSkinnyMatmuls.cpp - Dispatches for matmuls of a few tokens -----===//

#include "SkinnyGroup.h"
#include "ViewIndices.h"
#include "dtensor/Analysis/Buffers.h"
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

static Value buildEmptyLike(OpBuilder &builder, tensor::ExtractSliceOp slice) {
  return tensor::EmptyOp::create(builder, slice.getLoc(), slice.getType(),
                                 slice.getSizes());
}

namespace {

/// Turns a group whose members are chosen into a dispatch.
class DispatchBuilder {
public:
  DispatchBuilder(SkinnyGroup &group, Shapes &shapes)
      : group(group), members(group.members), shapes(shapes) {}

  kernel::DispatchOp build();

private:
  bool isInside(OpOperand &use) const {
    return members.contains(use.getOwner());
  }
  void erase(Operation *op);
  void giveOwnInits();
  void separateViews();
  void addSideInputs(Operation *consumer);
  /// Moves what must follow the members past the last of them, and returns the
  /// members in order.
  SmallVector<Operation *> makeRoom();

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

/// A private generic need not be computed in the slice that it is inserted at.
void DispatchBuilder::giveOwnInits() {
  for (Operation *op : llvm::filter_to_vector(group.window, [&](Operation *op) {
         return isa<GenericOp>(op) && members.contains(op);
       })) {
    for (OpResult result : op->getResults()) {
      OpOperand *init = kernel::getDestination(result);
      auto slice = init->get().getDefiningOp<tensor::ExtractSliceOp>();
      if (!slice || group.results.contains(result))
        continue;
      OpBuilder builder(op);
      init->set(buildEmptyLike(builder, slice));
      if (slice->use_empty())
        erase(slice);
    }
  }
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
      GenericOp copy = buildElementwise(
          builder, value,
          buildEmptyLike(builder, cast<tensor::ExtractSliceOp>(view)),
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

/// Takes the elementwise producers that only the epilogue needs, such as the
/// position in a cache. A broadcast, or a few integers, are computed again if
/// others need them too, or if a collective lies in between.
void DispatchBuilder::addSideInputs(Operation *consumer) {
  auto styled = dyn_cast<DestinationStyleOpInterface>(consumer);
  if (!isa<GenericOp, compute::ScatterOp>(consumer))
    return;
  for (OpOperand *input : styled.getDpsInputOperands()) {
    auto producer = input->get().getDefiningOp<GenericOp>();
    if (!producer || members.contains(producer) ||
        producer.getNumResults() != 1 || producer.getNumReductionLoops() > 0 ||
        !producer.getOutputs()[0].getDefiningOp<tensor::EmptyOp>() ||
        !isTraceable(producer))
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
    if (llvm::hasSingleElement(*producer.getBody()) ||
        (type.getElementType().isInteger() && type.hasStaticShape() &&
         type.getNumElements() <= maxSkinnyTokens &&
         producer.getNumDpsInputs() <= 1)) {
      GenericOp original = producer;
      producer = cast<GenericOp>(OpBuilder(consumer).clone(*original));
      input->set(producer.getResult(0));
      if (original->use_empty())
        erase(original);
    } else if (!isOnlyForEpilogue()) {
      continue;
    }
    members.insert(producer);
    group.epilogue.insert(producer);
    addSideInputs(producer);
  }
}

/// Whether `op` only makes the new value of an argument. That can take the
/// argument's buffer if it comes after the reads of the old value.
static bool isUpdateOfArgument(Operation *op) {
  return isa<GenericOp>(op) && op->hasOneUse() &&
         getWrittenArgument(*op->use_begin());
}

SmallVector<Operation *> DispatchBuilder::makeRoom() {
  Operation *op = group.matmuls.front().op;
  size_t numBefore = llvm::count_if(
      members, [&](Operation *member) { return member->isBeforeInBlock(op); });
  while (numBefore > 0)
    numBefore -= members.contains(op = op->getPrevNode());

  SmallVector<Operation *> ordered;
  SetVector<Operation *> later;
  for (; ordered.size() < members.size(); op = op->getNextNode()) {
    if (members.contains(op)) {
      ordered.push_back(op);
      continue;
    }
    bool follows = isUpdateOfArgument(op);
    op->walk([&](Operation *nested) {
      for (Value operand : nested->getOperands())
        follows |= members.contains(operand.getDefiningOp()) ||
                   later.contains(operand.getDefiningOp());
    });
    if (follows)
      later.insert(op);
  }
  for (Operation *each : later)
    each->moveBefore(op);
  return ordered;
}

kernel::DispatchOp DispatchBuilder::build() {
  giveOwnInits();
  separateViews();
  for (Operation *op : llvm::filter_to_vector(group.window, [&](Operation *op) {
         return group.epilogue.contains(op) &&
                llvm::none_of(group.matmuls, [&](const SkinnyMatmul &matmul) {
                  return matmul.op == op;
                });
       }))
    addSideInputs(op);
  SmallVector<Operation *> ordered = makeRoom();
  OpBuilder builder(ordered.back()->getNextNode());
  kernel::DispatchOp dispatch =
      kernel::wrapInDispatch(builder, ordered, group.storedSums.getArrayRef());
  dispatch->setLoc(group.matmuls.front().op.getLoc());
  dispatch.setStrategyAttr(kernel::StrategyAttr::get(
      builder.getContext(), kernel::StrategyKind::SkinnyMatmul, 0, 0));
  return dispatch;
}

/// Moves the updates that need only arguments to the end of `function`. There
/// the lengths of all layers' caches can be advanced in one launch.
static void sinkUpdatesOfArguments(func::FuncOp function) {
  Operation *terminator = function.front().getTerminator();
  for (Value result : terminator->getOperands())
    if (auto op = result.getDefiningOp<GenericOp>();
        op && isUpdateOfArgument(op) &&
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

    SkinnySizes sizes(function);
    for (auto op : function.getOps<compute::GroupedMatmulOp>())
      SkinnyExperts::mark(op, sizes.shapes,
                          isConstant(op.getInputs()[1], written));
    for (GenericOp op : llvm::filter_to_vector(function.getOps<GenericOp>(),
                                               needsMatmulKernel)) {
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
    if (!function.getOps<kernel::DispatchOp>().empty())
      sinkUpdatesOfArguments(function);
  }
};
} // namespace
