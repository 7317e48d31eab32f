//===- CommandGraph.h - Commands captured as a CUDA graph -------*- C++ -*-===//
//
// A CUDA graph has the arguments of its calls built in. Those of a kernel
// launch can be replaced afterwards, because we know which node it became.
// Those of a library call or a collective cannot, because the library makes its
// own nodes.
//
// CUDA applies such an update only to later launches of the graph, so the host
// does not have to wait for the runs that are in flight.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_COMMANDGRAPH_H
#define DTENSOR_LIB_RUNTIME_CUDA_COMMANDGRAPH_H

#include "CUDA/Commands.h"
#include "CUDA/Cuda.h"

namespace dtensor::runtime {

/// What is expected of a command in the next runs, judging by the last ones.
enum class Stability : uint8_t {
  /// It stays the same.
  Stable,
  /// It launches the same kernel, with other arguments or on another grid.
  Updated,
  /// It changes in a way that no graph can follow, or may not be captured.
  Volatile,
};

class CommandGraph {
public:
  /// Captures the commands [begin, end) on `streams`, which nothing else may be
  /// using. Runs none of them. `stability` has an element for every command.
  CommandGraph(const CommandList &commands, size_t begin, size_t end,
               std::span<const Stability> stability, const StreamPair &streams);

  /// Notes that the kernel launch at `index` has new arguments or a new grid in
  /// `commands`. Returns false if the graph cannot follow that change, and so
  /// is of no more use.
  bool markChanged(const CommandList &commands, size_t index);

  /// Gives the changed nodes the values that they have in `commands`, and
  /// launches the graph.
  void launch(const CommandList &commands, cudaStream_t stream);

private:
  struct KernelNode {
    /// Null if the command is not a kernel launch, or if its grid is empty and
    /// was expected to stay empty.
    cudaGraphNode_t handle = nullptr;
    bool isEnabled = true, hasChanged = false;
    /// Whether it overlaps with the kernel before it or the one after it. Such
    /// a node is never disabled: kernels wait only for their predecessor, and
    /// CUDA does not say that a disabled node passes that wait on.
    bool overlaps = false;
  };

  /// `previous` is the last kernel node so far, or null, and is updated.
  void capture(const CommandList &commands, size_t index, Stability stability,
               const StreamPair &streams, KernelNode *&previous);
  void update(const CommandList &commands);

  size_t begin;
  /// One for each command, from `begin` on.
  std::vector<KernelNode> nodes;
  /// It is kept because it owns the handles in `nodes`.
  cuda::Graph graph;
  cuda::GraphExec executable;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_COMMANDGRAPH_H
