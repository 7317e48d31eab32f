//===- Streams.cpp - Streams, events and captured graphs ------------------===//

#include "Streams.h"

#include <algorithm>
#include <deque>
#include <set>
#include <span>
#include <thread>

using namespace cuda_double;

namespace {

/// One captured call.
struct Node {
  Work work;
  /// The earlier nodes that it follows, directly or not.
  llvm::BitVector before;
  /// Valid until the graph that the capture made is destroyed.
  cudaGraphNode_t handle;
  bool isEnabled = true;
};
using Nodes = std::vector<Node>;

struct Capture {
  cudaStream_t origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  Nodes nodes = {};
  bool isValid = true, hasEnded = false;
  uint64_t id = 0;
};

/// How far a stream has got, or had got when an event was recorded.
struct Position {
  bool isCapturing() const { return capture && !capture->hasEnded; }

  Past past;
  std::shared_ptr<Capture> capture;
  /// During a capture, the nodes that come before this position.
  llvm::BitVector captured;
};

} // namespace

// NOLINTBEGIN(readability-identifier-naming): the headers declare these.
struct CUstream_st : Position {
  /// The stream's latest launches, at most `queueDepth`.
  std::deque<Ticket> queue;
  /// What cudaStreamGetCaptureInfo last returned.
  std::vector<cudaGraphNode_t> dependencies;
  std::vector<cudaGraphEdgeData> edges;
};
struct CUevent_st {
  std::optional<Position> recorded;
};
struct CUgraphNode_st {};
struct CUgraph_st {
  Nodes nodes;
};
struct CUgraphExec_st {
  Nodes nodes;
  Past lastLaunch;
};
// NOLINTEND(readability-identifier-naming)

/// A launch blocks the host while a stream has this many unfinished ones.
static constexpr size_t queueDepth = 1024;

static thread_local cudaStreamCaptureMode threadMode =
    cudaStreamCaptureModeGlobal;

static Scheduler &getScheduler() { return getGlobal<Scheduler>(); }

static std::set<std::shared_ptr<Capture>> &getOpenCaptures() {
  return getGlobal<std::set<std::shared_ptr<Capture>>>();
}

static bool isLegacy(cudaStream_t stream) {
  return !stream || stream == cudaStreamLegacy;
}

static CUstream_st &getStream(cudaStream_t stream) {
  getScheduler().checkNoFault();
  return isLegacy(stream)
             ? getGlobal<std::map<int, CUstream_st>>()[currentDevice]
             : *getHandles<CUstream_st>().get(stream);
}

static CUevent_st &getEvent(cudaEvent_t event) {
  return *getHandles<CUevent_st>().get(event);
}

[[noreturn]] static void invalidate(Capture &capture, cudaError_t status,
                                    const char *problem) {
  capture.isValid = false;
  refuse(status, problem);
}

static void checkValid(const Capture &capture) {
  require(capture.isValid, cudaErrorStreamCaptureInvalidated,
          "an earlier error has invalidated the capture");
}

/// What the host must wait for to have passed `position`.
static const Past &getPast(const Position &position) {
  if (position.isCapturing())
    invalidate(*position.capture, cudaErrorStreamCaptureUnsupported,
               "the host cannot wait for work that is being captured");
  checkSafeDuringCapture();
  return position.past;
}

static Past getPast(cudaEvent_t event) {
  const std::optional<Position> &recorded = getEvent(event).recorded;
  if (!recorded)
    return {};
  require(!recorded->capture || recorded->isCapturing(), cudaErrorCapturedEvent,
          "the event was last recorded in a capture");
  return getPast(*recorded);
}

bool cuda_double::hasOpenCapture() { return !getOpenCaptures().empty(); }

