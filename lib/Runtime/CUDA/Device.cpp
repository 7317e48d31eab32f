//===- Device.cpp - What a world's GPU programs share ---------------------===//

#include "CUDA/Device.h"

#include "CUDA/Queue.h"
#include "CUDA/Replay.h"

#include <algorithm>

using namespace dtensor::runtime;

static std::atomic_ref<int64_t> getFailedCheck(const DeviceProgram &program) {
  return std::atomic_ref(*static_cast<int64_t *>(program.failedCheck.get()));
}

static bool hasFailed(const DeviceProgram &program) {
  return program.failedCheck && getFailedCheck(program) != -1;
}

void DeviceProgram::describe(DTensorFrame &frame) const {
  frame.constants = constants.get();
  frame.events = eventHandles.data();
  frame.kernels = kernels.data();
  frame.blas = blas;
  frame.blasWorkspaceBytes = blasWorkspaceBytes;
  frame.failedCheck = static_cast<int64_t *>(failedCheck.get());
  frame.peers = peers.table.data();
  frame.firstSite = peers.firstSite;
}

/// Waits for the device. CUDA refuses such a wait during a capture, so other
/// threads are kept from recording graphs meanwhile.
static void awaitDevice() {
  pauseRecording();
  int failed = statusOf([] { cuda::cudaDeviceSynchronize(); });
  resumeRecording();
  if (failed)
    fail(lastError);
}

Device &Device::of(World &world) {
  std::unique_ptr<World::TargetState> &state = world.getTargetState();
  if (!state)
    state = std::make_unique<Device>(world);
  return static_cast<Device &>(*state);
}

Device::Device(World &world)
    : world(world), ordinal(cuda::getCurrentDevice()), libraries(ordinal),
      event(cuda::makeEvent()) {
  // Collectives get the highest priority, because other ranks are waiting for
  // them.
  int normal = 0, urgent = 0;
  cuda::cudaDeviceGetStreamPriorityRange(&normal, &urgent);
  auto make = [](int priority) {
    return cuda::make<cuda::Stream>(cuda::cudaStreamCreateWithPriority,
                                    cudaStreamNonBlocking, priority);
  };
  streams = {make(urgent), make(urgent), make(normal), make(urgent)};
}

Device::~Device() {
  if (statusOf([&] {
        cuda::DeviceScope scope(ordinal);
        awaitDevice();
      }))
    peerGroups.keep();
}

void Device::checkChip(const Manifest &manifest) const {
  int capability = libraries.getCapability();
  // A program has PTX too, which the driver compiles for any later chip.
  if (std::ranges::none_of(manifest.capabilities,
                           [&](int chip) { return chip <= capability; }))
    fail("the program is for ", manifest.chip, ", but GPU ", ordinal,
         " is an sm_", capability, "; compile it with --chip=sm_", capability);
}

void Device::retire(std::vector<std::unique_ptr<CommandGraph>> graphs) {
  std::ranges::move(graphs, std::back_inserter(retiredGraphs));
}

void Device::freeUnusedPrograms() {
  retiredGraphs.clear();
  auto isUnused = [](const DeviceProgram &program) {
    return !program.hasInstance && !program.wasCaptured && !hasFailed(program);
  };
  if (std::ranges::none_of(programs, isUnused))
    return;
  awaitDevice();
  programs.remove_if(isUnused);
}

static void loadKernels(const Program &program, DeviceProgram &loaded) {
  loaded.library = cuda::make<cuda::Library>(cuda::cudaLibraryLoadData,
                                             program.getDeviceCode(), nullptr,
                                             nullptr, 0, nullptr, nullptr, 0);
  for (const std::string &name : program.getManifest().kernels) {
    cudaKernel_t kernel = nullptr;
    cuda::cudaLibraryGetKernel(&kernel, loaded.library.get(), name.c_str());
    // This makes CUDA load the kernel now. Lazy loading at the first launch can
    // wait for the device, which may be waiting for another rank.
    cudaFuncAttributes attributes;
    cuda::cudaFuncGetAttributes(&attributes, kernel);
    loaded.kernels.push_back(kernel);
    // A later chip may be running code that was compiled for an earlier one.
    loaded.kernelsWait = attributes.ptxVersion >= overlapCapability;
  }
}

