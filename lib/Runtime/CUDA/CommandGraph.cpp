//===- CommandGraph.cpp - Commands captured as a CUDA graph ---------------===//

#include "CUDA/CommandGraph.h"

#include "CUDA/Nccl/GuardedNccl.h"

#include <algorithm>

using namespace dtensor::runtime;

bool CaptureDependencies::addCurrent(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaGraphNode_t *current = nullptr;
  const cudaGraphEdgeData *data = nullptr;
  size_t count = 0;
  cuda::cudaStreamGetCaptureInfo(stream, &status, /*id=*/nullptr,
                                 /*graph=*/nullptr, &current, &data, &count);
  if (status != cudaStreamCaptureStatusActive)
    return false;
  for (size_t i = 0; i < count; ++i) {
    if (std::ranges::count(nodes, current[i]) > 0)
      continue;
    nodes.push_back(current[i]);
    edges.push_back(data ? data[i] : cudaGraphEdgeData{});
  }
  return true;
}

void CaptureDependencies::makeCurrent(cudaStream_t stream) {
  cuda::cudaStreamUpdateCaptureDependencies(stream, nodes.data(), edges.data(),
                                            nodes.size(),
                                            cudaStreamSetCaptureDependencies);
}

/// Returns the node of the kernel that `stream` has just captured. It is the
/// only node that the stream's next call would depend on.
static cudaGraphNode_t getLastNode(cudaStream_t stream) {
  CaptureDependencies last;
  if (!last.addCurrent(stream) || last.nodes.size() != 1)
    fail("a captured kernel launch did not become one node of the graph");
  return last.nodes.front();
}

CommandGraph::CommandGraph(const CommandList &commands, size_t begin,
                           size_t end, std::span<const Stability> stability,
                           const StreamPair &streams)
    : begin(begin), nodes(end - begin) {
  cuda::cudaStreamBeginCapture(streams.compute,
                               cudaStreamCaptureModeThreadLocal);
  cudaGraph_t handle = nullptr;
  try {
    CommandIssuer issuer(streams);
    for (size_t i = begin; i < end; ++i)
      capture(commands, i, stability[i], issuer);
  } catch (...) {
    guarded::endOpenGroups();
    if (cuda::cudaStreamEndCapture.unchecked(streams.compute, &handle))
      cuda::cudaGetLastError.unchecked();
    graph.reset(handle);
    throw;
  }
  cuda::cudaStreamEndCapture(streams.compute, &handle);
  graph.reset(handle);
  // Without the flag, collectives would lose their stream's priority.
  executable =
      cuda::make<cuda::GraphExec>(cuda::cudaGraphInstantiateWithFlags, handle,
                                  cudaGraphInstantiateFlagUseNodePriority);
  // If the driver refuses updates, that shows here, where the ranks can still
  // agree to do without graphs, and not in the middle of a run.
  update(commands);
}

void CommandGraph::capture(const CommandList &commands, size_t index,
                           Stability stability, CommandIssuer &issuer) {
  if (commands[index].kind != Command::Kind::Kernel)
    return issuer.issue(commands, index);
  auto [launch, arguments] = commands.getKernelLaunch(index);
  KernelNode &node = nodes[index - begin];
  node.hasChanged = stability != Stability::Stable;
  if (launch.blocks <= 0 && !node.hasChanged)
    return;
  node.mayBeDisabled = stability == Stability::Intermittent || !launch.waits;
  if (node.mayBeDisabled) {
    // An empty launch may get blocks as a length grows. CUDA has no empty
    // grids, so it is captured with one block, and `update` disables its node.
    launch.blocks = std::max<int64_t>(launch.blocks, 1);
    launch.issue(arguments, issuer.getComputeStream());
    issuer.stopOverlap();
  } else {
    issuer.issue(commands, index);
  }
  node.handle = getLastNode(issuer.getComputeStream());
}

bool CommandGraph::markChanged(const CommandList &commands, size_t index) {
  KernelNode &node = nodes[index - begin];
  node.hasChanged =
      node.handle && (node.mayBeDisabled || !commands.isEmptyLaunch(index));
  return node.hasChanged;
}

void CommandGraph::update(const CommandList &commands) {
  for (size_t i = 0; i < nodes.size(); ++i) {
    KernelNode &node = nodes[i];
    if (!node.hasChanged)
      continue;
    auto [launch, arguments] = commands.getKernelLaunch(begin + i);
    bool hasBlocks = launch.blocks > 0;
    if (hasBlocks) {
      cudaKernelNodeParams parameters = launch.describe(arguments);
      cuda::cudaGraphExecKernelNodeSetParams(executable.get(), node.handle,
                                             &parameters);
    }
    if (hasBlocks != node.isEnabled)
      cuda::cudaGraphNodeSetEnabled(executable.get(), node.handle, hasBlocks);
    node.isEnabled = hasBlocks;
    node.hasChanged = false;
  }
}

void CommandGraph::launch(const CommandList &commands, cudaStream_t stream) {
  update(commands);
  cuda::cudaGraphLaunch(executable.get(), stream);
}
