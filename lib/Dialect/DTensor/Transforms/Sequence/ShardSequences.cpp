//===- ShardSequences.cpp - Sequence parallelism --------------------------===//
//
// An all-reduce is a reduce-scatter and an all-gather. Putting the ops that
// follow it between those two halves shares their work among the ranks, and
// sends the same bytes:
//
//   h = x + all_reduce(p)               h = x + reduce_scatter(p)
//   y = matmul(norm(h), w)        ->    y = matmul(all_gather(norm(h)), w)
//
// The candidates are the row-wise ops that every rank repeats, and that are
// connected to an all-reduce. Sharding one saves time, but its result must then
// be gathered unless all its users are sharded too. So the best set is a
// minimum cut. It covers a whole residual stream, and ends at the narrowest
// tensors.
//
//===----------------------------------------------------------------------===//

#include "PlacedGraph.h"
#include "Rules/Matmuls.h"
#include "Sequence/MinCut.h"
#include "Sequence/Rows.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "dtensor/Support/ElementBytes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Pass/PassManager.h"
#include "llvm/ADT/MapVector.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_SHARDSEQUENCESPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using linalg::LinalgOp;

/// The share of the bytes that ops read and write which still goes to memory
/// once they are fused. It is about right for a residual and an RMS norm.
static constexpr double unfusedShare = 0.25;

/// If `value` only leads to one gradient that the function returns, through no
/// matmul, returns the number of the argument whose gradient that is.
static std::optional<unsigned> findGradientOf(Value value) {
  while (value.hasOneUse()) {
    OpOperand &use = *value.use_begin();
    Operation *user = use.getOwner();
    if (auto result = dyn_cast<func::ReturnOp>(user))
      return getIndex(result.getParentOp().getResultAttr(
          use.getOperandNumber(), attr_names::gradientOf));
    if (user->getNumResults() != 1 || multipliesMatrices(user))
      break;
    value = user->getResult(0);
  }
  return std::nullopt;
}

namespace {
/// Chooses the ops to shard along one mesh axis.
class Chooser {
public:
  Chooser(func::FuncOp function, unsigned axis, Shapes &shapes,
          ReshardPlanner &planner);

  /// The distinct rows of the all-reduces that might become reduce-scatters.
  SmallVector<Rows> findRows();
  /// May be called only once.
  RowOps choose(const Rows &rows);

private:
  struct Candidate {
    RowOp match;
    MinCut::Node node;
  };

  double getBytes(Value tensor) {
    return planner.getShardBytes(tensor, tensor.getType());
  }
  Delay getDelay(StepKind kind, Value tensor);
  bool isLargeAllReduce(Operation *op);
  bool isRepeated(Operation *op);
  void findCandidates(const Rows &rows);
  double getSavedSeconds(Operation *op);
  double getMatmulSeconds(LinalgOp matmul);
  double getBackwardSeconds();
  bool leadsToLaterMatmul(Value value, unsigned opsLeft);
  void priceGathers(OpResult result, MinCut::Node node, double hidden);
  void addMatmuls(RowOps &chosen, const Rows &rows);

  func::FuncOp function;
  unsigned axis;
  Shapes &shapes;
  ReshardPlanner &planner;
  const CostModel &model;
  double ranks;
  DenseSet<Operation *> forward;
  llvm::MapVector<Operation *, Candidate> candidates;
  MinCut cut;
};
} // namespace

Chooser::Chooser(func::FuncOp function, unsigned axis, Shapes &shapes,
                 ReshardPlanner &planner)
    : function(function), axis(axis), shapes(shapes), planner(planner),
      model(planner.getModel()),
      ranks(static_cast<double>(model.axes[axis].ranks)) {
  for (OpOperand &result : function.front().getTerminator()->getOpOperands())
    if (!function.getResultAttr(result.getOperandNumber(),
                                attr_names::gradientOf))
      forward.insert(result.get().getDefiningOp());
  for (Operation &op : llvm::reverse(function.front()))
    if (forward.contains(&op))
      for (Value input : getInputs(&op))
        forward.insert(input.getDefiningOp());
}

Delay Chooser::getDelay(StepKind kind, Value tensor) {
  return model.getDelay(
      kind, axis, getBytes(tensor) / (kind == StepKind::AllGather ? ranks : 1));
}

/// An all-reduce whose time is mostly latency is never split in two, and nor is
/// one of a parameter's gradient, which has no tokens.
bool Chooser::isLargeAllReduce(Operation *op) {
  auto reduction = dyn_cast<RedistributeOp>(op);
  if (!reduction || !isReduction(reduction) ||
      reduction.getType().getRank() < 2 ||
      reduction.getType().getShape().back() == 1 ||
      !getLayout(reduction.getInput().getType()).partials[axis] ||
      !getLayout(reduction.getType()).isReplicatedOn(axis))
    return false;
  std::optional<unsigned> primal = findGradientOf(reduction);
  if (primal && function.getArgAttr(*primal, attr_names::parameter))
    return false;
  Delay delay = getDelay(StepKind::AllReduce, reduction);
  return !delay.isOverPeers && delay.transfer > delay.latency;
}