/// Copies the constants of `program` to the device, without the shards of other
/// ranks than `rank`.
static cuda::Memory copyConstants(const Program &program, int rank,
                                  cudaStream_t stream) {
  const Manifest &manifest = program.getManifest();
  std::vector<int64_t> coordinates = coordinatesIn(manifest.mesh, rank);
  std::span all(static_cast<const std::byte *>(program.getConstants()),
                manifest.constantBytes);
  std::vector<std::span<const std::byte>> parts;
  size_t next = 0;
  for (const ConstantShards &shards : manifest.constantShards) {
    size_t own = 0, count = 1;
    for (size_t axis : shards.axes) {
      own = (own * manifest.mesh[axis]) + coordinates[axis];
      count *= manifest.mesh[axis];
    }
    parts.push_back(all.subspan(next, shards.offset - next));
    parts.push_back(
        all.subspan(shards.offset + (own * shards.bytes), shards.bytes));
    next = shards.offset + (count * shards.bytes);
  }
  parts.push_back(all.subspan(next));
  std::erase_if(parts, [](auto part) { return part.empty(); });

  size_t bytes = 0;
  for (auto part : parts)
    bytes += part.size();
  auto memory = cuda::make<cuda::Memory>(cuda::cudaMalloc, bytes);
  auto *to = static_cast<std::byte *>(memory.get());
  for (auto part : parts) {
    cuda::cudaMemcpyAsync(to, part.data(), part.size(), cudaMemcpyHostToDevice,
                          stream);
    to += part.size();
  }
  cuda::cudaStreamSynchronize(stream);
  return memory;
}

DeviceProgram &Device::load(const Program &program) {
  const Manifest &manifest = program.getManifest();
  checkChip(manifest);
  freeUnusedPrograms();

  DeviceProgram loaded;
  if (!manifest.kernels.empty())
    loadKernels(program, loaded);
  loaded.kernelsWait &= libraries.canOverlap();
  if (manifest.calls("dtensorAttention") ||
      manifest.calls("dtensorGetArrivals"))
    loaded.arrivalBytes = Queue::arrivalBytes;
  if (manifest.constantBytes > 0)
    loaded.constants =
        copyConstants(program, world.getRank(), streams.recording.get());
  while (loaded.events.size() < manifest.numEvents)
    loaded.eventHandles.push_back(
        loaded.events.emplace_back(cuda::makeEvent()).get());
  if (manifest.calls("dtensorMatmul") || manifest.calls("dtensorMatmulGroup") ||
      manifest.calls("cublasLtMatmul")) {
    loaded.blas = libraries.getBlas();
    // cuBLAS's manual recommends a workspace of 32 MiB from Hopper on.
    if (libraries.getCapability() >= 90)
      loaded.blasWorkspaceBytes = 32 << 20;
  }
  if (manifest.hasChecks()) {
    loaded.failedCheck = cuda::make<cuda::HostMemory>(
        cuda::cudaHostAlloc, sizeof(int64_t), cudaHostAllocMapped);
    getFailedCheck(loaded) = -1;
    loaded.sites = manifest.sites;
  }
  return programs.emplace_back(std::move(loaded));
}

NcclCommunicators &Device::getCommunicators() {
  return communicators
             ? *communicators
             : communicators.emplace(world, ordinal, peerGroups.getWaits());
}

RegisteredMemory &Device::getRegisteredMemory() {
  return registeredMemory
             ? *registeredMemory
             : registeredMemory.emplace(world, getCommunicators(), ordinal,
                                        streams.recording.get());
}

void Device::checkNotAborted() {
  if (communicators)
    communicators->checkNotAborted();
  world.getPeers().checkNotAborted();
}

void Device::confirmReplicas() {
  cuda::DeviceScope scope(ordinal);
  replicas.finish(/*waits=*/true);
}

bool Device::hasFailedCheck() const {
  return std::ranges::any_of(programs, hasFailed);
}

std::string Device::takeFailedCheck() {
  std::string first;
  for (const DeviceProgram &program : programs) {
    if (!hasFailed(program))
      continue;
    Site site = findSite(program.sites, getFailedCheck(program).exchange(-1));
    if (first.empty())
      first = site.locate(site.what);
  }
  return first;
}
