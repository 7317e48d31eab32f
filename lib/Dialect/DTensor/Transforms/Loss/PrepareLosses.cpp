//===- PrepareLosses.cpp - Losses that need not hold their logits ---------===//
//
// Finds the heads that are worth chunking, and removes each reason for their
// logits to exist all at once: a gather, a result, and a saved value.
// ChunkLosses.cpp then divides each rank's own tokens.
//
//===----------------------------------------------------------------------===//

#include "Graph.h"
#include "Loss/HeadGradients.h"
#include "PlacedGraph.h"
#include "dtensor/Dialect/DTensor/IR/DeferralAttrs.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "mlir/IR/TypeUtilities.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_PREPARELOSSESPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// Each chunk reads the weight twice and updates its gradient. With as many
/// tokens as the model is wide, within these limits, the matmuls hide that.
static constexpr int64_t fewestTokens = 256, mostTokens = 1024;
/// Smaller chunks are not worth their launches, nor fewer logits any chunks.
static constexpr int64_t fewestChunkLogits = 1 << 22, fewestLogits = 1 << 24;

/// Whether `head` takes the maximum of each row, as a softmax does.
static bool hasSoftmax(const Head &head) {
  return llvm::any_of(head.ops, [](Operation *op) {
    auto loops = dyn_cast<linalg::LinalgOp>(op);
    return loops && loops.getNumReductionLoops() > 0 &&
           !loops.getBlock()->getOps<arith::MaximumFOp>().empty();
  });
}

/// Into how many chunks to divide `matmul` if it is a head, at the typical
/// sizes. A `tokensPerChunk` that is not 0 overrides the limits above.
static int64_t countChunks(linalg::GenericOp matmul, int64_t tokensPerChunk,
                           Shapes &shapes) {
  Value logits = matmul.getResult(0);
  auto type = cast<RankedTensorType>(logits.getType());
  if (getLayout(type).isPartial())
    return 0;
  SmallVector<int64_t> shape = shapes.getTypicalShape(logits);
  int64_t words = shape.back();
  SmallVector<unsigned> summed;
  matmul.getReductionDims(summed);
  auto [operand, dim] = getIndexedDim(matmul, summed.front());
  int64_t width = shapes.getTypicalShape(operand)[dim];
  shape = llvm::to_vector(getLayout(type).maxShardShape(
      shape, getLayoutAttr(type).getMesh().getShape()));
  int64_t tokens = llvm::product_of(ArrayRef(shape).drop_back());
  if (tokensPerChunk > 0)
    return std::min(llvm::divideCeilSigned(tokens, tokensPerChunk), mostChunks);
  if (words <= width || tokens * words < fewestLogits)
    return 0;
  return std::min({tokens / std::clamp(width, fewestTokens, mostTokens),
                   tokens * words / fewestChunkLogits, mostChunks});
}

namespace {
/// Keeps all the wide tensors of a head in the layout that its matmul gives,
/// even where the plan gathers them.
class HeadSharding {
public:
  HeadSharding(Head &head, Shapes &shapes) : head(head), shapes(shapes) {}

  /// Fails if an op cannot run in that layout.
  LogicalResult choose();
  void apply();

private:
  std::optional<OpSharding> chooseFor(Operation *op, const ShardingRule &rule);

  Head &head;
  Shapes &shapes;
  DenseMap<Value, RankedTensorType> types;
  llvm::MapVector<Operation *, OpSharding> shardings;
};
} // namespace

/// Among the shardings that agree with `types`, the one that disturbs the other
/// operands least.
std::optional<OpSharding> HeadSharding::chooseFor(Operation *op,
                                                  const ShardingRule &rule) {
  auto results = llvm::map_to_vector(op->getResults(), [&](Value result) {
    return Type(types.lookup(result));
  });
  SmallVector<OperandHint> hints;
  for (auto [index, operand] : llvm::enumerate(rule.operands))
    if (Type type = types.lookup(operand.use->get()))
      hints.emplace_back(index, type);
  std::optional<OpSharding> best;
  std::pair<unsigned, unsigned> lowest;
  auto consider = [&](const OpSharding &sharding) {
    if (!llvm::equal(results, sharding.results,
                     [](Type a, Type b) { return !a || a == b; }))
      return;
    std::pair<unsigned, unsigned> changes;
    for (auto [operand, type] :
         llvm::zip_equal(rule.operands, sharding.operands)) {
      Value value = operand.use->get();
      if (types.lookup_or(value, type) != type)
        return;
      if (!operand.isRead || isBlank(value) || head.isWide(value))
        continue;
      changes.first += !isLocalReshard(value.getType(), type);
      changes.second += value.getType() != type;
    }
    if (!best || changes < lowest) {
      best = sharding;
      lowest = changes;
    }
  };
  forEachSharding(op, rule, results, consider, hints);
  return best;
}

LogicalResult HeadSharding::choose() {
  Value logits = head.ops.front()->getResult(0);
  types[logits] = cast<RankedTensorType>(logits.getType());
  for (Operation *op : head.ops) {
    if (isa<RedistributeOp>(op)) {
      Value input = op->getOperand(0), result = op->getResult(0);
      RankedTensorType type = types.lookup_or(input, types.lookup(result));
      types[input] = type;
      types[result] = type;
      continue;
    }
    std::optional<ShardingRule> rule = getShardingRule(op, shapes);
    std::optional<OpSharding> sharding =
        rule && !isPinned(op) ? chooseFor(op, *rule) : std::nullopt;
    if (!sharding)
      return failure();
    for (auto [operand, type] :
         llvm::zip_equal(rule->operands, sharding->operands))
      if (head.isWide(operand.use->get()))
        types[operand.use->get()] = type;
    for (auto [result, type] :
         llvm::zip_equal(op->getResults(), sharding->results))
      if (head.isWide(result) ||
          (getOnlyRounding(result) && !getLayout(type).isPartial()))
        types[result] = type;
    shardings[op] = *sharding;
  }
  return success();
}

