//===- MinCut.h - The cheapest way to choose nodes of a graph ---*- C++ -*-===//
//
// Chooses a set of nodes, given a price for each edge that leads from a chosen
// node to one that is not. That is a minimum cut, which Dinic's algorithm finds
// as a maximum flow.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_SEQUENCE_MINCUT_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_SEQUENCE_MINCUT_H

#include "llvm/ADT/BitVector.h"
#include "llvm/ADT/SmallVector.h"

#include <cstdint>
#include <vector>

namespace mlir::dtensor {

class MinCut {
public:
  using Node = unsigned;
  /// The node that is always chosen, and the one that never is.
  static constexpr Node always = 0, never = 1;

  Node addNode();
  /// It costs `seconds` to choose `from` without `to`.
  void addEdge(Node from, Node to, double seconds);
  /// It costs `seconds`, once, to choose `from` without all of `to`.
  void addEdges(Node from, llvm::ArrayRef<Node> to, double seconds);

  /// Returns the smallest of the cheapest sets.
  llvm::BitVector solve();

private:
  struct Edge {
    Node to;
    /// In picoseconds. Integers keep rounding from leaving a trickle of flow.
    int64_t capacity;
  };

  void connect(Node from, Node to, int64_t capacity);
  void findLevels();
  void saturateShortestPaths();

  /// Edges `i` and `i ^ 1` are each other's reverse.
  std::vector<Edge> edges;
  std::vector<llvm::SmallVector<unsigned, 4>> leaving = {{}, {}};
  /// Each node's distance from `always`, or -1 if no path has capacity left.
  std::vector<int> levels;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_SEQUENCE_MINCUT_H
