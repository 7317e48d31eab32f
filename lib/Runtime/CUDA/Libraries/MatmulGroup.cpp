//===- MatmulGroup.cpp - Independent matmuls that share the device --------===//
//
// A matmul of a few tokens cannot fill the device, and much of its time goes
// into starting and ending. So small matmuls of one shape run as one batch, and
// those of different shapes side by side. On an H100, a rank's gate and up
// projections took 13 us as a batch and 21 us in turn, and its q, k and v took
// 11 us side by side and 23 us in turn. For 4096 tokens, neither helped.
//
// A batch is given by a list of addresses, and not by strides. The distance
// between two weights differs between replicas, and may be negative. If it
// decided which algorithm runs, replicas could get different bits.
//
//===----------------------------------------------------------------------===//

#include "CUDA/CommandGraph.h"
#include "CUDA/Libraries/Matmul.h"

using namespace dtensor::runtime;
using kernels::AddressList;

static constexpr size_t maxTogether = DTENSOR_MAX_TOGETHER;
static constexpr int64_t workspaceStep = DTENSOR_WORKSPACE_ALIGNMENT;

namespace {
/// The command for up to `maxTogether` matmuls, which are the words of its
/// tail.
struct GroupCall {
  static constexpr auto kind = Command::Kind::Library;
  using Members = std::span<const DTensorMatmul>;

  void issue(Words tail, cudaStream_t stream) const;
  bool tryBatch(Members members, cudaStream_t stream) const;
  void runSideBySide(Members members, cudaStream_t stream) const;

  /// Has the workspace and the settings, but no matmul.
  MatmulCall common;
};
} // namespace

static bool isSmall(std::span<const DTensorMatmul> members) {
  double work = 0;
  for (const DTensorMatmul &member : members)
    work += static_cast<double>(member.gemm.batch) * member.gemm.m *
            member.gemm.n * member.gemm.k;
  return work <= DTENSOR_MAX_WORK_TOGETHER;
}

/// Whether the matmuls differ only in their addresses. A batch with a list of
/// addresses cannot have an epilogue.
static bool canBatch(std::span<const DTensorMatmul> members) {
  auto getShape = [](DTensorMatmul call) {
    for (DTensorMatrices *each : {&call.gemm.a, &call.gemm.b, &call.gemm.c})
      *each = {nullptr, 0, each->rowStride, each->columnStride};
    return call;
  };
  const DTensorMatmul first = getShape(members.front());
  const DTensorGemm &gemm = first.gemm;
  return gemm.batch == 1 && std::min({gemm.m, gemm.n, gemm.k}) > 0 &&
         !first.bias && first.activation == DTENSOR_NO_ACTIVATION &&
         std::ranges::all_of(members, [&](const DTensorMatmul &member) {
           return std::ranges::equal(asWords(getShape(member)), asWords(first));
         });
}

bool GroupCall::tryBatch(Members members, cudaStream_t stream) const {
  static_assert(sizeof(AddressList::addresses) <= workspaceStep);
  MatmulCall batch = common;
  batch.call = members.front();
  batch.call.gemm.batch = std::ssize(members);
  batch.addresses = reinterpret_cast<const void **>(common.workspace);
  batch.workspace += workspaceStep;
  batch.workspaceBytes -= workspaceStep;

  AddressList list{batch.addresses, {}};
  const void **next = list.addresses;
  for (auto operand : {&DTensorGemm::a, &DTensorGemm::b, &DTensorGemm::c}) {
    uintptr_t bits = 0;
    for (const DTensorMatmul &member : members)
      bits |=
          reinterpret_cast<uintptr_t>(*next++ = (member.gemm.*operand).data);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    (batch.call.gemm.*operand).data = reinterpret_cast<void *>(bits);
    (batch.call.gemm.*operand).batchStride = 0;
  }
  KernelLaunch{common.libraries->getKernel(Kernel::WriteAddresses),
               /*blocks=*/1, AddressList::capacity}
      .issue(asWords(list), stream);
  return batch.tryLibrary(stream);
}

// The matmuls become parallel branches of the graph that is being captured.
// Outside a graph they run in turn, since forking streams would cost the host
// more than the device gains. Their workspaces, and so their algorithms and
// bits, are the same in both cases.
void GroupCall::runSideBySide(Members members, cudaStream_t stream) const {
  CaptureDependencies fork, join;
  bool isCapturing = fork.addCurrent(stream);
  MatmulCall branch = common;
  branch.workspaceBytes = common.workspaceBytes / std::ssize(members) /
                          workspaceStep * workspaceStep;
  for (const DTensorMatmul &member : members) {
    if (isCapturing)
      fork.makeCurrent(stream);
    branch.call = member;
    branch.issue({}, stream);
    branch.workspace += branch.workspaceBytes;
    if (isCapturing)
      join.addCurrent(stream);
  }
  if (isCapturing)
    join.makeCurrent(stream);
}

void GroupCall::issue(Words tail, cudaStream_t stream) const {
  std::array<DTensorMatmul, maxTogether> storage;
  std::memcpy(storage.data(), tail.data(), tail.size_bytes());
  Members members(storage.data(), tail.size_bytes() / sizeof(DTensorMatmul));
  if (members.size() > 1 && isSmall(members)) {
    if (!canBatch(members) || !tryBatch(members, stream))
      runSideBySide(members, stream);
    return;
  }
  MatmulCall single = common;
  for (const DTensorMatmul &member : members) {
    single.call = member;
    single.issue({}, stream);
  }
}

void dtensor::runtime::multiplyTogether(Queue &queue,
                                        std::span<const DTensorMatmul> calls) {
  for (size_t first = 0; first < calls.size(); first += maxTogether) {
    size_t count = std::min(maxTogether, calls.size() - first);
    Words words = asWords(calls[first]);
    queue.push(GroupCall{MatmulCall::forQueue(queue, {})},
               {words.data(), count * words.size()});
  }
}
