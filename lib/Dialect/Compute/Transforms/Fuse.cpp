//===- Fuse.cpp - Merging elementwise generics into their consumers -------===//
//
// Upstream's elementwise fusion does the rewriting. This pass decides where it
// is profitable, in one walk over the function.
//
//===----------------------------------------------------------------------===//

#include "SumsOfMatmuls.h"
#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/DTensor/IR/RecomputationAttrs.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "dtensor/Support/ElementBytes.h"
#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/IR/TypeUtilities.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_FUSEPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using linalg::GenericOp;

/// Limits on a fused op, which keep this pass linear and a kernel's pointers
/// mostly in registers.
static constexpr size_t maxBodyOps = 128;
static constexpr size_t maxOperands = 24;

/// The loops of `op` that index `operand`.
static llvm::SmallBitVector getLoopsOf(GenericOp op, OpOperand *operand) {
  return ~getUnusedDimsBitVector(op.getMatchingIndexingMap(operand));
}

/// The loops of `op` that may run more than once.
static llvm::SmallBitVector getRepeatingLoops(GenericOp op) {
  llvm::SmallBitVector loops(op.getNumLoops());
  for (auto [loop, extent] : llvm::enumerate(op.getStaticLoopRanges()))
    loops[loop] = extent != 1;
  return loops;
}

/// Whether a GEMM library could read the matmul operand `use` directly from the
/// input of `reindex`, which is a transpose or a broadcast.
static bool suitsMatmul(GenericOp reindex, OpOperand *use) {
  if (reindex.getNumDpsInputs() != 1 || getFillValue(reindex))
    return false;
  auto matmul = cast<GenericOp>(use->getOwner());
  OpOperand *source = reindex.getDpsInputOperand(0);
  AffineMap map =
      reindex.getMatchingIndexingMap(source)
          .compose(inversePermutation(reindex.getIndexingMapsArray().back()))
          .compose(matmul.getMatchingIndexingMap(use));
  if (!map.dropZeroResults().isProjectedPermutation())
    return false;

  // The new order of the dimensions must not take more GEMM calls.
  SmallVector<AffineMap> maps = matmul.getIndexingMapsArray();
  MatmulLoops before(maps, matmul.getStaticLoopRanges());
  maps[use->getOperandNumber()] = map;
  MatmulLoops after(maps, matmul.getStaticLoopRanges());
  int extra = std::max(after.left, 1) - std::max(before.left, 1) +
              std::max(after.right, 1) - std::max(before.right, 1);
  if (after.reduced > before.reduced ||
      (extra > 0 && extra + after.batch > std::max(before.batch, 1)))
    return false;

  llvm::SmallBitVector repeating = getRepeatingLoops(matmul);
  llvm::SmallBitVector inResult =
      getLoopsOf(matmul, matmul.getDpsInitOperand(0));
  if ((repeating & ~inResult & getUnusedDimsBitVector(map)).any())
    return false;
  // The innermost dimension must not be a batch dimension, since a GEMM needs a
  // unit stride within each matrix.
  llvm::SmallBitVector batch =
      inResult & getLoopsOf(matmul, matmul.getDpsInputOperand(
                                        1 - use->getOperandNumber()));
  for (AffineExpr expr : llvm::reverse(map.getResults()))
    if (auto loop = dyn_cast<AffineDimExpr>(expr);
        loop && repeating[loop.getPosition()])
      return !batch[loop.getPosition()];
  return true;
}

/// The bytes that `op` reads for each element of its result. A dynamic loop is
/// taken to be long, so that what is broadcast along it counts for little.
static double countBytesRead(GenericOp op) {
  constexpr double longLoop = 1024;
  SmallVector<int64_t> extents = op.getStaticLoopRanges();
  auto getBytes = [](Value value) {
    return static_cast<double>(getElementBytes(getElementTypeOrSelf(value)));
  };
  double total = 0;
  for (OpOperand *input : op.getDpsInputOperands()) {
    double bytes =
        op.payloadUsesValueFromOperand(input) ? getBytes(input->get()) : 0;
    for (int loop : (~getLoopsOf(op, input)).set_bits())
      bytes /= ShapedType::isDynamic(extents[loop])
                   ? longLoop
                   : static_cast<double>(std::max<int64_t>(extents[loop], 1));
    total += bytes;
  }
  op.walk([&](tensor::ExtractOp gather) { total += getBytes(gather); });
  return total;
}

