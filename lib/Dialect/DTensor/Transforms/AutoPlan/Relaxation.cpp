//===- Relaxation.cpp - The best layouts if each op could choose ----------===//

#include "AutoPlan/Relaxation.h"

#include "AutoPlan/Elimination.h"
#include "Rules/OpTimes.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::dtensor;
using Node = ChoiceGraph::Node;

/// The most additions for the elimination of one node.
static constexpr double mostWork = 1 << 19;
/// The most nodes of a graph that is solved on two axes at once.
static constexpr size_t mostNodesAtOnce = 48;

Relaxation::Relaxation(const PlanSpace &space, ChoiceGraph &graph,
                       ReshardPlanner &planner)
    : space(space), graph(graph),
      pricer(space.excerpt, getGraph(*graph.module), *graph.shapes, planner),
      candidates(space.mesh, graph.rules) {}

Relaxation::Choice Relaxation::chooseSharding(const Node &node,
                                              const OpSharding &sharding) {
  Choice choice = {getOperandPorts(sharding),
                   llvm::map_to_vector<3>(sharding.results, getResultPort),
                   {}};
  for (Value result : node.values) {
    Operation *op = result.getDefiningOp();
    choice.cost += pricer.priceOp(op, graph.rules[op], sharding);
  }
  return choice;
}

Relaxation::Choice Relaxation::choosePort(const Node &node, Port port) {
  Choice choice = {{port}, {port}, {}};
  for (Value value : node.values) {
    if (node.kind == Node::Kind::Sink)
      choice.cost += pricer.priceResult(value, port.value);
    else if (node.kind == Node::Kind::Source && isa<BlockArgument>(value))
      choice.cost +=
          pricer.priceArgument(cast<BlockArgument>(value), port.value);
  }
  return choice;
}

/// Replicates all that is free.
Relaxation::Choices Relaxation::getFirstChoices() {
  Choices chosen;
  for (const Node &node : graph.nodes) {
    Value value = node.values.front();
    if (Operation *op = value.getDefiningOp(); node.kind == Node::Kind::Op)
      chosen.push_back(chooseSharding(node, getSharding(op, graph.rules[op])));
    else
      chosen.push_back(choosePort(
          node,
          getResultPort(node.fixed ? node.fixed
                                   : cast<RankedTensorType>(value.getType()))));
  }
  return chosen;
}

/// The types in which a relay may add up the gradients of a tensor of `placed`.
/// They are partial as `current` is, but on the axes `free`.
static SmallVector<RankedTensorType> getGradientTypes(RankedTensorType placed,
                                                      Type current,
                                                      ArrayRef<unsigned> free) {
  Layout layout = getLayout(placed), now = getLayout(current);
  SmallVector<Layout> layouts = {layout.reduced()};
  for (unsigned axis : llvm::seq(layout.partials.size())) {
    if (!layout.isReplicatedOn(axis))
      continue;
    size_t count = layouts.size();
    bool isFree = llvm::is_contained(free, axis);
    if (isFree)
      layouts.append(SmallVector<Layout>(layouts));
    if (isFree || now.partials[axis])
      for (Layout &each : MutableArrayRef(layouts).take_back(count))
        each.partials[axis] = Reduction::Sum;
  }
  return llvm::map_to_vector(layouts, [&](const Layout &each) {
    return getPlacedType(placed, getLayoutAttr(placed).getMesh(), each);
  });
}

Relaxation::Choices Relaxation::findChoices(const Node &node,
                                            const Choice &current,
                                            ArrayRef<unsigned> free) {
  Choices choices = {current};
  Value value = node.values.front();
  if (node.kind == Node::Kind::Op) {
    auto getValue = [](Port port) { return port.value; };
    Operation *op = value.getDefiningOp();
    SmallVector<OpSharding, 0> shardings = candidates.getShardings(
        op, graph.rules[op],
        {llvm::map_to_vector(current.operands, getValue),
         llvm::map_to_vector(current.results, getValue)},
        free);
    for (const OpSharding &sharding : llvm::drop_begin(shardings))
      choices.push_back(chooseSharding(node, sharding));
    return choices;
  }

  Port now = current.results.front();
  bool isRelay = node.kind == Node::Kind::Relay;
  for (RankedTensorType type :
       node.fixed ? SmallVector<RankedTensorType, 0>{node.fixed}
                  : candidates.getTypes(value, now.value, free).takeVector()) {
    if (!isRelay && getLayout(type).isPartial())
      continue;
    for (RankedTensorType gradient :
         isRelay &&pricer.hasGradient(value)
             ? getGradientTypes(type, now.gradient, free)
             : SmallVector{getReducedType(type)})
      if (Port port = {type, gradient}; port != now)
        choices.push_back(choosePort(node, port));
  }
  return choices;
}

