//===- Planner.cpp - The cheapest resharding between layouts --------------===//
//
// The search is Dijkstra's algorithm over a graph that is built as it goes.
// `expand` generates every layout that is one step from the current one, and
// `relax` prices that step and drops it if it needs too much memory.
//
// To keep the graph small, only the "search dimensions" may be split: those
// that the source or the target splits, and the largest of the others. On a
// mesh of more than four axes, the queue prefers the layout with the fewest
// axes out of place, and each gather or scatter is over one axis.
//
//===----------------------------------------------------------------------===//

#include "dtensor/Sharding/Planner.h"

#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/bit.h"
#include "llvm/Support/MathExtras.h"

#include <array>
#include <cmath>
#include <limits>
#include <queue>

using namespace llvm;

namespace mlir::dtensor {
namespace {

constexpr unsigned maxAxes = 8;
constexpr size_t maxAxesForExactSearch = 4;
constexpr double unlimited = std::numeric_limits<double>::infinity();

/// A layout packed into a few bytes, since the search visits many of them. It
/// has one slot for each mesh axis. `searchDim` is an index into
/// `Search::searchDims`.
struct State {
  /// The role of an axis is `replicated`, or 1 + its Reduction if it is
  /// partial, or `firstSearchDim` + the search dimension that it splits.
  static constexpr uint8_t replicated = 0, firstSearchDim = 6;
  struct Slot {
    bool operator==(const Slot &) const = default;
    uint8_t role : 5 = replicated;
    /// The position of this axis among those that split the same dimension.
    uint8_t depth : 3 = 0;
  };

  static Slot partial(Reduction kind) {
    return {static_cast<uint8_t>(1 + static_cast<uint8_t>(kind))};
  }
  bool isPartial(unsigned axis) const {
    return slots[axis].role != replicated && slots[axis].role < firstSearchDim;
  }
  unsigned depthOf(unsigned searchDim) const {
    return count_if(
        slots, [&](Slot s) { return s.role == firstSearchDim + searchDim; });
  }
  Axes axesOf(unsigned searchDim) const {
    Axes axes(depthOf(searchDim));
    for (auto [axis, slot] : enumerate(slots))
      if (slot.role == firstSearchDim + searchDim)
        axes[slot.depth] = axis;
    return axes;
  }
  void push(unsigned searchDim, unsigned axis) {
    slots[axis] = {static_cast<uint8_t>(firstSearchDim + searchDim),
                   static_cast<uint8_t>(depthOf(searchDim))};
  }
  std::pair<uint64_t, uint32_t> key() const {
    return {llvm::bit_cast<uint64_t>(slots), hasSourceBlocking};
  }

  std::array<Slot, maxAxes> slots;
  /// One bit for each search dimension, set while it still has the source's
  /// blocking (its `outer` and `unit`) and not yet the target's.
  uint32_t hasSourceBlocking = 0;
};

class Search {
public:
  Search(const Layout &from, const Layout &to, TensorOnMesh tensor,
         const CostModel &model);

  /// Returns the layout after each step of the cheapest route in which no
  /// buffer has more than `maxElements` elements.
  std::optional<SmallVector<Layout>> run(double maxElements);

private:
  struct Node {
    State state;
    double seconds;
    unsigned parent;
    bool done = false;
    bool hasCommunicated = false;
  };
  using Extents = SmallVector<int64_t, 8>;

  State encode(const Layout &layout) const;
  Layout decode(const State &state) const;
  DimSplit splitOf(const State &state, unsigned searchDim) const;
  void adoptTargetBlocking(State &state) const;
  Extents extentsOf(const State &state) const;
  bool isInnermost(const State &state, unsigned axis, State::Slot kind) const;

  void expand();
  void addLocalSteps();
  void addGathers(State state, unsigned searchDim, Axes group, uint32_t shrunk);
  void addReductions();
  void addScatters(StepKind kind, State state, unsigned searchDim,
                   const Axes &left, const Axes &group, uint32_t closed);
  void addRebalances();
  void addPermutes();
  void addPermute(const State &next);
  void relax(StepKind kind, ArrayRef<unsigned> group, State next);

