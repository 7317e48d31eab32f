//===- Cluster.cpp - Moving ops on tensors together -----------------------===//

#include "Cluster.h"

#include "../PassDetail.h"
#include "dtensor/Analysis/BufferBounds.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "dtensor/Dialect/DTensor/IR/RecomputationAttrs.h"
#include "dtensor/Support/ElementBytes.h"
#include "mlir/IR/Remarks.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::dtensor;

/// How many bytes a fusion may keep alive for each byte that it saves. This
/// lets the kernel that adds up a column sum's 512 tiles round the sum too.
static constexpr double maxHeldPerSavedByte = 512;

bool dtensor::isLaunch(Operation *op) {
  if (auto generic = dyn_cast<linalg::GenericOp>(op))
    return !op->hasOneUse() || getStartingFill(*op->use_begin()) != generic;
  return isa<DestinationStyleOpInterface>(op) &&
         !isa<tensor::InsertSliceOp>(op);
}

bool dtensor::isCollective(Operation *op) {
  return isa<collective::StartOpInterface, collective::WaitOp>(op);
}

double dtensor::countBytes(ValueRange tensors, Shapes &shapes) {
  double total = 0;
  for (Value tensor : tensors) {
    auto bytes =
        static_cast<double>(getElementBytes(getElementTypeOrSelf(tensor)));
    for (auto [dim, size] : llvm::enumerate(shapes.getShape(tensor))) {
      if (!Shapes::dependsOnlyOnSizes(size))
        size = BufferBounds(
                   tensor.getParentRegion()->getParentOfType<func::FuncOp>(),
                   shapes)
                   .getMaxSize(tensor, static_cast<int64_t>(dim));
      if (!size)
        return std::numeric_limits<double>::infinity();
      bytes *=
          static_cast<double>(shapes.evaluate(size, Sizes::Sample::Typical));
    }
    total += bytes;
  }
  return total;
}

/// Looks through slices and reshapes.
static Value getViewed(Value tensor) {
  while (!tensor.getDefiningOp<DestinationStyleOpInterface>())
    if (OpOperand *source = kernel::getDestination(tensor))
      tensor = source->get();
    else
      break;
  return tensor;
}

/// The tensors whose memory `op` takes over: its inits, and the arguments of
/// the function whose new values it computes.
static SmallVector<Value> getOverwritten(Operation *op) {
  SmallVector<Value> tensors;
  if (auto styled = dyn_cast<DestinationStyleOpInterface>(op))
    for (Value init : styled.getDpsInits())
      if (Value tensor = getViewed(init);
          !tensor.getDefiningOp<tensor::EmptyOp>())
        tensors.push_back(tensor);
  for (OpOperand &use : op->getUses())
    if (Value argument = getWrittenArgument(use))
      tensors.push_back(argument);
  return tensors;
}

namespace {

/// Some ops, and the tensors that they read.
class OpSet {
public:
  void insert(Operation *op) {
    ops.insert(op);
    op->walk([&](Operation *nested) {
      for (Value operand : nested->getOperands())
        if (isa<TensorType>(operand.getType()))
          read.insert(getViewed(operand));
    });
  }

  /// Whether `op` must stay after these ops. It may use a result. Or it may
  /// overwrite what they read, which would take a copy in the other order.
  bool precedes(Operation *op) const {
    if (ops.empty())
      return false;
    bool usesResult = false;
    op->walk([&](Operation *nested) {
      for (Value operand : nested->getOperands())
        usesResult |= ops.contains(operand.getDefiningOp());
    });
    return usesResult || llvm::any_of(getOverwritten(op), [&](Value tensor) {
             return read.contains(tensor);
           });
  }

private:
  DenseSet<Operation *> ops;
  DenseSet<Value> read;
};

} // namespace

Gap::Gap(Operation *first, ArrayRef<Operation *> members) {
  OpSet ofMembers, ofDeferred;
  for (Operation *op = first; ordered.size() < members.size() && !obstacle;
       op = op->getNextNode()) {
    if (llvm::is_contained(members, op)) {
      if (ofDeferred.precedes(op))
        obstacle = "another op must run between them";
      ofMembers.insert(op);
      ordered.push_back(op);
      continue;
    }
    crossesCollective |= isCollective(op);
    changesOverlap |= isCollective(op) && llvm::any_of(deferred, isLaunch);
    numCrossed += isLaunch(op);
    if (!ofMembers.precedes(op) && !ofDeferred.precedes(op))
      continue;
    // The schedule has placed the collectives, and effects keep their order. A
    // check in a kernel only records its failure, so it can move.
    if (isCollective(op))
      obstacle = "a collective must run between them";
    else if (!isa<linalg::GenericOp, kernel::DispatchOp>(op) &&
             !isMemoryEffectFree(op))
      obstacle = "an op with effects must run between them";
    ofDeferred.insert(op);
    deferred.push_back(op);
  }
}

bool Gap::areIndependent(ArrayRef<Operation *> earlier, Operation *next) {
  OpSet ofEarlier, ofNext;
  ofNext.insert(next);
  for (Operation *op : earlier)
    ofEarlier.insert(op);
  return !ofEarlier.precedes(next) &&
         llvm::none_of(earlier,
                       [&](Operation *op) { return ofNext.precedes(op); });
}

