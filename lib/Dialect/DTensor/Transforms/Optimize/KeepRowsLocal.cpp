//===- KeepRowsLocal.cpp - Drops reductions between experts' matmuls ------===//
//
// With a mixture's experts sharded, a grouped matmul gives a partial sum in
// which each row has only one nonzero term: that of the rank that holds the
// row's expert. Call those the rank's "own rows". In
//
//   h = grouped_matmul(x, up)      partial(sum)
//   a = silu(all_reduce(h))
//   y = grouped_matmul(a, down)
//
// each rank already has its own rows of `h` complete, and the second matmul
// reads only its own rows of `a`. So the all-reduce can be dropped.
//
// A forward walk finds the partial tensors that are complete in each rank's own
// rows. A backward walk finds the tensors of which a rank reads only its own
// rows. A reduction from the first kind to the second is unnecessary.
//
//===----------------------------------------------------------------------===//

#include "Graph.h"
#include "Optimize/SplitReductions.h"
#include "Rules/Expansions.h"
#include "Rules/Resharding.h"
#include "Rules/Rules.h"
#include "Rules/VerifyLayouts.h"
#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/IR/Matchers.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_KEEPROWSLOCALPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using compute::GroupedMatmulOp;

/// Whether two values are the same, or are computed by equivalent ops from the
/// same values within `depth` ops.
static bool areEquivalent(Value lhs, Value rhs, unsigned depth) {
  if (lhs == rhs)
    return true;
  auto redistribute = lhs.getDefiningOp<RedistributeOp>();
  if (auto other = rhs.getDefiningOp<RedistributeOp>(); redistribute && other)
    return redistribute.getType() == other.getType() &&
           areEquivalent(redistribute.getInput(), other.getInput(), depth);
  Operation *left = lhs.getDefiningOp(), *right = rhs.getDefiningOp();
  if (depth == 0 || !left || !right || left->getNumResults() != 1 ||
      isa<LocalMapOp>(left) || !isMemoryEffectFree(left))
    return false;
  DenseMap<Value, Value> paired;
  return OperationEquivalence::isEquivalentTo(
      left, right,
      [&](Value a, Value b) {
        return success(paired.lookup(a) == b || areEquivalent(a, b, depth - 1));
      },
      [&](Value a, Value b) { paired[a] = b; },
      OperationEquivalence::IgnoreLocations |
          OperationEquivalence::IgnoreDiscardableAttrs);
}

namespace {
/// A rank's own rows of a tensor: the indices along `dim` that fall in the
/// groups of this rank's shard of `bounds`.
struct OwnRows {
  bool operator==(const OwnRows &other) const {
    // Each grouped matmul computes its own copy of the bounds from the offsets.
    constexpr unsigned depth = 2;
    return dim == other.dim && areEquivalent(bounds, other.bounds, depth);
  }
  Axes getAxes() const { return getLayout(bounds.getType()).dims[0].axes; }

  Value bounds;
  unsigned dim;
};

class RowAnalysis {
public:
  RowAnalysis(Block &body, Shapes &shapes) : shapes(shapes) {
    for (Operation &op : body)
      findCompleteRows(&op);
    for (Operation &op : llvm::reverse(body))
      findReadRows(&op);
  }

  bool isNeedless(RedistributeOp redistribute) const;

private:
  std::optional<ShardingRule> getRowwiseRule(Operation *op);
  void findCompleteRows(Operation *op);
  void findReadRows(Operation *op);
  void read(Value value, std::optional<OwnRows> rows) {
    auto [entry, isFirst] = reads.try_emplace(value, rows);
    if (!isFirst && entry->second != rows)
      entry->second.reset();
  }

  Shapes &shapes;
  /// The partial tensors whose local term is the full value in these rows.
  DenseMap<Value, OwnRows> complete;
  /// The rows that a rank reads of each tensor. An empty entry means all rows.
  DenseMap<Value, std::optional<OwnRows>> reads;
};
} // namespace

/// Returns `op` if it is a grouped matmul whose groups are sharded, and
/// otherwise null.
static GroupedMatmulOp matchShardedGroups(Operation *op) {
  auto matmul = dyn_cast<GroupedMatmulOp>(op);
  return matmul && !matmul.getStorageMaps() &&
                 !getLayout(op->getOperand(2).getType()).dims[0].isWhole()
             ? matmul
             : nullptr;
}

/// Translates `rows` from one tensor of an op to another. `from` and `to` are
/// the factors of the two tensors. Returns nothing unless both have the rows as
/// a whole dimension that can be split.
static std::optional<OwnRows> followRows(const ShardingRule &rule, OwnRows rows,
                                         const ShardingRule::Dims &from,
                                         const ShardingRule::Dims &to) {
  const auto &factors = from[rows.dim];
  const auto *found = llvm::find(to, factors);
  if (factors.size() != 1 || !rule.factors[factors.front()].canSplit ||
      found == to.end())
    return std::nullopt;
  return OwnRows{rows.bounds, static_cast<unsigned>(found - to.begin())};
}

/// The rule of `op`, if it is safe to run on garbage in other ranks' rows.
/// Returns nothing for an op that such values could make fail or read out of
/// range.
std::optional<ShardingRule> RowAnalysis::getRowwiseRule(Operation *op) {
  if (op->getNumResults() != 1 || !isPlaced(op->getResultTypes().front()) ||
      !isPure(op))
    return std::nullopt;
  std::optional<ShardingRule> rule = getShardingRule(op, shapes);
  if (rule && llvm::any_of(rule->operands, [&](const auto &operand) {
        return operand.use->getOwner() != op;
      }))
    return std::nullopt;
  return rule;
}

