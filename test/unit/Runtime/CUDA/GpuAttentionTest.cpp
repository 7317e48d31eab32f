//===- GpuAttentionTest.cpp - cuDNN and our kernels, on the double --------===//

#include "CUDA/Libraries/GpuAttention.h"
#include "Helpers/GpuLibraries.h"

using namespace dtensor::runtime;

namespace {

enum class Mask { None, Dense, Keys, Additive };

struct Case {
  int64_t type = DTENSOR_BF16;
  int64_t heads = 4, keyHeads = 2, queries = 5, keys = 5;
  int64_t width = 8, valueWidth = 8;
  bool isCausal = false;
  int64_t window = 0, offset = 0;
  /// The query offset and the key length of each of the two sequences.
  std::vector<int64_t> offsets = {}, lengths = {};
  Mask mask = Mask::None;
  bool isSymbolic = false;
  int64_t narrowGradients = 7;
  /// How many elements come before each tensor in its allocation, to misalign
  /// it.
  int64_t shift = 0;
  /// Whether heads come before the tokens, as in a cache.
  bool isByHead = false;
  double dropout = 0;
};

struct Tensor {
  Tensor(const Case &c, int64_t type, int64_t heads, int64_t length,
         int64_t width, bool isByHead)
      : floats(type, 2 * heads * length * width, c.shift),
        sizes{2, heads, length, width},
        abi{floats.data,
            {heads * length * width, isByHead ? length * width : width,
             isByHead ? width : heads * width, 1}},
        expected(2 * heads * length * width) {}

  int64_t at(int64_t b, int64_t h, int64_t i, int64_t j = 0) const {
    return b * abi.strides[0] + h * abi.strides[1] + i * abi.strides[2] + j;
  }
  double get(int64_t b, int64_t h, int64_t i, int64_t j) const {
    return floats.get(at(b, h, i, j));
  }
  void randomize(std::mt19937 &random) {
    for (int64_t i = 0; i < std::ssize(expected); ++i)
      floats.set(i, std::uniform_real_distribution(-1.0, 1.0)(random));
  }
  void check(const char *name, double tolerance) const {
    for (int64_t i = 0; i < std::ssize(expected); ++i)
      ASSERT_NEAR(floats.get(i), expected[i],
                  tolerance * (1 + std::abs(expected[i])))
          << name << ", element " << i;
  }

  Floats floats;
  std::array<int64_t, 4> sizes;
  DTensorHeads abi;
  std::vector<double> expected;
};

/// A call and its backward, against the definition in f64.
class Check {
public:
  explicit Check(const Case &c);
  /// Gives how many of the two calls cuDNN got.
  int64_t run(FakeRun &runner);
  /// Makes the forward several times in one run, and expects the same bits.
  void runLayers(FakeRun &runner, int count);
  double getDroppedShare() const { return dropped / visible; }

private:
  Tensor byQuery(int64_t type, int64_t width) const {
    return {c, type, c.heads, c.queries, width, c.isByHead};
  }
  Tensor byKey(int64_t type, int64_t width) const {
    return {c, type, c.keyHeads, c.keys, width, c.isByHead};
  }
  int64_t gradientType(int bit) const {
    return c.narrowGradients >> bit & 1 ? c.type : int64_t{DTENSOR_F32};
  }
  double getTerm(int64_t b, int64_t i, int64_t j) const;
  void expectRow(int64_t b, int64_t h, int64_t i);

