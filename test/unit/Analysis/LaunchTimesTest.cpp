//===- LaunchTimesTest.cpp - Estimates against times from an H100 ---------===//

#include "dtensor/Analysis/LaunchTimes.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/MemoryBuffer.h"
#include "gtest/gtest.h"

#include <map>

using namespace llvm;
using namespace mlir::dtensor;

static CostModel getH100() { return CostModel({}, /*isForGpu=*/true); }

static CountedLaunch
makeLaunch(StringRef kind,
           std::initializer_list<std::pair<StringRef, int64_t>> counts) {
  CountedLaunch launch{kind, kind, 2, {}};
  for (auto count : counts)
    launch.counts.insert(count);
  return launch;
}

/// A step of Llama-3-8B at position 512, with its launches overlapping.
static double estimateDecoding(int64_t ranks, int64_t tokens) {
  auto skinny = [&](int64_t rows) {
    return makeLaunch(
        "matmul",
        {{"Threads", 1}, {"M", tokens}, {"Bytes", rows * 4096 * 2 / ranks}});
  };
  CountedLaunch attention =
      makeLaunch("attention", {{"Causal", 1},
                               {"Queries", 1},
                               {"Bytes", tokens * 513 * 1024 * 4 / ranks}});
  std::vector<CountedLaunch> step;
  for (int layer = 0; layer < 32; ++layer)
    step.insert(step.end(), {skinny(6144), attention, skinny(4096),
                             skinny(28672), skinny(14336)});
  step.push_back(skinny(128256));

  double seconds = 0;
  const CountedLaunch *previous = nullptr;
  for (const CountedLaunch &launch : step)
    seconds +=
        estimateSeconds(launch, std::exchange(previous, &launch), getH100());
  return seconds;
}

TEST(LaunchTimes, DecodingIsEstimatedAsAHandWrittenStepWasTimed) {
  EXPECT_NEAR(estimateDecoding(8, 1) / 1.15e-3, 1, 0.05);
  EXPECT_NEAR(estimateDecoding(8, 8) / 1.29e-3, 1, 0.05);
  EXPECT_NEAR(estimateDecoding(1, 1) / 5.55e-3, 1, 0.05);
  EXPECT_NEAR(estimateDecoding(1, 8) / 6.18e-3, 1, 0.05);
}

namespace {
struct Milliseconds {
  double attention = 0, rest = 0;
};
} // namespace

/// Sums the estimates for each workload in `table`, which has the compiler's
/// remarks on the kernels that were timed.
static std::map<StringRef, Milliseconds> estimateWorkloads(StringRef table) {
  auto [heading, rows] = table.trim().split('\n');
  std::map<StringRef, Milliseconds> sums;
  for (StringRef row : split(rows, '\n')) {
    std::map<StringRef, StringRef> cells;
    CountedLaunch launch;
    for (auto [key, cell] : zip(to_vector(split(heading.trim(), ',')),
                                to_vector(split(row.trim(), ',')))) {
      cells[key] = cell;
      if (int64_t count = 0; to_integer(cell, count))
        launch.counts[key] = count;
    }
    launch.kind = cells["Kind"];
    launch.name = cells["Name"];
    if (int64_t bits = 0; to_integer(cells["Element"].ltrim("bfi"), bits))
      launch.elementBytes = (bits + 7) / 8;
    Milliseconds &sum = sums[cells["Workload"]];
    (launch.kind == "attention" ? sum.attention : sum.rest) +=
        1e3 * static_cast<double>(launch.counts["Times"]) *
        estimateSeconds(launch, nullptr, getH100());
  }
  return sums;
}

// The steps were timed at commit 8ea0c96. It called PyTorch's FlashAttention,
// so the estimates for cuDNN do not apply to its attention. Where that was not
// timed separately, it is taken to last twice cuDNN's estimate.
TEST(LaunchTimes, EstimatesAreWithinAQuarterOfTheStepsThatWereTimed) {
  auto file = MemoryBuffer::getFile(TIMED_LAUNCHES);
  ASSERT_TRUE(file);
  auto sums = estimateWorkloads((*file)->getBuffer());
  auto whole = [](Milliseconds sum) { return sum.rest + 2 * sum.attention; };
  EXPECT_NEAR(whole(sums["prefill"]) / 26.4, 1, 0.25);
  EXPECT_NEAR(whole(sums["prefill/8"]) / 4.72, 1, 0.25);
  EXPECT_NEAR(sums["train"].rest / (67.8 - 8.3), 1, 0.25);
  EXPECT_NEAR(sums["train/8"].rest / (41.6 - 9.8), 1, 0.25);
  EXPECT_NEAR(sums["hf-train"].rest / (80.2 - 21.4), 1, 0.25);
  EXPECT_NEAR(sums["moe-train"].rest / (51.6 - 15.6), 1, 0.25);
}

TEST(Timeline, ExposesOnlyWhatNoComputationHides) {
  Timeline timeline;
  timeline.compute(1);
  // The second collective queues behind the first, and so ends at 1 + 4 + 3.
  double first = timeline.start(4), second = timeline.start(3);
  timeline.compute(5);
  timeline.waitUntil(first);
  EXPECT_EQ(timeline.getExposedSeconds(), 0);
  timeline.waitUntil(second);
  timeline.exchange(0.5);
  EXPECT_EQ(timeline.getSeconds(), 8.5);
  EXPECT_EQ(timeline.getCommunicationSeconds(), 7.5);
  EXPECT_EQ(timeline.getExposedSeconds(), 2.5);
}
