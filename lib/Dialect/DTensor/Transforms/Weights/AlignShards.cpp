//===- AlignShards.cpp - Layouts that a weight's users can take -----------===//

#include "Weights/AlignShards.h"

#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <map>
#include <numeric>

using namespace mlir;
using namespace mlir::dtensor;

/// The most slabs that a new split may have, which bounds the search.
static constexpr int64_t maxOuter = 256;

namespace {
/// A dimension of a tensor, or a factor of an op, and how it is split.
struct Cut {
  bool operator==(const Cut &) const = default;

  unsigned dim;
  DimSplit split;
};

/// Follows one split through all the ops that share it.
class Spread {
public:
  /// With `stopsEarly`, it gives up at the first op that cannot take the split.
  Spread(WeightGraph &graph, Value weight, const Cut &cut, bool stopsEarly);

  bool fits() const { return !isBlocked && !isVisible; }

  /// The weights and the boundaries that the split reaches.
  llvm::MapVector<Value, Cut> placed;
  /// Whether some op cannot take the split, and whether one of those takes a
  /// dimension apart.
  bool isBlocked = false, cutsBlocks = false;
  /// Whether it reaches a layout that must stay as it is.
  bool isVisible = false;
  /// How many ops of the forward sum activations over the split, as attention's
  /// scores would if a head's width were split. Each needs an all-reduce.
  unsigned numSums = 0;

private:
  void reach(Value value, Cut cut);
  void cross(Operation *op, Value from, const Cut &cut);
  void crossRule(Operation *op, const ShardingRule &rule,
                 const ShardingRule::Dims &dims, const Cut &cut);
  void leave(OpOperand &result, const Cut &cut);

  WeightGraph &graph;
  MeshShape mesh;
  llvm::MapVector<Value, Cut> reached;
  DenseMap<Operation *, Cut> factors;
};
} // namespace

/// The split with the largest `unit` among those that give the same shards.
static DimSplit coarsen(const DimSplit &split, int64_t size, MeshShape mesh) {
  DimSplit coarse = split;
  coarse.unit = std::gcd(size, maxExtent(split, size, mesh)) / split.outer;
  return canonicalize(coarse, size, mesh) == canonicalize(split, size, mesh)
             ? coarse
             : split;
}

/// The product of the sizes of `factors`, or 0 if one is not static.
static int64_t multiply(const ShardingRule &rule, ArrayRef<unsigned> factors) {
  int64_t product = 1;
  for (unsigned factor : factors)
    product *= std::max<int64_t>(rule.factors[factor].size, 0);
  return product;
}

/// The one of `factors` whose split gives exactly the shards of `split`.
static std::optional<Cut> findFactor(const ShardingRule &rule,
                                     ArrayRef<unsigned> factors,
                                     const DimSplit &split) {
  if (multiply(rule, factors) == 0)
    return std::nullopt;
  for (auto [i, factor] : llvm::enumerate(factors)) {
    int64_t before = multiply(rule, factors.take_front(i));
    int64_t after = multiply(rule, factors.drop_front(i + 1));
    if (split.outer % before != 0 || split.unit % after != 0)
      continue;
    DimSplit own = {split.axes, split.outer / before, split.unit / after};
    auto [size, canSplit] = rule.factors[factor];
    if (canSplit && size > 1 && size % (own.outer * own.unit) == 0)
      return Cut{factor, own};
  }
  return std::nullopt;
}

Spread::Spread(WeightGraph &graph, Value weight, const Cut &cut,
               bool stopsEarly)
    : graph(graph), mesh(graph.mesh.getShape()) {
  reach(weight, cut);
  for (size_t next = 0; next < reached.size(); ++next) {
    if (isVisible || (stopsEarly && isBlocked))
      return;
    auto [value, its] = reached.begin()[static_cast<ptrdiff_t>(next)];
    if (Operation *source = value.getDefiningOp())
      cross(source, value, its);
    for (OpOperand &use : value.getUses()) {
      Operation *user =
          graph.function.front().findAncestorOpInBlock(*use.getOwner());
      if (isa<func::ReturnOp>(user))
        leave(use, its);
      else
        cross(user, value, its);
    }
  }
}

