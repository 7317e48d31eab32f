//===- BucketSlots.cpp - Writing directly into a bucket -------------------===//

#include "BucketSlots.h"

#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;
using namespace mlir::dtensor;
using memref::SubViewOp;

/// If `start` sends a bucket, returns its slots: disjoint subviews of a 1-D
/// buffer, each of which has one user. Otherwise returns nothing.
static SmallVector<SubViewOp> findSlots(collective::StartOpInterface start) {
  auto bucket = start.getInput().getDefiningOp<memref::AllocOp>();
  if (!bucket || bucket.getType().getRank() != 1 ||
      !bucket.getType().hasStaticShape())
    return {};
  SmallVector<SubViewOp> slots;
  for (Operation *user : bucket->getUsers()) {
    if (user == start || isa<collective::WaitOp>(user))
      continue;
    auto slot = dyn_cast<SubViewOp>(user);
    if (!slot || slot->getNumOperands() != 1 || !slot.hasUnitStride() ||
        slot.getType().getRank() != 1 || !slot->hasOneUse() ||
        slot->user_begin()->getBlock() != start->getBlock() ||
        start->isBeforeInBlock(*slot->user_begin()))
      return {};
    slots.push_back(slot);
  }
  llvm::sort(slots, [](SubViewOp lhs, SubViewOp rhs) {
    return lhs.getStaticOffset(0) < rhs.getStaticOffset(0);
  });
  int64_t end = 0;
  for (SubViewOp slot : slots) {
    if (slot.getStaticOffset(0) < end)
      return {};
    end = slot.getStaticOffset(0) + slot.getStaticSize(0);
  }
  return slots;
}

/// Returns the init operand of the one op that writes `buffer`, looking through
/// reshapes. Returns null if the allocation has any other use than that write
/// and the one use of `buffer`.
static OpOperand *findOnlyWrite(Value buffer) {
  memref::AllocOp alloc = getWholeAllocation(buffer);
  if (!alloc || !alloc.getResult().hasNUses(2) ||
      !alloc.getType().hasStaticShape() || alloc.getType().getRank() < 2)
    return nullptr;
  for (; buffer != alloc; buffer = buffer.getDefiningOp()->getOperand(0))
    if (!buffer.hasOneUse())
      return nullptr;
  for (OpOperand &use : alloc->getUses())
    if (Operation *writer = use.getOwner();
        isa<linalg::GenericOp, kernel::DispatchOp>(writer) &&
        cast<DestinationStyleOpInterface>(writer).isDpsInit(&use))
      return &use;
  return nullptr;
}

static void computeInSlot(SubViewOp slot) {
  Operation *copy = *slot->user_begin();
  if (!kernel::isCopy(copy) || copy->getOperand(1) != slot)
    return;
  OpOperand *write = findOnlyWrite(copy->getOperand(0));
  if (!write)
    return;
  Operation *alloc = write->get().getDefiningOp();
  Operation *bucket = slot.getSource().getDefiningOp();
  if (alloc->isBeforeInBlock(bucket))
    bucket->moveBefore(alloc);
  slot->moveBefore(alloc);
  auto type = cast<MemRefType>(write->get().getType());
  ReassociationIndices all = llvm::to_vector(llvm::seq(type.getRank()));
  OpBuilder builder(alloc);
  write->set(memref::ExpandShapeOp::create(builder, alloc->getLoc(),
                                           type.getShape(), slot, all));
  copy->erase();
}

void dtensor::computeInBucketSlots(func::FuncOp function) {
  for (auto start : function.getOps<collective::StartOpInterface>())
    llvm::for_each(findSlots(start), computeInSlot);
}
