//===- PrepareUpdates.cpp - Updates that bufferize in place, and fast -----===//

#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_PREPAREUPDATESPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

static bool isReshape(Operation *op) {
  return isa<tensor::CastOp, tensor::CollapseShapeOp, tensor::ExpandShapeOp>(
      op);
}

static bool isView(Operation *op) {
  return isReshape(op) || isa<tensor::ExtractSliceOp>(op);
}

/// Builds the inverse of `op`, applied to `result`. For a reshape that is the
/// opposite reshape, and for `insert_slice` an `extract_slice`. For
/// `extract_slice`, it inserts `result` back into the source.
static Value undo(OpBuilder &builder, Operation *op, Value result) {
  Location loc = op->getLoc();
  Value source = op->getOperand(0);
  auto type = cast<TensorType>(source.getType());
  return TypeSwitch<Operation *, Value>(op)
      .Case([&](tensor::InsertSliceOp insert) {
        return tensor::ExtractSliceOp::create(
            builder, loc, insert.getSourceType(), result,
            insert.getMixedOffsets(), insert.getMixedSizes(),
            insert.getMixedStrides());
      })
      .Case([&](tensor::ExtractSliceOp slice) {
        return tensor::InsertSliceOp::create(
            builder, loc, result, source, slice.getMixedOffsets(),
            slice.getMixedSizes(), slice.getMixedStrides());
      })
      .Case([&](tensor::ExpandShapeOp expand) {
        return tensor::CollapseShapeOp::create(
            builder, loc, type, result, expand.getReassociationIndices());
      })
      .Case([&](tensor::CollapseShapeOp collapse) {
        return tensor::ExpandShapeOp::create(
            builder, loc, type, result, collapse.getReassociationIndices(),
            tensor::getMixedSizes(builder, loc, source));
      })
      .Default([&](Operation *) {
        return tensor::CastOp::create(builder, loc, type, result);
      });
}

static Value copyTensor(OpBuilder &builder, Location loc, Value tensor) {
  return bufferization::AllocTensorOp::create(
      builder, loc, cast<RankedTensorType>(tensor.getType()), ValueRange(),
      tensor);
}

/// Follows `value` back through reshapes and destination-style ops, to the
/// tensor that they update.
static Value findUpdated(Value value) {
  while (Operation *op = value.getDefiningOp()) {
    if (isReshape(op))
      value = op->getOperand(0);
    else if (auto update = dyn_cast<DestinationStyleOpInterface>(op))
      value = update.getTiedOpOperand(cast<OpResult>(value))->get();
    else
      break;
  }
  return value;
}

/// --dtensor-decompose put a copy before each `insert_slice`, for a producer to
/// fuse with. If the inserted value is an update of the slice that it replaces,
/// the copy would only make One-Shot see a conflict. This function bypasses
/// such copies, and returns their insertions, which will be no-ops on buffers.
static DenseSet<Operation *> putUpdatedSlicesBack(func::FuncOp function) {
  DenseSet<Operation *> idle;
  for (auto insert : function.getOps<tensor::InsertSliceOp>()) {
    Operation *copy = insert.getSource().getDefiningOp();
    if (!copy || !kernel::isCopy(copy))
      continue;
    Value updated = copy->getOperand(0);
    auto slice = findUpdated(updated).getDefiningOp<tensor::ExtractSliceOp>();
    if (slice && slice.getSource() == insert.getDest() &&
        updated.getType() == insert.getSourceType() &&
        slice.isSameAs(insert, isEqualConstantIntOrValue)) {
      insert.getSourceMutable().set(updated);
      idle.insert(insert);
    }
  }
  return idle;
}

/// One-Shot treats even a no-op insertion as a write, and would copy a slice
/// that is read after it. This makes such reads extract the slice from the
/// insertion's result instead.
static void readSlicesAnew(func::FuncOp function,
                           const DenseSet<Operation *> &idle) {
  DenseSet<Operation *> later;
  auto isLater = [&](OpOperand &use) {
    return later.contains(
        function.front().findAncestorOpInBlock(*use.getOwner()));
  };
  for (Operation &next : llvm::reverse(function.front())) {
    if (idle.contains(&next)) {
      OpBuilder builder(next.getNextNode());
      Value anew = next.getResult(0);
      for (Operation *op = &next; op && (idle.contains(op) || isReshape(op));
           op = op->getOperand(0).getDefiningOp()) {
        anew = undo(builder, op, anew);
        op->getOperand(0).replaceUsesWithIf(anew, isLater);
      }
    }
    later.insert(&next);
  }
}

/// Copies each argument that the function updates (see `dtensor.writes`) once,
/// at the start, so that the updates of its slices need no copies of their own.
static void copyUpdatedArguments(func::FuncOp function) {
  OpBuilder builder(function.getBody());
  for (OpOperand &result : function.front().getTerminator()->getOpOperands()) {
    auto argument = dyn_cast<BlockArgument>(findUpdated(result.get()));
    if (!argument || !isa<RankedTensorType>(argument.getType()) ||
        getIndex(function.getResultAttr(result.getOperandNumber(),
                                        attr_names::writes)) !=
            argument.getArgNumber())
      continue;
    Value copy = copyTensor(builder, argument.getLoc(), argument);
    argument.replaceAllUsesExcept(copy, copy.getDefiningOp());
  }
}

namespace {
/// One-Shot compares each read of a buffer with each write, once for every op,
/// so a long chain of updates takes it cubic time or more. This cuts a chain
/// into short ones with `to_buffer` and `to_tensor`, which hand the buffer over
/// to a tensor that One-Shot considers unrelated.
class ChainCutter {
public:
  ChainCutter(MLIRContext *context, unsigned maxUpdates)
      : builder(context), maxUpdates(maxUpdates) {}

