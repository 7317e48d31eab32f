//===- Loops.cpp - One form for scf.for and scf.while ---------------------===//

#include "Loops.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace mlir::dtensor;
using namespace mlir::flow;
using arith::CmpIOp;
using arith::CmpIPredicate;

/// What is assumed of a loop whose count depends on data.
static constexpr int64_t unknownTrips = 16;

/// Copies the ops of `block` for these `arguments`, and returns the operands of
/// its terminator.
static SmallVector<Value> cloneBlock(OpBuilder &builder, Block &block,
                                     ValueRange arguments) {
  IRMapping mapping;
  mapping.map(block.getArguments(), arguments);
  for (Operation &op : block.without_terminator())
    builder.clone(op, mapping);
  return llvm::map_to_vector(
      block.getTerminator()->getOperands(),
      [&](Value value) { return mapping.lookupOrDefault(value); });
}

/// Creates a loop that carries `inits`, and moves `b` into its body.
static scf::WhileOp startLoop(ImplicitLocOpBuilder &b, ValueRange inits) {
  auto loop = scf::WhileOp::create(b, inits.getTypes(), inits);
  b.createBlock(&loop.getBefore(), {}, inits.getTypes(),
                SmallVector<Location>(inits.size(), b.getLoc()));
  return loop;
}

static int64_t estimateTrips(scf::ForOp op, Shapes &shapes) {
  AffineExpr length =
      shapes.lift(op.getUpperBound()) - shapes.lift(op.getLowerBound());
  std::optional<int64_t> step = getConstantIntValue(op.getStep());
  if (!step || !Shapes::dependsOnlyOnSizes(length))
    return unknownTrips;
  return std::max<int64_t>(
      shapes.evaluate(length.ceilDiv(*step), Sizes::Sample::Typical), 1);
}

static FailureOr<RotatedLoop> rotate(scf::ForOp op, Shapes &shapes) {
  constexpr StringLiteral message = "the step of a loop must be positive";
  ImplicitLocOpBuilder b(op.getLoc(), op);
  Value begin = op.getLowerBound(), end = op.getUpperBound();
  Value step = op.getStep();
  if (getConstantIntValue(step).value_or(1) < 1)
    return emitError(op.getLoc(), message);
  Value enters = b.createOrFold<CmpIOp>(
      op.getUnsignedCmp() ? CmpIPredicate::ult : CmpIPredicate::slt, begin,
      end);
  if (!getConstantIntValue(step)) {
    Value zero = arith::ConstantOp::create(b, b.getZeroAttr(step.getType()));
    Value advances = CmpIOp::create(b, CmpIPredicate::sgt, step, zero);
    cf::AssertOp::create(b, advances, message);
    enters = arith::AndIOp::create(b, enters, advances);
  }

  SmallVector<Value> inits = {begin};
  llvm::append_range(inits, op.getInitArgs());
  RotatedLoop loop = {startLoop(b, inits), enters, estimateTrips(op, shapes)};
  if (auto bounds = getConstantIntValues({begin, end});
      bounds && 0 <= bounds->front() && bounds->front() < bounds->back())
    loop.range = b.getDenseI64ArrayAttr(*bounds);
  Value counter = loop.op.getBeforeArguments().front();
  SmallVector<Value> next =
      cloneBlock(b, *op.getBody(), loop.op.getBeforeArguments());
  next.insert(next.begin(), arith::AddIOp::create(b, counter, step));
  // The next count may overflow, but what is left of the range cannot.
  Value left = arith::SubIOp::create(b, end, counter);
  scf::ConditionOp::create(b, CmpIOp::create(b, CmpIPredicate::ult, step, left),
                           next);
  op.replaceAllUsesWith(loop.op.getResults().drop_front());
  return loop;
}

static RotatedLoop rotate(scf::WhileOp op) {
  ImplicitLocOpBuilder b(op.getLoc(), op);
  SmallVector<Value> first = cloneBlock(b, *op.getBeforeBody(), op.getInits());
  scf::WhileOp loop = startLoop(b, ValueRange(first).drop_front());
  SmallVector<Value> next =
      cloneBlock(b, *op.getBeforeBody(),
                 cloneBlock(b, *op.getAfterBody(), loop.getBeforeArguments()));
  scf::ConditionOp::create(b, next.front(), ValueRange(next).drop_front());
  op.replaceAllUsesWith(loop.getResults());
  return {loop, first.front(), unknownTrips};
}

FailureOr<RotatedLoop> flow::rotateLoop(Operation *loop, Shapes &shapes) {
  auto counted = dyn_cast<scf::ForOp>(loop);
  FailureOr<RotatedLoop> rotated =
      counted ? rotate(counted, shapes) : rotate(cast<scf::WhileOp>(loop));
  if (succeeded(rotated))
    shapes.erase(loop);
  return rotated;
}
