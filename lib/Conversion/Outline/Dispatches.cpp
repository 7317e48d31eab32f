//===- Dispatches.cpp - Outlining a dispatch by its strategy --------------===//

#include "Outline/Dispatches.h"

#include "dtensor/Dialect/Utils/Generics.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::dtensor;
using kernel::DispatchOp;
using kernel::StrategyKind;
using linalg::GenericOp;

DispatchOutliner::DispatchOutliner(Outliner &outliner, bool hasEpilogues)
    : outliner(outliner), host(outliner.host), values(outliner.getHostValues()),
      hasEpilogues(hasEpilogues) {
  outliner.addPattern<GenericOp>([this](GenericOp op) {
    return unlessInPlace(op, [&] { return emitGeneric(op); });
  });
  outliner.addPattern<DispatchOp>([this](DispatchOp op) -> LogicalResult {
    if (failed(this->outliner.bindBody(op)))
      return failure();
    return unlessInPlace(op, [&] { return emitDispatch(op); });
  });
}

LogicalResult
DispatchOutliner::unlessInPlace(Operation *op,
                                function_ref<LogicalResult()> emit) {
  if (!op->hasAttr(inPlaceAttrName) || !kernel::isCopy(op))
    return emit();
  Value from = values.getView(op->getOperands().front()).pointer;
  Value to = values.getView(op->getOperands().back()).pointer;
  LogicalResult result = success();
  host.onlyIf(LLVM::ICmpOp::create(host, LLVM::ICmpPredicate::ne, from, to),
              [&] { result = emit(); });
  return result;
}

/// Fails with a message unless each result of `op` is computed in its out.
static LogicalResult verifyInPlace(DispatchOp op) {
  Operation *yield = op.getBody()->getTerminator();
  for (auto [value, output] :
       llvm::zip_equal(yield->getOperands(), op.getOutputsMutable()))
    if (kernel::getRoot(value) != op.getArgument(output))
      return yield->emitOpError("must yield values that are computed in the "
                                "outs, in their order");
  return success();
}

/// Fails with a message if a generic of `op` would write over one of its ins.
static LogicalResult verifyInsAreKept(DispatchOp op) {
  for (GenericOp generic : op.getOps<GenericOp>())
    for (Value init : generic.getOutputs())
      if (auto root = dyn_cast<BlockArgument>(kernel::getRoot(init));
          root && root.getArgNumber() < op.getInputs().size())
        return generic.emitOpError(
            "must not write one of the dispatch's ins; --dtensor-decompose "
            "replaces the inits that are not read");
  return success();
}

LogicalResult DispatchOutliner::emitDispatch(DispatchOp op) {
  kernel::StrategyAttr strategy = op.getStrategyAttr();
  if (!strategy)
    return op.emitOpError("has no strategy; run --dtensor-choose-strategies");
  if (failed(verifyInPlace(op)))
    return failure();
  host.setLoc(op.getLoc());
  StrategyKind kind = strategy.getKind();
  if (kind == StrategyKind::SkinnyMatmul || kind == StrategyKind::Scatter)
    return emitPlanned(op);
  if (kind == StrategyKind::SideBySide)
    return emitSideBySide(op);
  for (auto other : op.getOps<DestinationStyleOpInterface>())
    if (!isa<GenericOp, tensor::InsertSliceOp>(*other))
      return other->emitOpError("cannot be in a dispatch with this strategy");
  if (failed(verifyInsAreKept(op)))
    return failure();

  SmallVector<GenericOp> sweeps = getSweeps(*op.getBody());
  if (!op.getRank()) {
    if (sweeps.size() != 1 || kind == StrategyKind::Rows)
      return op.emitOpError("needs a rank, unless it is a single generic");
    return emitGeneric(sweeps.front(), strategy);
  }
  if (kind == StrategyKind::Library && hasEpilogues) {
    if (auto call = FusedMatmul::match(sweeps, values, host)) {
      emitMatmul(*call);
      return success();
    }
  }
  FailureOr<RowNest> rows = RowNest::get(op, values, host);
  return failed(rows) ? failure() : emitRows(*rows);
}

LogicalResult DispatchOutliner::emitSideBySide(DispatchOp op) {
  for (Operation &member : op.getBody()->without_terminator())
    if (!isa<DispatchOp>(member) || isa<DispatchOp>(op->getParentOp()) ||
        !llvm::all_of(member.getOperands(), llvm::IsaPred<BlockArgument>))
      return member.emitOpError(
          "cannot run side by side: only dispatches on the operands can");
  SmallVector<program::MatmulOp> matmuls;
  llvm::SaveAndRestore collecting(group, &matmuls);
  LogicalResult result = success();
  sideBySide(op.getStrategyAttr().getThreads(), [&] {
    for (DispatchOp member : op.getOps<DispatchOp>())
      if (succeeded(result))
        result = emitDispatch(member);
  });
  host.setLoc(op.getLoc());
  host.group(matmuls);
  return result;
}

LogicalResult DispatchOutliner::emitGeneric(GenericOp op,
                                            kernel::StrategyAttr strategy) {
  FailureOr<LoopNest> nest = LoopNest::get(op, values, host);
  if (failed(nest))
    return failure();
  nest->follow(strategy);
  std::optional<Matmul> matmul;
  if (!nest->isEmpty() && isMultiplyAdd(op) &&
      (!strategy || strategy.getKind() == StrategyKind::Library) &&
      llvm::all_of(op.getIndexingMapsArray(), [](AffineMap map) {
        return map.dropZeroResults().isProjectedPermutation();
      }))
    matmul = Matmul::match(*nest);

  for (auto [output, access] :
       llvm::zip_first(op.getDpsInitsMutable(), nest->accesses)) {
    GenericOp fill = getInitFill(output);
    if (!fill)
      continue;
    Value initial = values.getScalar(getFillValue(fill));
    if (matmul && matmul->reducesAtOnce &&
        matchPattern(initial, m_AnyZeroFloat())) {
      matmul->gemm.accumulate = false;
    } else if (!matmul && !nest->isEmpty() && getStartingFill(output)) {
      access.initial = initial;
    } else {
      LogicalResult result = success();
      inOrder([&] { result = emitGeneric(fill); });
      if (failed(result))
        return failure();
    }
  }
  if (matmul)
    emitMatmul({*matmul, nullptr});
  else if (!nest->isEmpty())
    emitNest(*nest);
  return success();
}

void DispatchOutliner::emitMatmul(const FusedMatmul &call) {
  const Matmul &matmul = call.matmul;
  size_t numAccesses = call.bias ? 4 : 3;
  host.forEach(matmul.outerLoops, Position(numAccesses, host.i64(0)),
               [&](const Position &position) {
                 program::MatmulOp op = emitGemm(matmul.at(host, position),
                                                 call.bias, call.activation);
                 if (group && matmul.outerLoops.empty())
                   group->push_back(op);
               });
}