  Case c;
  Tensor q = byQuery(c.type, c.width), k = byKey(c.type, c.width),
         v = byKey(c.type, c.valueWidth), out = byQuery(c.type, c.valueWidth),
         dOut = byQuery(c.type, c.valueWidth),
         lse{c, DTENSOR_F32, c.heads, c.queries, 1, true},
         dq = byQuery(gradientType(0), c.width),
         dk = byKey(gradientType(1), c.width),
         dv = byKey(gradientType(2), c.valueWidth),
         terms{c, c.type, 1, c.queries, c.keys, true};
  char *flags = allocate<char>(2 * c.queries * c.keys + 1);
  DTensorAttention call = {};
  double dropped = 0, visible = 0;
};

DTensorPerSequence toDevice(const std::vector<int64_t> &values) {
  if (values.empty())
    return {};
  auto *data = allocate<int64_t>(values.size());
  std::ranges::copy(values, data);
  return {data, 1};
}

Check::Check(const Case &given) : c(given) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): tests must repeat.
  std::mt19937 random(1);
  for (Tensor *each : {&q, &k, &v, &dOut, &terms})
    each->randomize(random);
  // The first query of the first sequence sees nothing.
  for (int64_t i = c.keys; i < 2 * c.queries * c.keys; ++i)
    flags[i] = random() % 3 > 0;
  if (c.mask == Mask::Keys)
    std::fill_n(flags + 2, c.keys - 2, 1);
  // With dropout, the values are an identity matrix. The output then equals the
  // weights, and shows which were dropped.
  for (int64_t i = 0; c.dropout > 0 && i < 2 * c.keyHeads * c.keys; ++i)
    for (int64_t j = 0; j < c.valueWidth; ++j)
      v.floats.set(
          v.at(i / c.keys / c.keyHeads, i / c.keys % c.keyHeads, i % c.keys, j),
          j == i % c.keys);

  call = {c.type,
          -1,
          c.isCausal,
          0,
          0.4,
          2,
          c.heads,
          c.keyHeads,
          c.queries,
          c.keys,
          c.width,
          c.valueWidth,
          q.abi,
          k.abi,
          v.abi,
          {},
          out.abi,
          lse.abi,
          dOut.abi,
          dq.abi,
          dk.abi,
          dv.abi,
          c.narrowGradients,
          c.isSymbolic,
          c.window,
          c.offset,
          toDevice(c.offsets),
          toDevice(c.lengths),
          c.dropout,
          c.dropout > 0 ? allocate<int64_t>(1, -77) : nullptr};
  if (c.mask == Mask::None)
    return;
  bool isAdditive = c.mask == Mask::Additive;
  call.maskType = isAdditive ? c.type : int64_t{DTENSOR_BOOL};
  call.mask = {isAdditive ? terms.floats.data : flags,
               {c.queries * c.keys, 0, c.mask == Mask::Keys ? 0 : c.keys, 1}};
}

double Check::getTerm(int64_t b, int64_t i, int64_t j) const {
  int64_t position = i + c.offset + (c.offsets.empty() ? 0 : c.offsets[b]);
  if ((c.isCausal && j > position) ||
      (c.window > 0 && j <= position - c.window) ||
      (!c.lengths.empty() && j >= c.lengths[b]))
    return -INFINITY;
  if (c.mask == Mask::None || c.mask == Mask::Additive)
    return c.mask == Mask::None ? 0 : terms.get(b, 0, i, j);
  return flags[terms.at(b, 0, c.mask == Mask::Keys ? 0 : i, j)] ? 0 : -INFINITY;
}

void Check::expectRow(int64_t b, int64_t h, int64_t i) {
  int64_t g = h / (c.heads / c.keyHeads);
  std::vector<double> weights(c.keys), kept(c.keys, 1), ofWeights(c.keys);
  double total = 0, mean = 0;
  for (int64_t j = 0; j < c.keys; ++j) {
    double score = getTerm(b, i, j);
    for (int64_t w = 0; w < c.width; ++w)
      score += call.scale * q.get(b, h, i, w) * k.get(b, g, j, w);
    total += weights[j] = std::exp(score);
  }
  // cuDNN has its own log-sum-exp for a row that sees nothing.
  if (total == 0)
    return lse.floats.set(lse.at(b, h, i), 0);
  lse.expected[lse.at(b, h, i)] = std::log(total);
  for (int64_t j = 0; j < c.keys; ++j) {
    weights[j] /= total;
    if (c.dropout > 0 && weights[j] > 0) {
      kept[j] = out.get(b, h, i, j) == 0 ? 0 : 1 / (1 - c.dropout);
      dropped += kept[j] == 0;
      ++visible;
    }
    for (int64_t w = 0; w < c.valueWidth; ++w) {
      double used = weights[j] * kept[j];
      out.expected[out.at(b, h, i, w)] += used * v.get(b, g, j, w);
      dv.expected[dv.at(b, g, j, w)] += used * dOut.get(b, h, i, w);
      ofWeights[j] += kept[j] * dOut.get(b, h, i, w) * v.get(b, g, j, w);
    }
    mean += weights[j] * ofWeights[j];
  }
  for (int64_t j = 0; j < c.keys; ++j)
    for (int64_t w = 0; w < c.width; ++w) {
      double ofScore = call.scale * weights[j] * (ofWeights[j] - mean);
      dq.expected[dq.at(b, h, i, w)] += ofScore * k.get(b, g, j, w);
      dk.expected[dk.at(b, g, j, w)] += ofScore * q.get(b, h, i, w);
    }
}

