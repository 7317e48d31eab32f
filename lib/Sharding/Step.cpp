//===- Step.cpp - One collective between two layouts ----------------------===//

#include "dtensor/Sharding/Step.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/SmallVectorExtras.h"

#include <array>
#include <map>

using namespace llvm;

namespace mlir::dtensor {

StringRef stringifyStepKind(StepKind kind) {
  static constexpr std::array<StringLiteral, 7> names = {
      "local",      "all_gather", "all_reduce", "reduce_scatter",
      "all_to_all", "permute",    "rebalance"};
  return names[static_cast<size_t>(kind)];
}

bool refines(const DimSplit &fine, const DimSplit &coarse, int64_t size,
             MeshShape mesh) {
  if (fine.axes.size() < coarse.axes.size())
    return false;
  DimSplit prefix = fine;
  prefix.axes.truncate(coarse.axes.size());
  return canonicalize(prefix, size, mesh) == canonicalize(coarse, size, mesh);
}

bool keepsShards(const Layout &from, const Layout &to, TensorOnMesh tensor) {
  return all_of(seq(tensor.shape.size()), [&](size_t dim) {
    return refines(to.dims[dim], from.dims[dim], tensor.shape[dim],
                   tensor.mesh);
  });
}

namespace {
/// How two layouts differ, as sets of axes.
struct Difference {
  /// Whether each dimension's list of axes only grows or only shrinks at its
  /// end.
  bool nested = true;
  /// The axes that stop splitting a dimension, that start to split one, that
  /// stop being partial, and that become partial.
  Axes gathered, scattered, reduced, masked;
};
} // namespace

static Difference compare(const Layout &from, const Layout &to,
                          TensorOnMesh tensor) {
  Difference diff;
  for (auto [before, after, size] :
       zip_equal(from.dims, to.dims, tensor.shape)) {
    if (refines(after, before, size, tensor.mesh))
      append_range(diff.scattered, drop_begin(after.axes, before.axes.size()));
    else if (refines(before, after, size, tensor.mesh))
      append_range(diff.gathered, drop_begin(before.axes, after.axes.size()));
    else
      diff.nested = false;
  }
  sort(diff.gathered);
  sort(diff.scattered);
  for (auto [axis, before, after] : enumerate(from.partials, to.partials)) {
    if (before && before != after)
      diff.reduced.push_back(axis);
    if (after && before != after)
      diff.masked.push_back(axis);
  }
  return diff;
}

/// Whether the reductions pending on `axes` can complete together, now.
/// Reductions of different kinds do not commute, so no other kind may be
/// pending on an earlier axis.
static bool areInnermost(const Layout &layout, ArrayRef<unsigned> axes) {
  std::optional<Reduction> kind = layout.partials[axes.back()];
  return all_of(ArrayRef(layout.partials).take_front(axes.back()),
                [&](auto other) { return !other || other == kind; });
}

static bool isLocal(const Difference &diff, const Layout &to) {
  if (!diff.nested || !diff.reduced.empty())
    return false;
  if (diff.masked.empty())
    return diff.gathered.empty();
  // Going from sharded to partial pads each shard with the reduction's
  // identity, and an average has no identity.
  bool canPad = diff.gathered.empty() ||
                to.partials[diff.masked.front()] != Reduction::Avg;
  return areInnermost(to, diff.masked) && canPad &&
         includes(diff.masked, diff.gathered);
}

static bool haveSameShards(const DimSplit &lhs, const DimSplit &rhs,
                           int64_t size, MeshShape mesh) {
  if (lhs.outer != rhs.outer)
    return false;
  if (isEven(lhs, size, mesh) && isEven(rhs, size, mesh))
    return groupSize(mesh, lhs.axes) == groupSize(mesh, rhs.axes);
  return lhs.unit == rhs.unit &&
         equal(lhs.axes, rhs.axes,
               [&](unsigned l, unsigned r) { return mesh[l] == mesh[r]; });
}

static std::optional<Step> identifyPermute(const Layout &from, const Layout &to,
                                           TensorOnMesh tensor) {
  if (from.partials != to.partials)
    return std::nullopt;
  Axes axes;
  for (auto [before, after, size] :
       zip_equal(from.dims, to.dims, tensor.shape)) {
    if (!haveSameShards(before, after, size, tensor.mesh))
      return std::nullopt;
    // A shard's number is a mixed-radix number whose digits are the rank's
    // coordinates. An axis whose digit keeps its weight need not communicate.
    auto weight = [&](const DimSplit &split, unsigned axis) -> int64_t {
      const unsigned *at = find(split.axes, axis);
      if (at == split.axes.end())
        return 0;
      return groupSize(tensor.mesh, ArrayRef(at, split.axes.end()));
    };
    for (unsigned axis : concat<const unsigned>(before.axes, after.axes))
      if (weight(before, axis) != weight(after, axis))
        axes.push_back(axis);
  }
  sort(axes);
  axes.erase(llvm::unique(axes), axes.end());
  return Step{StepKind::Permute, axes, to};
}

static std::optional<Step>
identifyRebalance(const Layout &from, const Layout &to, TensorOnMesh tensor) {
  for (auto [dim, before, after] : enumerate(from.dims, to.dims)) {
    if (before == after)
      continue;
    Layout rebalance = from;
    rebalance.dims[dim].unit = after.unit;
    if (rebalance != to || before.outer != 1 ||
        tensor.shape[dim] == unknownSize)
      return std::nullopt;
    Axes axes = before.axes;
    sort(axes);
    return Step{StepKind::Rebalance, axes, to};
  }
  return std::nullopt;
}

std::optional<Step> identifyStep(const Layout &from, const Layout &to,
                                 TensorOnMesh tensor) {
  Difference diff = compare(from, to, tensor);
  if (isLocal(diff, to))
    return Step{StepKind::Local, {}, to};
  if (!diff.masked.empty())
    return std::nullopt;
  if (!diff.reduced.empty()) {
    if (!diff.nested || !diff.gathered.empty() ||
        !areInnermost(from, diff.reduced))
      return std::nullopt;
    if (diff.scattered.empty())
      return Step{StepKind::AllReduce, diff.reduced, to};
    if (diff.scattered == diff.reduced)
      return Step{StepKind::ReduceScatter, diff.reduced, to};
    return std::nullopt;
  }
  if (diff.nested && diff.scattered.empty())
    return Step{StepKind::AllGather, diff.gathered, to};
  if (diff.nested && diff.scattered == diff.gathered)
    return Step{StepKind::AllToAll, diff.gathered, to};
  if (std::optional<Step> permute = identifyPermute(from, to, tensor))
    return permute;
  return identifyRebalance(from, to, tensor);
}

SmallVector<int64_t> getPermuteSources(const Layout &from, const Step &step,
                                       MeshShape mesh) {
  auto groupShape =
      map_to_vector(step.axes, [&](unsigned axis) { return mesh[axis]; });
  // The number, along each dimension, of the shard that a rank of the group
  // holds. All groups are alike, so take the one at the mesh's origin.
  auto shardNumbers = [&](const Layout &layout, int64_t groupRank) {
    SmallVector<int64_t> coordinates(mesh.size());
    for (auto [axis, at] :
         zip_equal(step.axes, coordinatesOf(groupShape, groupRank)))
      coordinates[axis] = at;
    return map_to_vector(layout.dims, [&](const DimSplit &split) {
      int64_t number = 0;
      for (unsigned axis : split.axes)
        number = number * mesh[axis] + coordinates[axis];
      return number;
    });
  };

  // A rank that keeps its shard is its own source. The others are paired in
  // order with the ranks that hold what they want.
  SmallVector<int64_t> sources = to_vector(seq(groupSize(mesh, step.axes)));
  std::map<SmallVector<int64_t>, SmallVector<int64_t>> senders, receivers;
  for (int64_t groupRank : sources) {
    auto held = shardNumbers(from, groupRank);
    auto wanted = shardNumbers(step.to, groupRank);
    if (held == wanted)
      continue;
    senders[held].push_back(groupRank);
    receivers[wanted].push_back(groupRank);
  }
  for (auto &[shard, groupRanks] : receivers)
    for (auto [receiver, sender] : zip(groupRanks, senders[shard]))
      sources[receiver] = sender;
  return sources;
}

unsigned getRebalanceDim(const Layout &from, const Step &step) {
  return *from.dimOf(step.axes.front());
}

/// The most rows that one rank sends to another in a rebalance from `before` to
/// `after`. It is at least 1.
static int64_t countShiftedRows(const DimSplit &before, const DimSplit &after,
                                int64_t size, MeshShape mesh) {
  auto groupShape =
      map_to_vector(before.axes, [&](unsigned axis) { return mesh[axis]; });
  auto rowsOf = [&](const DimSplit &split, int64_t shard) -> Interval {
    SmallVector<int64_t> coordinates(mesh.size());
    for (auto [axis, at] :
         zip_equal(split.axes, coordinatesOf(groupShape, shard)))
      coordinates[axis] = at;
    Interval blocks = blocksOf(split, size, mesh, coordinates);
    return {blocks.begin * split.unit, blocks.end * split.unit};
  };
  // Both lists of row ranges ascend, so one merge finds all their overlaps.
  int64_t most = 1, shards = product_of(groupShape);
  for (int64_t sender = 0, receiver = 0;
       sender < shards && receiver < shards;) {
    Interval held = rowsOf(before, sender), wanted = rowsOf(after, receiver);
    if (sender != receiver)
      most = std::max(most, std::min(held.end, wanted.end) -
                                std::max(held.begin, wanted.begin));
    ++(held.end < wanted.end ? sender : receiver);
  }
  return most;
}

SmallVector<int64_t> getBlockShape(const Layout &from, const Step &step,
                                   TensorOnMesh tensor) {
  SmallVector<int64_t> block = from.maxShardShape(tensor.shape, tensor.mesh);
  for (auto [extent, after] :
       zip_equal(block, step.to.maxShardShape(tensor.shape, tensor.mesh)))
    extent = std::min(extent, after);
  if (step.kind == StepKind::Rebalance) {
    unsigned dim = getRebalanceDim(from, step);
    block[dim] = countShiftedRows(from.dims[dim], step.to.dims[dim],
                                  tensor.shape[dim], tensor.mesh);
  }
  return block;
}

} // namespace mlir::dtensor