/// Whether all ranks along the axis do the same work in `op`. A matmul counts
/// as not, and so does the op after it, which a library may do in its call.
bool Chooser::isRepeated(Operation *op) {
  auto isReplicated = [&](Value value) {
    return !isPlaced(value.getType()) ||
           (getLayout(value.getType()).isReplicatedOn(axis) &&
            !multipliesMatrices(value.getDefiningOp()));
  };
  return !isa<RedistributeOp>(op) &&
         llvm::all_of(getInputs(op), isReplicated) &&
         llvm::all_of(op->getResults(), isReplicated);
}

SmallVector<Rows> Chooser::findRows() {
  SmallVector<Rows> found;
  for (auto op : function.getOps<RedistributeOp>()) {
    if (!isLargeAllReduce(op))
      continue;
    unsigned rank = op.getType().getRank() - 1;
    std::optional<Rows> rows = Rows::of(op, rank, shapes);
    if (rows && llvm::none_of(found, [&](const Rows &known) {
          return known.getRank(op, shapes) == rows->getRank(op, shapes);
        }))
      found.push_back(*rows);
  }
  return found;
}

void Chooser::findCandidates(const Rows &rows) {
  auto add = [&](Operation *op, Value known) {
    if (std::optional<RowOp> match = RowOp::match(op, known, rows, shapes))
      candidates.insert({op, {*match, cut.addNode()}});
  };
  auto reach = [&](Operation *op, Value known) {
    if (op && op->getBlock() == &function.front() && !candidates.contains(op) &&
        isRepeated(op))
      add(op, known);
  };
  for (auto op : function.getOps<RedistributeOp>())
    if (isLargeAllReduce(op))
      add(op, op);
  for (size_t next = 0; next < candidates.size(); ++next) {
    auto [op, candidate] = candidates.begin()[next];
    for (OpOperand *operand : candidate.match.operands)
      reach(operand->get().getDefiningOp(), operand->get());
    for (OpResult result : op->getResults())
      if (candidate.match.keepsRows(result))
        for (Operation *user : result.getUsers())
          reach(user, result);
  }
}

double Chooser::getSavedSeconds(Operation *op) {
  if (auto reduction = dyn_cast<RedistributeOp>(op))
    return getDelay(StepKind::AllReduce, reduction).total() -
           getDelay(StepKind::ReduceScatter, reduction).total();
  double bytes = 0;
  if (isa<LinalgOp>(op))
    for (OpOperand *operand : candidates[op].match.operands)
      bytes += getBytes(operand->get());
  return model.getMemorySeconds(bytes * unfusedShare) * (1 - 1 / ranks);
}

double Chooser::getMatmulSeconds(LinalgOp matmul) {
  double operations = 2, bytes = 0;
  for (unsigned loop : llvm::seq(matmul.getNumLoops())) {
    auto [operand, dim] = getIndexedDim(matmul, loop);
    operations *= static_cast<double>(shapes.getTypicalShape(operand)[dim]);
  }
  Layout layout = getLayout(matmul->getResultTypes().front());
  for (auto [index, each] : llvm::enumerate(model.axes))
    if (!layout.isReplicatedOn(index))
      operations /= static_cast<double>(each.ranks);
  for (Value operand : matmul->getOperands())
    bytes += isPlaced(operand.getType()) ? getBytes(operand) : 0;
  return model.getMatmulSeconds(
      operations, bytes,
      getElementBytes(getElementTypeOrSelf(matmul->getOperand(0))));
}

/// The time of the backward's matmuls, for each of its large all-reduces.
double Chooser::getBackwardSeconds() {
  double seconds = 0, count = 0;
  for (Operation &op : function.front()) {
    if (forward.contains(&op))
      continue;
    if (multipliesMatrices(&op))
      seconds += getMatmulSeconds(cast<LinalgOp>(op));
    count += isLargeAllReduce(&op);
  }
  return seconds / std::max(count, 1.0);
}

/// Whether a matmul of the backward reads `value`, perhaps through a few ops of
/// the forward that it can run again, such as a cast and a dropout.
bool Chooser::leadsToLaterMatmul(Value value, unsigned opsLeft) {
  return llvm::any_of(value.getUsers(), [&](Operation *user) {
    if (multipliesMatrices(user))
      return !forward.contains(user);
    return opsLeft > 0 && forward.contains(user) &&
           user->getNumResults() == 1 &&
           leadsToLaterMatmul(user->getResult(0), opsLeft - 1);
  });
}

