//===- Buffers.cpp - The origins and lifetimes of buffers -----------------===//

#include "dtensor/Analysis/Buffers.h"

#include "dtensor/Analysis/StrictVerifier.h"
#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"
#include "mlir/Dialect/MemRef/Utils/MemRefUtils.h"

using namespace mlir;
using namespace mlir::dtensor;

LogicalResult dtensor::verifyStraightLine(func::FuncOp function) {
  if (!function.getBody().hasOneBlock())
    return function.emitError("cannot compile '")
           << function.getName() << "': its body must be one block";
  auto isGlobalOp = [](Operation &op) {
    return isa_and_present<DTensorDialect>(op.getDialect()) ||
           llvm::any_of(op.getOperandTypes(), getLayoutAttr) ||
           llvm::any_of(op.getResultTypes(), getLayoutAttr);
  };
  auto asksForLayouts = [](ArrayAttr side) {
    return side && llvm::any_of(side.getAsRange<DictionaryAttr>(),
                                [](DictionaryAttr attrs) {
                                  return attrs.contains(attr_names::layout);
                                });
  };
  if (llvm::any_of(function.front(), isGlobalOp) ||
      llvm::any_of(function.getArgumentTypes(), getLayoutAttr) ||
      asksForLayouts(function.getArgAttrsAttr()) ||
      asksForLayouts(function.getResAttrsAttr()))
    return function.emitError("'")
           << function.getName()
           << "' is not partitioned; run --dtensor-spmd first";
  WalkResult result = function.walk([&](Operation *op) -> WalkResult {
    if (failed(verifyStrictly(op)))
      return WalkResult::interrupt();
    if (isa<func::CallOp>(op))
      return op->emitError("cannot compile a call; --dtensor-spmd inlines all "
                           "but recursive and external ones");
    if (op == function ||
        isa<func::FuncOp, kernel::DispatchOp>(op->getParentOp()) ||
        (flow::isRegion(op->getParentOp()) &&
         llvm::none_of(op->getResultTypes(), llvm::IsaPred<TensorType>)) ||
        llvm::none_of(op->getResultTypes(), llvm::IsaPred<ShapedType>))
      return WalkResult::advance();
    return op->emitError("cannot compile '")
           << op->getName() << "' inside '" << op->getParentOp()->getName()
           << "': only scalars may be computed in a nested region";
  });
  return failure(result.wasInterrupted());
}

void dtensor::eraseDeadOps(func::FuncOp function) {
  for (Operation &op :
       llvm::make_early_inc_range(llvm::reverse(function.front())))
    if (isOpTriviallyDead(&op))
      op.erase();
}

Value dtensor::getWrittenArgument(OpOperand &use) {
  auto terminator = dyn_cast<func::ReturnOp>(use.getOwner());
  if (!terminator)
    return nullptr;
  auto function = terminator.getParentOp();
  std::optional<unsigned> index = getIndex(
      function.getResultAttr(use.getOperandNumber(), attr_names::writes));
  return index && *index < function.getNumArguments()
             ? function.getArgument(*index)
             : nullptr;
}

bool dtensor::isDense(MemRefType type) {
  return type.getLayout().isIdentity() ||
         type.areTrailingDimsContiguous(type.getRank()) ||
         memref::isStaticShapeAndContiguousRowMajor(type);
}

Value dtensor::allocateLike(OpBuilder &builder, Location loc, Value buffer) {
  return memref::AllocOp::create(
      builder, loc, memref::getMixedSizes(builder, loc, buffer),
      cast<MemRefType>(buffer.getType()).getElementType());
}

Value dtensor::copyToDense(OpBuilder &builder, Location loc, Value buffer) {
  Value copy = allocateLike(builder, loc, buffer);
  memref::CopyOp::create(builder, loc, buffer, copy);
  MemRefType type =
      MemRefType::Builder(cast<MemRefType>(buffer.getType())).setLayout({});
  return builder.createOrFold<memref::CastOp>(loc, type, copy);
}

Value dtensor::getWholeSource(Value buffer) {
  while (isa_and_nonnull<memref::CastOp, memref::CollapseShapeOp,
                         memref::ExpandShapeOp>(buffer.getDefiningOp()))
    buffer = buffer.getDefiningOp()->getOperand(0);
  return buffer;
}

memref::AllocOp dtensor::getWholeAllocation(Value buffer) {
  return getWholeSource(buffer).getDefiningOp<memref::AllocOp>();
}

/// Adds the lifetimes of the buffers that `block` takes or allocates.
static void addLifetimes(Block &block, DenseMap<Value, Lifetime> &lifetimes) {
  DenseMap<Value, Value> owners;
  auto addOwner = [&](Value buffer) {
    owners[buffer] = buffer;
    lifetimes.try_emplace(buffer);
  };
  for (Value argument : block.getArguments())
    if (isa<MemRefType>(argument.getType()))
      addOwner(argument);
  for (Operation &op : block) {
    if (auto alloc = dyn_cast<memref::AllocOp>(op)) {
      addOwner(alloc);
    } else if (auto view = dyn_cast<ViewLikeOpInterface>(op)) {
      if (Value owner = owners.lookup(view.getViewSource()))
        owners[view.getViewDest()] = owner;
    } else {
      op.walk([&](Operation *nested) {
        for (Value operand : nested->getOperands()) {
          if (Value owner = owners.lookup(operand)) {
            Lifetime &lifetime = lifetimes[owner];
            lifetime = {lifetime.first ? lifetime.first : &op, &op};
          }
        }
      });
    }
  }
}

DenseMap<Value, Lifetime> dtensor::findLifetimes(func::FuncOp function) {
  DenseMap<Value, Lifetime> lifetimes;
  for (Block *block : flow::getHostBlocks(function))
    addLifetimes(*block, lifetimes);
  return lifetimes;
}
