//===- GpuAttention.cpp - Attention on a GPU ------------------------------===//

#include "CUDA/Libraries/GpuAttention.h"

using namespace dtensor::runtime;
using kernels::tileSize;

static int64_t countChunks(int64_t width) {
  return std::max<int64_t>(ceilDiv(width, kernels::columnChunk), 1);
}

/// Whether the decoding kernel can take `call`. The answer must not depend on
/// addresses, which may differ between replicas, since the general kernel adds
/// in another order.
static bool canDecode(const DTensorAttention &call) {
  return (call.width | call.valueWidth) % kernels::decodeColumns == 0;
}

/// Whether a lane can load its columns of every row of `x` at once.
static bool hasAlignedRows(const DTensorAttention &call, const DTensorHeads &x,
                           const std::array<int64_t, 3> &sizes) {
  int64_t bits = 0;
  for (size_t dim = 0; dim < sizes.size(); ++dim)
    bits |= sizes[dim] > 1 ? x.strides[dim] : 0;
  int64_t bytes = kernels::decodeColumns * getFloatBytes(call.elementType);
  return bits % kernels::decodeColumns == 0 &&
         reinterpret_cast<uintptr_t>(x.data) % bytes == 0;
}

static Kernel chooseDecode(const DTensorAttention &call) {
  std::array keys = {call.batch, call.keyHeads, call.keys};
  bool isAligned = hasAlignedRows(call, call.query,
                                  {call.batch, call.heads, call.queries}) &&
                   hasAlignedRows(call, call.key, keys) &&
                   hasAlignedRows(call, call.value, keys);
  return forType(isAligned ? Kernel::Decode : Kernel::DecodeMisaligned,
                 call.elementType);
}

static void runDecode(Queue &queue, const kernels::Attention &common) {
  // One warp merges all the splits of an output, so more would not pay.
  constexpr int64_t maxSplits = 64, warpsPerMultiprocessor = 16;
  const DTensorAttention &call = common.call;
  int64_t outputs =
      call.batch * call.heads * call.queries * countChunks(call.valueWidth);
  int64_t warps = std::min<int64_t>(
      warpsPerMultiprocessor * queue.getLibraries().getMultiprocessors(),
      DTENSOR_ARRIVALS);
  int64_t splits = std::min(
      {warps / outputs, ceilDiv(call.keys, kernels::warpLanes), maxSplits});
  kernels::Decode parameter{common, /*splits=*/1, nullptr, nullptr};
  if (DeviceScratch scratch(queue); splits > 1 && !common.isDone) {
    auto *parts = scratch.take<kernels::DecodePart>(splits * outputs);
    if (scratch.fits())
      parameter = {common, splits, parts, queue.getArrivals()};
  }
  queue.launch(chooseDecode(call),
               ceilDiv(outputs * parameter.splits * kernels::warpLanes,
                       kernels::decodeThreads),
               parameter, kernels::decodeThreads);
}

static void runForward(Queue &queue, const kernels::Attention &parameter) {
  const DTensorAttention &call = parameter.call;
  int64_t rows = call.heads / call.keyHeads * call.queries;
  int64_t blocks = call.batch * call.keyHeads * countChunks(call.valueWidth) *
                   ceilDiv(rows, tileSize);
  if (blocks == 0)
    return;
  // Only the decoding kernel splits the keys, which a short chunk of a prompt
  // needs to fill the device.
  bool isShortChunk = call.keys >= maxDecodedQueries * call.queries &&
                      blocks < queue.getLibraries().getMultiprocessors();
  if ((call.queries <= maxDecodedQueries || isShortChunk) && canDecode(call))
    runDecode(queue, parameter);
  else
    queue.launch(forType(Kernel::Attend, call.elementType), blocks, parameter);
}

static void runBackward(Queue &queue, const kernels::Attention &parameter) {
  const DTensorAttention &call = parameter.call;
  int64_t heads = call.batch * call.keyHeads;
  int64_t rows = call.heads / call.keyHeads * call.queries;
  queue.launch(forType(Kernel::DifferentiateQueries, call.elementType),
               heads * ceilDiv(rows, tileSize) * countChunks(call.width),
               parameter);
  queue.launch(forType(Kernel::DifferentiateKeys, call.elementType),
               heads * ceilDiv(call.keys, tileSize) *
                   countChunks(std::max(call.width, call.valueWidth)),
               parameter);
}

void dtensor::runtime::attend(Queue &queue, const DTensorAttention &call) {
  if (call.batch == 0 || call.keyHeads == 0)
    return;
  if (call.elementType == DTENSOR_F64)
    fail("no kernel takes f64; run --dtensor-decompose-attention");
  if (std::max(call.heads / call.keyHeads * call.queries, call.keys) >
      INT32_MAX - tileSize)
    fail("a key head cannot have 2^31 keys, or as many queries in all");
  CudnnOutcome outcome = attendWithCudnn(queue, call);
  if (outcome.hasRun && !outcome.isDone)
    return;
  kernels::Attention parameter{call, outcome.isDone};
  if (call.isBackward)
    runBackward(queue, parameter);
  else
    runForward(queue, parameter);
}
