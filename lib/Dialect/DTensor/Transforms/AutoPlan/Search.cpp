//===- Search.cpp - Finding the fastest plan that fits --------------------===//

#include "AutoPlan/Search.h"

#include "AutoPlan/Estimate.h"
#include "AutoPlan/LocalShards.h"
#include "AutoPlan/Relaxation.h"
#include "Graph.h"

using namespace mlir;
using namespace mlir::dtensor;

/// Times that differ by less than this share count as equal.
static constexpr double tolerance = 1e-5;
/// A plan with more sites than this may be that much slower, if it is shorter.
static constexpr size_t manySites = 32;
static constexpr double brevity = 0.005;
/// In such a plan, a backward may cost this much more than it is thought to.
static constexpr double backwardDoubt = 0.15;
/// The ops that each of the last steps may compile, in about half a second.
static constexpr size_t mostEffort = 60'000;
/// At this price, any memory outweighs any time.
static constexpr double highestPrice = 1e-4;
static constexpr unsigned mostPrices = 6;

namespace {
class Search {
public:
  Search(const PlanSpace &space, Relaxation &relaxation, double limit)
      : space(space), relaxation(relaxation), estimator(space), limit(limit) {}

  FailureOr<FoundPlan> run();

private:
  using Edit = std::function<void(Draft &)>;

  bool isBetter(StepCost a, StepCost b) const;
  bool fits() const { return best && best->cost.bytes <= limit; }
  /// Keeps `draft` if it is better than the best, and says whether it was.
  bool offer(const Draft &draft);
  void offer(const Relaxation::Solution &solution);
  void fitMemory(Relaxation::Solution fast);
  void polish();
  void preferTensorParallel();
  void tidy(ArrayRef<Edit> edits);
  void dropSettings();
  void nameStyles();

  const PlanSpace &space;
  Relaxation &relaxation;
  DraftEstimator estimator;
  double limit;
  std::optional<FoundPlan> best;
  /// The bounds within which `tidy` works.
  double mostSeconds = 0;
  size_t lastEffort = 0;
};
} // namespace

bool Search::isBetter(StepCost a, StepCost b) const {
  if (a.bytes != b.bytes && std::max(a.bytes, b.bytes) > limit)
    return a.bytes < b.bytes;
  return a.seconds < b.seconds * (1 - tolerance);
}

bool Search::offer(const Draft &draft) {
  if (best && best->draft == draft)
    return false;
  std::optional<StepCost> cost = estimator.estimate(draft);
  if (!cost || (best && !isBetter(*cost, best->cost)))
    return false;
  best = {draft, *cost};
  return true;
}

void Search::offer(const Relaxation::Solution &solution) {
  for (const Draft &draft : solution.drafts)
    offer(draft);
}

/// Walks the lower hull of the relaxation's times and sizes, from both ends
/// toward the limit.
void Search::fitMemory(Relaxation::Solution fast) {
  // The smallest plan must not depend on the limit, so that the least memory in
  // an error is a limit that works.
  Relaxation::Solution small = relaxation.solve(highestPrice);
  Search smallest(space, relaxation, 0);
  smallest.offer(small);
  if (smallest.best && smallest.best->cost.bytes > limit)
    smallest.polish();
  best = smallest.best;
  if (!fits())
    return;

  std::vector<Relaxation::Solution> fitting;
  for (unsigned step = 0;
       step < mostPrices && small.cost.bytes < fast.cost.bytes; ++step) {
    double price = (small.cost.seconds - fast.cost.seconds) /
                   (fast.cost.bytes - small.cost.bytes);
    Relaxation::Solution next = relaxation.solve(std::max(price, 0.0));
    if (next.cost.bytes <= small.cost.bytes ||
        next.cost.bytes >= fast.cost.bytes)
      break;
    if (next.cost.bytes <= limit)
      fitting.push_back(small = std::move(next));
    else
      fast = std::move(next);
  }
  for (const Relaxation::Solution &solution : llvm::reverse(fitting))
    if (solution.cost.seconds < best->cost.seconds)
      offer(solution);

  // The best plan may lie off the hull, close to one that is too large.
  Search shrunk(space, relaxation, limit);
  if (shrunk.offer(fast.drafts.back())) {
    shrunk.polish();
    offer(shrunk.best->draft);
  }
}

