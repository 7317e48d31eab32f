//===- CommandGraph.cpp - Commands captured as a CUDA graph ---------------===//

#include "CUDA/CommandGraph.h"

#include "CUDA/GuardedNccl.h"

#include <algorithm>

using namespace dtensor::runtime;

/// Returns the node of the kernel that `stream` has just captured. It is the
/// only node that the stream's next call would depend on.
static cudaGraphNode_t getLastNode(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaGraphNode_t *dependencies = nullptr;
  size_t count = 0;
  cuda::cudaStreamGetCaptureInfo(stream, &status, /*id=*/nullptr,
                                 /*graph=*/nullptr, &dependencies,
                                 /*edgeData=*/nullptr, &count);
  if (status != cudaStreamCaptureStatusActive || count != 1)
    fail("a captured kernel launch did not become one node of the graph");
  return dependencies[0];
}

CommandGraph::CommandGraph(const CommandList &commands, size_t begin,
                           size_t end, std::span<const Stability> stability,
                           const StreamPair &streams)
    : begin(begin), nodes(end - begin) {
  cuda::cudaStreamBeginCapture(streams.compute,
                               cudaStreamCaptureModeThreadLocal);
  cudaGraph_t handle = nullptr;
  try {
    KernelNode *previous = nullptr;
    for (size_t i = begin; i < end; ++i)
      capture(commands, i, stability[i], streams, previous);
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
                           Stability stability, const StreamPair &streams,
                           KernelNode *&previous) {
  if (commands[index].kind != Command::Kind::Kernel)
    return commands.issue(index, streams);
  auto [launch, arguments] = commands.getKernelLaunch(index);
  KernelNode &node = nodes[index - begin];
  node.hasChanged = stability == Stability::Updated;
  if (launch.blocks <= 0 && !node.hasChanged)
    return;
  // An empty launch may get blocks as a length grows. CUDA has no empty grids,
  // so it is captured with one block, and `update` disables its node.
  if (launch.blocks <= 0 ||
      (previous && commands.getKernelLaunch(begin + (previous - nodes.data()))
                           .first.blocks <= 0))
    launch.overlaps = false;
  node.overlaps = launch.overlaps;
  if (previous)
    previous->overlaps |= node.overlaps;
  previous = &node;
  launch.blocks = std::max<int64_t>(launch.blocks, 1);
  launch.issue(arguments, streams.compute);
  node.handle = getLastNode(streams.compute);
}

bool CommandGraph::markChanged(const CommandList &commands, size_t index) {
  KernelNode &node = nodes[index - begin];
  node.hasChanged =
      node.handle &&
      (!node.overlaps || commands.getKernelLaunch(index).first.blocks > 0);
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
