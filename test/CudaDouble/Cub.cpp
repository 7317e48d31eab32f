//===- Cub.cpp - In place of libDTensorCub.so -----------------------------===//
//
// CUB's kernels cannot run here. This sorts on the host, and refuses the
// arguments that CUB's documentation rules out.
//
//===----------------------------------------------------------------------===//

#include "CUDA/Plugins/Cub.h"
#include "Streams.h"

#include <algorithm>
#include <cstring>

using namespace cuda_double;
using dtensor::runtime::cub::Sort;

static constexpr const char *name = "dtensorCubSort";

template <typename Word>
static void sortWords(const Sort &sort) {
  const auto *words = static_cast<const Word *>(sort.words);
  int64_t above = 8 * sort.wordBytes - sort.endBit;
  // Each key is paired with its position, which makes the sort stable.
  std::vector<std::pair<Word, int64_t>> keys(sort.count);
  for (int64_t index = 0; index < sort.count; ++index)
    keys[index] = {words[index] << above >> above >> sort.firstBit, index};
  std::ranges::sort(keys);
  std::ranges::transform(keys, static_cast<Word *>(sort.sorted),
                         [&](const auto &key) { return words[key.second]; });
}

static void enqueue(Sort &sort, cudaStream_t stream) {
  require((sort.wordBytes == 8 || sort.wordBytes == 16) && sort.count >= 0 &&
              sort.count <= UINT32_MAX && sort.firstBit >= 0 &&
              sort.firstBit < sort.endBit && sort.endBit <= 8 * sort.wordBytes,
          cudaErrorInvalidValue, "CUB cannot sort ", sort.count, " words of ",
          sort.wordBytes, " bytes by the bits ", sort.firstBit, " to ",
          sort.endBit);
  // CUB needs a third copy of the words, and its counts of digits.
  size_t bytes = sort.count * sort.wordBytes, needed = bytes + bytes / 8 + 4096;
  if (!sort.workspace) {
    sort.workspaceBytes = needed;
    return;
  }
  Range words(sort.words, bytes), sorted(sort.sorted, bytes),
      workspace(sort.workspace, needed);
  require(sort.workspaceBytes >= needed && !words.overlaps(sorted) &&
              !workspace.overlaps(words) && !workspace.overlaps(sorted),
          cudaErrorInvalidValue, "CUB needs ", needed,
          " bytes of workspace, and buffers that do not overlap");
  require((words.begin | sorted.begin) % sort.wordBytes == 0,
          cudaErrorMisalignedAddress, "CUB's words are not aligned");
  submit(stream, {name, [=](Footprint &footprint) {
                    footprint.add(words, /*isWrite=*/false, name);
                    footprint.add(sorted, /*isWrite=*/true, name);
                    footprint.add(workspace, /*isWrite=*/true, name);
                    std::memset(sort.workspace, 0xff, needed);
                    sort.wordBytes == 8 ? sortWords<uint64_t>(sort)
                                        : sortWords<__uint128_t>(sort);
                    return nullptr;
                  }});
}

const char *dtensorCubSort(Sort *sort, cudaStream_t stream) {
  // Asking for the workspace's size is no launch, so it is counted apart.
  int status = serve(sort->workspace ? name : "cubWorkspaceQuery",
                     [&] { enqueue(*sort, stream); });
  return status ? lastRefusal.c_str() : nullptr;
}
