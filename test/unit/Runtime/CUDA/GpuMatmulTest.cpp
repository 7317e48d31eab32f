//===- GpuMatmulTest.cpp - cuBLASLt and CUTLASS, on the double ------------===//

#include "CUDA/Libraries/Matmul.h"
#include "Helpers/GpuLibraries.h"

using namespace dtensor::runtime;

namespace {

/// Matrices of small integers, whose dot products are exact in any type.
struct Matrices {
  Matrices(int64_t type, int64_t batch, int64_t rows, int64_t columns,
           bool isRowMajor = true)
      : floats(type, batch * rows * columns),
        abi{floats.data, batch > 1 ? rows * columns : 0,
            isRowMajor ? columns : 1, isRowMajor ? 1 : rows} {
    // NOLINTNEXTLINE(bugprone-random-generator-seed): tests must repeat.
    static std::mt19937 random(1);
    for (int64_t i = 0; i < batch * rows * columns; ++i)
      floats.set(i, static_cast<int>(random() % 3) - 1);
  }
  double get(int64_t batch, int64_t row, int64_t column) const {
    return floats.get(batch * abi.batchStride + row * abi.rowStride +
                      column * abi.columnStride);
  }

  Floats floats;
  DTensorMatrices abi;
};

/// A matmul that accumulates, and what it should give.
struct Matmul {
  Matmul(int64_t type, int64_t batch, int64_t m, int64_t n, int64_t k,
         bool hasBias, int64_t activation = DTENSOR_NO_ACTIVATION)
      : a(type, batch, m, k), b(type, 1, k, n, false), bias(type, 1, 1, n),
        c(type, batch, m, n),
        call{{type, 1, batch, m, n, k, a.abi, b.abi, c.abi},
             type,
             hasBias ? bias.floats.data : nullptr,
             activation,
             1} {
    for (int64_t i = 0; i < batch * m * n; ++i) {
      double x = c.floats.get(i) + (hasBias ? bias.get(0, 0, i % n) : 0);
      for (int64_t l = 0; l < k; ++l)
        x += a.get(i / n / m, i / n % m, l) * b.get(0, l, i % n);
      if (activation == DTENSOR_GELU)
        x *= (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) /
             2;
      expected.push_back(activation == DTENSOR_RELU ? std::max(x, 0.0) : x);
    }
  }

  void check() const {
    for (int64_t i = 0; i < std::ssize(expected); ++i)
      ASSERT_NEAR(c.floats.get(i), expected[i],
                  call.activation == DTENSOR_GELU ? 2e-6 : 0);
  }

