//===- ChoiceGraph.h - The choices of layout in an excerpt ------*- C++ -*-===//
//
// A node is something that has a choice: an op, a parameter, or a relay. An
// edge carries a tensor from one node to another, and costs a redistribute if
// they choose different layouts for it. A tensor with several users goes
// through a relay, so that they can share one collective:
//
//   norm --> relay --> q_proj, k_proj, v_proj
//
// The ops and parameters of layers that are alike share their nodes.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_CHOICEGRAPH_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_CHOICEGRAPH_H

#include "AutoPlan/Candidates.h"
#include "AutoPlan/Draft.h"

namespace mlir::dtensor {

struct ChoiceGraph {
  static FailureOr<ChoiceGraph> create(const PlanSpace &space);

  struct Node {
    enum class Kind : uint8_t {
      Op,
      /// An argument, or a result of an op that has no rule.
      Source,
      Relay,
      /// A result of the function, or an operand of an op that has no rule.
      Sink,
    };
    Kind kind;
    /// A result of each op, or each tensor, that the node stands for.
    SmallVector<Value, 2> values;
    /// The type that the graph or its plan demands, if any.
    RankedTensorType fixed;
  };
  /// A node, and the number of one of its operands or results.
  struct End {
    unsigned node = 0, port = 0;
  };
  struct Edge {
    Value tensor;
    End from, to;
  };
  /// Where a tensor that crosses a site is made, shared and used.
  struct Crossing {
    unsigned site;
    End maker, sharer;
    SmallVector<End> users;
  };

  /// The excerpt with its calls inlined, and with placed types that only stand
  /// in for those that will be chosen.
  OwningOpRef<ModuleOp> module;
  std::unique_ptr<Shapes> shapes;
  OpRules rules;
  std::vector<Node> nodes;
  std::vector<Edge> edges;
  std::vector<Crossing> crossings;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_CHOICEGRAPH_H