void Spread::reach(Value value, Cut cut) {
  if (!graph.isDerived(value))
    return;
  if (isGlobal(value.getType()))
    cut.split = coarsen(
        cut.split, cast<ShapedType>(value.getType()).getDimSize(cut.dim), mesh);
  auto [entry, isNew] = reached.insert({value, cut});
  isBlocked |= entry->second != cut;
  Type type = graph.getWeights().lookup(value);
  if (!type && isPlaced(value.getType())) {
    type = value.getType();
    isVisible |= !isPassThrough(value.getDefiningOp());
  }
  if (!isNew || !type)
    return;
  Layout layout = getLayout(type);
  if (layout.dims[cut.dim].axes == cut.split.axes)
    placed.insert({value, cut});
  else if (!isa<BlockArgument>(value) || !layout.dims[cut.dim].isWhole() ||
           !llvm::all_of(cut.split.axes, [&](unsigned axis) {
             return layout.isReplicatedOn(axis);
           }))
    isVisible = true;
}

void Spread::cross(Operation *op, Value from, const Cut &cut) {
  if (graph.isMove(op))
    return;
  if (isPassThrough(op)) {
    isVisible |= reinterpretsShards(op);
    if (!isVisible)
      reach(from == op->getResult(0) ? op->getOperand(0) : op->getResult(0),
            cut);
    return;
  }
  const ShardingRule *rule =
      isGlobal(from.getType()) ? graph.getRule(op) : nullptr;
  if (!rule) {
    isVisible = true;
    return;
  }
  forEachTensor(op, *rule, [&](Value tensor, const ShardingRule::Dims &dims) {
    if (tensor == from)
      crossRule(op, *rule, dims, cut);
  });
}

void Spread::crossRule(Operation *op, const ShardingRule &rule,
                       const ShardingRule::Dims &dims, const Cut &cut) {
  std::optional<Cut> factor = findFactor(rule, dims[cut.dim], cut.split);
  if (!factor) {
    isBlocked = true;
    cutsBlocks |= isa<tensor::TensorDialect>(op->getDialect()) ||
                  compute::isAttention(op);
    return;
  }
  auto [entry, isNew] = factors.try_emplace(op, *factor);
  isBlocked |= entry->second != *factor;
  if (!isNew)
    return;
  auto hasFactor = [&](const auto &tensor) {
    return llvm::any_of(tensor.dims, [&](ArrayRef<unsigned> list) {
      return llvm::is_contained(list, factor->dim);
    });
  };
  numSums +=
      !llvm::all_of(rule.results, hasFactor) &&
      !graph.isGradient(op->getResult(0)) &&
      llvm::all_of(rule.operands, [&](const auto &operand) {
        return !hasFactor(operand) || graph.isActivation(operand.use->get());
      });
  forEachTensor(op, rule, [&](Value tensor, const ShardingRule::Dims &its) {
    for (auto [dim, list] : llvm::enumerate(its)) {
      const unsigned *at = llvm::find(list, factor->dim);
      if (at == list.end())
        continue;
      DimSplit split = factor->split;
      split.outer *= multiply(rule, {list.begin(), at});
      split.unit *= multiply(rule, {at + 1, list.end()});
      if (split.outer == 0 || split.unit == 0 ||
          cast<ShapedType>(tensor.getType()).getDimSize(dim) <= 0)
        isBlocked = true;
      else
        reach(tensor, {static_cast<unsigned>(dim), split});
    }
  });
}

/// A gradient is redistributed to its argument's layout, and a state may have
/// any. A written argument would be redistributed whole in every run.
void Spread::leave(OpOperand &result, const Cut &cut) {
  auto getAttr = [&](StringRef name) {
    return graph.function.getResultAttr(result.getOperandNumber(), name);
  };
  if (!isGlobal(result.get().getType())) {
    isVisible = true;
  } else if (std::optional<unsigned> index =
                 getIndex(getAttr(attr_names::writes))) {
    RankedTensorType type = getArrivingType(graph.function.getArgument(*index));
    isBlocked |= getLayout(type).dims[cut.dim] !=
                 canonicalize(cut.split, type.getDimSize(cut.dim), mesh);
  } else {
    isVisible |=
        !getAttr(attr_names::gradientOf) && !getAttr(attr_names::state);
  }
}

/// Each way to split `size` over `axes` into at least two blocks.
static SmallVector<DimSplit> listSplits(int64_t size, const Axes &axes,
                                        MeshShape mesh) {
  SmallVector<int64_t> divisors;
  for (int64_t divisor = 1; divisor * divisor <= size; ++divisor)
    if (size % divisor == 0)
      divisors.append({divisor, size / divisor});
  llvm::sort(divisors);
  SmallVector<DimSplit> splits;
  for (int64_t outer : divisors) {
    if (outer > maxOuter)
      break;
    size_t first = splits.size();
    for (int64_t unit : divisors) {
      if (size / outer % unit != 0 || unit == size / outer)
        continue;
      DimSplit split = coarsen({axes, outer, unit}, size, mesh);
      if (!llvm::is_contained(ArrayRef(splits).drop_front(first), split))
        splits.push_back(split);
    }
  }
  return splits;
}

