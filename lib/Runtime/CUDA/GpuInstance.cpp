//===- GpuInstance.cpp - A GPU program on one rank ------------------------===//

#include "CUDA/GpuInstance.h"

#include "Core/Agreement.h"

using namespace dtensor::runtime;

static bool isHandler(const Site &site) {
  return site.what == "dtensorFallback" || site.what == "dtensorBeginStage";
}

/// Returns the world for a program of one rank whose caller passed none. All
/// such instances on a device share it, and thereby their libraries and plans.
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
      device = &Device::of(*world);
      if (int current = cuda::getCurrentDevice();
          current != device->getOrdinal())
        fail("this world's programs run on GPU ", device->getOrdinal(),
             ", but GPU ", current, " is current");
      loaded = &device->load(program);
    });
    if (getManifest().groups.empty())
      return;
    NcclCommunicators &nccl = device->getCommunicators();
    communicators = nccl.getTable(getManifest());
    if (world->getSize() > 1)
      registered.emplace(device->getRegisteredMemory(), getManifest(), regions,
                         communicators);
    loaded->peers = device->getPeerGroups().prepare(
        getManifest(), nccl, device->getStreams().collective.get());
  } catch (...) {
    if (loaded)
      loaded->hasInstance = false;
    throw;
  }
}

GpuInstance::~GpuInstance() {
  std::lock_guard lock(getMutex());
  loaded->hasInstance = false;
  device->retire(cache.takeGraphs());
}

void GpuInstance::setSizes(std::span<const int64_t> newSizes) {
  std::lock_guard lock(getMutex());
  if (!std::ranges::equal(sizes, newSizes))
    scratchBytes = 0;
  Instance::setSizes(newSizes);
}

size_t GpuInstance::getScratchBytes() {
  const Manifest &manifest = getManifest();
  if (scratchBytes > 0)
    return scratchBytes;
  // A program of format 1 cannot be measured, since it launches its kernels
  // itself. Only the calls below need more than the minimum.
  if (manifest.format == 1 || sizes.size() != manifest.sizes.size() ||
      !(manifest.calls("dtensorAttention") ||
        manifest.calls("dtensorConvolution") ||
        manifest.calls("dtensorRadixSort") ||
        manifest.calls("dtensorGroupedMatmul")))
    return loaded->blasWorkspaceBytes;

  // The host never reads through these addresses.
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  void *aligned = reinterpret_cast<void *>(DTENSOR_WORKSPACE_ALIGNMENT);
  std::vector<void *> buffers(manifest.tensors.size(), aligned);
  DTensorFrame frame = makeUncheckedFrame(buffers);
  loaded->describe(frame);
  frame.workspace = frame.blasWorkspace = aligned;
  Regions::Addresses addresses(manifest.regions.size(), aligned);
  frame.regions = addresses.data();
  frame.communicators = communicators;
  Queue queue(Queue::Mode::Measure, frame, 0, device->getLibraries(), commands);
  // A failure is ignored here. The real run fails in the same way, and reports
  // it on all ranks.
  program.call(frame);
  // Round up coarsely. The program's workspace comes after the scratch memory,
  // and moving it would make the recorded graphs useless.
  constexpr int64_t step = DTENSOR_MIN_BLAS_WORKSPACE;
  return scratchBytes = std::max<size_t>(
             loaded->blasWorkspaceBytes,
             ceilDiv(static_cast<int64_t>(queue.getScratchNeed()), step) *
                 step);
}

size_t GpuInstance::getBytesWith(const Regions::Addresses &addresses) {
  return getScratchBytes() + loaded->arrivalBytes +
         regions.getRoom(workspaceBytes, addresses);
}

size_t
GpuInstance::getLaunchWorkspaceBytes(std::optional<cudaStream_t> stream) {
  std::lock_guard lock(getMutex());
  Regions::Addresses addresses = regions.getProvided();
  if (registered && stream)
    registered->choose(*stream, addresses);
  return getBytesWith(addresses);
}

