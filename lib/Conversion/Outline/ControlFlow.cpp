//===- ControlFlow.cpp - Outlining the host's loops and branches ----------===//
//
// These are the members of Outliner for the scf ops that --flow-inline makes.
// A run that only measures (see `flow.measuring`) takes both sides of a branch,
// and runs a loop once.
//
//===----------------------------------------------------------------------===//

#include "Outline/Outliner.h"

#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::dtensor;

static LogicalResult verifyScalars(Operation *op, TypeRange types) {
  for (Type type : types)
    if (!isSupportedElement(type))
      return op->emitError("cannot generate code for values of type ") << type;
  return success();
}

Values Outliner::getScalars(ValueRange originals) const {
  return llvm::map_to_vector<4>(
      originals, [&](Value original) { return values.getScalar(original); });
}

void Outliner::bindScalars(ValueRange originals, ValueRange scalars) {
  for (auto [original, scalar] : llvm::zip_equal(originals, scalars))
    values.bindScalar(original, scalar);
}

LogicalResult Outliner::outlineBlock(Block &planned, Operation *terminator) {
  OpBuilder::InsertionGuard guard(host);
  host.setInsertionPoint(terminator);
  // What is computed here cannot be reused after this block.
  llvm::SaveAndRestore outerIndices(indices);
  llvm::SaveAndRestore outerOperands(indexOperands);
  for (Operation &op : planned.without_terminator()) {
    host.setLoc(op.getLoc());
    if (failed(outline(&op)))
      return failure();
  }
  finishBlock();
  terminator->setOperands(getScalars(planned.getTerminator()->getOperands()));
  return success();
}

LogicalResult Outliner::outlineLoop(scf::WhileOp op) {
  if (failed(verifyScalars(op, op.getOperandTypes())))
    return failure();
  if (!llvm::hasSingleElement(*op.getBeforeBody()) || op.getInits().empty() ||
      op.getConditionOp().getCondition() != op.getBeforeArguments().back() ||
      !llvm::equal(op.getConditionOp().getArgs(),
                   op.getBeforeArguments().drop_back()))
    return op.emitOpError("must only test the last value that it carries");
  finishBlock();
  Value isMeasuring = buildIsMeasuring();
  Values inits = getScalars(op.getInits());
  inits.back() = host.either(inits.back(), isMeasuring);
  auto loop = scf::WhileOp::create(
      host, ValueRange(inits).drop_back().getTypes(), inits,
      [](OpBuilder &test, Location loc, ValueRange state) {
        scf::ConditionOp::create(test, loc, state.back(), state.drop_back());
      },
      [](OpBuilder &body, Location loc, ValueRange) {
        scf::YieldOp::create(body, loc);
      });
  loop->setAttr(flow::regionAttrName, host.getUnitAttr());
  bindScalars(op.getAfterArguments(), loop.getAfterArguments());
  bindScalars(op.getResults(), loop.getResults());
  scf::YieldOp yield = loop.getYieldOp();
  if (failed(outlineBlock(*op.getAfterBody(), yield)))
    return failure();

  OpBuilder::InsertionGuard guard(host);
  host.setInsertionPoint(yield);
  OpOperand &repeats = yield->getOpOperands().back();
  repeats.set(host.both(repeats.get(), host.negate(isMeasuring)));
  return success();
}

LogicalResult Outliner::outlineBranch(scf::IfOp op) {
  if (failed(verifyScalars(op, op.getResultTypes())))
    return failure();
  finishBlock();
  Value isMeasuring = buildIsMeasuring();
  Value condition = values.getScalar(op.getCondition());
  Values results = llvm::map_to_vector<4>(op.getResultTypes(), [&](Type type) {
    return host.zero(CodeBuilder::getRegisterType(type));
  });
  for (auto [side, isTaken] :
       {std::pair(op.thenBlock(), condition),
        std::pair(op.elseBlock(), host.negate(condition))}) {
    if (!side)
      continue;
    auto passOn = [&](OpBuilder &builder, Location loc) {
      scf::YieldOp::create(builder, loc, results);
    };
    host.setLoc(op.getLoc());
    auto branch = scf::IfOp::create(host, host.either(isTaken, isMeasuring),
                                    passOn, passOn);
    branch->setAttr(flow::regionAttrName, host.getUnitAttr());
    if (failed(outlineBlock(*side, branch.thenYield())))
      return failure();
    results.assign(branch.result_begin(), branch.result_end());
  }
  bindScalars(op.getResults(), results);
  return success();
}