void HeadSharding::apply() {
  for (auto &[op, sharding] : shardings)
    if (std::optional<ShardingRule> rule = getShardingRule(op, shapes))
      reshard(op, *rule, sharding, shapes);
  // Skip the redistributes that lead away from a layout and back to it.
  for (Operation *op : llvm::make_first_range(shardings))
    op->walk([&](Operation *inner) {
      for (OpOperand &use : inner->getOpOperands()) {
        Value source = use.get();
        while (auto redistribute = source.getDefiningOp<RedistributeOp>()) {
          source = redistribute.getInput();
          OpBuilder builder(op);
          auto type = cast<RankedTensorType>(use.get().getType());
          if (source.getType() == type)
            use.set(source);
          else if (Value remade = rematerialize(builder, source, type, shapes))
            use.set(remade);
        }
      }
    });
}

/// Like `Head::find`, with the ops that round the weights' gradients.
static std::optional<Head> findHead(linalg::GenericOp matmul, Shapes &shapes) {
  std::optional<Head> head = Head::find(matmul, shapes);
  if (head)
    for (Operation *op : llvm::to_vector(head->ops))
      for (Value result : op->getResults())
        if (Operation *rounding = getOnlyRounding(result))
          head->ops.insert(rounding);
  return head;
}

/// Gives the wide results their own copy of the ops that compute them, and
/// replaces their tangents by zeros.
static void deferResults(func::FuncOp joint, JointSignature signature,
                         const Head &head, Shapes &shapes) {
  SmallVector<OpOperand *> wholes;
  for (OpOperand *result : head.returned)
    wholes.push_back(&skipToLocal(*result));
  cloneWideInputs(wholes, head);
  for (OpOperand *result : head.returned) {
    unsigned index = result->getOperandNumber();
    joint.setResultAttr(index, attr_names::deferred,
                        UnitAttr::get(joint.getContext()));
    for (BlockArgument tangent : signature.getTangents(joint)) {
      if (getIndex(joint.getArgAttr(tangent.getArgNumber(),
                                    attr_names::tangentOf)) != index)
        continue;
      auto builder = OpBuilder::atBlockBegin(&joint.front());
      tangent.replaceAllUsesWith(buildFilledLike(builder, tangent, 0, shapes));
    }
  }
}

namespace {
struct PrepareLossesPass
    : dtensor::impl::PrepareLossesPassBase<PrepareLossesPass> {
  using Base::Base;

  /// The caller can only stand in for a plain tensor.
  bool canDefer(OpOperand *result, JointSignature signature) {
    unsigned index = result->getOperandNumber();
    func::FuncOp function = getOperation();
    return defer && isa<FloatType>(getElementTypeOrSelf(result->get())) &&
           signature.numTangents > 0 && index < signature.numOutputs &&
           function.getResultAttr(index, attr_names::deferrable) &&
           !function.getResultAttr(index, attr_names::distributed) &&
           !getLayout(skipToLocal(*result).get().getType()).isPartial();
  }

  void eraseDeadOps(Shapes &shapes) {
    for (Operation &op :
         llvm::make_early_inc_range(llvm::reverse(getOperation().front())))
      if (!isa<LocalMapOp>(op) && isOpTriviallyDead(&op))
        shapes.erase(&op);
  }

  /// Returns whether `matmul` is a head, in which case ops may have been
  /// erased.
  bool prepare(linalg::GenericOp matmul, JointSignature signature,
               Shapes &shapes) {
    int64_t count = countChunks(matmul, tokensPerChunk, shapes);
    if (count < 2)
      return false;
    std::optional<Head> head = findHead(matmul, shapes);
    if (!head || !hasSoftmax(*head) ||
        !llvm::all_of(
            head->returned,
            [&](OpOperand *result) { return canDefer(result, signature); }) ||
        llvm::any_of(head->ops,
                     [](Operation *op) { return op->hasAttr(chunksAttrName); }))
      return false;
    HeadSharding sharding(*head, shapes);
    if (failed(sharding.choose()))
      return false;
    deferResults(getOperation(), signature, *head, shapes);
    sharding.apply();
    matmul->setAttr(chunksAttrName, Builder(matmul).getI64IntegerAttr(count));
    eraseDeadOps(shapes);
    if (signature.numTangents > 0 && llvm::is_contained(getMatmuls(), matmul))
      if (std::optional<Head> sharded = findHead(matmul, shapes))
        avoidSavingLogits(getOperation(), signature, *sharded, shapes);
    eraseDeadOps(shapes);
    return true;
  }

  SmallVector<linalg::GenericOp> getMatmuls() {
    return llvm::filter_to_vector(getOperation().getOps<linalg::GenericOp>(),
                                  couldBeHead);
  }

  void runOnOperation() override {
    auto rewrite = [&](Shapes &shapes, ReshardPlanner &) -> LogicalResult {
      FailureOr<JointSignature> signature = getJointSignature(getOperation());
      if (failed(signature))
        return failure();
      while (llvm::any_of(getMatmuls(), [&](linalg::GenericOp matmul) {
        return prepare(matmul, *signature, shapes);
      }))
        ;
      return success();
    };
    if (failed(rewritePlacedGraph(getOperation(), rewrite)))
      signalPassFailure();
  }
};
} // namespace
