//===- Replay.cpp - Repeated runs as CUDA graphs --------------------------===//

#include "Replay.h"

#include <algorithm>
#include <bit>

using namespace dtensor::runtime;

Recording::Recording(const Device &device, const DeviceProgram &program)
    : device(device), program(program) {
  beginGraph();
}

Recording::~Recording() {
  if (isCapturing)
    statusOf([&] { endGraph(); });
}

void Recording::beginGraph() {
  const Device::Streams &streams = device.getStreams();
  cuda::cudaStreamBeginCapture(streams.recording.get(),
                               cudaStreamCaptureModeThreadLocal);
  isCapturing = true;
  // A collective that an earlier graph started has ended with that graph, and
  // this one may wait only for events of its own. A failure here invalidates
  // the capture, so `endGraph` reports it.
  for (const cuda::Event &event : program.events)
    cuda::cudaEventRecord.unchecked(event.get(), streams.recording.get());
}

void Recording::endGraph() {
  cudaStream_t compute = device.getStreams().recording.get();
  cudaStream_t collective = device.getStreams().recordingCollective.get();
  // The capture has to end even if it is invalid.
  statusOf([&] {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    cuda::cudaStreamIsCapturing(collective, &status);
    if (status == cudaStreamCaptureStatusActive)
      cuda::order(collective, compute, device.getEvent());
  });
  isCapturing = false;
  cudaGraph_t handle = nullptr;
  cuda::cudaStreamEndCapture(compute, &handle);
  cuda::Graph graph(handle);
  steps.emplace_back(cuda::make<cuda::GraphExec>(
      cuda::cudaGraphInstantiateWithFlags, handle, 0));
}

void Recording::addCall(std::function<void()> call) {
  endGraph();
  steps.emplace_back(std::move(call));
  beginGraph();
}

void Recording::replay(size_t step, cudaStream_t stream) const {
  if (const auto *graph = std::get_if<cuda::GraphExec>(&steps[step]))
    cuda::cudaGraphLaunch(graph->get(), stream);
  else
    std::get<std::function<void()>>(steps[step])();
}

static size_t hashOf(const ReplayCache::Key &key) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char *>(key.data()),
       key.size() * sizeof(key[0])});
}

ReplayCache::Matches ReplayCache::match(const Key &key) const {
  Matches matches;
  for (size_t i = 0; i < entries.size(); ++i)
    if (entries[i].recording && entries[i].key == key)
      matches.recordings |= uint64_t{1} << i;
  size_t hash = hashOf(key);
  for (size_t i = 0; i < recentHashes.size(); ++i)
    if (recentHashes[i] == hash)
      matches.recentRuns |= uint64_t{1} << i;
  return matches;
}

/// Recording costs several runs' worth of host time, so addresses that come
/// just twice must not cause it again and again.
bool ReplayCache::canAffordRecording() const {
  return !hasFailed &&
         numRecorded < std::ssize(entries) + numReplays / 8 + numRuns / 256;
}

const Recording *
ReplayCache::choose(const Key &key, Matches agreed,
                    const std::function<std::unique_ptr<Recording>()> &record) {
  recentHashes[++numRuns % recentHashes.size()] = hashOf(key);
  Entry *entry = nullptr;
  if (agreed.recordings) {
    entry = &entries[std::countr_zero(agreed.recordings)];
  } else if (agreed.recentRuns && canAffordRecording()) {
    entry = &*std::ranges::min_element(entries, {}, &Entry::lastUse);
    *entry = {key, record()};
    hasFailed = !entry->recording;
    ++numRecorded;
  }
  if (!entry || !entry->recording)
    return nullptr;
  entry->lastUse = numRuns;
  ++numReplays;
  return entry->recording.get();
}
