//===- BodyTranslator.cpp - Scalar code, on one or many lanes -------------===//

#include "Codegen/BodyTranslator.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::dtensor;

static bool isVector(Value value) { return isa<VectorType>(value.getType()); }

bool dtensor::isSupportedElement(Type type) {
  if (type.isSignlessInteger())
    return llvm::is_contained({1U, 8U, 16U, 32U, 64U},
                              type.getIntOrFloatBitWidth());
  return isa<IndexType, Float16Type, BFloat16Type, Float32Type, Float64Type>(
      type);
}

LogicalResult BodyTranslator::verify(Operation *root) {
  WalkResult walked =
      root->walk<WalkOrder::PreOrder>([](Operation *op) -> WalkResult {
        if (!isa_and_nonnull<arith::ArithDialect, math::MathDialect>(
                op->getDialect()) &&
            !isa<scf::IfOp, scf::YieldOp, cf::AssertOp, memref::LoadOp,
                 tensor::ExtractOp, linalg::IndexOp, linalg::YieldOp>(op))
          return op->emitError("cannot generate code for '")
                 << op->getName() << "'";
        if (auto gather = dyn_cast<tensor::ExtractOp>(op);
            gather && !isa<BlockArgument>(gather.getTensor()))
          return op->emitOpError("must read an operand of a dispatch");
        for (Type type : op->getResultTypes())
          if (!isSupportedElement(type))
            return op->emitError("cannot generate code for values of type ")
                   << type;
        return WalkResult::advance();
      });
  return failure(walked.wasInterrupted());
}

LogicalResult BodyTranslator::verify(Block &body) {
  return success(
      llvm::all_of(body, [](Operation &op) { return succeeded(verify(&op)); }));
}

void BodyTranslator::bindIndex(Value original, Value first, const Size &step) {
  if (lanes == 1 || step == 0)
    return bind(original, first);
  Value offsets = builder.mul(builder.iota(first.getType(), lanes),
                              builder.broadcast(builder.i64(step), lanes));
  bind(original, builder.add(builder.broadcast(first, lanes), offsets));
  if (step == 1)
    firstLanes[original] = first;
}

Value BodyTranslator::lookup(Value original) const {
  Value local = values.lookup(original);
  return local ? local : context.getHostValues().getScalar(original);
}

Values BodyTranslator::unify(ValueRange operands) {
  int64_t count = llvm::any_of(operands, isVector) ? lanes : 1;
  return llvm::map_to_vector<4>(
      operands, [&](Value value) { return builder.broadcast(value, count); });
}

Value BodyTranslator::masked(Value condition) {
  if (!mask)
    return condition;
  Values pair = unify({mask, condition});
  return builder.both(pair[0], pair[1]);
}

Values BodyTranslator::translate(Block &block) {
  for (Operation &op : block.without_terminator())
    if (op.getNumResults() == 0 || !values.contains(op.getResult(0)))
      translate(&op);
  return llvm::map_to_vector<4>(block.getTerminator()->getOperands(),
                                [&](Value value) { return lookup(value); });
}

void BodyTranslator::translate(Operation *op) {
  if (auto constant = dyn_cast<arith::ConstantOp>(op)) {
    bind(constant, builder.constant(constant.getValue()));
  } else if (auto assertion = dyn_cast<cf::AssertOp>(op)) {
    Value hasFailed = masked(builder.negate(lookup(assertion.getArg())));
    if (isVector(hasFailed))
      hasFailed = vector::ReductionOp::create(
          builder, vector::CombiningKind::OR, hasFailed);
    context.reportIf(builder, hasFailed, op, assertion.getMsg());
  } else if (auto branch = dyn_cast<scf::IfOp>(op)) {
    translateBranch(branch);
  } else if (isa<memref::LoadOp, tensor::ExtractOp>(op)) {
    translateLoad(op);
  } else {
    translateArithmetic(op);
    trackConsecutive(op);
  }
}

void BodyTranslator::translateBranch(scf::IfOp op) {
  Value condition = lookup(op.getCondition());
  auto translateIf = [&](Value taken, Region &region) {
    if (region.empty())
      return Values();
    llvm::SaveAndRestore narrowed(mask, masked(taken));
    return translate(region.front());
  };
  Values ifTrue = translateIf(condition, op.getThenRegion());
  Values ifFalse = translateIf(builder.negate(condition), op.getElseRegion());
  for (auto [result, a, b] :
       llvm::zip_equal(op.getResults(), ifTrue, ifFalse)) {
    Values operands = unify({condition, a, b});
    bind(result, builder.select(operands[0], operands[1], operands[2]));
  }
}

void BodyTranslator::translateLoad(Operation *op) {
  const View &view = context.getHostValues().getView(op->getOperand(0));
  Value offset = builder.i64(0),
        inBounds = builder.integer(builder.getI1Type(), 1);
  // Track whether the lanes read consecutive addresses, so that a row of an
  // embedding table is a plain vector load instead of a gather.
  Value firstOffset = offset;
  int64_t numConsecutive = 0;
  for (auto [original, size, stride] : llvm::zip_equal(
           op->getOperands().drop_front(), view.sizes, view.strides)) {
    // Freeze the index, so that poison (such as from converting a huge float to
    // an integer) cannot make the bounds check undefined.
    Value index = LLVM::FreezeOp::create(builder, lookup(original));
    Values check = unify({inBounds, index, builder.i64(size)});
    inBounds = builder.both(check[0], builder.inRange(check[1], check[2]));
    Values terms = unify({offset, index, builder.i64(stride)});
    offset = builder.add(terms[0], builder.mul(terms[1], terms[2]));

    Value first = index;
    if (isVector(index))
      first = stride == 1 && ++numConsecutive == 1 ? firstLanes.lookup(original)
                                                   : nullptr;
    firstOffset =
        first && firstOffset
            ? builder.add(firstOffset, builder.mul(first, builder.i64(stride)))
            : nullptr;
  }
  Value address = builder.address(view.pointer, view.element,
                                  firstOffset ? firstOffset : offset);
  bind(op->getResult(0), builder.load(address, view.element,
                                      isVector(offset) ? lanes : 1, inBounds));
}

