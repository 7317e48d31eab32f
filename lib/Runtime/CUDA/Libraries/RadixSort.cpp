//===- RadixSort.cpp - Large sorts through CUB ----------------------------===//

#include "CUDA/Libraries/RadixSort.h"

#include "CUDA/Plugins/Cub.h"

using namespace dtensor::runtime;

static void callCub(cub::Sort &sort, cudaStream_t stream) {
  static auto *run = reinterpret_cast<decltype(&dtensorCubSort)>(
      cuda::require("dtensorCubSort"));
  if (const char *problem = run(&sort, stream))
    fail("CUB failed: ", problem);
}

namespace {
struct CubCall {
  static constexpr auto kind = Command::Kind::Library;

  void issue(Words, cudaStream_t stream) const {
    cub::Sort copy = sort;
    callCub(copy, stream);
  }

  cub::Sort sort;
};
} // namespace

void dtensor::runtime::sortScratch(Queue &queue, int64_t count,
                                   int64_t wordBytes, int64_t firstBit,
                                   int64_t endBit) {
  DeviceScratch scratch(queue);
  auto take = [&](size_t bytes) {
    std::byte *start = scratch.take(bytes);
    if (!scratch.fits())
      fail("there is no scratch memory to sort ", count, " elements");
    return start;
  };
  // An earlier kernel has written the words. So they must count towards the
  // scratch memory even if the sort then fails.
  std::byte *words = take(2 * count * wordBytes);
  if (count > UINT32_MAX)
    fail("a GPU cannot sort a row of 2^32 elements or more");
  cub::Sort sort{words,  words + count * wordBytes, count, wordBytes, firstBit,
                 endBit, /*workspace=*/nullptr,     0};
  {
    // The size of the workspace depends on the current device's chip.
    cuda::DeviceScope scope(queue.getLibraries().getOrdinal());
    callCub(sort, nullptr);
  }
  sort.workspace = take(sort.workspaceBytes);
  queue.push(CubCall{sort});
}
