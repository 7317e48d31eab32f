//===- GpuInstance.cpp - A GPU program on one rank ------------------------===//

#include "GpuInstance.h"

#include "Agreement.h"

#include <cstdio>

using namespace dtensor::runtime;

static bool isHandler(const Site &site) {
  return site.what.starts_with("dtensor");
}

/// Instances that are given no world share one for each device.
static World *getSolitaryWorld(const Program &program) {
  static std::mutex mutex;
  // Never destroyed, since CUDA may have shut down by then.
  static auto &worlds = *new std::map<int, std::unique_ptr<World>>;
  if (program.getManifest().numRanks != 1)
    return nullptr;
  std::lock_guard lock(mutex);
  std::unique_ptr<World> &world = worlds[cuda::getCurrentDevice()];
  if (!world)
    world = World::makeSolitary();
  return world.get();
}

GpuInstance::GpuInstance(const Program &program, World *givenWorld)
    : Instance(program, givenWorld ? givenWorld : getSolitaryWorld(program)) {
  std::lock_guard lock(getMutex());
  try {
    world->together([&] {
      device = &world->getDevice();
      if (int current = cuda::getCurrentDevice();
          current != device->getOrdinal())
        fail("this world's programs run on GPU ", device->getOrdinal(),
             ", but GPU ", current, " is current");
      loaded = &device->load(program);
    });
    if (!getManifest().groups.empty())
      communicators = device->getCommunicators().getTable(getManifest());
  } catch (...) {
    if (loaded)
      loaded->hasInstance = false;
    throw;
  }
}

GpuInstance::~GpuInstance() {
  std::lock_guard lock(getMutex());
  loaded->hasInstance = false;
}

// cuBLASLt's part comes first.
size_t GpuInstance::getLaunchWorkspaceBytes() const {
  return loaded->blasWorkspaceBytes + workspaceBytes;
}

DTensorFrame GpuInstance::makeFrame(std::span<void *const> buffers,
                                    const DTensorLaunch &launch) {
  DTensorFrame frame = Instance::makeFrame(buffers);
  auto needed = static_cast<int64_t>(getLaunchWorkspaceBytes());
  if (launch.workspaceBytes < needed || (needed > 0 && !launch.workspace))
    refuse(concat("the launch needs a workspace of ", needed,
                  " bytes, but has ",
                  launch.workspace ? launch.workspaceBytes : 0));
  if (reinterpret_cast<uintptr_t>(launch.workspace) %
      DTENSOR_WORKSPACE_ALIGNMENT)
    refuse(concat("the workspace at ", launch.workspace, " is not aligned to ",
                  DTENSOR_WORKSPACE_ALIGNMENT, " bytes"));
  loaded->describe(frame);
  frame.blasWorkspace = launch.workspace;
  frame.workspace =
      static_cast<std::byte *>(launch.workspace) + loaded->blasWorkspaceBytes;
  frame.communicators = communicators;
  frame.computeStream = launch.stream;
  frame.allowsTf32 = launch.allowsTf32 != 0;
  return frame;
}

ReplayCache::Matches GpuInstance::confer(bool isCapturing,
                                         ReplayCache::Matches ours) {
  struct Note {
    ReplayCache::Matches matches;
    uint32_t isCapturing, hasFailedCheck;
  } note{ours, isCapturing, device->hasFailedCheck()};
  bool anyHasFailedCheck = note.hasFailedCheck, allAreAlike = true;
  for (const std::string &message :
       meet({reinterpret_cast<const char *>(&note), sizeof(note)})) {
    getNote(message).copy(reinterpret_cast<char *>(&note), sizeof(note));
    ours.intersect(note.matches);
    anyHasFailedCheck |= note.hasFailedCheck;
    allAreAlike &= note.isCapturing == isCapturing;
  }
  if (anyHasFailedCheck)
    fail(world->shareProblem(device->takeFailedCheck()),
         "; that was in an earlier call");
  if (!allAreAlike)
    fail("the ranks must all capture a CUDA graph, or none; this one ",
         isCapturing ? "does" : "does not");
  return ours;
}

void GpuInstance::watch(cudaStream_t stream, bool publishes,
                        const std::function<void()> &body) {
  if (!communicators)
    return body();
  NcclCommunicators &nccl = device->getCommunicators();
  nccl.beginRun(stream);
  int failed = statusOf([&] {
    // A stage's handler hands out results before the run is all enqueued.
    if (hasStageHandler())
      nccl.publishResults();
    body();
    if (publishes)
      nccl.publishResults();
  });
  std::string problem = failed ? lastError : "";
  // A run that ended early may have collectives in flight too.
  if (statusOf([&] { nccl.endRun(stream); }) && !failed)
    world->getPeers().abort(lastError);
  if (failed)
    fail(problem);
}

void GpuInstance::enqueue(std::span<void *const> buffers,
                          const DTensorLaunch &options, bool publishes) {
  std::lock_guard lock(getMutex());
  DTensorFrame frame = makeFrame(buffers, options);
  device->checkNotAborted();
  cuda::DeviceScope scope(device->getOrdinal());
  auto *stream = static_cast<cudaStream_t>(options.stream);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cuda::cudaStreamIsCapturing(stream, &status);
  if (status != cudaStreamCaptureStatusNone) {
    confer(/*isCapturing=*/true, {});
    loaded->wasCaptured = true;
    frame.collectiveStream = device->getStreams().callersCapture.get();
    return watch(stream, publishes, [&] { launch(frame); });
  }

  ReplayCache::Key key = sizes;
  key.push_back(frame.allowsTf32);
  key.push_back(reinterpret_cast<intptr_t>(options.workspace));
  for (void *buffer : buffers)
    key.push_back(reinterpret_cast<intptr_t>(buffer));
  bool mayReplay = options.allowsReplay && !hasStageHandler();
  ReplayCache::Matches agreed =
      confer(/*isCapturing=*/false,
             mayReplay ? cache.match(key) : ReplayCache::Matches());
  watch(stream, publishes, [&] {
    const Recording *chosen =
        cache.choose(key, agreed, [&] { return record(frame); });
    frame.collectiveStream = device->getStreams().collective.get();
    chosen ? replay(*chosen, stream) : launch(frame);
  });
}