double Relaxation::priceEdge(Value tensor, Port from, Port to) {
  return pricer.priceMove(tensor, from.value, to.value) +
         pricer.priceGradientMove(tensor, to.gradient, from.gradient);
}

StepCost Relaxation::price(const Choices &chosen) {
  StepCost cost;
  for (const Choice &choice : chosen)
    cost += choice.cost;
  for (auto [tensor, from, to] : graph.edges)
    cost.seconds += priceEdge(tensor, chosen[from.node].results[from.port],
                              chosen[to.node].operands[to.port]);
  return cost;
}

Relaxation::Choices Relaxation::improve(const Choices &chosen,
                                        ArrayRef<unsigned> free,
                                        double secondsPerByte) {
  PairwiseProblem problem;
  std::vector<Choices> options;
  for (auto [node, current] : llvm::zip_equal(graph.nodes, chosen)) {
    std::vector<double> costs;
    for (const Choice &choice :
         options.emplace_back(findChoices(node, current, free)))
      costs.push_back(choice.cost.seconds + secondsPerByte * choice.cost.bytes);
    problem.addVariable(std::move(costs));
  }
  for (auto [tensor, from, to] : graph.edges) {
    std::vector<double> costs;
    for (const Choice &maker : options[from.node])
      for (const Choice &user : options[to.node])
        costs.push_back(priceEdge(tensor, maker.results[from.port],
                                  user.operands[to.port]));
    problem.addCosts(from.node, to.node, std::move(costs));
  }
  SmallVector<unsigned> values = std::move(problem).solve(mostWork);
  Choices best;
  for (auto [choices, value] : llvm::zip_equal(options, values))
    best.push_back(std::move(choices[value]));
  return best;
}

std::array<Draft, 3> Relaxation::readDrafts(const Choices &chosen) {
  std::array<Draft, 3> drafts;
  for (Draft &draft : drafts)
    draft.types.resize(space.sites.size());
  auto &[parameters, changes, all] = drafts;
  // The first layer's crossings come first, and they count the most.
  BitVector isRead(space.sites.size());
  for (const auto &[site, maker, sharer, users] : graph.crossings) {
    if (isRead.test(site))
      continue;
    isRead.set(site);
    SmallVector<RankedTensorType> wanted =
        llvm::map_to_vector(users, [&](ChoiceGraph::End user) {
          return chosen[user.node].operands[user.port].value;
        });
    RankedTensorType type =
        !wanted.empty() && llvm::all_equal(wanted)
            ? wanted.front()
            : chosen[sharer.node].results[sharer.port].value;
    all.types[site] = space.approximate(site, type);
    if (space.sites[site].isParameter())
      parameters.types[site] = changes.types[site] = all.types[site];
    else if (type != chosen[maker.node].results[maker.port].value)
      changes.types[site] = all.types[site];
  }
  return drafts;
}

Relaxation::Solution Relaxation::solve(double secondsPerByte) {
  auto score = [&](const Choices &chosen) {
    StepCost cost = price(chosen);
    return cost.seconds + secondsPerByte * cost.bytes;
  };
  Axes axes = getSplittingAxes(space.mesh);
  Choices first = getFirstChoices(), best = first;
  // The axis that goes first gets the best split, so each has that turn.
  for (size_t start : llvm::seq(axes.size())) {
    Choices chosen = first;
    for (size_t turn = start, settled = 0; settled < axes.size(); ++turn) {
      Choices next = improve(chosen, axes[turn % axes.size()], secondsPerByte);
      // A gain of less than this is not worth another round.
      constexpr double slight = 0.999;
      settled = score(next) < slight * score(chosen) ? 1 : settled + 1;
      chosen = std::move(next);
    }
    if (score(chosen) < score(best))
      best = std::move(chosen);
  }
  if (axes.size() == 2 && graph.nodes.size() <= mostNodesAtOnce)
    best = improve(best, axes, secondsPerByte);
  return {price(best), readDrafts(best)};
}

Draft Relaxation::solveTensorParallel() {
  llvm::SaveAndRestore restriction(pricer.isTensorParallel, true);
  return solve(0).drafts.front();
}
