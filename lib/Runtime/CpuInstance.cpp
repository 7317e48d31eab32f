//===- CpuInstance.cpp - A CPU program on one rank ------------------------===//

#include "CpuInstance.h"

#include "Error.h"
#include "HostNccl.h"

#include <algorithm>

using namespace dtensor::runtime;

CpuInstance::CpuInstance(const Program &program, World *givenWorld)
    : Instance(program, givenWorld) {
  std::lock_guard lock(getMutex());
  for (const std::vector<size_t> &axes : getManifest().groups)
    communicators.push_back(&world->getCommunicator(getManifest().mesh, axes));
  growWorkspace();
}

void CpuInstance::growWorkspace() {
  static_assert(DTENSOR_WORKSPACE_ALIGNMENT <= 4096, "pages align it");
  if (workspaceBytes <= capacity)
    return;
  // Lengths often grow by one in each call.
  size_t bytes = std::max(workspaceBytes, capacity + capacity / 2);
  void *data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    sizes.clear();
    fail("cannot allocate a workspace of ", bytes, " bytes: ", describeErrno());
  }
  madvise(data, bytes, MADV_HUGEPAGE);
  workspace = {static_cast<std::byte *>(data), Unmap{bytes}};
  capacity = bytes;
}

void CpuInstance::setSizes(std::span<const int64_t> newSizes) {
  std::lock_guard lock(getMutex());
  Instance::setSizes(newSizes);
  growWorkspace();
}

void CpuInstance::setThreads(int64_t count) {
  std::lock_guard lock(getMutex());
  numThreads = checkThreads(count);
}

void CpuInstance::run(std::span<void *const> buffers) {
  std::lock_guard lock(getMutex());
  UsingThreads threads(numThreads);
  DTensorFrame frame = makeFrame(buffers);
  frame.workspace = workspace.get();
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
    world->reportFailure(index);
  fail(message);
}
