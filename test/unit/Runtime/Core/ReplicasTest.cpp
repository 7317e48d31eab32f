//===- ReplicasTest.cpp - Fingerprints, and comparing replicas ------------===//

#include "dtensor/Runtime/Replicas.h"

#include "CPU/CpuReplicas.h"
#include "Helpers/BlankProgram.h"

#include <cmath>
#include <random>

using namespace dtensor::runtime;
using testing::HasSubstr;

namespace {

double estimateDistance(const std::vector<float> &x,
                        const std::vector<float> &y) {
  Fingerprint a = takeFingerprint({x.data(), std::ssize(x), DTENSOR_F32});
  Fingerprint b = takeFingerprint({y.data(), std::ssize(y), DTENSOR_F32});
  double squares = 0;
  for (int i = 0; i < Fingerprint::numSums; ++i)
    squares += std::pow(a.sums[i] - b.sums[i], 2);
  return std::sqrt(squares / Fingerprint::weightSquare);
}

TEST(Fingerprints, SeeEachElement) {
  for (size_t size : {1, 7, 8, 9, 1001})
    for (size_t index = 0; index < size; ++index) {
      std::vector<float> x(size), y(size);
      y[index] = 1;
      EXPECT_NEAR(estimateDistance(x, y), 1, 0.35) << index << " of " << size;
    }
}

TEST(Fingerprints, EstimateTheDistanceOfAllElementsOrOfAColumn) {
  std::mt19937 random(1); // NOLINT(bugprone-random-generator-seed)
  std::normal_distribution<float> normal;
  for (size_t step : {1, 8, 64})
    for (int trial = 0; trial < 200; ++trial) {
      std::vector<float> x(4096), y(4096);
      double squares = 0;
      for (size_t i = 0; i < y.size(); i += step)
        squares += std::pow(y[i] = normal(random), 2);
      double ratio = estimateDistance(x, y) / std::sqrt(squares);
      EXPECT_GT(ratio, 0.2);
      EXPECT_LT(ratio, 2.2);
    }
}

class Replicas : public BlankProgram {
protected:
  Replicas() {
    manifest = json::parse(R"({
    "format": 1, "target": "cpu", "mesh": [], "results": [], "groups": [],
    "arguments": [{}, {"dtype": "i32", "shape": [], "placements": [
      {"kind": "partial", "reduction": "sum"}, {"kind": "replicate"}]}],
    "workspace_bytes": 0, "constant_bytes": 4, "imports": [], "sites": []})");
  }

  int compare(const DTensorReplica &replica) {
    return dtensorInstanceCompareReplicas(instance, &replica, &stamp, 1);
  }

  int run(int value) {
    Body *body = [](DTensorFrame *, void *const *) { return 0; };
    void *buffers[] = {reinterpret_cast<void *>(body), &value};
    return dtensorInstanceRun(instance, buffers, 2);
  }

  uint64_t stamp = 0;
};

TEST_F(Replicas, AreComparedUnlessTheirRanksGiveOneStamp) {
  onMesh(2, 2, [&](int rank) {
    EXPECT_EQ(run(rank), 0);
    ASSERT_EQ(compare({1, DTENSOR_DATA, "x", "mend it"}), 0);
    EXPECT_EQ(run(rank / 2), 0);
    EXPECT_EQ(run(rank == 3), DTENSOR_DISAGREEMENT);
    EXPECT_STREQ(dtensorLastError(), "x must be replicated, but ranks 2 and 3 "
                                     "hold different values; mend it");
    stamp = 5;
    EXPECT_EQ(run(rank), 0);
    for (uint64_t other : {0, 6}) {
      stamp = rank == 1 ? other : 5;
      EXPECT_EQ(run(rank / 2), 0);
      EXPECT_EQ(run(rank), DTENSOR_DISAGREEMENT);
    }
    EXPECT_EQ(dtensorWorldConfirmReplicas(world), 0);
  });
}

TEST_F(Replicas, MustBeTensorArguments) {
  onMesh(1, 1, [&](int) {
    for (int64_t argument : {-1, 0, 2}) {
      EXPECT_EQ(compare({argument, DTENSOR_DATA, "x", ""}), DTENSOR_FAILURE);
      EXPECT_THAT(dtensorLastError(), HasSubstr("has no tensor argument"));
    }
    EXPECT_EQ(compare({1, 3, "x", ""}), DTENSOR_FAILURE);
    EXPECT_EQ(compare({1, DTENSOR_DATA, nullptr, ""}), DTENSOR_FAILURE);
    EXPECT_EQ(dtensorWorldConfirmReplicas(nullptr), DTENSOR_FAILURE);
    ASSERT_EQ(compare({1, DTENSOR_DATA, "x", ""}), 0);
    EXPECT_EQ(run(1), 0);
  });
}

} // namespace