/// Whether the body of `op` is only casts and at most `maxOps` fast ops.
static bool isCheap(GenericOp op, size_t maxOps) {
  size_t count = 0;
  for (Operation &each : op.getBody()->without_terminator()) {
    if (isa<linalg::IndexOp, CastOpInterface>(each))
      continue;
    if (!isa<arith::ArithDialect>(each.getDialect()) ||
        isa<arith::DivFOp, arith::RemFOp, arith::DivSIOp, arith::DivUIOp,
            arith::RemSIOp, arith::RemUIOp, arith::FloorDivSIOp>(each))
      return false;
    ++count;
  }
  return count <= maxOps;
}

static double countBytesWritten(GenericOp op) {
  return static_cast<double>(
      getElementBytes(getElementTypeOrSelf(op.getResult(0))));
}

/// Whether computing `op` in each of its users moves fewer bytes than storing
/// its result. It must also be too cheap for its arithmetic to matter.
static bool isWorthRecomputing(GenericOp op) {
  if (!isCheap(op, /*maxOps=*/7))
    return false;
  double read = countBytesRead(op);
  double written = countBytesWritten(op);
  bool isStoredAnyway = llvm::any_of(op->getUses(), [](OpOperand &use) {
    auto user = dyn_cast<GenericOp>(use.getOwner());
    return !user || isMatmul(user) || user.isDpsInit(&use);
  });
  if (isStoredAnyway)
    return read < written;
  // A stored result is computed in the kernel of its first user, and read by
  // the others.
  auto users = static_cast<double>(op->getResult(0).getNumUses());
  return read * (users - 1) < written * users;
}

/// Whether `op` will vanish into its users, unless it takes in a producer. That
/// holds for a transpose that matmuls can read through, and for a cheap op that
/// widens its input for several users.
static bool willVanish(GenericOp op) {
  if (op.getNumResults() != 1 || op.getNumReductionLoops() > 0 ||
      !op.getIndexingMapsArray().back().isPermutation())
    return false;
  if (llvm::hasSingleElement(*op.getBody()))
    return llvm::all_of(op->getUses(), [&](OpOperand &use) {
      auto user = dyn_cast<GenericOp>(use.getOwner());
      return user && isMatmul(user) && user.isDpsInput(&use) &&
             suitsMatmul(op, &use);
    });
  return !op->hasOneUse() && isWorthRecomputing(op) &&
         countBytesRead(op) < countBytesWritten(op);
}

static bool isWorthFusing(OpOperand *use) {
  auto consumer = cast<GenericOp>(use->getOwner());
  auto producer = use->get().getDefiningOp<GenericOp>();
  if (!producer || producer.getNumResults() != 1 ||
      producer.payloadUsesValueFromOperand(producer.getDpsInitOperand(0)) ||
      !linalg::areElementwiseOpsFusable(use))
    return false;

  if (llvm::hasSingleElement(*producer.getBody()))
    return !isMatmul(consumer) || suitsMatmul(producer, use);

  bool isBroadcast =
      (getRepeatingLoops(consumer) & ~getLoopsOf(consumer, use)).any();
  // A broadcast repeats the arithmetic. One op on one tensor, as in a norm's
  // `1 + weight`, still costs less than a launch.
  bool isTrivial = producer.getNumDpsInputs() <= 1 && isCheap(producer, 1);
  if ((isBroadcast && !isTrivial) || isMatmul(consumer) ||
      willVanish(consumer) ||
      producer->getNumOperands() + consumer->getNumOperands() > maxOperands ||
      producer.getBody()->getOperations().size() +
              consumer.getBody()->getOperations().size() >
          maxBodyOps)
    return false;
  return isBroadcast || producer->hasOneUse() || isWorthRecomputing(producer);
}

