//===- Launch.cpp - Running a program on local ranks ----------------------===//

#include "Launch.h"

#include "Gpu.h"
#include "Inputs.h"
#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/Support/Errno.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Process.h"

#include <csignal>
#include <sys/prctl.h>
#include <sys/wait.h>

using namespace llvm;
using namespace mlir::dtensor;

static constexpr int64_t maxRanks = 1024;

/// Runs `body(rank)` in a child for each rank, and gives the first failure.
static Error forkRanks(int64_t size, function_ref<Error(int64_t)> body) {
  constexpr int64_t messageBytes = 4096;
  Expected<Tensor> messages =
      Tensor::allocate(*ElementType::find("i8"), size * messageBytes);
  if (!messages)
    return messages.takeError();
  auto messageOf = [&](int64_t rank) {
    return reinterpret_cast<char *>(messages->data()) + rank * messageBytes;
  };

  DenseMap<pid_t, int64_t> running;
  scope_exit stopTheRest([&] {
    for (pid_t child : running.keys()) {
      kill(child, SIGKILL);
      sys::RetryAfterSignal(-1, waitpid, child, nullptr, 0);
    }
  });
  pid_t parent = getpid();
  for (int64_t rank : seq(size)) {
    pid_t child = fork();
    if (child < 0)
      return createStringError("cannot start a rank: " + sys::StrError());
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != parent)
        _exit(1);
      Error error = body(rank);
      bool failed = static_cast<bool>(error);
      toString(std::move(error)).copy(messageOf(rank), messageBytes - 1);
      _exit(failed ? 1 : 0);
    }
    running[child] = rank;
  }

  while (!running.empty()) {
    int status = 0;
    pid_t child = sys::RetryAfterSignal(-1, waitpid, -1, &status, 0);
    if (child < 0)
      return createStringError("cannot wait for a rank: " + sys::StrError());
    int64_t rank = running.lookup(child);
    if (!running.erase(child) || status == 0)
      continue;
    if (WIFSIGNALED(status))
      return createStringError(
          formatv("rank {0} died: {1}", rank, strsignal(WTERMSIG(status))));
    return createStringError(formatv("rank {0}: {1}", rank, messageOf(rank)));
  }
  return Error::success();
}

/// Fails if the tensors exceed this host's memory. Pages are committed only
/// when touched, so the OOM killer would otherwise end some process, perhaps
/// not ours.
static Error checkMemory(const Signature &signature) {
  double needed = 0;
  for (const TensorSpec &spec :
       concat<const TensorSpec>(signature.arguments, signature.results)) {
    double elements = 1;
    for (auto [split, size] : zip_equal(spec.layout.dims, spec.shape))
      elements *= static_cast<double>(size) /
                  static_cast<double>(groupSize(signature.mesh, split.axes));
    needed += elements * static_cast<double>(spec.type.bytes) *
              static_cast<double>(signature.getNumRanks());
  }
  double installed = static_cast<double>(sysconf(_SC_PHYS_PAGES)) *
                     sys::Process::getPageSizeEstimate();
  if (needed <= installed)
    return Error::success();
  return createStringError(
      formatv("the ranks' arguments and results take {0:F1} GiB, and this host "
              "has {1:F1} GiB",
              needed / 0x1p30, installed / 0x1p30));
}

Expected<std::vector<Shards>>
mlir::dtensor::launch(const DTensorProgram *program, const Signature &signature,
                      const LaunchOptions &options) {
  int64_t size = signature.getNumRanks();
  if (size > maxRanks)
    return createStringError(
        formatv("the mesh has {0} ranks, and at most {1} run on one host", size,
                maxRanks));
  if (!signature.fallbacks.empty())
    return createStringError(
        formatv("the program needs PyTorch for {0}; run it from Python",
                iterator_range(signature.fallbacks)));
  if (Error error = checkMemory(signature))
    return error;

  std::vector<Shards> results(signature.results.size());
  for (auto [spec, shards] : zip_equal(signature.results, results)) {
    for (int64_t rank : seq(size)) {
      Expected<Tensor> shard = spec.allocateShard(
          signature.mesh, coordinatesOf(signature.mesh, rank));
      if (!shard)
        return shard.takeError();
      fill(shard->getBytes(), options.filler);
      shards.push_back(std::move(*shard));
    }
  }

  std::string id =
      formatv("run-{0}-{1}", getpid(), sys::Process::GetRandomNumber());

  std::vector<int64_t> sizes = signature.getSizeValues();
  // A rank frees nothing, since its process exits afterwards.
  auto runRank = [&](int64_t rank) -> Error {
    bool isOnGpu = signature.target == "gpu";
    if (Error error = isOnGpu ? selectGpu(rank, size) : Error::success())
      return error;
    DTensorWorld *world = nullptr;
    DTensorInstance *instance = nullptr;
    if (dtensorWorldCreate(id.c_str(), size, rank, options.timeoutSeconds,
                           &world) ||
        dtensorInstanceCreate(program, world, &instance) ||
        dtensorInstanceSetSizes(instance, sizes.data(), std::ssize(sizes)))
      return createStringError(Twine(dtensorLastError()));
    if (rank == 0)
      noteTransports(instance);

    std::vector<Tensor> arguments;
    std::vector<MutableArrayRef<std::byte>> buffers;
    for (size_t i : seq(signature.arguments.size())) {
      Expected<Tensor> shard = makeArgument(signature, i, rank, options.seed);
      if (!shard)
        return shard.takeError();
      buffers.push_back(arguments.emplace_back(std::move(*shard)).getBytes());
    }
    for (const Shards &shards : results)
      buffers.push_back(shards[rank].getBytes());
    if (isOnGpu)
      return runOnGpu(instance, buffers);
    auto addresses = map_to_vector(
        buffers, [](auto buffer) -> void * { return buffer.data(); });
    if (dtensorInstanceRun(instance, addresses.data(), std::ssize(addresses)))
      return createStringError(Twine(dtensorLastError()));
    return Error::success();
  };
  if (Error error = forkRanks(size, runRank))
    return error;
  return results;
}