void cuda_double::checkSafeDuringCapture() {
  if (threadMode == cudaStreamCaptureModeRelaxed)
    return;
  for (const std::shared_ptr<Capture> &capture : getOpenCaptures())
    if (capture->thread == std::this_thread::get_id()
            ? capture->mode != cudaStreamCaptureModeRelaxed
            : capture->mode == cudaStreamCaptureModeGlobal &&
                  threadMode == cudaStreamCaptureModeGlobal)
      invalidate(*capture, cudaErrorStreamCaptureUnsupported,
                 "this call is not permitted while a stream is capturing");
}

bool cuda_double::isCapturing(cudaStream_t stream) {
  return getStream(stream).isCapturing();
}

void cuda_double::submit(cudaStream_t handle, const Work &work) {
  CUstream_st &stream = getStream(handle);
  if (!stream.isCapturing()) {
    if (stream.queue.size() >= queueDepth) {
      getScheduler().makeRoom(stream.queue.front());
      stream.queue.pop_front();
    }
    return stream.queue.push_back(getScheduler().enqueue(work, stream.past));
  }
  checkValid(*stream.capture);
  Nodes &nodes = stream.capture->nodes;
  nodes.push_back(
      {work, stream.captured, getHandles<CUgraphNode_st>().create()});
  stream.captured.resize(nodes.size());
  stream.captured.set(nodes.size() - 1);
}