void Check::runLayers(FakeRun &runner, int count) {
  std::vector<Tensor> outputs;
  outputs.reserve(count);
  for (int layer = 0; layer < count; ++layer)
    outputs.push_back(byQuery(c.type, c.valueWidth));
  runner([&](Queue &queue) {
    DTensorAttention layer = call;
    for (const Tensor &output : outputs) {
      layer.output = output.abi;
      attend(queue, layer);
    }
  });
  for (int64_t i = 0; i < std::ssize(out.expected); ++i)
    ASSERT_EQ(outputs.back().floats.get(i), outputs.front().floats.get(i));
}

int64_t Check::run(FakeRun &runner) {
  int64_t count = countCalls("cudnnBackendExecute", [&] {
    for (call.isBackward = 0; call.isBackward < 2; ++call.isBackward)
      runner([&](Queue &queue) { attend(queue, call); });
  });
  for (int64_t b = 0; b < 2; ++b)
    for (int64_t h = 0; h < c.heads; ++h)
      for (int64_t i = 0; i < c.queries; ++i)
        expectRow(b, h, i);
  double tolerance = c.type == DTENSOR_F32   ? 2e-6
                     : c.type == DTENSOR_F16 ? 1e-3
                                             : 8e-3;
  out.check("output", tolerance);
  lse.check("log-sum-exp", 2e-6);
  dq.check("query's gradient", tolerance);
  dk.check("key's gradient", tolerance);
  dv.check("value's gradient", tolerance);
  return count;
}

const std::vector<std::pair<const char *, Case>> masks = {
    {"none", {.keys = 7}},
    {"causal", {.isCausal = true}},
    {"causal, with more queries", {.queries = 7, .isCausal = true}},
    {"a window", {.isCausal = true, .window = 2}},
    {"a window and a mask",
     {.isCausal = true, .window = 3, .mask = Mask::Keys}},
    {"a window past the keys", {.queries = 9, .isCausal = true, .window = 2}},
    {"dense", {.keys = 7, .mask = Mask::Dense}},
    {"half a tile of keys", {.keys = 64, .mask = Mask::Dense}},
    {"additive", {.keys = 7, .mask = Mask::Additive}},
    {"causal with padding", {.isCausal = true, .mask = Mask::Keys}},
    {"lengths", {.keys = 7, .lengths = {3, 99}}},
    {"a length of 0", {.isCausal = true, .lengths = {0, 4}}},
    {"after a cache", {.keys = 9, .isCausal = true, .offset = 4}},
    {"within a cache",
     {.keys = 12, .isCausal = true, .window = 3, .offset = 4}},
    {"past the keys", {.keys = 7, .isCausal = true, .offset = 4}},
    {"before the keys", {.isCausal = true, .offset = -2}},
    {"offsets", {.keys = 12, .isCausal = true, .offsets = {0, 6}}},
    {"offsets out of range", {.keys = 8, .isCausal = true, .offsets = {-1, 4}}},
    {"offsets and lengths",
     {.keys = 12,
      .isCausal = true,
      .window = 4,
      .offset = 1,
      .offsets = {2, 5},
      .lengths = {12, 8}}},
    {"offsets and a mask",
     {.keys = 12, .isCausal = true, .offsets = {2, 5}, .mask = Mask::Keys}},
};

TEST(GpuAttention, CudnnTakesEveryKindOfMask) {
  onDouble([](FakeRun &run) {
    for (const auto &[name, c] : masks) {
      SCOPED_TRACE(name);
      EXPECT_EQ(Check(c).run(run), 2);
    }
  });
}

TEST(GpuAttention, OurKernelsTakeEveryKindOfMask) {
  onDouble([](FakeRun &run) {
    for (auto [name, c] : masks) {
      SCOPED_TRACE(name);
      c.type = DTENSOR_F32;
      // The decoding kernel takes only aligned rows.
      for (int64_t shift : {0, 1}) {
        c.shift = shift;
        EXPECT_EQ(Check(c).run(run), 0);
      }
    }
  });
}

TEST(GpuAttention, OurKernelsTakeSeveralTilesAndAnyWidth) {
  onDouble([](FakeRun &run) {
    for (const Case &c :
         std::vector<Case>{{DTENSOR_F32, 2, 1, 70, 140, 3, 5, true, 50, 70},
                           {DTENSOR_F32, 1, 1, 3, 4, 131, 135},
                           {DTENSOR_F16, 3, 1, 1, 200, 6, 6},
                           {.width = 20, .narrowGradients = 2},
                           {.keys = 0},
                           {.queries = 0},
                           {.heads = 0, .keyHeads = 1},
                           {.width = 0},
                           {.valueWidth = 0}})
      EXPECT_EQ(Check(c).run(run), 0);
  });
}

