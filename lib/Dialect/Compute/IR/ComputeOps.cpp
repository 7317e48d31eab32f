//===- ComputeOps.cpp - Ops that linalg cannot express --------------------===//

#include "dtensor/Dialect/Compute/IR/LibraryOps.h"

#include "dtensor/Dialect/DTensor/IR/GraphFile.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::compute;

#include "dtensor/Dialect/Compute/IR/ComputeDialect.cpp.inc"

#define GET_OP_CLASSES
#include "dtensor/Dialect/Compute/IR/ComputeOps.cpp.inc"

void ComputeDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "dtensor/Dialect/Compute/IR/ComputeOps.cpp.inc"
      >();
  addInterfaces<dtensor::GraphBytecodeInterface>();
}

static ShapedType typeOf(Value value) {
  return cast<ShapedType>(value.getType());
}

/// The shape of operand `index` of an op that works along `dim`. For a
/// scatter's indices, that is their shape after broadcasting.
static SmallVector<int64_t> getFullShape(Operation *op, unsigned index,
                                         size_t dim) {
  SmallVector<int64_t> shape(typeOf(op->getOperand(index)).getShape());
  if (!isa<ScatterOp>(op) || index != 0)
    return shape;
  for (auto [each, size] :
       llvm::enumerate(typeOf(op->getOperand(1)).getShape()))
    if (each != dim && each < shape.size() && shape[each] == 1)
      shape[each] = size;
  return shape;
}

/// Verifies an op that works along `dim`: its operands must agree in the size
/// of every other dimension.
template <typename OpT>
static LogicalResult verifyRows(OpT op, size_t numInputs, size_t numOutputs) {
  if (op.getInputs().size() != numInputs ||
      op.getOutputs().size() != numOutputs)
    return op.emitOpError("takes ")
           << numInputs << " ins and " << numOutputs << " outs";
  ShapedType first = typeOf(op.getInputs().front());
  if (op.getDim() >= first.getShape().size())
    return op.emitOpError("works along dimension ")
           << op.getDimAttr().getInt() << ", which " << first
           << " does not have";
  for (auto [index, operand] : llvm::enumerate(op->getOperands())) {
    SmallVector<int64_t> shape = getFullShape(op, index, op.getDim());
    if (op.getDim() < shape.size())
      shape[op.getDim()] = ShapedType::kDynamic;
    if (failed(verifyCompatibleShape(shape, getFullShape(op, 0, op.getDim()))))
      return op.emitOpError("has operands that differ outside dimension ")
             << op.getDim() << ": " << first << " and " << operand.getType();
    if (!typeOf(operand).getElementType().isSignlessIntOrFloat())
      return op.emitOpError("cannot work on ") << operand.getType();
  }
  return success();
}

static LogicalResult verifySameShape(Operation *op, Value lhs, Value rhs) {
  if (succeeded(verifyCompatibleShape(lhs.getType(), rhs.getType())))
    return success();
  return op->emitOpError("needs one shape for ")
         << lhs.getType() << " and " << rhs.getType();
}

static LogicalResult verifyElements(Operation *op, Value value, Type expected) {
  if (getElementTypeOrSelf(value) == expected)
    return success();
  return op->emitOpError("needs elements of type ")
         << expected << " in " << value.getType();
}

LogicalResult TopKOp::verify() {
  if (failed(verifyRows(*this, 1, 2)))
    return failure();
  Value input = getInputs()[0], values = getOutputs()[0],
        indices = getOutputs()[1];
  int64_t size = typeOf(input).getDimSize(getDim());
  int64_t k = typeOf(values).getDimSize(getDim());
  if (ShapedType::isStatic(size) && k > size)
    return emitOpError("cannot take ") << k << " of " << size << " values";
  return failure(
      failed(verifySameShape(*this, values, indices)) ||
      failed(verifyElements(*this, values, getElementTypeOrSelf(input))) ||
      failed(verifyElements(*this, indices, Builder(*this).getI64Type())));
}

