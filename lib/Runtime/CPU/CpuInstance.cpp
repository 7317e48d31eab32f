//===- CpuInstance.cpp - A CPU program on one rank ------------------------===//

#include "CPU/CpuInstance.h"

#include "CPU/CpuReplicas.h"
#include "CPU/Workspace.h"
#include "Core/Agreement.h"
#include "Support/Error.h"
#include "Transport/HostNccl.h"

using namespace dtensor::runtime;

CpuInstance::CpuInstance(const Program &program, World *givenWorld)
    : Instance(program, givenWorld) {
  std::lock_guard lock(getMutex());
  for (const std::vector<size_t> &axes : getManifest().groups)
    communicators.push_back(&world->getCommunicator(getManifest().mesh, axes));
  reserveWorkspace();
}

CpuInstance::~CpuInstance() { Workspace::freeIdle(); }

void CpuInstance::reserveWorkspace() {
  try {
    Workspace reserved(regions.getRoom(workspaceBytes, regions.getProvided()));
  } catch (...) {
    sizes.clear();
    throw;
  }
}

void CpuInstance::setSizes(std::span<const int64_t> newSizes) {
  std::lock_guard lock(getMutex());
  Instance::setSizes(newSizes);
  reserveWorkspace();
}

void CpuInstance::setThreads(int64_t count) {
  std::lock_guard lock(getMutex());
  numThreads = checkThreads(count);
}

void CpuInstance::agreeOnRun(std::span<void *const> buffers) {
  note.clear();
  for (size_t i = 0; i < stamps.size(); ++i) {
    const Replica &replica = (*replicas)[i];
    const auto *data = static_cast<const char *>(buffers[replica.argument]);
    uint64_t word =
        stamps[i] ? stamps[i] : hashBytes({data, getBytes(replica)});
    state<uint64_t>(note, {&word, 1});
  }
  std::span<const std::string> all = handshake();
  if (stamps.empty())
    return;
  std::vector<Suspect> suspects = findSuspects(Stated<uint64_t>(all), buffers);
  if (suspects.empty())
    return;

  note.clear();
  for (const Suspect &suspect : suspects) {
    Fingerprint ours = takeFingerprint(suspect.held);
    state<Fingerprint>(note, {&ours, 1});
  }
  Stated<Fingerprint> fingerprints(agree(*world, "compares replicas", note));
  Tolerance tolerance(/*isGpu=*/false);
  for (size_t i = 0; i < suspects.size(); ++i)
    if (std::string problem = tolerance.judge(
            *suspects[i].replica, fingerprints, i, world->getPeers());
        !problem.empty())
      throw Disagreement(problem);
}

void CpuInstance::run(std::span<void *const> buffers) {
  std::lock_guard lock(getMutex());
  UsingThreads threads(numThreads);
  Regions::Addresses addresses = regions.takeProvided();
  DTensorFrame frame = makeFrame(buffers);
  std::optional<Workspace> workspace;
  if (statusOf([&] {
        workspace.emplace(regions.getRoom(workspaceBytes, addresses));
      }))
    refuse(std::string(lastError));
  agreeOnRun(buffers);
  frame.workspace = workspace->get();
  regions.place(frame.workspace, workspaceBytes, addresses);
  frame.regions = addresses.data();
  frame.constants = program.getConstants();
  frame.communicators = communicators.data();
  if (program.call(frame) != 0)
    reportFailedCall(frame.failedSite);
  std::string failedCheck;
  if (frame.failedSite != -1) {
    Site site = findSite(getManifest().sites, frame.failedSite);
    failedCheck = site.locate(site.what);
  }
  // The bad data has gone into every rank's results, so all must fail.
  if (sharesChecks)
    failedCheck = world->shareProblem(failedCheck);
  if (!failedCheck.empty())
    fail(failedCheck);
}

void CpuInstance::reportFailedCall(int64_t index) {
  Site site = findSite(getManifest().sites, index);
  // Every function that a CPU program imports leaves its reason in lastError.
  std::string message = site.locate(concat(site.what, " failed: ", lastError));
  host::abandonGroup();
  if (world)
    world->getEveryone().reportFailure(index, message);
  fail(message);
}
