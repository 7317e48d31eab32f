//===- MinCut.cpp - The cheapest way to choose nodes of a graph -----------===//

#include "Sequence/MinCut.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/STLExtras.h"

#include <algorithm>
#include <limits>

using namespace llvm;
using namespace mlir::dtensor;

static constexpr int64_t unlimited = std::numeric_limits<int64_t>::max();

MinCut::Node MinCut::addNode() {
  leaving.emplace_back();
  return leaving.size() - 1;
}

void MinCut::connect(Node from, Node to, int64_t capacity) {
  leaving[from].push_back(edges.size());
  edges.push_back({to, capacity});
  leaving[to].push_back(edges.size());
  edges.push_back({from, 0});
}

void MinCut::addEdge(Node from, Node to, double seconds) {
  if (seconds > 0)
    connect(from, to, static_cast<int64_t>(std::min(seconds * 1e12, 1e18)));
}

void MinCut::addEdges(Node from, ArrayRef<Node> to, double seconds) {
  Node all = addNode();
  addEdge(from, all, seconds);
  for (Node each : to)
    connect(all, each, unlimited);
}

void MinCut::findLevels() {
  levels.assign(leaving.size(), -1);
  levels[always] = 0;
  std::vector<Node> queue = {always};
  for (size_t next = 0; next < queue.size(); ++next) {
    Node from = queue[next];
    for (unsigned index : leaving[from]) {
      auto [to, capacity] = edges[index];
      if (capacity > 0 && levels[to] < 0) {
        levels[to] = levels[from] + 1;
        queue.push_back(to);
      }
    }
  }
}

/// A depth-first search without recursion, since a path may be as long as the
/// model is deep.
void MinCut::saturateShortestPaths() {
  std::vector<unsigned> tried(leaving.size(), 0), path;
  while (tried[always] < leaving[always].size()) {
    Node at = path.empty() ? always : edges[path.back()].to;
    if (at == never) {
      int64_t flow = unlimited;
      for (unsigned index : path)
        flow = std::min(flow, edges[index].capacity);
      for (unsigned index : path) {
        edges[index].capacity -= flow;
        edges[index ^ 1].capacity += flow;
      }
      path.clear();
    } else if (tried[at] == leaving[at].size()) {
      levels[at] = -1;
      path.pop_back();
    } else if (unsigned index = leaving[at][tried[at]];
               edges[index].capacity > 0 &&
               levels[edges[index].to] == levels[at] + 1) {
      path.push_back(index);
    } else {
      ++tried[at];
    }
  }
}

BitVector MinCut::solve() {
  for (findLevels(); levels[never] >= 0; findLevels())
    saturateShortestPaths();
  BitVector chosen(levels.size());
  for (auto [node, level] : enumerate(levels))
    chosen[node] = level >= 0;
  return chosen;
}
