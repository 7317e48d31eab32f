//===- DispatchOp.cpp - Work that one launch does -------------------------===//

#include "dtensor/Dialect/Kernel/IR/Kernel.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;
using namespace mlir::kernel;
using linalg::GenericOp;

static Type asTensor(Type shaped) {
  auto type = cast<ShapedType>(shaped);
  return RankedTensorType::get(type.getShape(), type.getElementType());
}

LogicalResult DispatchOp::verifyRegions() {
  auto types = llvm::map_to_vector(getOperandTypes(), asTensor);
  if (!llvm::equal(getBody()->getArgumentTypes(), types))
    return emitOpError("needs an argument for each operand, which is a tensor "
                       "of its shape and element type");
  if (!llvm::equal(getBody()->getTerminator()->getOperandTypes(),
                   ArrayRef(types).drop_front(getInputs().size())))
    return emitOpError("must yield a new value for each of its outs");
  bool capturesData = false;
  visitUsedValuesDefinedAbove(getRegion(), getRegion(), [&](OpOperand *use) {
    capturesData |= isa<ShapedType>(use->get().getType());
  });
  if (capturesData)
    return emitOpError("uses a tensor or a buffer that is not an operand");
  return success();
}

void DispatchOp::getEffects(
    SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  for (OpOperand &operand : (*this)->getOpOperands()) {
    if (!isa<MemRefType>(operand.get().getType()))
      continue;
    if (reads(operand))
      effects.emplace_back(MemoryEffects::Read::get(), &operand);
    if (isDpsInit(&operand))
      effects.emplace_back(MemoryEffects::Write::get(), &operand);
  }
}

bool DispatchOp::reads(OpOperand &operand) {
  return llvm::any_of(getArgument(operand).getUses(), [](OpOperand &use) {
    if (auto inner = dyn_cast<DispatchOp>(use.getOwner()))
      return inner.reads(use);
    auto generic = dyn_cast<GenericOp>(use.getOwner());
    return !generic || generic.payloadUsesValueFromOperand(&use);
  });
}

bool kernel::isCopy(Operation *op) {
  if (auto dispatch = dyn_cast<DispatchOp>(op))
    return op->getNumOperands() == 2 &&
           llvm::hasNItems(*dispatch.getBody(), 2) &&
           isCopy(&dispatch.getBody()->front());
  auto generic = dyn_cast<GenericOp>(op);
  return generic && linalg::isaCopyOpInterface(generic);
}

bool kernel::areAccessedElementwise(ArrayRef<OpOperand *> operands) {
  if (operands.empty())
    return true;
  Operation *owner = operands.front()->getOwner();
  if (llvm::any_of(operands,
                   [&](OpOperand *use) { return use->getOwner() != owner; }))
    return false;
  if (auto dispatch = dyn_cast<DispatchOp>(owner)) {
    SmallVector<OpOperand *> inner;
    for (OpOperand *operand : operands)
      llvm::append_range(inner, llvm::make_pointer_range(
                                    dispatch.getArgument(*operand).getUses()));
    // A kernel may run a sweep more than once, and each block of a skinny
    // matmul computes again what it needs.
    StrategyAttr strategy = dispatch.getStrategyAttr();
    return !dispatch.getRank() &&
           !(strategy && strategy.getKind() == StrategyKind::SkinnyMatmul) &&
           areAccessedElementwise(inner);
  }
  auto generic = dyn_cast<GenericOp>(owner);
  return generic && generic.getNumReductionLoops() == 0 &&
         llvm::all_of(operands, [&](OpOperand *operand) {
           AffineMap map = generic.getMatchingIndexingMap(operand);
           for (auto [index, size] :
                llvm::zip_equal(map.getResults(), generic.getShape(operand)))
             if (!isa<AffineDimExpr>(index) && size != 1)
               return false;
           return map.dropZeroResults().isIdentity();
         });
}

OpOperand *kernel::getDestination(Value value) {
  Operation *op = value.getDefiningOp();
  if (auto styled = dyn_cast_if_present<DestinationStyleOpInterface>(op))
    return styled.getTiedOpOperand(cast<OpResult>(value));
  if (isa_and_present<tensor::CastOp, tensor::CollapseShapeOp,
                      tensor::ExpandShapeOp, tensor::ExtractSliceOp>(op))
    return &op->getOpOperand(0);
  return nullptr;
}

Value kernel::getRoot(Value value) {
  while (OpOperand *destination = getDestination(value))
    value = destination->get();
  return value;
}