void Search::polish() {
  Candidates plain(space.mesh);
  Axes axes = getSplittingAxes(space.mesh);
  size_t end = estimator.effort + mostEffort, count = space.sites.size();
  for (size_t turn = 0, settled = 0; settled < count; ++turn, ++settled) {
    unsigned site = turn % count;
    SetVector<RankedTensorType> types;
    types.insert(nullptr);
    for (RankedTensorType type : plain.getTypes(
             Value(), getReplicatedType(space.sites[site].type, space.mesh),
             axes))
      types.insert(space.approximate(site, type));
    for (RankedTensorType type : types) {
      if (estimator.effort > end)
        return;
      Draft draft = best->draft;
      draft.types[site] = type;
      if (offer(draft))
        settled = 0;
    }
  }
}

/// The estimate takes the backward to mirror the forward. Propagation does that
/// for tensor parallelism, but may not where boundaries move activations. So
/// another plan must win clearly.
void Search::preferTensorParallel() {
  Draft draft = relaxation.solveTensorParallel();
  std::optional<StepCost> cost = estimator.estimate(draft);
  if (cost && cost->bytes <= limit &&
      cost->seconds < best->cost.seconds * (1 + backwardDoubt))
    best = {draft, *cost};
}

/// Makes as many of `edits` as do no harm. Most do none, so it tries them all
/// at once, and then each half.
void Search::tidy(ArrayRef<Edit> edits) {
  Draft draft = best->draft;
  for (const Edit &edit : edits)
    edit(draft);
  if (draft == best->draft)
    return;
  std::optional<StepCost> cost = estimator.estimate(draft);
  if (cost && cost->seconds <= mostSeconds && cost->bytes <= limit) {
    best = {draft, *cost};
  } else if (edits.size() > 1 && estimator.effort < lastEffort) {
    tidy(edits.take_front(edits.size() / 2));
    tidy(edits.drop_front(edits.size() / 2));
  }
}

void Search::dropSettings() {
  // A bias goes with its weight, or else no style would fit them.
  auto hasMatrix = [&](const auto &name) {
    return llvm::any_of(
        space.excerpt.modules.find(name.first)->second.parameters,
        [](const auto &parameter) { return parameter.second.getRank() == 2; });
  };
  SmallVector<Edit> edits;
  for (auto [index, site] : llvm::enumerate(space.sites))
    if (best->draft.types[index] &&
        !(site.isParameter() && llvm::any_of(site.names, hasMatrix)))
      edits.emplace_back(
          [index](Draft &draft) { draft.types[index] = nullptr; });
  lastEffort = estimator.effort + 2 * mostEffort;
  tidy(edits);
}

void Search::nameStyles() {
  llvm::MapVector<StringRef, SmallVector<StringRef>> styles;
  for (auto [site, type] : llvm::zip_equal(space.sites, best->draft.types))
    for (StringRef module : llvm::make_first_range(site.names))
      if (site.isParameter() && type)
        styles[module] = space.findStyles(best->draft, module);
  lastEffort = estimator.effort + mostEffort;
  for (size_t choice = 0;; ++choice) {
    SmallVector<Edit> edits;
    bool isLeft = false;
    for (const auto &[module, names] : styles) {
      if (choice >= names.size() || best->draft.styles.contains(module.str()))
        continue;
      isLeft = true;
      if (!leaksLocalShard(space, best->draft, module, names[choice]))
        edits.emplace_back([module, name = names[choice]](Draft &draft) {
          draft.styles[module.str()] = name;
        });
    }
    if (!isLeft)
      return;
    tidy(edits);
  }
}

FailureOr<FoundPlan> Search::run() {
  Relaxation::Solution fast = relaxation.solve(0);
  if (fast.cost.bytes <= limit)
    offer(fast);
  if (!fits())
    fitMemory(fast);
  // The graph's own plan always compiles, and may be the only one that does.
  offer(Draft{SmallVector<RankedTensorType>(space.sites.size()), {}});
  if (!best)
    return failure();
  if (!fits())
    return *best;
  if (fast.cost.seconds < best->cost.seconds * (1 - tolerance))
    polish();
  if (space.excerpt.hasBackward && space.sites.size() > manySites)
    preferTensorParallel();
  mostSeconds = best->cost.seconds *
                (1 + (space.sites.size() > manySites ? brevity : tolerance));
  dropSettings();
  nameStyles();
  return *best;
}

FailureOr<FoundPlan> dtensor::searchPlans(const PlanSpace &space,
                                          double memoryLimit) {
  FailureOr<ChoiceGraph> graph = ChoiceGraph::create(space);
  if (failed(graph))
    return failure();
  FailureOr<ReshardPlanner> planner =
      ReshardPlanner::create(getGraph(*graph->module), *graph->shapes);
  if (failed(planner))
    return failure();
  Relaxation relaxation(space, *graph, *planner);
  return Search(space, relaxation, memoryLimit).run();
}