DTensorFrame GpuInstance::makeFrame(std::span<void *const> buffers,
                                    const DTensorLaunch &launch,
                                    Regions::Addresses &addresses) {
  DTensorFrame frame = Instance::makeFrame(buffers);
  auto needed = static_cast<int64_t>(getBytesWith(addresses));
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
  frame.workspace = static_cast<std::byte *>(launch.workspace) +
                    getScratchBytes() + loaded->arrivalBytes;
  regions.place(frame.workspace, workspaceBytes, addresses);
  frame.regions = addresses.data();
  frame.communicators = communicators;
  frame.computeStream = launch.stream;
  frame.allowsTf32 = launch.allowsTf32 != 0;
  return frame;
}

GpuInstance::Agreed GpuInstance::agreeOnRun(std::span<void *const> buffers,
                                            bool isCapturing,
                                            ReplayCache::Proposal ours,
                                            RegisteredRegion::Place place) {
  struct Heading {
    ReplayCache::Proposal proposal;
    uint16_t isCapturing, hasFailedCheck;
    uint32_t place;
  } heading{ours, isCapturing, device->hasFailedCheck(),
            static_cast<uint32_t>(place)};
  note.clear();
  state<Heading>(note, {&heading, 1});
  state(note, stamps);
  bool anyHasFailedCheck = heading.hasFailedCheck, allAreAlike = true;
  bool placesAgree = true;
  std::span<const std::string> all = handshake();
  for (size_t rank = 0; rank < all.size(); ++rank) {
    heading = Stated<Heading>(all).get(rank, 0);
    ours.combine(heading.proposal);
    anyHasFailedCheck |= heading.hasFailedCheck;
    allAreAlike &= heading.isCapturing == isCapturing;
    placesAgree &= heading.place == static_cast<uint32_t>(place);
  }
  if (anyHasFailedCheck)
    fail(world->shareProblem(device->takeFailedCheck()),
         "; that was in an earlier call");
  if (!allAreAlike)
    fail("the ranks must all capture a CUDA graph, or none; this one ",
         isCapturing ? "does" : "does not");
  if (!placesAgree)
    fail("some ranks make this call inside a handler of another run, and some "
         "do not");
  if (isCapturing || stamps.empty())
    return {ours, {}};
  return {ours, findSuspects(Stated<uint64_t>(all, sizeof(heading)), buffers)};
}

