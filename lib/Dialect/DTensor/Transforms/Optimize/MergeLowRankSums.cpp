//===- MergeLowRankSums.cpp - No collective for a low-rank branch ---------===//
//
// A low-rank branch beside a sharded matmul, as in LoRA, has a narrow partial
// sum in its middle. Reducing that sends little, but is a collective of its
// own. The matmuls that read it can take its terms instead:
//
//   y = all_reduce(p) + all_reduce(h) @ B       y = all_reduce(p + h @ B)
//   dB = dy^T @ all_reduce(h)              ->   dB = all_reduce(dy^T @ h)
//
// This pass only moves the reduction past those matmuls. PostponeReductions.h
// then merges it with the large one, and the gradients share a bucket.
//
// An infinite factor does not distribute over a sum (see FiniteFactors.h). A
// gradient may be NaN where it would be infinite, but a forward's result may
// not. So there the factor must be a parameter, and the program checks it.
//
//===----------------------------------------------------------------------===//

#include "PlacedGraph.h"
#include "Rules/FiniteFactors.h"
#include "Rules/Matmuls.h"
#include "dtensor/Dialect/DTensor/IR/ReduceType.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Dialect/Utils/Elementwise.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_MERGELOWRANKSUMSPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using linalg::GenericOp;

/// The widest sum that counts as low-rank.
static constexpr int64_t maxRank = 256;
/// How many ops to follow from a matmul, or back from an addition.
static constexpr unsigned maxOps = 32;
/// The largest factor that a forward accepts. In f32, it makes a term overflow
/// only if that was above 1e29.
static constexpr double maxFactor = 1e9;

/// If `op` does nothing but cast to a narrower type, returns the cast.
static arith::TruncFOp getCast(Operation *op) {
  auto generic = dyn_cast<GenericOp>(op);
  if (!generic || generic.getNumDpsInputs() != 1 || op->getNumResults() != 1 ||
      generic.getBody()->getOperations().size() != 2)
    return nullptr;
  auto cast = dyn_cast<arith::TruncFOp>(generic.getBody()->front());
  return cast && !cast.getFastmath() && cast->hasOneUse() &&
                 cast.getIn() == generic.getBody()->getArgument(0)
             ? cast
             : nullptr;
}

/// Whether `value` is a parameter, perhaps cast or rearranged.
static bool comesFromParameter(Value value, func::FuncOp function) {
  auto keepsElements = [](Operation *op) {
    auto loops = dyn_cast<linalg::LinalgOp>(op);
    if (!loops)
      return isa<RedistributeOp, tensor::CollapseShapeOp,
                 tensor::ExpandShapeOp>(op);
    return loops.getNumDpsInputs() == 1 &&
           llvm::all_of(loops.getBlock()->without_terminator(),
                        llvm::IsaPred<arith::ExtFOp, arith::TruncFOp>);
  };
  while (Operation *op = value.getDefiningOp()) {
    if (!keepsElements(op))
      return false;
    value = op->getOperand(0);
  }
  return function.getArgAttr(cast<BlockArgument>(value).getArgNumber(),
                             attr_names::parameter) != nullptr;
}

/// Makes `factor` read a copy, whose op fails if an element is too large.
static void checkFactor(OpOperand &factor, Shapes &shapes) {
  ImplicitLocOpBuilder b(factor.getOwner()->getLoc(), factor.getOwner());
  Value empty =
      shapes.buildEmpty(b, b.getLoc(), factor.get(),
                        cast<RankedTensorType>(factor.get().getType()));
  auto check = [](ImplicitLocOpBuilder &body, ValueRange elements) {
    Value limit = arith::ConstantOp::create(
        body, body.getFloatAttr(elements[0].getType(), maxFactor));
    Value size = math::AbsFOp::create(body, elements[0]);
    // NaN passes, since it gives NaN either way. In f16 the limit is infinite.
    cf::AssertOp::create(
        body,
        arith::CmpFOp::create(body, arith::CmpFPredicate::ULT, size, limit),
        "a weight of a low-rank matmul is infinite or above 1e9, so the ranks "
        "cannot multiply their terms of a sum by it; to allow it, turn off "
        "the switch merge-reductions");
    return elements[0];
  };
  factor.set(buildElementwise(b, factor.get(), empty, check).getResult(0));
}

/// The ops that some result depends on. A checkpoint leaves others behind.
static DenseSet<Operation *> findLiveOps(Block &body) {
  DenseSet<Operation *> live = {body.getTerminator()};
  for (Operation &op : llvm::reverse(body))
    if (live.contains(&op))
      for (Value input : getInputs(&op))
        live.insert(input.getDefiningOp());
  return live;
}