void BodyTranslator::trackConsecutive(Operation *op) {
  if (!isa<arith::AddIOp, arith::SubIOp>(op))
    return;
  Value moving = op->getOperand(0), fixed = op->getOperand(1);
  bool isSum = isa<arith::AddIOp>(op);
  if (isSum && !firstLanes.contains(moving))
    std::swap(moving, fixed);
  Value first = firstLanes.lookup(moving), shift = lookup(fixed);
  if (!first || isVector(shift))
    return;
  shift = LLVM::FreezeOp::create(builder, shift);
  first = isSum ? builder.add(first, shift) : builder.sub(first, shift);
  bindIndex(op->getResult(0), first, 1);
}

/// Exponentiation by squaring. A negative exponent gives 0 unless the base is 1
/// or -1.
Value BodyTranslator::integerPower(Value base, Value exponent) {
  Type type = base.getType();
  Value zero = builder.zero(type), one = builder.integer(type, 1);
  Value numBits =
      builder.i64(getElementTypeOrSelf(type).getIntOrFloatBitWidth());
  Value power = builder.loop(
      builder.i64(0), numBits, builder.i64(1), {one, base, exponent},
      [&](Value, ValueRange state) {
        Value product = state[0], square = state[1], bits = state[2];
        Value isEven = builder.equal(builder.both(bits, one), zero);
        return Values{
            builder.select(isEven, product, builder.mul(product, square)),
            builder.mul(square, square),
            arith::ShRUIOp::create(builder, bits, one)};
      })[0];
  Value isUnit = builder.equal(math::AbsIOp::create(builder, base), one);
  Value vanishes =
      builder.both(builder.less(exponent, zero), builder.negate(isUnit));
  return builder.select(vanishes, zero, power);
}

/// Replaces each divisor that would trap by 1, in inactive lanes too.
static Value makeSafeDivisor(CodeBuilder &builder, Value dividend,
                             Value divisor, bool isSigned) {
  if (getConstantIntValue(divisor).value_or(0) > 0)
    return divisor;
  Type type = divisor.getType();
  divisor = LLVM::FreezeOp::create(builder, divisor);
  Value traps = builder.equal(divisor, builder.zero(type));
  if (isSigned) {
    int64_t lowest =
        llvm::minIntN(getElementTypeOrSelf(type).getIntOrFloatBitWidth());
    traps = builder.either(
        traps,
        builder.both(builder.equal(divisor, builder.integer(type, -1)),
                     builder.equal(dividend, builder.integer(type, lowest))));
  }
  return builder.select(traps, builder.integer(type, 1), divisor);
}

void BodyTranslator::translateArithmetic(Operation *op) {
  using namespace arith;
  Values operands = unify(llvm::map_to_vector(
      op->getOperands(), [&](Value value) { return lookup(value); }));
  auto translateType = [&](Type type) {
    return CodeBuilder::withLanesOf(operands[0],
                                    CodeBuilder::getRegisterType(type));
  };
  Value result = op->getResult(0);
  Type from = op->getOperand(0).getType(), to = result.getType();

  if (isa<BitcastOp>(op) && from != to)
    return bind(result,
                builder.fromStorage(
                    builder.createOrFold<BitcastOp>(
                        CodeBuilder::withLanesOf(
                            operands[0], CodeBuilder::getStorageType(to)),
                        builder.toStorage(operands[0], from)),
                    to));
  if (isa<ExtFOp, TruncFOp, IndexCastOp, IndexCastUIOp, BitcastOp>(op) &&
      operands[0].getType() == translateType(to))
    return bind(result, builder.roundTo(operands[0], to));
  if (isa<IndexCastOp, IndexCastUIOp>(op)) {
    Type type = translateType(to);
    if (from.isIndex())
      return bind(result, TruncIOp::create(builder, type, operands[0]));
    if (isa<IndexCastOp>(op))
      return bind(result, ExtSIOp::create(builder, type, operands[0]));
    return bind(result, ExtUIOp::create(builder, type, operands[0]));
  }
  if (isa<math::IPowIOp>(op))
    return bind(result, integerPower(operands[0], operands[1]));
  if (isa<math::FPowIOp>(op)) {
    Value exponent =
        SIToFPOp::create(builder, operands[0].getType(), operands[1]);
    return bind(result,
                builder.roundTo(
                    math::PowFOp::create(builder, operands[0], exponent), to));
  }

  bool isSigned = isa<DivSIOp, RemSIOp, CeilDivSIOp, FloorDivSIOp>(op);
  if (isSigned || isa<DivUIOp, RemUIOp, CeilDivUIOp>(op))
    operands[1] = makeSafeDivisor(builder, operands[0], operands[1], isSigned);
  Operation *copy = builder.clone(*op);
  copy->setOperands(operands);
  for (auto [original, translated] :
       llvm::zip_equal(op->getResults(), copy->getResults())) {
    translated.setType(translateType(original.getType()));
    bind(original, isa<SelectOp>(op)
                       ? translated
                       : builder.roundTo(translated, original.getType()));
  }
}