void GpuInstance::watch(cudaStream_t stream, bool publishes,
                        const std::function<void()> &body) {
  if (!communicators)
    return body();
  NcclCommunicators &nccl = device->getCommunicators();
  nccl.beginRun(stream);
  int failed = statusOf([&] {
    // A stage handler lets the caller use some results before the whole run has
    // been enqueued.
    if (hasStageHandler())
      nccl.publishResults();
    device->getPeerGroups().runInTurn(loaded->peers, stream, body);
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
  auto *stream = static_cast<cudaStream_t>(options.stream);
  using Place = RegisteredRegion::Place;
  Regions::Addresses addresses = regions.takeProvided();
  Place place =
      registered ? registered->choose(stream, addresses) : Place::Workspace;
  DTensorFrame frame = makeFrame(buffers, options, addresses);
  device->checkNotAborted();
  cuda::DeviceScope scope(device->getOrdinal());
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cuda::cudaStreamIsCapturing(stream, &status);
  bool readsDevice = getManifest().calls("dtensorRead");
  if (status != cudaStreamCaptureStatusNone) {
    if (readsDevice)
      refuse("a CUDA graph cannot capture this program, because a loop or a "
             "branch in it depends on a tensor");
    agreeOnRun(buffers, /*isCapturing=*/true, {}, place);
    loaded->wasCaptured = true;
    frame.collectiveStream = device->getStreams().callersCapture.get();
    return watch(stream, publishes, [&] { launch(frame); });
  }

  frame.collectiveStream = device->getStreams().collective.get();
  // First run the host code with its calls deferred, to compare them with
  // earlier runs. If that fails, `launch` fails in the same way and reports it.
  DTensorFrame deferred = frame;
  bool isDeferred =
      options.allowsReplay && getManifest().format > 1 && !hasStageHandler() &&
      !program.isObserved() && !readsDevice && place != Place::Undecided &&
      call(deferred, Queue::Mode::Defer) && deferred.failedSite == -1;
  Agreed agreed = agreeOnRun(
      buffers, /*isCapturing=*/false,
      isDeferred ? cache.propose(commands) : ReplayCache::Proposal(), place);
  // A graph holds NCCL's handle of the registered memory, which may change now.
  if (place == Place::Undecided)
    device->retire(cache.takeGraphs());
  bool compares = !agreed.suspects.empty();
  watch(stream, publishes, [&] {
    // The other ranks count on this one's fingerprints.
    if (compares && statusOf([&] {
          device->getReplicas().begin(replicas, std::move(agreed.suspects),
                                      stream);
        }))
      world->getPeers().abort(std::string(lastError));
    std::span<const Segment> segments =
        cache.choose(agreed.proposal, *world,
                     {device->getStreams().recording.get(),
                      device->getStreams().recordingCollective.get()});
    auto issue = [&] { isDeferred ? replay(segments, frame) : launch(frame); };
    registered ? registered->use(place, stream, addresses, issue) : issue();
  });
  device->getReplicas().finish(/*waits=*/false, /*isOwn=*/compares);
}

bool GpuInstance::call(DTensorFrame &frame, Queue::Mode mode) {
  Queue queue(mode, frame, getScratchBytes(), device->getLibraries(), commands,
              loaded->kernelsWait);
  return program.call(frame) == 0;
}

void GpuInstance::launch(DTensorFrame &frame) {
  bool hasEnded = call(frame, Queue::Mode::Issue);
  if (hasEnded && frame.failedSite == -1)
    return;
  Site site = findSite(getManifest().sites, frame.failedSite);
  // A check that fails on the host does not stop the program. The whole run has
  // been enqueued, so there is nothing to abandon.
  if (hasEnded)
    fail(site.locate(site.what));
  bool isDirect =
      getManifest().format == 1 && !site.what.starts_with("dtensor");
  abandon(frame, frame.failedSite,
          isDirect ? cuda::describe(site.what, frame.status)
                   : std::string(lastError));
}

void GpuInstance::replay(std::span<const Segment> segments,
                         const DTensorFrame &frame) {
  const CommandList &deferred = cache.getCommands();
  StreamPair streams{static_cast<cudaStream_t>(frame.computeStream),
                     static_cast<cudaStream_t>(frame.collectiveStream)};
  Segment whole{0, deferred.size(), /*isDirect=*/true};
  if (segments.empty())
    segments = {&whole, 1};
  size_t next = 0;
  auto issueAll = [&] {
    for (const Segment &segment : segments) {
      if (!segment.isDirect)
        segment.graph->launch(deferred, streams.compute);
      CommandIssuer issuer(streams);
      for (; segment.isDirect && next < segment.end; ++next)
        issuer.issue(deferred, next);
      next = segment.end;
    }
  };
  if (statusOf(issueAll))
    abandon(frame, deferred[next].site, std::string(lastError));
}

void GpuInstance::abandon(const DTensorFrame &frame, int64_t index,
                          const std::string &reason) {
  Site site = findSite(getManifest().sites, index);
  // The reason may name the function already.
  std::string prefix = concat(site.what, " failed: ");
  std::string message =
      site.locate(reason.starts_with(prefix) ? reason : prefix + reason);
  guarded::endOpenGroups();
  // The caller may reuse the buffers once this has failed, so its stream must
  // wait for the collectives in flight.
  if (communicators)
    statusOf([&] {
      cuda::order(static_cast<cudaStream_t>(frame.collectiveStream),
                  static_cast<cudaStream_t>(frame.computeStream),
                  device->getEvent());
    });
  // If the communicators were aborted meanwhile, that is the cause.
  device->checkNotAborted();
  if (!isHandler(site) && communicators)
    world->getPeers().abort(message);
  world->getEveryone().reportFailure(index, message);
  fail(message);
}

void GpuInstance::synchronize(cudaStream_t stream) {
  std::lock_guard lock(getMutex());
  cuda::DeviceScope scope(device->getOrdinal());
  if (statusOf([&] { cuda::cudaStreamSynchronize(stream); }))
    world->getPeers().abort(std::string(lastError));
  device->checkNotAborted();
  agree(*world, "waits for its GPU");
  device->confirmReplicas();
  if (std::string failed = world->shareProblem(device->takeFailedCheck());
      !failed.empty())
    fail(failed);
}

void GpuInstance::run(std::span<void *const> buffers) {
  std::lock_guard lock(getMutex());
  if (size_t bytes = getLaunchWorkspaceBytes(nullptr);
      bytes > ownWorkspaceBytes) {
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