namespace {
class Aligner {
public:
  explicit Aligner(WeightGraph &graph)
      : graph(graph), mesh(graph.mesh.getShape()) {}

  /// Chooses the splits of dimension `dim` of `weight`, and of the weights that
  /// share it.
  void align(Value weight, unsigned dim);

  Alignment alignment;

private:
  using Cuts = llvm::MapVector<Value, Cut>;

  Spread followPlan(Value weight, unsigned dim) {
    DimSplit split = getLayout(graph.getWeights().lookup(weight)).dims[dim];
    return {graph, weight, {dim, split}, /*stopsEarly=*/false};
  }
  double countHeld(const Cuts &family, const Cuts &option);
  void setSplit(Value value, const Cut &cut);

  WeightGraph &graph;
  MeshShape mesh;
  DenseSet<std::pair<Value, unsigned>> decided;
};
} // namespace

/// The elements of the weights in `family` on the fullest rank, if those that
/// `option` lacks are replicated.
double Aligner::countHeld(const Cuts &family, const Cuts &option) {
  double held = 0;
  for (const auto &[value, cut] : family) {
    RankedTensorType type = graph.getWeights().lookup(value);
    if (!type)
      continue;
    Layout layout = getLayout(type);
    layout.dims[cut.dim] = option.lookup(value).split;
    held += static_cast<double>(
        llvm::product_of(layout.maxShardShape(type.getShape(), mesh)));
  }
  return held;
}

void Aligner::setSplit(Value value, const Cut &cut) {
  RankedTensorType &type = alignment[value];
  if (!type)
    type = graph.getWeights().lookup(value);
  if (!type)
    type = cast<RankedTensorType>(value.getType());
  Layout layout = getLayout(type);
  layout.dims[cut.dim] = cut.split;
  type = getPlacedType(type, graph.mesh, layout);
}

void Aligner::align(Value weight, unsigned dim) {
  if (decided.contains({weight, dim}))
    return;
  Spread planned = followPlan(weight, dim);
  Cuts family = planned.placed;
  auto decide = [&] {
    for (const auto &[value, cut] : family)
      decided.insert({value, cut.dim});
  };
  if (planned.isVisible || !planned.cutsBlocks)
    return decide();

  // The first option replicates all the weights.
  SmallVector<Cuts, 4> options(1);
  unsigned fewestSums = std::numeric_limits<unsigned>::max();
  RankedTensorType type = graph.getWeights().lookup(weight);
  for (const DimSplit &split :
       listSplits(type.getDimSize(dim), getLayout(type).dims[dim].axes, mesh)) {
    Spread spread(graph, weight, {dim, split}, /*stopsEarly=*/true);
    if (spread.isVisible)
      return decide();
    if (!spread.fits() || spread.numSums > fewestSums)
      continue;
    if (std::exchange(fewestSums, spread.numSums) > spread.numSums)
      options.truncate(1);
    for (const auto &each : spread.placed)
      family.insert(each);
    options.push_back(std::move(spread.placed));
  }
  const Cuts &best =
      *llvm::min_element(options, [&](const Cuts &lhs, const Cuts &rhs) {
        return countHeld(family, lhs) < countHeld(family, rhs);
      });
  for (const auto &[value, cut] : family)
    setSplit(value, {cut.dim, best.lookup(value).split});
  decide();
}

Alignment dtensor::alignShards(WeightGraph &graph) {
  // The largest weight of a family has the most splits to try.
  std::multimap<int64_t, Value, std::greater<>> bySize;
  for (auto [weight, type] : graph.getWeights())
    bySize.emplace(type.getNumElements(), weight);
  Aligner aligner(graph);
  for (Value weight : llvm::make_second_range(bySize)) {
    Layout layout = getLayout(graph.getWeights().lookup(weight));
    for (auto [dim, split] : llvm::enumerate(layout.dims))
      if (!split.isWhole())
        aligner.align(weight, dim);
  }
  aligner.alignment.remove_if([&](const auto &entry) {
    return entry.second == graph.getWeights().lookup(entry.first);
  });
  return std::move(aligner.alignment);
}