LogicalResult ScanOp::verify() {
  if (failed(verifyRows(*this, 1, 1)))
    return failure();
  if (dtensor::isIdempotent(getReduction()))
    return emitOpError("takes a sum or a product, not ")
           << stringifyReduction(getReduction());
  Value input = getInputs()[0], output = getOutputs()[0];
  return failure(
      failed(verifySameShape(*this, input, output)) ||
      failed(verifyElements(*this, output, getElementTypeOrSelf(input))));
}

LogicalResult ScatterOp::verify() {
  if (failed(verifyRows(*this, 2, 1)))
    return failure();
  Value indices = getInputs()[0], updates = getInputs()[1];
  if (failed(verifyCompatibleShape(getFullShape(*this, 0, getDim()),
                                   typeOf(updates).getShape())))
    return verifySameShape(*this, indices, updates);
  Type element = getElementTypeOrSelf(getOutputs()[0]);
  if (getAccumulate() && getElementTypeOrSelf(updates) != element)
    element = getWideType(element);
  return failure(
      failed(verifyElements(*this, indices, Builder(*this).getI64Type())) ||
      failed(verifyElements(*this, updates, element)));
}

LogicalResult FallbackOp::verify() {
  if (getIdAttr().getInt() < 0)
    return emitOpError("has the negative id ") << getIdAttr().getInt();
  return success();
}

/// Any dimension can be sharded except `dim`, since the op needs whole rows.
template <typename OpT>
static dtensor::ShardingRule getRowRule(OpT op, bool readsOutputs) {
  dtensor::ShardingRule rule;
  auto dims = rule.addFactors(getFullShape(op, 0, op.getDim()));
  dims[op.getDim()].clear();
  for (OpOperand &input : op.getInputsMutable())
    rule.operands.push_back({&input, dims});
  for (OpOperand &output : op.getOutputsMutable()) {
    rule.operands.push_back({&output, dims, rule.results.size(), readsOutputs});
    rule.results.push_back({dims});
  }
  return rule;
}

dtensor::ShardingRule TopKOp::getShardingRule() {
  return getRowRule(*this, /*readsOutputs=*/false);
}

dtensor::ShardingRule ScanOp::getShardingRule() {
  return getRowRule(*this, /*readsOutputs=*/false);
}

dtensor::ShardingRule ScatterOp::getShardingRule() {
  dtensor::ShardingRule rule = getRowRule(*this, /*readsOutputs=*/true);
  for (auto [factors, size, full] : llvm::zip_equal(
           rule.operands.front().dims, typeOf(getInputs()[0]).getShape(),
           getFullShape(*this, 0, getDim())))
    if (size != full)
      factors.clear();
  rule.isLinear = [adds = getAccumulate()](dtensor::Reduction kind,
                                           const llvm::SmallBitVector &terms) {
    bool commutes = !adds || kind == dtensor::Reduction::Sum ||
                    kind == dtensor::Reduction::Avg;
    return commutes && !terms[0] && terms[1] && terms[2];
  };
  return rule;
}

using Effects = SmallVectorImpl<MemoryEffects::EffectInstance>;

static void getBufferEffects(DestinationStyleOpInterface op, Effects &effects) {
  for (OpOperand &operand : op->getOpOperands()) {
    if (!isa<MemRefType>(operand.get().getType()))
      continue;
    effects.emplace_back(MemoryEffects::Read::get(), &operand);
    if (op.isDpsInit(&operand))
      effects.emplace_back(MemoryEffects::Write::get(), &operand);
  }
}

void TopKOp::getEffects(Effects &out) { getBufferEffects(*this, out); }
void ScanOp::getEffects(Effects &out) { getBufferEffects(*this, out); }
void ScatterOp::getEffects(Effects &out) { getBufferEffects(*this, out); }
void FallbackOp::getEffects(Effects &out) { getBufferEffects(*this, out); }
void GroupedMatmulOp::getEffects(Effects &out) { getBufferEffects(*this, out); }
void ConvolutionOp::getEffects(Effects &out) { getBufferEffects(*this, out); }
void AttentionOp::getEffects(Effects &out) { getBufferEffects(*this, out); }
void AttentionBackwardOp::getEffects(Effects &out) {
  getBufferEffects(*this, out);
}