/// Adds the cost of gathering `result` for the users that are not sharded. The
/// backward gathers a forward's value again, since only its shard is saved.
/// That needs no gradient, so `hidden` seconds of other work can run beside it.
void Chooser::priceGathers(OpResult result, MinCut::Node node, double hidden) {
  SmallVector<MinCut::Node> users, laterUsers;
  for (OpOperand &use : result.getUses()) {
    Operation *user = function.front().findAncestorOpInBlock(*use.getOwner());
    auto *found = candidates.find(user);
    bool takesShard = found != candidates.end() &&
                      llvm::is_contained(found->second.match.operands, &use);
    bool isLater = forward.contains(result.getOwner()) &&
                   !forward.contains(user) && !isa<func::ReturnOp>(user);
    (isLater ? laterUsers : users)
        .push_back(takesShard ? found->second.node : MinCut::never);
  }
  // A frozen matmul's input is gathered again too; see Recomputation.cpp.
  if (forward.contains(result.getOwner()) &&
      llvm::any_of(result.getUsers(), multipliesMatrices) &&
      leadsToLaterMatmul(result, /*opsLeft=*/3))
    laterUsers.push_back(MinCut::never);
  double seconds = getDelay(StepKind::AllGather, result).total();
  cut.addEdges(node, users, seconds);
  cut.addEdges(node, laterUsers, seconds - hidden);
}

/// Flattens the rows of the matmuls next to the collectives too, without
/// sharding them. No reshape then keeps a matmul from being chunked with its
/// collective, or from writing into the collective's buffer.
void Chooser::addMatmuls(RowOps &chosen, const Rows &rows) {
  auto add = [&](Operation *op, Value known) {
    std::optional<RowOp> match = op && op->getBlock() == &function.front() &&
                                         op->getNumResults() == 1 &&
                                         !isa<RedistributeOp>(op)
                                     ? RowOp::match(op, known, rows, shapes)
                                     : std::nullopt;
    if (!match || !match->keepsRows(op->getResult(0)))
      return false;
    match->isSharded = false;
    return chosen.try_emplace(op, *match).second;
  };
  SmallVector<Value> terms;
  for (auto &[op, candidate] : candidates) {
    if (!chosen.contains(op) || !chosen[op].isSharded)
      continue;
    if (isa<RedistributeOp>(op))
      terms.push_back(op->getOperand(0));
    for (OpOperand &use : op->getUses()) {
      Operation *user = use.getOwner();
      if (multipliesMatrices(user) &&
          candidate.match.keepsRows(cast<OpResult>(use.get())) &&
          add(user, use.get()) && user->hasOneUse() &&
          isa<LinalgOp>(*user->user_begin()))
        add(*user->user_begin(), user->getResult(0));
    }
  }
  while (!terms.empty()) {
    Value term = terms.pop_back_val();
    Operation *op = term.getDefiningOp();
    if (getLayout(term.getType()).partials[axis] && add(op, term))
      for (OpOperand *operand : chosen[op].operands)
        terms.push_back(operand->get());
  }
}

RowOps Chooser::choose(const Rows &rows) {
  findCandidates(rows);
  double hidden = model.overlaps ? getBackwardSeconds() : 0;
  for (auto &[op, candidate] : candidates) {
    cut.addEdge(MinCut::always, candidate.node, getSavedSeconds(op));
    for (OpResult result : op->getResults()) {
      if (candidate.match.keepsRows(result)) {
        priceGathers(result, candidate.node, hidden);
        continue;
      }
      // Gradients share a bucket, and so its latency.
      Delay delay = getDelay(StepKind::AllReduce, result);
      cut.addEdge(candidate.node, MinCut::never,
                  findGradientOf(result) ? delay.transfer : delay.total());
    }
  }
  BitVector isChosen = cut.solve();
  RowOps chosen;
  for (auto &[op, candidate] : candidates)
    if (isChosen[candidate.node])
      chosen[op] = candidate.match;
  addMatmuls(chosen, rows);
  return chosen;
}

namespace {
struct ShardSequences : dtensor::impl::ShardSequencesPassBase<ShardSequences> {
  using Base::Base;

  /// Returns whether there is anything to shard, and shards it if `rewrites`.
  FailureOr<bool> shard(bool rewrites) {
    func::FuncOp function = getOperation();
    bool isFound = false;
    auto visit = [&](Shapes &shapes, ReshardPlanner &planner) {
      for (unsigned axis : llvm::seq(planner.getModel().axes.size())) {
        for (const Rows &rows :
             Chooser(function, axis, shapes, planner).findRows()) {
          RowOps ops = Chooser(function, axis, shapes, planner).choose(rows);
          isFound |= !ops.empty();
          if (rewrites && !ops.empty())
            flattenRows(function.front(), ops, rows, axis, shapes);
        }
      }
      return success();
    };
    if (failed(rewritePlacedGraph(function, visit)))
      return failure();
    return isFound;
  }

  void runOnOperation() override {
    FailureOr<bool> isFound = shard(/*rewrites=*/false);
    if (failed(isFound))
      return signalPassFailure();
    if (!*isFound)
      return;
    OpPassManager simplify(func::FuncOp::getOperationName());
    simplify.addPass(createSimplifyPass({postpone, widen, hoist, share}));
    if (failed(runPipeline(simplify, getOperation())) ||
        failed(shard(/*rewrites=*/true)))
      signalPassFailure();
  }
};
} // namespace