/// Returns the op that replaces the owner of `use`, or null if nothing changed.
static GenericOp fuse(RewriterBase &rewriter, OpOperand *use) {
  auto consumer = cast<GenericOp>(use->getOwner());
  auto original = use->get().getDefiningOp<GenericOp>();
  rewriter.setInsertionPoint(consumer);
  // Fuse a clone of the producer, because upstream would add a result to the
  // fused op for a producer that has other users.
  auto producer = cast<GenericOp>(rewriter.clone(*original));
  use->set(producer.getResult(0));

  // Upstream also preserves the producer's result if a loop's extent comes only
  // from its shape. Recomputing would then save nothing.
  FailureOr<linalg::ElementwiseOpFusionResult> fused = failure();
  if (linalg::getPreservedProducerResults(producer, consumer, use).empty())
    fused = linalg::fuseElementwiseOps(rewriter, use);
  if (succeeded(fused)) {
    if (Attribute number = consumer->getAttr(attr_names::recomputation))
      fused->fusedOp->setAttr(attr_names::recomputation, number);
    for (auto [from, to] : fused->replacements)
      rewriter.replaceAllUsesWith(from, to);
    rewriter.eraseOp(consumer);
  } else {
    use->set(original.getResult(0));
  }
  rewriter.eraseOp(producer);
  if (original->use_empty())
    rewriter.eraseOp(original);
  return succeeded(fused) ? cast<GenericOp>(fused->fusedOp) : nullptr;
}

namespace {
/// Follows a walk through a backward from one checkpoint's recomputation to the
/// next. A sum over the layers, such as a shared tensor's gradient, must not
/// be fused across them, since all its terms would then stay alive to the end.
class Recomputations {
public:
  void enter(Operation *op) {
    if (Attribute number = op->getAttr(attr_names::recomputation))
      current = number;
  }
  void leave(Operation *op) { latest[op] = current; }

  /// Whether fusing the producer of `use` into the op that was entered last
  /// would keep more bytes alive during a recomputation.
  bool wouldHoldMore(OpOperand *use) const {
    auto producer = use->get().getDefiningOp<GenericOp>();
    return latest.lookup(producer) != current &&
           countBytesRead(producer) > countBytesWritten(producer);
  }

private:
  Attribute current;
  /// For each op, the last recomputation that had begun there.
  DenseMap<Operation *, Attribute> latest;
};
} // namespace

/// Fuses one producer into `op`, and sets `op` to the op that replaces it.
/// Returns whether there was one to fuse.
static bool fuseOneProducer(RewriterBase &rewriter, GenericOp &op,
                            const Recomputations &recomputations) {
  // Deduplicate operands first: in `x * x`, that may leave `x` with one use.
  rewriter.setInsertionPoint(op);
  if (!isMatmul(op))
    op = linalg::deduplicateOperandsAndRemoveDeadResults(
             rewriter, op, /*removeOutputs=*/false)
             .value_or(op);
  for (OpOperand *use : op.getDpsInputOperands())
    if (isWorthFusing(use) && !recomputations.wouldHoldMore(use))
      if (GenericOp fused = fuse(rewriter, use)) {
        op = fused;
        return true;
      }
  return false;
}

namespace {
struct Fuse : dtensor::impl::FusePassBase<Fuse> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(verifyStraightLine(function)))
      return signalPassFailure();
    // This goes first because it calls `isBeforeInBlock`, whose cached order
    // each fusion invalidates.
    foldSumsOfMatmuls(function, isForGpu);
    IRRewriter rewriter(&getContext());
    Recomputations recomputations;
    for (auto op : llvm::make_early_inc_range(function.getOps<GenericOp>())) {
      recomputations.enter(op);
      while (op.hasPureTensorSemantics() &&
             fuseOneProducer(rewriter, op, recomputations))
        ;
      recomputations.leave(op);
    }
    eraseDeadOps(function);
  }
};
} // namespace
