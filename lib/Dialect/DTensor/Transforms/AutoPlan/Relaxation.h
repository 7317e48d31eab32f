//===- Relaxation.h - The best layouts if each op could choose --*- C++ -*-===//
//
// A plan lays out only parameters and boundaries, and propagation does the
// rest. This solves the wider problem in which every op chooses its sharding.
// The cost is then a sum over the nodes and edges of a ChoiceGraph, which
// Elimination.h minimizes. The sites of the plan are read off the answer.
//
// On several axes the choices multiply. So one axis is solved at a time while
// the others stay as they are, until none improves. A small graph is then
// solved on all axes at once.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_RELAXATION_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_RELAXATION_H

#include "AutoPlan/ChoiceGraph.h"
#include "AutoPlan/Prices.h"

namespace mlir::dtensor {

class Relaxation {
public:
  struct Solution {
    StepCost cost;
    /// Drafts that lay out the parameters alone, also the boundaries at which
    /// a layout changes, and all boundaries.
    std::array<Draft, 3> drafts;
  };

  Relaxation(const PlanSpace &space, ChoiceGraph &graph,
             ReshardPlanner &planner);

  /// Minimizes the step's time plus `secondsPerByte` times its memory.
  Solution solve(double secondsPerByte);
  /// The fastest layouts of the parameters for tensor parallelism alone.
  Draft solveTensorParallel();

private:
  struct Choice {
    SmallVector<Port, 3> operands, results;
    StepCost cost;
  };
  using Choices = std::vector<Choice>;

  Choice chooseSharding(const ChoiceGraph::Node &node,
                        const OpSharding &sharding);
  Choice choosePort(const ChoiceGraph::Node &node, Port port);
  Choices getFirstChoices();
  /// The choices of `node` that differ from `current` only on the axes `free`.
  /// `current` is the first.
  Choices findChoices(const ChoiceGraph::Node &node, const Choice &current,
                      ArrayRef<unsigned> free);
  double priceEdge(Value tensor, Port from, Port to);
  StepCost price(const Choices &chosen);
  Choices improve(const Choices &chosen, ArrayRef<unsigned> free,
                  double secondsPerByte);
  std::array<Draft, 3> readDrafts(const Choices &chosen);

  const PlanSpace &space;
  ChoiceGraph &graph;
  Pricer pricer;
  Candidates candidates;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_RELAXATION_H