  Matrices a, b, bias, c;
  DTensorMatmul call;
  std::vector<double> expected;
};

void checkMatmul(FakeRun &run, int64_t type, int64_t m, int64_t activation,
                 int64_t k = 35) {
  Matmul matmul(type, activation == DTENSOR_NO_ACTIVATION ? 2 : 1, m, 67, k,
                /*hasBias=*/true, activation);
  run([&](Queue &queue) { multiply(queue, matmul.call); });
  matmul.check();
}

TEST(GpuMatmul, AnEmptySumStillGetsItsEpilogue) {
  onDouble([](FakeRun &run) {
    checkMatmul(run, DTENSOR_BF16, 3, DTENSOR_RELU, /*k=*/0);
    Matmul zeros(DTENSOR_F32, 2, 3, 5, 0, /*hasBias=*/false);
    zeros.call.gemm.accumulate = 0;
    std::ranges::fill(zeros.expected, 0);
    run([&](Queue &queue) { multiply(queue, zeros.call); });
    zeros.check();
  });
}

TEST(GpuMatmul, NearbyRowsShareOneHeuristic) {
  onDouble([](FakeRun &run) {
    for (int64_t rows = 65; rows <= 80; ++rows)
      checkMatmul(run, DTENSOR_BF16, rows, DTENSOR_RELU);
    EXPECT_EQ(cudaDoubleCountCalls("cublasLtMatmulAlgoGetHeuristic"), 1);
    EXPECT_EQ(cudaDoubleCountCalls("cublasLtMatmul"), 16);
  });
}

TEST(GpuMatmul, OurKernelStandsInForAMissingAlgorithm) {
  onDouble([](FakeRun &run) {
    setenv("CUDA_DOUBLE_NO_ALGORITHM", "1", /*overwrite=*/1);
    checkMatmul(run, DTENSOR_F16, 70, DTENSOR_NO_ACTIVATION);
    checkMatmul(run, DTENSOR_BF16, 1, DTENSOR_RELU);
    checkMatmul(run, DTENSOR_F32, 3, DTENSOR_GELU);
    checkMatmul(run, DTENSOR_F64, 3, DTENSOR_GELU);
    EXPECT_EQ(cudaDoubleCountCalls("cublasLtMatmul"), 0);
  });
}

/// Runs a group with a matmul for each of `widths`, and gives how many calls
/// cuBLASLt got.
int64_t checkTogether(FakeRun &run, const std::vector<int64_t> &widths,
                      bool hasBias = false) {
  std::vector<Matmul> matmuls;
  std::vector<DTensorMatmul> calls;
  calls.reserve(widths.size());
  for (int64_t width : widths)
    calls.push_back(
        matmuls.emplace_back(DTENSOR_BF16, 1, 9, width, 16, hasBias).call);
  // Addresses that fall, or that are not evenly spaced, change nothing.
  std::ranges::rotate(calls, calls.begin() + std::ssize(calls) / 2);
  int64_t count = countCalls("cublasLtMatmul", [&] {
    run([&](Queue &queue) { multiplyTogether(queue, calls); });
  });
  for (const Matmul &matmul : matmuls)
    matmul.check();
  return count;
}

TEST(GpuMatmulGroup, OneShapeIsOneBatch) {
  onDouble([](FakeRun &run) {
    for (bool isCaptured : {false, true}) {
      run.isCaptured = isCaptured;
      EXPECT_EQ(checkTogether(run, {8, 8, 8}), 1);
      EXPECT_EQ(checkTogether(run, std::vector<int64_t>(11, 5)), 2);
    }
    EXPECT_EQ(checkTogether(run, {}), 0);
  });
}

// The double would report branches that shared a workspace, or were not joined.
TEST(GpuMatmulGroup, OtherMatmulsAreBranchesOfAGraph) {
  onDouble([](FakeRun &run) {
    EXPECT_EQ(checkTogether(run, {16, 4, 4}), 3);
    run.isCaptured = true;
    EXPECT_EQ(checkTogether(run, {16, 4, 0, 4}), 3);
    EXPECT_EQ(checkTogether(run, {8, 8}, /*hasBias=*/true), 2);

    Matmul wide(DTENSOR_F32, 1, 2, 8, 4, false),
        narrow(DTENSOR_F32, 1, 2, 4, 4, false);
    narrow.call.gemm.c.data = wide.call.gemm.c.data;
    EXPECT_THAT(run.getFault([&](Queue &queue) {
      multiplyTogether(queue, std::array{wide.call, narrow.call});
    }),
                testing::HasSubstr("no event orders them"));
  });
}

TEST(GpuMatmulGroup, OurKernelStandsInForAMissingAlgorithm) {
  onDouble([](FakeRun &run) {
    setenv("CUDA_DOUBLE_NO_ALGORITHM", "1", /*overwrite=*/1);
    EXPECT_EQ(checkTogether(run, {8, 8}), 0);
  });
}

struct Groups {
  int64_t type = DTENSOR_BF16, resultType = DTENSOR_BF16;
  bool groupsRows = true, isBRowMajor = true, isCRowMajor = true;
  int64_t size = 80, width = 16;
  /// With an empty group, a gap, and rows left over.
  std::vector<int64_t> bounds = {0, 0, 0, 3, 5, 75};
};

/// Gives how many multiplications CUTLASS made.
int64_t checkGroups(FakeRun &run, const Groups &g) {
  int64_t groups = std::ssize(g.bounds) / 2, n = 8;
  int64_t m = g.groupsRows ? g.size : g.width;
  int64_t k = g.groupsRows ? g.width : g.size;
  int64_t results = g.groupsRows ? 1 : groups;
  Matrices a(g.type, 1, m, k, g.groupsRows);
  Matrices b(g.type, g.groupsRows ? groups : 1, k, n, g.isBRowMajor);
  Matrices c(g.resultType, results, m, n, g.isCRowMajor);
  auto *bounds = allocate<int64_t>(g.bounds.size());
  std::ranges::copy(g.bounds, bounds);
  int64_t count = countCalls("cutlassMultiplications", [&] {
    run([&](Queue &queue) {
      multiplyGroups(queue, {{g.type, 0, groups, m, n, k, a.abi, b.abi, c.abi},
                             g.resultType,
                             g.groupsRows,
                             bounds,
                             2,
                             42});
    });
  });
  for (int64_t at = 0; at < results * m * n && *run.failedCheck < 0; ++at) {
    int64_t result = at / n / m, i = at / n % m, j = at % n;
    double sum = 0;
    for (int64_t group = 0; group < groups; ++group)
      for (int64_t l = 0; l < k; ++l)
        if (int64_t index = g.groupsRows ? i : l;
            bounds[2 * group] <= index && index < bounds[2 * group + 1] &&
            (g.groupsRows || group == result))
          sum += a.get(0, i, l) * b.get(group, l, j);
    EXPECT_EQ(c.get(result, i, j), sum) << at;
  }
  return count;
}

TEST(GpuGroupedMatmul, CutlassMultipliesOnlyTheRowsInGroups) {
  onDouble([](FakeRun &run) {
    for (const Groups &g :
         std::vector<Groups>{{},
                             {.isBRowMajor = false},
                             {.groupsRows = false},
                             {.groupsRows = false, .isCRowMajor = false},
                             {.type = DTENSOR_F16, .resultType = DTENSOR_F32}})
      EXPECT_EQ(checkGroups(run, g), 73 * 16 * 8);
    EXPECT_EQ(checkGroups(run, {.bounds = {20, 24, 24, 30}}), 80 * 16 * 8 / 8);
    EXPECT_EQ(*run.failedCheck, -1);
  });
}

TEST(GpuGroupedMatmul, OurKernelTakesOtherTypesAndLayouts) {
  onDouble([](FakeRun &run) {
    for (const Groups &g :
         std::vector<Groups>{{.type = DTENSOR_F32, .resultType = DTENSOR_F32},
                             {DTENSOR_F64, DTENSOR_F64, /*groupsRows=*/false},
                             {.isCRowMajor = false},
                             {.groupsRows = false, .isBRowMajor = false},
                             {.width = 5},
                             {.width = 0},
                             {.bounds = {}}})
      EXPECT_EQ(checkGroups(run, g), 0);
    EXPECT_EQ(*run.failedCheck, -1);
  });
}

TEST(GpuGroupedMatmul, BadBoundsFailTheCheckAndTouchNothingElse) {
  onDouble([](FakeRun &run) {
    for (const std::vector<int64_t> &bounds : std::vector<std::vector<int64_t>>{
             {-1, 3}, {3, 2}, {0, 81}, {0, 5, 4, 9}, {INT64_MAX, INT64_MIN}}) {
      checkGroups(run, {.bounds = bounds});
      EXPECT_EQ(std::exchange(*run.failedCheck, -1), 42);
    }
  });
}

} // namespace