namespace {
/// A matmul that can take the terms of a reduction that it reads.
struct Reader {
  OpOperand *use;
  OpSharding sharding;
  /// The model's casts between the matmul and the merged reduction.
  SmallVector<arith::TruncFOp> casts = {};
};

/// The reductions that a branch is added to.
struct Others {
  double bytes = 0;
  SmallVector<Type> elements;
};

/// Moves one reduction past its readers, if that leaves it no collective.
class Merger {
public:
  Merger(RedistributeOp reduction, const DenseSet<Operation *> &backward,
         Shapes &shapes, ReshardPlanner &planner)
      : reduction(reduction),
        function(reduction->getParentOfType<func::FuncOp>()),
        backward(backward), shapes(shapes), planner(planner) {}

  /// Looks only at the readers that are `live`.
  void run(const DenseSet<Operation *> &live);

private:
  RankedTensorType getTermsType(Value value);
  std::optional<OpSharding> findSharding(OpOperand &use,
                                         bool trustsFactors = false);
  void findOthers(Value value, unsigned opsLeft, Others &others);
  bool needsNoCollective(Reader &reader);
  std::optional<Reader> match(OpOperand &use);

  RedistributeOp reduction;
  func::FuncOp function;
  const DenseSet<Operation *> &backward;
  Shapes &shapes;
  ReshardPlanner &planner;
};
} // namespace

/// The type of `value` if it had the pending sums of `reduction`. It is null
/// unless `value` is replicated along their axes.
RankedTensorType Merger::getTermsType(Value value) {
  if (!isPlaced(value.getType()))
    return nullptr;
  Layout layout = getLayout(value.getType());
  Layout from = getLayout(reduction.getInput().getType());
  for (auto [axis, kind] : llvm::enumerate(from.partials)) {
    if (!kind)
      continue;
    if (!layout.isReplicatedOn(axis))
      return nullptr;
    layout.partials[axis] = kind;
  }
  return getPlacedType(value.getType(),
                       getLayoutAttr(value.getType()).getMesh(), layout);
}

/// The sharding with which an op takes terms at `use`, gives terms, and needs
/// no communication.
std::optional<OpSharding> Merger::findSharding(OpOperand &use,
                                               bool trustsFactors) {
  Operation *op = use.getOwner();
  if (op->getBlock() != &function.front() || op->getNumResults() != 1 ||
      isPinned(op))
    return std::nullopt;
  Type given = getTermsType(use.get()), hint = getTermsType(op->getResult(0));
  std::optional<ShardingRule> rule =
      given && hint ? getShardingRule(op, shapes) : std::nullopt;
  if (!rule)
    return std::nullopt;
  auto fits = [&](const ShardingRule::Operand &operand, Type type) {
    return operand.use == &use
               ? type == given
               : !operand.isRead ||
                     isLocalReshard(operand.use->get().getType(), type);
  };
  std::optional<OpSharding> found;
  forEachSharding(op, *rule, hint, [&](const OpSharding &sharding) {
    if (!found && sharding.results.front() == hint &&
        llvm::equal(rule->operands, sharding.operands, fits) &&
        !mayChangeInfinities(op, *rule, sharding, trustsFactors))
      found = sharding;
  });
  return found;
}

/// Adds the reductions that could be postponed to the only user of `value`.
void Merger::findOthers(Value value, unsigned opsLeft, Others &others) {
  Operation *op = value.getDefiningOp();
  if (!op || opsLeft == 0 || !value.hasOneUse() ||
      !findSharding(*value.use_begin()))
    return;
  auto other = dyn_cast<RedistributeOp>(op);
  if (!other) {
    for (Value operand : op->getOperands())
      findOthers(operand, opsLeft - 1, others);
  } else if (other.getInput().getType() == getTermsType(value)) {
    others.bytes += planner.getShardBytes(value, value.getType());
    others.elements.push_back(getElementTypeOrSelf(value));
  }
}