void RowAnalysis::findCompleteRows(Operation *op) {
  if (GroupedMatmulOp matmul = matchShardedGroups(op)) {
    if (groupsRows(matmul))
      complete[op->getResult(0)] = {op->getOperand(2), 0};
    return;
  }
  auto source = llvm::find_if(
      op->getOperands(), [&](Value value) { return complete.contains(value); });
  std::optional<ShardingRule> rule =
      source == op->operand_end() ? std::nullopt : getRowwiseRule(op);
  if (!rule)
    return;

  Axes axes = complete.at(*source).getAxes();
  std::optional<OwnRows> found;
  for (const ShardingRule::Operand &operand : rule->operands) {
    Layout layout = getLayout(operand.use->get().getType());
    auto fill = operand.use->get().getDefiningOp<linalg::FillOp>();
    bool isZero = fill && matchPattern(fill.value(), m_AnyZeroFloat());
    if (!operand.isRead || isZero || llvm::all_of(axes, [&](unsigned axis) {
          return layout.isReplicatedOn(axis);
        }))
      continue;
    auto term = complete.find(operand.use->get());
    if (term == complete.end())
      return;
    std::optional<OwnRows> rows = followRows(*rule, term->second, operand.dims,
                                             rule->results.front().dims);
    if (!rows || (found && found != rows))
      return;
    found = rows;
  }
  if (found)
    complete[op->getResult(0)] = *found;
}

bool RowAnalysis::isNeedless(RedistributeOp redistribute) const {
  auto term = complete.find(redistribute.getInput());
  if (term == complete.end() || reads.lookup(redistribute) != term->second)
    return false;
  Layout layout = getLayout(redistribute.getInput().getType());
  for (unsigned axis : term->second.getAxes())
    layout.partials[axis].reset();
  return layout == getLayout(redistribute.getType());
}

void RowAnalysis::findReadRows(Operation *op) {
  if (GroupedMatmulOp matmul = matchShardedGroups(op)) {
    Value bounds = op->getOperand(2);
    if (groupsRows(matmul)) {
      read(op->getOperand(0), OwnRows{bounds, 0});
      read(op->getOperand(1), std::nullopt);
    } else {
      read(op->getOperand(0), OwnRows{bounds, 1});
      read(op->getOperand(1), OwnRows{bounds, 0});
    }
    read(bounds, std::nullopt);
    return;
  }
  if (auto redistribute = dyn_cast<RedistributeOp>(op);
      redistribute && isNeedless(redistribute)) {
    read(redistribute.getInput(), reads.lookup(redistribute));
    return;
  }
  std::optional<OwnRows> rows =
      op->getNumResults() == 1 ? reads.lookup(op->getResult(0)) : std::nullopt;
  if (std::optional<ShardingRule> rule =
          rows ? getRowwiseRule(op) : std::nullopt;
      rows && rule) {
    for (const ShardingRule::Operand &operand : rule->operands)
      if (operand.isRead)
        read(
            operand.use->get(),
            followRows(*rule, *rows, rule->results.front().dims, operand.dims));
    return;
  }
  for (Value input : getInputs(op))
    read(input, std::nullopt);
}

/// Propagation computes a weight's gradient for all groups and then slices it.
/// This hoists the slicing, so that each rank computes only its own groups.
static void shardWeightGradient(GroupedMatmulOp matmul, Shapes &shapes) {
  constexpr size_t longestChain = 16;
  SmallVector<Operation *> chain = {matmul};
  while (chain.size() < longestChain && chain.back()->hasOneUse() &&
         chain.back()->user_begin()->getBlock() == matmul->getBlock() &&
         !isa<RedistributeOp>(*chain.back()->user_begin()))
    chain.push_back(*chain.back()->user_begin());
  for (Operation *op : llvm::reverse(chain))
    hoistSlices(op, shapes);
}

/// Pins the ops downstream of `value` up to the next grouped matmul. The ranks
/// disagree on the rows that are not their own, so resharding those ops would
/// be wrong.
static void pinReaders(Value value) {
  SmallVector<Operation *> readers(value.getUsers());
  while (!readers.empty()) {
    Operation *reader = readers.pop_back_val();
    if (isa<RedistributeOp, ToLocalOp>(reader) || isPinned(reader))
      continue;
    reader->setAttr(pinnedAttrName, UnitAttr::get(value.getContext()));
    if (!matchShardedGroups(reader))
      llvm::append_range(readers, reader->getUsers());
  }
}

namespace {
struct KeepRowsLocalPass
    : dtensor::impl::KeepRowsLocalPassBase<KeepRowsLocalPass> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!isGlobalGraph(function) || function.getOps<GroupedMatmulOp>().empty())
      return;
    Shapes shapes(function);
    if (failed(verifyLayouts(function, shapes)))
      return signalPassFailure();
    for (GroupedMatmulOp matmul : function.getOps<GroupedMatmulOp>())
      if (!groupsRows(matmul))
        shardWeightGradient(matmul, shapes);
    RowAnalysis analysis(function.front(), shapes);
    for (RedistributeOp redistribute :
         llvm::filter_to_vector(function.getOps<RedistributeOp>(),
                                [&](RedistributeOp redistribute) {
                                  return analysis.isNeedless(redistribute);
                                })) {
      pinReaders(redistribute);
      passShardsOn(redistribute, shapes);
    }
    if (failed(splitReductions(function, shapes)))
      signalPassFailure();
  }
};
} // namespace