  void visit(Operation *op);

private:
  /// A set of tensors that bufferize to one buffer, or to slices of it, if
  /// One-Shot inserts no copies.
  struct Chain {
    unsigned updates = 0;
    bool isLeavingSlice = false, isHandedOver = false;
  };
  struct Link {
    size_t chain = 0;
    bool isWhole = true;
  };

  Link getLink(Value tensor);
  void handOver(Value tensor);
  void leaveSlice(Value part);

  OpBuilder builder;
  unsigned maxUpdates;
  SmallVector<Chain> chains;
  DenseMap<Value, Link> links;
};
} // namespace

ChainCutter::Link ChainCutter::getLink(Value tensor) {
  auto [found, isNew] = links.try_emplace(tensor, Link{chains.size()});
  if (isNew)
    chains.emplace_back();
  return found->second;
}

/// Starts a new chain at `tensor`. The `to_buffer` counts as a write, so
/// One-Shot ensures that the buffer is writable and that no earlier tensor is
/// read from it afterwards.
void ChainCutter::handOver(Value tensor) {
  auto type = cast<TensorType>(tensor.getType());
  builder.setInsertionPointAfterValue(tensor);
  auto buffer = bufferization::ToBufferOp::create(
      builder, tensor.getLoc(),
      bufferization::getMemRefTypeWithStaticIdentityLayout(type), tensor,
      /*read_only=*/false);
  Value next = bufferization::ToTensorOp::create(builder, tensor.getLoc(), type,
                                                 buffer, /*restrict=*/true,
                                                 /*writable=*/true);
  tensor.replaceAllUsesExcept(next, buffer);
}

/// Returns the `insert_slice` after `op` that writes `slice` back, or null.
static tensor::InsertSliceOp findPutBack(tensor::ExtractSliceOp slice,
                                         Operation *op) {
  for (Operation *user : slice.getSource().getUsers())
    if (auto insert = dyn_cast<tensor::InsertSliceOp>(user);
        insert && insert.getDest() == slice.getSource() &&
        slice.isSameAs(insert, isEqualConstantIntOrValue) &&
        op->isBeforeInBlock(insert))
      return insert;
  return nullptr;
}

/// `handOver` needs a whole tensor, but `part` is a slice. So this inserts
/// `part` back into its source early, and extracts it again. A slice that was
/// never going to be inserted back is copied instead.
void ChainCutter::leaveSlice(Value part) {
  builder.setInsertionPointAfterValue(part);
  SmallVector<OpOperand *> uses(llvm::make_pointer_range(part.getUses()));
  auto replacePart = [&](Value value) {
    for (OpOperand *use : uses)
      use->set(value);
  };

  // The views that lead to `part`, innermost first, each with the insertion
  // that writes it back, if any.
  SmallVector<std::pair<Operation *, tensor::InsertSliceOp>> views;
  for (Value value = part; !getLink(value).isWhole;) {
    Operation *op = value.getDefiningOp();
    if (auto update = dyn_cast<DestinationStyleOpInterface>(op)) {
      value = update.getTiedOpOperand(cast<OpResult>(value))->get();
      continue;
    }
    auto slice = dyn_cast<tensor::ExtractSliceOp>(op);
    views.emplace_back(op, slice ? findPutBack(slice, part.getDefiningOp())
                                 : nullptr);
    if (slice && !views.back().second)
      return replacePart(copyTensor(builder, part.getLoc(), part));
    value = op->getOperand(0);
  }

  Value value = part;
  for (Operation *view : llvm::make_first_range(views))
    value = undo(builder, view, value);
  for (auto [view, putBack] : llvm::reverse(views)) {
    if (putBack)
      putBack.getDestMutable().set(value);
    Operation *again = builder.clone(*view);
    again->setOperand(0, value);
    value = again->getResult(0);
  }
  replacePart(value);
}

void ChainCutter::visit(Operation *op) {
  if (isView(op)) {
    Link link = getLink(op->getOperand(0));
    links[op->getResult(0)] = {link.chain, link.isWhole && isReshape(op)};
    return;
  }
  auto update = dyn_cast<DestinationStyleOpInterface>(op);
  if (!update || !update.hasPureTensorSemantics())
    return;
  for (OpResult result : op->getResults()) {
    OpOperand *old = update.getTiedOpOperand(result);
    Link link = getLink(old->get());
    Chain &chain = chains[link.chain];
    if (chain.isHandedOver) {
      // The buffer now belongs to a later chain. One-Shot cannot see that, so a
      // second update of the old tensor must work on a copy.
      builder.setInsertionPoint(op);
      old->set(copyTensor(builder, op->getLoc(), old->get()));
      continue;
    }
    links[result] = link;
    if (++chain.updates >= maxUpdates && link.isWhole) {
      chain.isHandedOver = true;
      handOver(result);
    } else if (chain.updates / 2 >= maxUpdates &&
               !std::exchange(chain.isLeavingSlice, true)) {
      leaveSlice(result);
    }
  }
}

namespace {
struct PrepareUpdates : dtensor::impl::PrepareUpdatesPassBase<PrepareUpdates> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(verifyStraightLine(function)))
      return signalPassFailure();
    readSlicesAnew(function, putUpdatedSlicesBack(function));
    eraseDeadOps(function);
    copyUpdatedArguments(function);
    ChainCutter cutter(&getContext(), maxUpdates);
    for (Operation &op : function.front())
      cutter.visit(&op);
  }
};
} // namespace