/// Whether the result of `reader` leads through linear ops to a parameter's
/// gradient, or into a sum that is reduced anyway, with no more bytes.
bool Merger::needsNoCollective(Reader &reader) {
  Value value = reader.use->getOwner()->getResult(0);
  Others others;
  for (unsigned count = 0; count < maxOps && value.hasOneUse(); ++count) {
    OpOperand &use = *value.use_begin();
    Operation *user = use.getOwner();
    if (isa<func::ReturnOp>(user)) {
      reader.casts.clear();
      std::optional<unsigned> primal = getIndex(function.getResultAttr(
          use.getOperandNumber(), attr_names::gradientOf));
      return primal && function.getArgAttr(*primal, attr_names::parameter);
    }
    if (isa<RedistributeOp>(user)) {
      if (user->getResultTypes().front() == getTermsType(value))
        return reader.casts.empty();
      // With data parallelism, a gradient is reduced along another axis too.
      if (!getTermsType(user->getResult(0)))
        return false;
    } else if (arith::TruncFOp cast = getCast(user)) {
      reader.casts.push_back(cast);
    } else if (!findSharding(use)) {
      return false;
    }
    for (Value operand : user->getOperands())
      if (operand != value)
        findOthers(operand, maxOps, others);
    value = user->getResult(0);
    // A cast may round each term only if the terms beside them are as narrow.
    if (!others.elements.empty() &&
        others.bytes >= planner.getShardBytes(value, value.getType()))
      return llvm::all_of(reader.casts, [&](arith::TruncFOp cast) {
        return llvm::is_contained(others.elements, cast.getType()) &&
               mayRoundTerms(cast, cast.getType());
      });
  }
  return false;
}

std::optional<Reader> Merger::match(OpOperand &use) {
  auto matmul = dyn_cast<linalg::LinalgOp>(use.getOwner());
  if (!matmul || !multipliesMatrices(matmul) || !matmul.isDpsInput(&use))
    return std::nullopt;
  Value factor = matmul->getOperand(1 - use.getOperandNumber());
  if (factor == use.get() || !isa<FloatType>(getElementTypeOrSelf(factor)) ||
      (!backward.contains(matmul) && !comesFromParameter(factor, function)))
    return std::nullopt;
  // The matmul must widen the sum.
  int64_t rank = reduction.getType().getShape().back();
  AffineMap map = matmul.getMatchingIndexingMap(&use);
  bool widens = false;
  for (auto [loop, size] : llvm::enumerate(matmul.getStaticLoopRanges()))
    widens |= !map.isFunctionOfDim(loop) && size >= 2 * rank;
  std::optional<OpSharding> sharding =
      widens ? findSharding(use, /*trustsFactors=*/true) : std::nullopt;
  if (!sharding)
    return std::nullopt;
  Reader reader = {&use, *sharding};
  return needsNoCollective(reader) ? std::optional(reader) : std::nullopt;
}

void Merger::run(const DenseSet<Operation *> &live) {
  ArrayRef<int64_t> shape = reduction.getType().getShape();
  if (!isReduction(reduction) || shape.empty() || shape.back() < 1 ||
      shape.back() > maxRank ||
      !hasPendingSum(reduction.getInput().getType()) ||
      reduction.getInput().getType() != getTermsType(reduction))
    return;
  SmallVector<Reader> readers;
  for (OpOperand &use : reduction->getUses()) {
    if (!live.contains(function.front().findAncestorOpInBlock(*use.getOwner())))
      continue;
    std::optional<Reader> reader = match(use);
    if (!reader)
      return;
    readers.push_back(*reader);
  }
  for (Reader &reader : readers) {
    Operation *matmul = reader.use->getOwner();
    std::optional<ShardingRule> rule = getShardingRule(matmul, shapes);
    if (!rule)
      return;
    reader.use->set(reduction.getInput());
    for (RedistributeOp later : reshard(matmul, *rule, reader.sharding, shapes))
      later.setReason("a low-rank matmul's result");
    if (!backward.contains(matmul))
      checkFactor(matmul->getOpOperand(1 - reader.use->getOperandNumber()),
                  shapes);
    for (arith::TruncFOp cast : reader.casts)
      cast.setFastmath(arith::FastMathFlags::contract);
  }
  if (reduction->use_empty())
    shapes.erase(reduction);
}

namespace {
struct MergeLowRankSumsPass
    : dtensor::impl::MergeLowRankSumsPassBase<MergeLowRankSumsPass> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    auto rewrite = [&](Shapes &shapes, ReshardPlanner &planner) {
      FailureOr<JointSignature> signature = getJointSignature(function);
      if (failed(signature))
        return failure();
      DenseSet<Operation *> backward = findGradientOps(function, *signature);
      DenseSet<Operation *> live = findLiveOps(function.front());
      for (RedistributeOp reduction :
           llvm::to_vector(function.getOps<RedistributeOp>()))
        Merger(reduction, backward, shapes, planner).run(live);
      return success();
    };
    if (failed(rewritePlacedGraph(function, rewrite)))
      signalPassFailure();
  }
};
} // namespace