  const Layout &from, &to;
  TensorOnMesh tensor;
  const CostModel &model;
  /// The mesh axes that have more than one rank.
  Axes active;
  bool exact;
  /// The tensor dimensions that the search may split.
  SmallVector<unsigned> searchDims;
  /// The product of the sizes of all the other dimensions.
  double otherElements = 1;
  State goal;

  double maxElements = unlimited;
  std::vector<Node> nodes;
  DenseMap<std::pair<uint64_t, uint32_t>, unsigned> nodeOf;
  /// The priority of a node and its index: (axes out of place, seconds, index).
  /// The first is always 0 in an exact search.
  using Entry = std::tuple<unsigned, double, unsigned>;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> queue;
  unsigned currentNode = 0;
  State current;
  Extents currentExtents;
};

} // namespace

Search::Search(const Layout &from, const Layout &to, TensorOnMesh tensor,
               const CostModel &model)
    : from(from), to(to), tensor(tensor), model(model) {
  for (auto [axis, size] : enumerate(tensor.mesh))
    if (size > 1)
      active.push_back(axis);
  exact = active.size() <= maxAxesForExactSearch;

  // Besides the dimensions that the source or the target splits, take the
  // largest other one. An axis can split it temporarily, which keeps buffers
  // small while the other axes are rearranged.
  std::optional<unsigned> spare;
  ArrayRef<int64_t> typical = tensor.getTypicalShape();
  for (auto [dim, size] : enumerate(typical)) {
    if (!from.dims[dim].isWhole() || !to.dims[dim].isWhole())
      searchDims.push_back(dim);
    else if (size > (spare ? typical[*spare] : 1))
      spare = dim;
  }
  if (spare)
    searchDims.push_back(*spare);
  for (auto [dim, size] : enumerate(typical))
    if (!is_contained(searchDims, dim))
      otherElements *= static_cast<double>(size);
  goal = encode(to);
}

State Search::encode(const Layout &layout) const {
  State state;
  for (auto [axis, kind] : enumerate(layout.partials))
    if (kind)
      state.slots[axis] = State::partial(*kind);
  for (auto [searchDim, dim] : enumerate(searchDims))
    for (unsigned axis : layout.dims[dim].axes)
      state.push(searchDim, axis);
  return state;
}

DimSplit Search::splitOf(const State &state, unsigned searchDim) const {
  const Layout &endpoint = state.hasSourceBlocking >> searchDim & 1 ? from : to;
  const DimSplit &blocking = endpoint.dims[searchDims[searchDim]];
  return {state.axesOf(searchDim), blocking.outer, blocking.unit};
}

Layout Search::decode(const State &state) const {
  Layout layout = Layout::replicated(tensor.shape.size(), tensor.mesh.size());
  for (unsigned axis : active)
    if (state.isPartial(axis))
      layout.partials[axis] =
          static_cast<Reduction>(state.slots[axis].role - 1);
  for (auto [searchDim, dim] : enumerate(searchDims))
    layout.dims[dim] = splitOf(state, searchDim);
  return layout.canonical(tensor.shape, tensor.mesh);
}

/// Switches each search dimension to the target's `outer` and `unit`, if that
/// leaves its current shards as they are.
void Search::adoptTargetBlocking(State &state) const {
  for (auto [searchDim, dim] : enumerate(searchDims)) {
    if (!(state.hasSourceBlocking >> searchDim & 1))
      continue;
    State reblocked = state;
    reblocked.hasSourceBlocking &= ~(1U << searchDim);
    if (refines(splitOf(reblocked, searchDim), splitOf(state, searchDim),
                tensor.shape[dim], tensor.mesh))
      state = reblocked;
  }
}

Search::Extents Search::extentsOf(const State &state) const {
  Extents extents(searchDims.size(), 1);
  for (unsigned axis : active)
    if (state.slots[axis].role >= State::firstSearchDim)
      extents[state.slots[axis].role - State::firstSearchDim] *=
          tensor.mesh[axis];
  for (auto [searchDim, dim, extent] : enumerate(searchDims, extents)) {
    const DimSplit &blocking =
        (state.hasSourceBlocking >> searchDim & 1 ? from : to).dims[dim];
    int64_t block = blocking.outer * blocking.unit;
    extent =
        divideCeilSigned(tensor.getTypicalShape()[dim] / block, extent) * block;
  }
  return extents;
}

/// Whether a reduction of `kind` on `axis` would be the first to complete: no
/// earlier axis has a pending reduction of another kind.
bool Search::isInnermost(const State &state, unsigned axis,
                         State::Slot kind) const {
  return all_of(seq(axis), [&](unsigned earlier) {
    return !state.isPartial(earlier) || state.slots[earlier] == kind;
  });
}

static double countElements(ArrayRef<int64_t> shape) {
  double elements = 1;
  for (int64_t size : shape)
    elements *= static_cast<double>(size);
  return elements;
}

/// Records the step of `kind` over the axes `group` from the current node to
/// `next`, if it fits in memory and is the cheapest way there so far.
void Search::relax(StepKind kind, ArrayRef<unsigned> group, State next) {
  adoptTargetBlocking(next);
  auto found = nodeOf.find(next.key());
  if (found != nodeOf.end() && nodes[found->second].done)
    return;

  double block = otherElements, shard = otherElements;
  for (auto [before, after] : zip_equal(currentExtents, extentsOf(next))) {
    block *= static_cast<double>(std::min(before, after));
    shard *= static_cast<double>(after);
  }
  if (kind == StepKind::Rebalance)
    block = countElements(
        getBlockShape(decode(current), {kind, Axes(group), decode(next)},
                      {tensor.getTypicalShape(), tensor.mesh}));
  // An all-to-all stacks blocks that are padded along two dimensions, so its
  // buffer can be larger than either shard. The stack of a reduce-scatter or an
  // all-gather is just a padded shard, and needs no check of its own.
  double stack =
      kind == StepKind::AllToAll || kind == StepKind::Rebalance
          ? block * static_cast<double>(groupSize(tensor.mesh, group))
          : 0;
  if (std::max(shard, stack) > maxElements)
    return;

  // Each step costs a little extra, so that of two routes with equal costs the
  // shorter wins.
  constexpr double tieBreak = 1e-15;
  double bytes = block * static_cast<double>(tensor.elementBytes);
  bool isRelayed = nodes[currentNode].hasCommunicated;
  double seconds = nodes[currentNode].seconds + tieBreak +
                   model.seconds(kind, group, bytes, isRelayed);
  if (found == nodeOf.end()) {
    found = nodeOf.try_emplace(next.key(), nodes.size()).first;
    nodes.push_back({next, unlimited, 0});
  }
  Node &node = nodes[found->second];
  if (seconds >= node.seconds)
    return;
  node.seconds = seconds;
  node.parent = currentNode;
  node.hasCommunicated = isRelayed || kind != StepKind::Local;
  unsigned misplaced = exact ? 0 : count_if(active, [&](unsigned axis) {
    return next.slots[axis] != goal.slots[axis];
  });
  queue.emplace(misplaced, seconds, found->second);
}

void Search::addLocalSteps() {
  for (unsigned axis : active) {
    State::Slot slot = current.slots[axis];
    if (slot.role == State::replicated) {
      for (unsigned searchDim : seq(searchDims.size())) {
        State next = current;
        next.push(searchDim, axis);
        relax(StepKind::Local, {}, next);
      }
    }
    if (!goal.isPartial(axis) || current.isPartial(axis) ||
        !isInnermost(current, axis, goal.slots[axis]))
      continue;
    if (slot.role == State::replicated ||
        (to.partials[axis] != Reduction::Avg &&
         slot.depth + 1U ==
             current.depthOf(slot.role - State::firstSearchDim))) {
      State next = current;
      next.slots[axis] = goal.slots[axis];
      relax(StepKind::Local, {}, next);
    }
  }
}

/// Adds the all-gathers and the all-to-alls. For each search dimension from
/// `searchDim` on, tries moving any number of the dimension's last axes to
/// `group`. An all-gather leaves those axes replicated. An all-to-all puts them
/// on dimensions outside `shrunk`, the bit mask of those that lost an axis.
void Search::addGathers(State state, unsigned searchDim, Axes group,
                        uint32_t shrunk) {
  if (searchDim == searchDims.size()) {
    if (group.empty())
      return;
    relax(StepKind::AllGather, group, state);
    addScatters(StepKind::AllToAll, state, 0, group, group, shrunk);
    return;
  }
  addGathers(state, searchDim + 1, group, shrunk);
  Axes axes = state.axesOf(searchDim);
  while (!axes.empty() && (exact || group.empty())) {
    group.push_back(axes.pop_back_val());
    state.slots[group.back()] = {};
    addGathers(state, searchDim + 1, group, shrunk | 1U << searchDim);
  }
}

/// Adds a step of `kind` for every way to append the axes `left`, in any order,
/// to the search dimensions from `searchDim` on. It skips the dimensions in the
/// bit mask `closed`.
void Search::addScatters(StepKind kind, State state, unsigned searchDim,
                         const Axes &left, const Axes &group, uint32_t closed) {
  if (left.empty()) {
    relax(kind, group, state);
    return;
  }
  for (; searchDim < searchDims.size(); ++searchDim) {
    if (closed >> searchDim & 1)
      continue;
    for (unsigned axis : left) {
      State next = state;
      next.push(searchDim, axis);
      Axes rest = left;
      erase(rest, axis);
      addScatters(kind, next, searchDim, rest, group, closed);
    }
  }
}

/// Adds an all-reduce and the reduce-scatters for each subset of the partial
/// axes that may complete next.
void Search::addReductions() {
  Axes ready;
  for (unsigned axis : active)
    if (current.isPartial(axis) &&
        isInnermost(current, axis, current.slots[axis]))
      ready.push_back(axis);
  for (unsigned subset : seq(1U, 1U << ready.size())) {
    State next = current;
    Axes group;
    for (auto [i, axis] : enumerate(ready)) {
      if (subset >> i & 1) {
        group.push_back(axis);
        next.slots[axis] = {};
      }
    }
    relax(StepKind::AllReduce, group, next);
    if (exact || group.size() == 1)
      addScatters(StepKind::ReduceScatter, next, 0, group, group, 0);
  }
}

void Search::addRebalances() {
  for (unsigned searchDim : seq(searchDims.size())) {
    if (!(current.hasSourceBlocking >> searchDim & 1))
      continue;
    State next = current;
    next.hasSourceBlocking &= ~(1U << searchDim);
    std::optional<Step> step =
        identifyStep(decode(current), decode(next), tensor);
    if (step && step->kind == StepKind::Rebalance)
      relax(StepKind::Rebalance, step->axes, next);
  }
}

void Search::addPermute(const State &next) {
  if (next.slots == current.slots)
    return;
  Axes group;
  bool sameSizes = true;
  for (unsigned axis : active) {
    if (next.slots[axis] == current.slots[axis])
      continue;
    group.push_back(axis);
    const State::Slot *old = find(current.slots, next.slots[axis]);
    sameSizes &= next.slots[axis].role == State::replicated ||
                 tensor.mesh[old - current.slots.begin()] == tensor.mesh[axis];
  }
  // Two axes of the same size can always trade places. Axes of different sizes
  // can only if the shards are even, which `identifyStep` checks below.
  if (sameSizes && !current.hasSourceBlocking) {
    relax(StepKind::Permute, group, next);
    return;
  }
  if (extentsOf(next) != currentExtents)
    return;
  std::optional<Step> step =
      identifyStep(decode(current), decode(next), tensor);
  if (step && step->kind == StepKind::Permute)
    relax(StepKind::Permute, step->axes, next);
}

void Search::addPermutes() {
  Axes movable = active;
  erase_if(movable, [&](unsigned axis) { return current.isPartial(axis); });
  if (!exact) {
    for (auto [i, first] : enumerate(movable)) {
      for (unsigned second : drop_begin(movable, i + 1)) {
        State next = current;
        std::swap(next.slots[first], next.slots[second]);
        addPermute(next);
      }
    }
    return;
  }
  for (Axes order = movable;
       std::next_permutation(order.begin(), order.end());) {
    State next = current;
    for (auto [axis, other] : zip_equal(movable, order))
      next.slots[axis] = current.slots[other];
    addPermute(next);
  }
}

void Search::expand() {
  current = nodes[currentNode].state;
  currentExtents = extentsOf(current);
  addLocalSteps();
  addGathers(current, 0, {}, 0);
  addReductions();
  addRebalances();
  addPermutes();
}

std::optional<SmallVector<Layout>> Search::run(double limit) {
  maxElements = limit;
  State start = encode(from);
  start.hasSourceBlocking = (1U << searchDims.size()) - 1;
  adoptTargetBlocking(start);
  nodes = {{start, 0, 0}};
  nodeOf = {{start.key(), 0}};
  queue = {};
  queue.emplace(0, 0, 0);

  while (!queue.empty()) {
    currentNode = std::get<2>(queue.top());
    queue.pop();
    if (std::exchange(nodes[currentNode].done, true))
      continue;
    if (nodes[currentNode].state.key() != goal.key()) {
      expand();
      continue;
    }
    SmallVector<Layout> path;
    for (unsigned node = currentNode; node != 0; node = nodes[node].parent)
      path.insert(path.begin(), decode(nodes[node].state));
    return path;
  }
  return std::nullopt;
}

static std::optional<SmallVector<Layout>> findPath(const Layout &from,
                                                   const Layout &to,
                                                   TensorOnMesh tensor,
                                                   const CostModel &model) {
  Search search(from, to, tensor, model);
  ArrayRef<int64_t> shape = tensor.getTypicalShape();
  double largestEndShard =
      std::max(countElements(from.maxShardShape(shape, tensor.mesh)),
               countElements(to.maxShardShape(shape, tensor.mesh)));
  if (model.memoryLimit)
    return search.run(std::max(largestEndShard,
                               static_cast<double>(*model.memoryLimit) /
                                   static_cast<double>(tensor.elementBytes)));
  double whole = countElements(shape);
  if (largestEndShard < whole)
    if (auto path = search.run(std::nextafter(whole, 0)))
      return path;
  return search.run(unlimited);
}

std::optional<ReshardPlan> planReshard(const Layout &source,
                                       const Layout &target,
                                       TensorOnMesh tensor,
                                       const CostModel &model) {
  Layout from = source.canonical(tensor.shape, tensor.mesh);
  Layout to = target.canonical(tensor.shape, tensor.mesh);
  std::optional<SmallVector<Layout>> path = findPath(from, to, tensor, model);
  if (!path)
    return std::nullopt;

  ReshardPlan plan;
  for (size_t i = 0; i < path->size(); ++i) {
    // The search slices one axis at a time, so merge consecutive local steps.
    auto isLocal = [&](const Layout &next) {
      std::optional<Step> step = identifyStep(from, next, tensor);
      return step && step->kind == StepKind::Local;
    };
    while (i + 1 < path->size() && isLocal((*path)[i + 1]))
      ++i;
    std::optional<Step> step = identifyStep(from, (*path)[i], tensor);
    if (!step)
      return std::nullopt;
    plan.seconds +=
        model.seconds(from, *step, tensor, /*isRelayed=*/plan.seconds > 0);
    from = step->to;
    plan.steps.push_back(std::move(*step));
  }
  return plan;
}

} // namespace mlir::dtensor
