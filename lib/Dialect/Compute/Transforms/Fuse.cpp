//===- Fuse.cpp - Merging elementwise generics into their consumers -------===//
//
// Upstream's elementwise fusion does the rewriting. This pass decides where it
// is profitable, in one walk over the function.
//
//===----------------------------------------------------------------------===//

#include "SumsOfMatmuls.h"
#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "mlir/Dialect/Linalg/Transforms/Transforms.h"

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
  if (!map.isProjectedPermutation(/*allowZeroInResults=*/true))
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

/// Whether recomputing `op` is cheaper than reading its result. That holds if
/// it only extends a float, or selects among broadcast values, as one-hot does.
static bool isCheaperThanItsResult(GenericOp op) {
  if (op.getBody()->getOperations().size() == 2 &&
      isa<arith::ExtFOp>(op.getBody()->front()))
    return true;
  constexpr size_t maxOps = 8;
  llvm::SmallBitVector repeating = getRepeatingLoops(op);
  return op.getBody()->getOperations().size() <= maxOps &&
         llvm::all_of(
             op.getBody()->without_terminator(),
             [](Operation &each) {
               return isa<linalg::IndexOp, arith::IndexCastOp, arith::AddIOp,
                          arith::CmpIOp, arith::SelectOp>(each);
             }) &&
         llvm::all_of(op.getDpsInputOperands(), [&](OpOperand *input) {
           return (repeating & ~getLoopsOf(op, input)).any();
         });
}

namespace {
enum class Fusion : uint8_t {
  None,
  /// The consumer computes the value for itself.
  Recompute,
  /// The consumer computes the value, and stores it for later users.
  Share,
};
} // namespace

/// The ops that precede the consumer being fused into. `isBeforeInBlock` would
/// renumber the whole block after each insertion.
using EarlierOps = DenseSet<Operation *>;

static Fusion chooseFusion(OpOperand *use, const EarlierOps &earlier) {
  auto consumer = cast<GenericOp>(use->getOwner());
  auto producer = use->get().getDefiningOp<GenericOp>();
  if (!producer || producer.getNumResults() != 1 ||
      producer.payloadUsesValueFromOperand(producer.getDpsInitOperand(0)) ||
      !linalg::areElementwiseOpsFusable(use))
    return Fusion::None;

  if (llvm::hasSingleElement(*producer.getBody()))
    return !isMatmul(consumer) || suitsMatmul(producer, use) ? Fusion::Recompute
                                                             : Fusion::None;

  bool isBroadcast =
      (getRepeatingLoops(consumer) & ~getLoopsOf(consumer, use)).any();
  if (isBroadcast || isMatmul(consumer) ||
      producer->getNumOperands() + consumer->getNumOperands() > maxOperands ||
      producer.getBody()->getOperations().size() +
              consumer.getBody()->getOperations().size() >
          maxBodyOps)
    return Fusion::None;
  if (producer->hasOneUse() || isCheaperThanItsResult(producer))
    return Fusion::Recompute;

  bool isFirstUse = llvm::all_of(producer->getUses(), [&](OpOperand &other) {
    Operation *user =
        consumer->getBlock()->findAncestorOpInBlock(*other.getOwner());
    return &other == use || (user != consumer && !earlier.contains(user));
  });
  return isFirstUse && consumer.getNumReductionLoops() > 0 &&
                 consumer.getMatchingIndexingMap(use).isPermutation()
             ? Fusion::Share
             : Fusion::None;
}

/// Returns the op that replaces the owner of `use`, or null if nothing changed.
static GenericOp fuse(RewriterBase &rewriter, OpOperand *use, Fusion fusion,
                      EarlierOps &earlier) {
  auto consumer = cast<GenericOp>(use->getOwner());
  auto original = use->get().getDefiningOp<GenericOp>();
  rewriter.setInsertionPoint(consumer);
  // Fuse a clone of the producer, because upstream would add a result to the
  // fused op for a producer that has other users.
  GenericOp producer = original;
  if (fusion == Fusion::Recompute) {
    producer = cast<GenericOp>(rewriter.clone(*original));
    use->set(producer.getResult(0));
  }

  // Upstream also preserves the producer's result if a loop's extent comes only
  // from its shape. Recomputing would then save nothing.
  FailureOr<linalg::ElementwiseOpFusionResult> fused = failure();
  if (fusion == Fusion::Share ||
      linalg::getPreservedProducerResults(producer, consumer, use).empty())
    fused = linalg::fuseElementwiseOps(rewriter, use);
  if (succeeded(fused)) {
    for (auto [from, to] : fused->replacements)
      rewriter.replaceAllUsesWith(from, to);
    rewriter.eraseOp(consumer);
  } else {
    use->set(original.getResult(0));
  }
  if (producer != original)
    rewriter.eraseOp(producer);
  if (original->use_empty()) {
    earlier.erase(original);
    rewriter.eraseOp(original);
  }
  return succeeded(fused) ? cast<GenericOp>(fused->fusedOp) : nullptr;
}

/// Fuses one producer into `op`. Returns the new op, or null if none was fused.
static GenericOp fuseOneProducer(RewriterBase &rewriter, GenericOp op,
                                 EarlierOps &earlier) {
  // Deduplicate operands first: in `x * x`, that may leave `x` with one use.
  rewriter.setInsertionPoint(op);
  if (!isMatmul(op))
    op = linalg::deduplicateOperandsAndRemoveDeadResults(
             rewriter, op, /*removeOutputs=*/false)
             .value_or(op);
  for (OpOperand *use : op.getDpsInputOperands())
    if (Fusion fusion = chooseFusion(use, earlier); fusion != Fusion::None)
      if (GenericOp fused = fuse(rewriter, use, fusion, earlier))
        return fused;
  return nullptr;
}

namespace {
struct Fuse : dtensor::impl::FusePassBase<Fuse> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(verifyStraightLine(function)))
      return signalPassFailure();
    // This goes first because it calls `isBeforeInBlock`, whose cached order
    // each fusion invalidates.
    foldSumsOfMatmuls(function);
    IRRewriter rewriter(&getContext());
    EarlierOps earlier;
    for (Operation &next : llvm::make_early_inc_range(function.front())) {
      // Fusion replaces `next`, so find its replacement through the following
      // op.
      Operation *after = next.getNextNode();
      for (auto op = dyn_cast<GenericOp>(next);
           op && op.hasPureTensorSemantics();)
        op = fuseOneProducer(rewriter, op, earlier);
      if (after)
        earlier.insert(after->getPrevNode());
    }
    eraseDeadOps(function);
  }
};
} // namespace