namespace {

/// Replaces the tensors that a new body takes from outside by its arguments.
class BodyCloser {
public:
  explicit BodyCloser(Block &body) : body(body) {}

  /// Makes the tensor in which `result` is computed an out of the dispatch.
  void addOutput(Value result);
  /// Makes all other tensors from outside ins, but for empty ones.
  void addInputs();

  SmallVector<Value> inputs, outputs;

private:
  bool isInside(Value value) const {
    return body.getParent()->isAncestor(value.getParentRegion());
  }

  Block &body;
};

} // namespace

void BodyCloser::addOutput(Value result) {
  Value root = result;
  while (isInside(root))
    root = getDestination(root)->get();
  outputs.push_back(root);
  Value argument = body.addArgument(root.getType(), root.getLoc());

  // An inserted slice is computed in that tensor too.
  SetVector<OpOperand *> uses;
  auto addUses = [&](Value value) {
    if (OpOperand *destination = getDestination(value))
      uses.insert(destination);
    if (auto insert = value.getDefiningOp<tensor::InsertSliceOp>())
      uses.insert(&insert.getSourceMutable());
  };
  addUses(result);
  for (size_t done = 0; done < uses.size(); ++done) {
    if (uses[done]->get() == root)
      uses[done]->set(argument);
    else if (isInside(uses[done]->get()))
      addUses(uses[done]->get());
  }
}

void BodyCloser::addInputs() {
  DenseMap<Value, Value> arguments;
  for (Operation &member : body) {
    member.walk<WalkOrder::PreOrder>([&](Operation *op) {
      for (OpOperand &use : op->getOpOperands()) {
        Value tensor = use.get();
        if (!isa<TensorType>(tensor.getType()) || isInside(tensor))
          continue;
        auto empty = tensor.getDefiningOp<tensor::EmptyOp>();
        auto styled = dyn_cast<DestinationStyleOpInterface>(op);
        if (empty && styled && styled.isDpsInit(&use)) {
          // The mark keeps CSE from replacing the clone by the original.
          Operation *clone = OpBuilder(&member).clone(*empty);
          clone->setAttr("kernel.private", UnitAttr::get(op->getContext()));
          use.set(clone->getResult(0));
          continue;
        }
        Value &argument = arguments[tensor];
        if (!argument) {
          argument = body.insertArgument(inputs.size(), tensor.getType(),
                                         tensor.getLoc());
          inputs.push_back(tensor);
        }
        use.set(argument);
      }
    });
  }
}

DispatchOp kernel::wrapInDispatch(OpBuilder &builder, ArrayRef<Operation *> ops,
                                  ArrayRef<Value> stored) {
  auto isComputation = [](Operation *op) {
    return isa<DestinationStyleOpInterface>(op) &&
           !isa<tensor::InsertSliceOp>(op);
  };
  auto computations = llvm::filter_to_vector(ops, isComputation);
  Location loc = computations.back()->getLoc();
  // The results are not known until the ops have moved, so the body starts out
  // in a placeholder.
  auto holder = DispatchOp::create(builder, loc, TypeRange(), ValueRange(),
                                   ValueRange(), nullptr, nullptr);
  Block &body = holder.getRegion().emplaceBlock();
  for (Operation *op : ops)
    op->moveBefore(&body, body.end());

  auto isOutside = [&](OpOperand &use) {
    return !holder->isAncestor(use.getOwner());
  };
  BodyCloser closer(body);
  SmallVector<Value> results;
  for (Operation *op : ops)
    for (Value result : op->getResults())
      if (result.use_empty() || llvm::is_contained(stored, result) ||
          llvm::any_of(result.getUses(), isOutside))
        closer.addOutput(results.emplace_back(result));
  closer.addInputs();

  // An empty tensor becomes an allocation, which should not come early.
  for (Value output : closer.outputs)
    if (output.use_empty() && output.getDefiningOp<tensor::EmptyOp>())
      output.getDefiningOp()->moveBefore(holder);
  builder.setInsertionPoint(holder);
  auto dispatch =
      DispatchOp::create(builder, loc, ValueRange(results).getTypes(),
                         closer.inputs, closer.outputs, nullptr, nullptr);
  for (auto [inner, outer] : llvm::zip_equal(results, dispatch.getResults()))
    inner.replaceUsesWithIf(outer, isOutside);
  dispatch.getRegion().takeBody(holder.getRegion());
  holder.erase();
  builder.setInsertionPointToEnd(&body);
  YieldOp::create(builder, loc, results);
  builder.setInsertionPointAfter(dispatch);
  return dispatch;
}
