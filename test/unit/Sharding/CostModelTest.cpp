//===- CostModelTest.cpp - Links, rings and peer memory -------------------===//

#include "dtensor/Sharding/CostModel.h"

#include "llvm/ADT/SmallVectorExtras.h"
#include "gmock/gmock.h"

using namespace mlir::dtensor;
using testing::ElementsAre;

static auto getAssumedLinks(MeshShape mesh) {
  return llvm::map_to_vector(CostModel(mesh, /*isForGpu=*/true).axes,
                             [](CostModel::Axis axis) { return axis.link; });
}

TEST(CostModel, AssumesHostsOfEightGpus) {
  EXPECT_THAT(getAssumedLinks({2, 3}), ElementsAre(Link::NVLink, Link::NVLink));
  EXPECT_THAT(getAssumedLinks({4, 2, 4}),
              ElementsAre(Link::Network, Link::NVLink, Link::NVLink));
  EXPECT_THAT(getAssumedLinks({16}), ElementsAre(Link::Network));
  // Ranks 6, 7 and 8 form a group, and the last is on the second host.
  EXPECT_THAT(getAssumedLinks({8, 3}),
              ElementsAre(Link::Network, Link::Network));
}

TEST(CostModel, PricesARingByItsSlowestAxis) {
  CostModel model({2, 4});
  model.axes = {{2, Link::Tcp, 3, 10}, {4, Link::SharedMemory, 1, 1000}};
  auto price = [&](StepKind kind) {
    return model.getDelay(kind, {0, 1}, 80).total();
  };
  EXPECT_DOUBLE_EQ(price(StepKind::AllGather), 4 + 56);
  EXPECT_DOUBLE_EQ(price(StepKind::ReduceScatter), 4 + 7);
  EXPECT_DOUBLE_EQ(price(StepKind::AllToAll), 4 + 7);
  EXPECT_DOUBLE_EQ(price(StepKind::AllReduce), 4 + 14);
  EXPECT_DOUBLE_EQ(price(StepKind::Permute), 3 + 8);
}

TEST(CostModel, UsesPeerMemoryOnlyAmongAFewGpusOfOneHost) {
  auto getLimit = [](const CostModel &model, llvm::ArrayRef<unsigned> group) {
    return model.getPeerLimit(StepKind::AllReduce, group);
  };
  CostModel hosts({2, 8}, /*isForGpu=*/true);
  EXPECT_EQ(getLimit(hosts, {1}), 256 << 10);
  EXPECT_EQ(hosts.getPeerLimit(StepKind::ReduceScatter, {1}), 8 * (256 << 10));
  EXPECT_EQ(hosts.getPeerLimit(StepKind::Permute, {1}), 0);
  EXPECT_EQ(getLimit(hosts, {0}), 0);
  EXPECT_EQ(getLimit(CostModel({16}, true, {Link::NVLink}), {0}), 0);
  EXPECT_EQ(getLimit(CostModel({2}, false, {Link::NVLink}), {0}), 0);
  hosts.axes[1].latency = 1e-6;
  EXPECT_EQ(getLimit(hosts, {1}), 0);
}

TEST(CostModel, ThePeerLimitIsWhereTheRingBecomesFaster) {
  CostModel model({4}, /*isForGpu=*/true, {Link::PCIe});
  for (StepKind kind : {StepKind::AllReduce, StepKind::AllGather,
                        StepKind::ReduceScatter, StepKind::AllToAll}) {
    auto limit = static_cast<double>(model.getPeerLimit(kind, {0}));
    Delay within = model.getDelay(kind, {0}, limit);
    EXPECT_TRUE(within.isOverPeers);
    EXPECT_NEAR(within.total(), model.getRingDelay(kind, {0}, limit).total(),
                1e-9);
    EXPECT_FALSE(model.getDelay(kind, {0}, limit + 1).isOverPeers);
  }
  EXPECT_DOUBLE_EQ(model.getDelay(StepKind::AllReduce, {0}, 2000).total(),
                   3e-6 + 2 * 2000 * 3 / 12e9);
}