cudaError_t cudaDeviceSynchronize() {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    for (const std::shared_ptr<Capture> &capture : getOpenCaptures())
      invalidate(*capture, cudaErrorStreamCaptureUnsupported,
                 "the device cannot be waited for during a capture");
    getScheduler().await(getScheduler().getEverything());
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags,
                                         int) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    require(flags == cudaStreamNonBlocking, cudaErrorNotSupported,
            "the double has only non-blocking streams");
    *stream = getHandles<CUstream_st>().create();
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  CUDA_DOUBLE_SERVE(cudaError_t,
                    { getHandles<CUstream_st>().destroy(stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  CUDA_DOUBLE_SERVE(cudaError_t,
                    { getScheduler().await(getPast(getStream(stream))); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    require(getScheduler().query(getPast(getStream(stream))), cudaErrorNotReady,
            "not ready");
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
  CUDA_DOUBLE_SERVE(cudaError_t,
                    { *event = getHandles<CUevent_st>().create(); });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  CUDA_DOUBLE_SERVE(cudaError_t, { getHandles<CUevent_st>().destroy(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    Position position = getStream(handle);
    if (position.isCapturing())
      checkValid(*position.capture);
    else
      position.capture = nullptr;
    position.past.ended = position.past.work;
    getEvent(event).recorded = position;
  });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream,
                                     unsigned flags) {
  if (flags == cudaEventRecordDefault)
    return cudaEventRecord(handle, stream);
  CUDA_DOUBLE_SERVE(cudaError_t, {
    require(isCapturing(stream), cudaErrorIllegalState,
            "an external event is recorded only in a capture");
    submit(stream,
           {"cudaEventRecordWithFlags", [](Footprint &) { return nullptr; },
            [event = getHandles<CUevent_st>().get(handle)](const Past &end) {
              event->recorded = Position{end, nullptr, {}};
            }});
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  CUDA_DOUBLE_SERVE(cudaError_t, { getScheduler().await(getPast(event)); });
}

static bool delaysQueries = false;

int cudaDoubleDelayQueries(int delays) {
  CUDA_DOUBLE_SERVE(int, { delaysQueries = delays != 0; });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    require(!delaysQueries && getScheduler().query(getPast(event)),
            cudaErrorNotReady, "not ready");
  });
}

static void waitForEvent(cudaStream_t handle, const Position &event) {
  Position &stream = getStream(handle);
  if (!event.isCapturing()) {
    if (stream.isCapturing())
      invalidate(*stream.capture, cudaErrorStreamCaptureIsolation,
                 "a capturing stream waits for an event outside its capture");
    require(!event.capture, cudaErrorCapturedEvent,
            "the event was last recorded in a capture that has ended");
    return getScheduler().join(stream.past, event.past);
  }
  if (isLegacy(handle))
    invalidate(*event.capture, cudaErrorStreamCaptureImplicit,
               "the legacy stream cannot join a capture");
  if (!stream.isCapturing()) {
    stream.capture = event.capture;
    stream.captured.clear();
  }
  if (stream.capture != event.capture)
    invalidate(*stream.capture, cudaErrorStreamCaptureMerge,
               "the wait would merge two captures");
  stream.captured |= event.captured;
}

/// Each launch of the graph waits for the event's latest record.
static void captureExternalWait(cudaStream_t stream, cudaEvent_t handle) {
  require(isCapturing(stream), cudaErrorIllegalState,
          "an external event is waited for only in a capture");
  submit(stream, {.name = "cudaStreamWaitEvent",
                  .start = [](Footprint &) { return nullptr; },
                  .getExternalPast =
                      [event = getHandles<CUevent_st>().get(handle)] {
                        return event->recorded ? event->recorded->past : Past();
                      }});
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event,
                                unsigned flags) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    if (flags == cudaEventWaitExternal)
      return captureExternalWait(stream, event);
    if (const std::optional<Position> &recorded = getEvent(event).recorded)
      waitForEvent(stream, *recorded);
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
  CUDA_DOUBLE_SERVE(cudaError_t, { std::swap(threadMode, *mode); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle,
                                   cudaStreamCaptureMode mode) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    require(!isLegacy(handle), cudaErrorStreamCaptureUnsupported,
            "the legacy stream cannot be captured");
    Position &stream = getStream(handle);
    require(!stream.isCapturing(), cudaErrorIllegalState,
            "the stream is capturing already");
    static uint64_t numCaptures = 0;
    stream.capture = std::make_shared<Capture>(Capture{handle, mode});
    stream.capture->id = ++numCaptures;
    stream.captured.clear();
    getOpenCaptures().insert(stream.capture);
  });
}

static cudaStreamCaptureStatus getCaptureStatus(const Position &stream) {
  if (!stream.isCapturing())
    return cudaStreamCaptureStatusNone;
  return stream.capture->isValid ? cudaStreamCaptureStatusActive
                                 : cudaStreamCaptureStatusInvalidated;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle,
                                  cudaStreamCaptureStatus *status) {
  CUDA_DOUBLE_SERVE(cudaError_t,
                    { *status = getCaptureStatus(getStream(handle)); });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle,
                                     cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edgeData,
                                     size_t *count) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    require(!graph, cudaErrorNotSupported,
            "the double does not give a capture's graph");
    CUstream_st &stream = getStream(handle);
    *status = getCaptureStatus(stream);
    if (*status != cudaStreamCaptureStatusActive)
      return;
    if (id)
      *id = stream.capture->id;
    const Nodes &nodes = stream.capture->nodes;
    llvm::BitVector last = stream.captured;
    for (unsigned i : stream.captured.set_bits())
      last.reset(nodes[i].before);
    stream.dependencies.clear();
    for (unsigned i : last.set_bits())
      stream.dependencies.push_back(nodes[i].handle);
    if (dependencies)
      *dependencies = stream.dependencies.data();
    stream.edges.resize(stream.dependencies.size());
    if (edgeData)
      *edgeData = stream.edges.data();
    if (count)
      *count = stream.dependencies.size();
  });
}

cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t handle,
                                                cudaGraphNode_t *dependencies,
                                                const cudaGraphEdgeData *,
                                                size_t count, unsigned flags) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    Position &stream = getStream(handle);
    require(stream.isCapturing(), cudaErrorIllegalState,
            "the stream is not capturing");
    const Nodes &nodes = stream.capture->nodes;
    if (flags == cudaStreamSetCaptureDependencies)
      stream.captured.reset();
    stream.captured.resize(nodes.size());
    for (cudaGraphNode_t dependency : std::span(dependencies, count)) {
      auto node = std::ranges::find(nodes, dependency, &Node::handle);
      require(node != nodes.end(), cudaErrorInvalidValue,
              "a dependency is not a node of this capture");
      stream.captured |= node->before;
      stream.captured.set(node - nodes.begin());
    }
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t *graph) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    *graph = nullptr;
    const Position &stream = getStream(handle);
    require(stream.isCapturing(), cudaErrorIllegalState,
            "the stream is not capturing");
    Capture &capture = *stream.capture;
    require(capture.origin == handle, cudaErrorStreamCaptureUnmatched,
            "the capture began on another stream");
    require(capture.mode == cudaStreamCaptureModeRelaxed ||
                capture.thread == std::this_thread::get_id(),
            cudaErrorStreamCaptureWrongThread,
            "the capture began on another thread");
    capture.hasEnded = true;
    getOpenCaptures().erase(stream.capture);
    Nodes nodes = std::exchange(capture.nodes, {});
    checkValid(capture);
    require(stream.captured.count() == nodes.size(),
            cudaErrorStreamCaptureUnjoined,
            "another stream has captured work that this one has not joined");
    *graph = getHandles<CUgraph_st>().create(CUgraph_st{std::move(nodes)});
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    for (const Node &node : getHandles<CUgraph_st>().get(graph)->nodes)
      getHandles<CUgraphNode_st>().destroy(node.handle);
    getHandles<CUgraph_st>().destroy(graph);
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable,
                                          cudaGraph_t graph,
                                          unsigned long long flags) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    count("graphsWithPriorities",
          (flags & cudaGraphInstantiateFlagUseNodePriority) != 0);
    *executable = getHandles<CUgraphExec_st>().create(
        CUgraphExec_st{getHandles<CUgraph_st>().get(graph)->nodes, {}});
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    checkSafeDuringCapture();
    getHandles<CUgraphExec_st>().destroy(executable);
  });
}

/// Returns the copy that `executable` has of the kernel node `handle`.
static Node &getKernelNode(cudaGraphExec_t executable, cudaGraphNode_t handle) {
  getHandles<CUgraphNode_st>().get(handle, cudaErrorInvalidValue);
  Nodes &nodes = getHandles<CUgraphExec_st>().get(executable)->nodes;
  auto node = std::ranges::find(nodes, handle, &Node::handle);
  require(node != nodes.end() && node->work.isKernel, cudaErrorInvalidValue,
          "the node is not a kernel node of this graph");
  return *node;
}

Work &cuda_double::getKernelWork(cudaGraphExec_t executable,
                                 cudaGraphNode_t node) {
  return getKernelNode(executable, node).work;
}

cudaError_t cudaGraphNodeSetEnabled(cudaGraphExec_t executable,
                                    cudaGraphNode_t node, unsigned isEnabled) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    Node &kernel = getKernelNode(executable, node);
    require(isEnabled || kernel.work.overlap != Work::Overlap::StartsEarly,
            cudaErrorNotSupported,
            "CUDA does not say what waits for what once a kernel that starts "
            "early is disabled");
    kernel.isEnabled = isEnabled != 0;
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    Position &stream = getStream(handle);
    if (stream.isCapturing())
      invalidate(*stream.capture, cudaErrorStreamCaptureUnsupported,
                 "a graph cannot be launched into a capture");
    CUgraphExec_st &graph = *getHandles<CUgraphExec_st>().get(executable);
    Scheduler &scheduler = getScheduler();
    scheduler.join(stream.past, graph.lastLaunch);
    stream.past.ended = stream.past.work;
    std::vector<Past> pasts(graph.nodes.size(), stream.past);
    for (size_t i = 0; i < pasts.size(); ++i) {
      auto &[work, before, node, isEnabled] = graph.nodes[i];
      for (unsigned earlier : before.set_bits())
        scheduler.join(pasts[i], pasts[earlier]);
      if (work.getExternalPast)
        scheduler.join(pasts[i], work.getExternalPast());
      if (isEnabled)
        scheduler.enqueue(work, pasts[i]);
      if (work.onGraphLaunch)
        work.onGraphLaunch(pasts[i]);
      scheduler.join(stream.past, pasts[i]);
    }
    graph.lastLaunch = stream.past;
  });
}
