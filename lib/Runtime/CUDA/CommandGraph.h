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

#include "CUDA/CommandIssuer.h"
#include "CUDA/Cuda.h"

namespace dtensor::runtime {

/// What is expected of a command in the next runs, judging by the last ones.
enum class Stability : uint8_t {
  /// It stays the same.
  Stable,
  /// It launches the same kernel, with other arguments or on another grid.
  Updated,
  /// Like Updated, but its grid is empty in some runs.
  Intermittent,
  /// It changes in a way that no graph can follow, or may not be captured.
  Volatile,
};

/// The nodes that a capturing stream's next call would follow.
struct CaptureDependencies {
  /// Adds those that `stream` has now. Returns false if it is not capturing.
  bool addCurrent(cudaStream_t stream);
  void makeCurrent(cudaStream_t stream);

  std::vector<cudaGraphNode_t> nodes;
  std::vector<cudaGraphEdgeData> edges;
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
    /// If so, it overlaps with neither of its neighbours. A kernel waits only
    /// for the one before it, and CUDA does not say that a disabled node passes
    /// that wait on.
    bool mayBeDisabled = false;
  };

  void capture(const CommandList &commands, size_t index, Stability stability,
               CommandIssuer &issuer);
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
