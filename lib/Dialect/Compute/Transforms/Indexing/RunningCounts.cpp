//===- RunningCounts.cpp - The running sum of a histogram -----------------===//

#include "Indexing/RunningCounts.h"

#include "Indexing/Permutations.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace mlir::dtensor;
using arith::CmpIPredicate;
using linalg::GenericOp;

/// Whether `type` holds every count and every bin's number exactly.
static bool isWide(Type type) {
  return type.isIndex() || type.getIntOrFloatBitWidth() >= 32;
}

/// Looks through the casts that change no count.
static Value skipCasts(Value scalar) {
  for (Operation *op; (op = scalar.getDefiningOp()) && isWide(scalar.getType());
       scalar = op->getOperand(0))
    if (!isa<arith::ExtSIOp, arith::TruncIOp, arith::SIToFPOp, arith::FPToSIOp>(
            op) &&
        !(isa<arith::ExtUIOp>(op) && op->getOperand(0).getType().isInteger(1)))
      break;
  return scalar;
}

/// If `op` sums at most `maxTerms` integers for each result, starting from
/// zero, returns the term in its body.
static Value matchSum(GenericOp op, int64_t maxTerms, Shapes &shapes,
                      IndexAnalysis &analysis) {
  Value total = op.getRegionOutputArgs().front(), init = op.getOutputs()[0];
  auto sum = op.getBody()
                 ->getTerminator()
                 ->getOperand(0)
                 .getDefiningOp<arith::AddIOp>();
  if (!sum || !isWide(sum.getType()) || !total.hasOneUse() ||
      *total.user_begin() != sum)
    return nullptr;
  SmallVector<unsigned> loops;
  op.getReductionDims(loops);
  AffineExpr terms = shapes.constant(1);
  for (unsigned loop : loops) {
    auto [tensor, dim] = getIndexedDim(op, loop);
    terms = terms * shapes.getSize(tensor, dim);
  }
  ScalarFacts start =
      analysis.analyzeElement(init, analysis.addPositions(init));
  if (!start.number || analysis.getConstant(*start.number) != 0 ||
      !shapes.isNonNegative(maxTerms - terms))
    return nullptr;
  return sum.getLhs() == total ? sum.getRhs() : sum.getLhs();
}

/// The value in the body of `op` that is the index of `loop`, if no other value
/// that it reads varies along that loop.
static Value findBin(GenericOp op, AffineDimExpr loop,
                     IndexAnalysis &analysis) {
  SmallVector<Value> bins;
  op.walk([&](linalg::IndexOp index) {
    if (index.getDim() == loop.getPosition())
      bins.push_back(index);
  });
  for (OpOperand *input : op.getDpsInputOperands()) {
    std::optional<unsigned> dim =
        op.getMatchingIndexingMap(input).getResultPosition(loop);
    if (!dim)
      continue;
    Indices positions = analysis.addPositions(input->get());
    ScalarFacts element = analysis.analyzeElement(input->get(), positions);
    if (!element.number || !analysis.areEqual(*element.number, positions[*dim]))
      return nullptr;
    bins.push_back(op.getMatchingBlockArgument(input));
  }
  return bins.size() == 1 ? bins.front() : nullptr;
}

/// If `hit` is `key == bin && ...`, and nothing else depends on `bin`, returns
/// the bin's operand of that comparison.
static OpOperand *findComparison(Value bin, Value hit) {
  OpOperand *found = nullptr;
  Value value = bin;
  while (value != hit && value.hasOneUse()) {
    Operation *user = *value.user_begin();
    auto compare = dyn_cast<arith::CmpIOp>(user);
    if (found ? !isa<arith::AndIOp>(user) : !isWide(value.getType()))
      return nullptr;
    if (compare && compare.getPredicate() == CmpIPredicate::eq)
      found = &*value.use_begin();
    else if (!found && !isa<arith::IndexCastOp>(user))
      return nullptr;
    value = user->getResult(0);
  }
  return value == hit ? found : nullptr;
}

Value dtensor::buildRunningCounts(compute::ScanOp scan, int64_t maxKeys,
                                  Shapes &shapes, IndexAnalysis &analysis) {
  if (!scan.hasPureTensorSemantics() || scan.getReduction() != Reduction::Sum)
    return nullptr;
  // Follow the bins back through casts and one sum, to the comparison.
  SmallVector<Operation *> chain;
  Value tensor = scan.getInputs().front();
  std::optional<unsigned> dim = scan.getDim();
  OpOperand *compared = nullptr;
  for (bool isSummed = false; !compared;) {
    auto op = tensor.getDefiningOp<GenericOp>();
    if (!dim || !op || !hasSimpleMaps(op))
      return nullptr;
    chain.push_back(op);
    auto loop = dyn_cast<AffineDimExpr>(
        op.getIndexingMapsArray().back().getResult(*dim));
    Value term = op.getBody()->getTerminator()->getOperand(0);
    if (op.getNumReductionLoops() > 0)
      term = std::exchange(isSummed, true)
                 ? nullptr
                 : matchSum(op, maxKeys, shapes, analysis);
    else if (op.payloadUsesValueFromOperand(op.getDpsInitOperand(0)))
      term = nullptr;
    if (!loop || !term)
      return nullptr;
    term = skipCasts(term);
    if (auto argument = dyn_cast<BlockArgument>(term);
        argument && argument.getOwner() == op.getBody()) {
      OpOperand *input = op.getMatchingOpOperand(argument);
      tensor = input->get();
      dim = op.getMatchingIndexingMap(input).getResultPosition(loop);
      continue;
    }
    Value bin = isSummed ? findBin(op, loop, analysis) : nullptr;
    compared = bin ? findComparison(bin, term) : nullptr;
    if (!compared)
      return nullptr;
  }

  // Others may need the histogram itself, so it is not changed in place.
  OpBuilder builder(scan);
  IRMapping copies;
  for (Operation *op : llvm::reverse(chain))
    builder.clone(*op, copies);
  copies.lookup(compared->getOwner()->getResult(0))
      .getDefiningOp<arith::CmpIOp>()
      .setPredicate(compared->getOperandNumber() == 0 ? CmpIPredicate::uge
                                                      : CmpIPredicate::ule);
  return copies.lookup(scan.getInputs().front());
}