std::string GpuInstance::cleanUpAfter(const DTensorFrame &frame) const {
  Site site = findSite(getManifest().sites, frame.failedSite);
  std::string reason =
      isHandler(site) ? lastError : cuda::describe(site.what, frame.status);
  guarded::endOpenGroups();
  return site.locate(concat(site.what, " failed: ", reason));
}

void GpuInstance::launch(DTensorFrame &frame) {
  if (program.call(frame) == 0) {
    // After a failed check on the host, all of the run is enqueued anyway.
    if (frame.failedSite == -1)
      return;
    Site site = findSite(getManifest().sites, frame.failedSite);
    fail(site.locate(site.what));
  }
  std::string message = cleanUpAfter(frame);
  // The caller is about to reuse the buffers of the collectives in flight.
  if (communicators)
    statusOf([&] {
      cuda::order(static_cast<cudaStream_t>(frame.collectiveStream),
                  static_cast<cudaStream_t>(frame.computeStream),
                  device->getEvent());
    });
  Site site = findSite(getManifest().sites, frame.failedSite);
  reportFailure(message, isHandler(site), frame.failedSite);
}

void GpuInstance::reportFailure(const std::string &message, bool inHandler,
                                size_t place) {
  // If the communicators were aborted meanwhile, that is the cause.
  device->checkNotAborted();
  if (!inHandler && communicators)
    world->getPeers().abort(message);
  world->getEveryone().reportFailure(place, message);
  fail(message);
}

/// Nothing runs while it is recorded, so after a failure all ranks can still
/// launch the program as usual.
std::unique_ptr<Recording> GpuInstance::record(DTensorFrame frame) {
  std::unique_ptr<Recording> result;
  auto capture = [&] {
    auto fresh = std::make_unique<Recording>(*device, *loaded);
    frame.computeStream = device->getStreams().recording.get();
    frame.collectiveStream = device->getStreams().recordingCollective.get();
    recording = fresh.get();
    int32_t status = program.call(frame);
    recording = nullptr;
    if (status != 0)
      fail(cleanUpAfter(frame));
    if (frame.failedSite != -1)
      fail("it fails a check on the host");
    fresh->finish();
    result = std::move(fresh);
  };
  if (statusOf([&] { world->together(capture); }) == 0)
    return result;
  std::fprintf(stderr, "dtensor-mlir: a program will not be replayed: %s\n",
               lastError.c_str());
  return nullptr;
}

void GpuInstance::replay(const Recording &recorded, cudaStream_t stream) {
  for (size_t step = 0; step < recorded.getNumSteps(); ++step)
    if (statusOf([&] { recorded.replay(step, stream); }))
      reportFailure(std::string(lastError), recorded.isCall(step), step);
}

void GpuInstance::runFallback(int64_t id,
                              std::span<const DTensorBuffer> buffers) {
  if (!recording)
    return Instance::runFallback(id, buffers);
  // The program has these on its stack.
  std::vector<DTensorBuffer> copies(buffers.begin(), buffers.end());
  std::vector<std::vector<int64_t>> shapes;
  for (const DTensorBuffer &buffer : buffers)
    shapes.emplace_back(buffer.shape, buffer.shape + buffer.rank);
  recording->addCall([this, id, copies, shapes]() mutable {
    for (size_t i = 0; i < copies.size(); ++i)
      copies[i].shape = shapes[i].data();
    Instance::runFallback(id, copies);
  });
}

void GpuInstance::runAttention(const DTensorAttention &call) {
  if (recording)
    return recording->addCall([this, call] { runAttention(call); });
  if (!attentionHandler)
    fail("no attention handler is set; compile the program with "
         "--decompose-attention to run it without one");
  callHandler("attention", attentionHandler, attentionData, &call);
}

void GpuInstance::synchronize(cudaStream_t stream) {
  std::lock_guard lock(getMutex());
  cuda::DeviceScope scope(device->getOrdinal());
  if (statusOf([&] { cuda::cudaStreamSynchronize(stream); }))
    world->getPeers().abort(std::string(lastError));
  device->checkNotAborted();
  agree(*world, "waits for its GPU");
  if (std::string failed = world->shareProblem(device->takeFailedCheck());
      !failed.empty())
    fail(failed);
}

void GpuInstance::run(std::span<void *const> buffers) {
  std::lock_guard lock(getMutex());
  if (size_t bytes = getLaunchWorkspaceBytes(); bytes > ownWorkspaceBytes) {
    cuda::DeviceScope scope(device->getOrdinal());
    ownWorkspace = cuda::make<cuda::Memory>(cuda::cudaMalloc, bytes);
    ownWorkspaceBytes = bytes;
  }
  DTensorLaunch options = {};
  options.workspace = ownWorkspace.get();
  options.workspaceBytes = static_cast<int64_t>(ownWorkspaceBytes);
  enqueue(buffers, options, /*publishes=*/false);
  synchronize(nullptr);
}