bool Gap::hoist(Operation *op) const {
  DenseSet<Operation *> needed{op};
  SmallVector<Operation *> moved;
  for (Operation *each = op; each != ordered.back();
       each = each->getPrevNode()) {
    if (!each)
      return false;
    if (!needed.contains(each))
      continue;
    if (each != op && (isLaunch(each) || !isMemoryEffectFree(each) ||
                       isa<tensor::InsertSliceOp>(each)))
      return false;
    moved.push_back(each);
    each->walk([&](Operation *nested) {
      for (Value operand : nested->getOperands())
        needed.insert(operand.getDefiningOp());
    });
  }
  if (llvm::any_of(deferred,
                   [&](Operation *each) { return needed.contains(each); }))
    return false;
  for (Operation *each : moved)
    each->moveAfter(ordered.back());
  return true;
}

/// Whether `op` only gives another name to its first operand, or to a part.
static bool isView(Operation *op) {
  return op->getNumResults() == 1 &&
         getViewed(op->getResult(0)) != op->getResult(0);
}

/// Whether an op of `block` that satisfies `predicate` reads `tensor`, in its
/// body or through views included.
static bool hasReader(Value tensor, Block *block,
                      function_ref<bool(Operation *)> predicate) {
  return llvm::any_of(tensor.getUsers(), [&](Operation *user) {
    if (isView(user))
      return hasReader(user->getResult(0), block, predicate);
    return !isa<tensor::DimOp>(user) &&
           predicate(block->findAncestorOpInBlock(*user));
  });
}

/// The number of the checkpoint's run that `op`, or an op within it, is part
/// of.
static Attribute getRecomputation(Operation *op) {
  Attribute number;
  op->walk([&](Operation *nested) {
    if (Attribute own = nested->getAttr(attr_names::recomputation))
      number = own;
  });
  return number;
}

/// Whether `first` would pass a checkpoint's run on its way down to `last`.
static bool passesRecomputation(Operation *first, Operation *last) {
  Attribute own = getRecomputation(first);
  for (Operation *op = first; op != last; op = op->getNextNode())
    if (Attribute number = getRecomputation(op); number && number != own)
      return true;
  return false;
}

// This compares what is alive while the last member runs, before and after. The
// results of the deferred ops count as alive in both, since those ops run next.
bool Gap::holdsTooMuch(Shapes &shapes, double savedBytes) const {
  if (numCrossed == 0)
    return false;
  Operation *last = ordered.back();
  Block *block = last->getBlock();
  SetVector<Value> tensors;
  for (Operation *op : llvm::concat<Operation *const>(ordered, deferred))
    op->walk([&](Operation *nested) {
      for (Value value :
           llvm::concat<Value>(nested->getOperands(), nested->getResults())) {
        Operation *source = getViewed(value).getDefiningOp();
        if (isa<RankedTensorType>(value.getType()) && source &&
            source->getBlock() == block && source != last &&
            !llvm::is_contained(deferred, source) &&
            !isa<tensor::EmptyOp>(source) &&
            !source->hasTrait<OpTrait::ConstantLike>())
          tensors.insert(getViewed(value));
      }
    });
  // Such a tensor counts as the result that replaces it.
  for (Operation *member : ordered)
    for (Value tensor : getOverwritten(member))
      tensors.remove(tensor);

  SmallVector<Value> held, freed;
  for (Value tensor : tensors) {
    Operation *source = tensor.getDefiningOp();
    bool wasAlive = hasReader(tensor, block, [&](Operation *reader) {
      return !reader->isBeforeInBlock(last);
    });
    // A result that only members read takes no memory.
    bool isAlive = !llvm::is_contained(ordered, source) ||
                   hasReader(tensor, block, [&](Operation *reader) {
                     return !llvm::is_contained(ordered, reader);
                   });
    if (wasAlive != isAlive)
      (isAlive ? held : freed).push_back(tensor);
  }
  double heldBytes = countBytes(held, shapes);
  double freedBytes = countBytes(freed, shapes);
  if (heldBytes <= freedBytes + maxBytesKeptAlive)
    return false;
  // A checkpoint asks to spend time for the sake of memory.
  return heldBytes > freedBytes + maxHeldPerSavedByte * savedBytes ||
         passesRecomputation(ordered.front(), last);
}

Operation *Gap::makeRoom() const {
  Operation *last = ordered.back();
  for (Operation *op : llvm::reverse(deferred))
    op->moveAfter(last);
  return last->getNextNode();
}

void dtensor::remarkOnMissedFusion(Operation *op, Operation *other,
                                   StringRef reason) {
  auto missed = remark::missed(
      op->getLoc(),
      remark::RemarkOpts::name("fusion").category("dtensor-fusion"));
  if (!missed)
    return;
  auto place = other->getLoc()->findInstanceOf<FileLineColLoc>();
  missed << remark::reason("not fused with the op at {0}:{1}: {2}",
                           place ? place.getFilename().getValue()
                                 : StringRef("?"),
                           place ? place.getLine() : 0, reason);
}