TEST(GpuAttention, CudnnWorksInPlaceOrThroughCopies) {
  onDouble([](FakeRun &run) {
    auto countKernels = [&](const Case &c) {
      return countCalls("cudaLaunchKernel",
                        [&] { EXPECT_EQ(Check(c).run(run), 2); });
    };
    EXPECT_EQ(countKernels({.isCausal = true}), 0);
    EXPECT_EQ(countKernels({.type = DTENSOR_F16, .isByHead = true}), 0);
    EXPECT_EQ(countKernels({.heads = 1, .keyHeads = 1, .valueWidth = 16}), 0);
    EXPECT_LE(countKernels({.narrowGradients = 1}), 2);
    EXPECT_LE(countKernels({.shift = 1}), 5 + 9);
  });
}

// The double has 4 multiprocessors, which 64 warps fill.
const std::vector<std::pair<const char *, Case>> splitKeys = {
    {"a static cache",
     {.queries = 1, .keys = 300, .isCausal = true, .offsets = {299, 40}}},
    {"several tiles for each warp",
     {.type = DTENSOR_F16, .heads = 16, .queries = 1, .keys = 150}},
    {"a window and lengths",
     {.queries = 1,
      .keys = 200,
      .isCausal = true,
      .window = 70,
      .offsets = {150, 190},
      .lengths = {200, 100},
      .isByHead = true}},
    {"a mask", {.queries = 1, .keys = 100, .mask = Mask::Dense}},
    {"several chunks of columns",
     {DTENSOR_F32, 2, 1, 1, 70, 132, 136, false, 0, 0, {}, {}, Mask::Additive}},
    {"a few tokens on a growing cache",
     {.queries = 3,
      .keys = 66,
      .isCausal = true,
      .offset = 63,
      .isSymbolic = true}},
};

TEST(GpuAttention, DecodingSplitsItsKeysWithinOneLaunch) {
  onDouble([](FakeRun &run) {
    for (const auto &[name, c] : splitKeys) {
      SCOPED_TRACE(name);
      Check check(c);
      // One launch clears the counters, and each layer leaves them cleared.
      EXPECT_EQ(
          countCalls("cudaLaunchKernel", [&] { check.runLayers(run, 3); }),
          1 + 3);
      EXPECT_EQ(check.run(run), 0);
    }
  });
}

TEST(GpuAttention, CudnnDecodesLargeGroupsOfHeads) {
  onDouble([](FakeRun &run) {
    for (int64_t offset : {-3, 0, 4, 50})
      EXPECT_EQ(Check({.heads = 9,
                       .keyHeads = 1,
                       .queries = 1,
                       .keys = 9,
                       .isCausal = true,
                       .offsets = {offset, 2},
                       .isByHead = true})
                    .run(run),
                1);
  });
}

TEST(GpuAttention, ChangingLengthsMakeNoNewPlans) {
  onDouble([](FakeRun &run) {
    Case c{.heads = 1, .keyHeads = 1, .isCausal = true, .isSymbolic = true};
    for (int64_t length : {17, 40, 128}) {
      c.queries = c.keys = length;
      EXPECT_EQ(Check(c).run(run), 2);
    }
    EXPECT_LE(cudaDoubleCountCalls("cudnnPlans"), 2);
    c.queries = 20;
    c.mask = Mask::Keys;
    EXPECT_EQ(Check(c).run(run), 2);
    // Decoding reads a growing cache where it is.
    c.queries = 1;
    c.offset = c.keys - 1;
    EXPECT_EQ(Check(c).run(run), 0);
  });
}

TEST(GpuAttention, TheBackwardDropsWhatTheForwardDid) {
  onDouble([](FakeRun &run) {
    Case c{.queries = 16, .keys = 16, .valueWidth = 16, .dropout = 0.25};
    for (auto [type, shift] :
         {std::pair(DTENSOR_BF16, 0), {DTENSOR_BF16, 1}, {DTENSOR_F32, 0}}) {
      c.type = type;
      c.shift = shift;
      Check check(c);
      EXPECT_EQ(check.run(run), type == DTENSOR_F32 ? 0 : 2);
      EXPECT_NEAR(check.getDroppedShare(), c.dropout, 0.04);
    }
  });
}

TEST(GpuAttention, WhatCudnnRefusesTakesOurKernels) {
  onDouble([](FakeRun &run) {
    setenv("CUDA_DOUBLE_NO_CUDNN_PLAN", "1", /*overwrite=*/1);
    EXPECT_EQ(Check({.isCausal = true}).run(run), 0);
  });
}

} // namespace
