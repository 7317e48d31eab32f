//===- PlannerTest.cpp - Tests of the planner and its checker -------------===//

#include "dtensor/Sharding/Planner.h"
#include "AllLayouts.h"
#include "dtensor/Sharding/Checker.h"

#include "gmock/gmock.h"

using namespace mlir::dtensor;
using testing::ElementsAre;
using testing::HasSubstr;
using Sizes = std::vector<int64_t>;

static const Placement replicate = Placement::replicate();
static const Placement sum = Placement::partial();

static Layout layoutOf(llvm::ArrayRef<Placement> placements, size_t rank = 2) {
  return Layout::fromPlacements(placements, rank);
}

/// Plans the resharding, and expects the checker to accept the plan.
static ReshardPlan checkedPlan(const Layout &from, const Layout &to,
                               TensorOnMesh tensor, const CostModel &model) {
  std::optional<ReshardPlan> plan = planReshard(from, to, tensor, model);
  std::string problem =
      plan ? toString(checkReshard(from, to, plan->steps, tensor)) : "no plan";
  EXPECT_EQ(problem, "") << show(from) << " to " << show(to) << " of "
                         << testing::PrintToString(tensor.shape.vec());
  return plan.value_or(ReshardPlan());
}

static ReshardPlan checkedPlan(const Layout &from, const Layout &to,
                               TensorOnMesh tensor) {
  return checkedPlan(from, to, tensor, CostModel(tensor.mesh));
}

/// The steps, as in "all_gather 0 1".
static std::vector<std::string> describe(const ReshardPlan &plan) {
  std::vector<std::string> steps;
  for (const Step &step : plan.steps) {
    steps.push_back(stringifyStepKind(step.kind).str());
    for (unsigned axis : step.axes)
      steps.back() += " " + std::to_string(axis);
  }
  return steps;
}

static int64_t shardElements(const Layout &layout, TensorOnMesh tensor) {
  return llvm::product_of(layout.maxShardShape(tensor.shape, tensor.mesh));
}

static void checkAllPairs(TensorOnMesh tensor,
                          llvm::ArrayRef<Placement> choices) {
  std::vector<Layout> layouts = allLayouts(tensor, choices);
  for (const Layout &from : layouts)
    for (const Layout &to : layouts)
      if (!testing::Test::HasFailure())
        checkedPlan(from, to, tensor);
}

namespace {
class EveryPair : public testing::TestWithParam<Sizes> {};
} // namespace

INSTANTIATE_TEST_SUITE_P(Meshes, EveryPair,
                         testing::Values(Sizes{2}, Sizes{3}, Sizes{4},
                                         Sizes{2, 2}, Sizes{2, 3},
                                         Sizes{2, 2, 2}));

TEST_P(EveryPair, PassesTheChecker) {
  for (const Sizes &shape : {Sizes{24, 24}, Sizes{10, 7}, Sizes{1, 3}})
    checkAllPairs({shape, GetParam()}, {replicate, shard(0), shard(1), sum});
}

TEST_P(EveryPair, PassesTheCheckerWithOuterAndUnit) {
  for (const Sizes &shape : {Sizes{144}, Sizes{30, 5}, Sizes{6, 2}})
    checkAllPairs({shape, GetParam()},
                  {replicate, shard(0), shard(0, 3), shard(0, 1, 2), sum});
}

TEST_P(EveryPair, PassesTheCheckerWithEveryReduction) {
  const Sizes shape = {5};
  checkAllPairs({shape, GetParam()},
                {replicate, shard(0), sum, Placement::partial(Reduction::Avg),
                 Placement::partial(Reduction::Max),
                 Placement::partial(Reduction::Min),
                 Placement::partial(Reduction::Product)});
}

TEST_P(EveryPair, PassesTheCheckerAtUnknownSizes) {
  // The typical sizes split evenly, but the plans must hold for uneven ones
  // too.
  const Sizes typical = {24, 24}, shape = {unknownSize, 24};
  checkAllPairs({shape, GetParam(), 4, typical},
                {replicate, shard(0), shard(1), sum});
  const Sizes vector = {unknownSize}, typicalVector = {144};
  checkAllPairs({vector, GetParam(), 4, typicalVector},
                {replicate, shard(0), shard(0, 3), shard(0, 1, 2)});
}

TEST(Planner, PricesUnknownSizesAsTypical) {
  const Sizes shape = {unknownSize, 1024}, mesh = {2, 2};
  const Sizes large = {1024, 1024};
  Layout from = layoutOf({sum, sum}), to = layoutOf({shard(1), replicate});
  EXPECT_EQ(checkedPlan(from, to, {shape, mesh, 4, large}).seconds,
            checkedPlan(from, to, {large, mesh}).seconds);
}

TEST(Planner, RebalancesHeadsBySendingWhatChangesRanks) {
  const Sizes shape = {16, 576}, mesh = {2};
  Layout from = layoutOf({shard(1)});
  ReshardPlan plan =
      checkedPlan(from, layoutOf({shard(1, 1, 64)}), {shape, mesh});
  ASSERT_THAT(describe(plan), ElementsAre("rebalance 0"));
  EXPECT_THAT(getBlockShape(from, plan.steps.front(), {shape, mesh}),
              ElementsAre(16, 32));
}

TEST(Planner, NeverHoldsTheWholeTensorBetweenShardedLayouts) {
  const Sizes mesh = {4, 2};
  for (const Sizes &shape : {Sizes{16, 16, 16}, Sizes{17, 10, 9}}) {
    TensorOnMesh tensor = {shape, mesh};
    std::vector<Layout> layouts =
        allLayouts(tensor, {replicate, shard(0), shard(1), shard(2)});
    std::erase_if(layouts, [](const Layout &l) { return !l.isSharded(); });
    for (const Layout &from : layouts)
      for (const Layout &to : layouts)
        for (const Step &step : checkedPlan(from, to, tensor).steps)
          EXPECT_LT(shardElements(step.to, tensor), llvm::product_of(shape))
              << show(from) << " to " << show(to);
  }
}

TEST(Planner, ScattersBeforeItAllReduces) {
  const Sizes shape = {1024, 1024}, mesh = {2, 2};
  EXPECT_THAT(
      describe(checkedPlan(layoutOf({sum, sum}),
                           layoutOf({shard(0), replicate}), {shape, mesh})),
      ElementsAre("reduce_scatter 0", "all_reduce 1"));
}

TEST(Planner, UsesOneCollectiveOverSeveralAxes) {
  const Sizes shape = {64, 64}, mesh = {2, 2};
  auto steps = [&](const Layout &from, const Layout &to) {
    return describe(checkedPlan(from, to, {shape, mesh}));
  };
  Layout whole = layoutOf({replicate, replicate});
  Layout rows = layoutOf({shard(0), shard(0)});
  EXPECT_THAT(steps(layoutOf({sum, sum}), whole),
              ElementsAre("all_reduce 0 1"));
  EXPECT_THAT(steps(rows, whole), ElementsAre("all_gather 0 1"));
  EXPECT_THAT(steps(whole, rows), ElementsAre("local"));
  EXPECT_THAT(steps(rows, layoutOf({shard(1), shard(1)})),
              ElementsAre("all_to_all 0 1"));
  EXPECT_THAT(
      steps(layoutOf({shard(0), shard(1)}), layoutOf({shard(1), shard(0)})),
      ElementsAre("permute 0 1"));
}

TEST(Planner, SendsFewBytesOverASlowAxis) {
  const Sizes shape = {1024, 1024}, mesh = {2, 4};
  CostModel model(mesh);
  model.axes[0].bandwidth = 1e9;
  model.axes[1].bandwidth = 1e11;
  EXPECT_THAT(describe(checkedPlan(layoutOf({sum, sum}),
                                   layoutOf({replicate, replicate}),
                                   {shape, mesh}, model)),
              ElementsAre("reduce_scatter 1", "all_reduce 0", "all_gather 1"));
}

TEST(Planner, SplitsAnAllReduceOverPeersOnlyIfThatPaysForALaunch) {
  const Sizes mesh = {8};
  auto steps = [&](int64_t kibibytes) {
    const Sizes shape = {kibibytes, 256};
    return describe(checkedPlan(layoutOf({sum}), layoutOf({replicate}),
                                {shape, mesh}, CostModel(mesh, true)));
  };
  EXPECT_THAT(steps(256), ElementsAre("all_reduce 0"));
  EXPECT_THAT(steps(512), ElementsAre("reduce_scatter 0", "all_gather 0"));
  EXPECT_THAT(steps(4096), ElementsAre("all_reduce 0"));
}

TEST(Planner, KeepsToAMemoryLimitOrSaysThatItCannot) {
  const Sizes mesh = {2, 3}, matrix = {12, 12}, vector = {10};
  CostModel model(mesh);
  model.memoryLimit = 0;
  Layout from = layoutOf({shard(0), replicate});
  for (const Step &step :
       checkedPlan(from, layoutOf({replicate, shard(0)}), {matrix, mesh}, model)
           .steps)
    EXPECT_LE(shardElements(step.to, {matrix, mesh}),
              shardElements(from, {matrix, mesh}));
  EXPECT_FALSE(planReshard(layoutOf({shard(0), replicate}, 1),
                           layoutOf({replicate, shard(0)}, 1), {vector, mesh},
                           model));
}

TEST(Planner, HandlesLargeMeshes) {
  const Sizes shape = {256, 256, 256}, deep(8, 2), wide = {32, 32};
  checkedPlan(layoutOf({shard(0), shard(1), sum, shard(0), replicate, shard(2),
                        sum, shard(1)},
                       3),
              layoutOf({shard(2), shard(0), shard(1), replicate, shard(0),
                        shard(0), replicate, shard(2)},
                       3),
              {shape, deep});
  checkedPlan(layoutOf({shard(0), sum}, 3), layoutOf({shard(1), shard(2)}, 3),
              {shape, wide});
}

//===----------------------------------------------------------------------===//
// The checker refuses wrong plans.
//===----------------------------------------------------------------------===//

static std::string verdict(const Layout &from, const Layout &to,
                           llvm::ArrayRef<Step> steps, MeshShape mesh) {
  return toString(checkReshard(from, to, steps, {{10, 10}, mesh}));
}

TEST(Checker, RefusesADroppedReduction) {
  Layout whole = layoutOf({replicate});
  EXPECT_THAT(
      verdict(layoutOf({sum}), whole, {{StepKind::Local, {}, whole}}, {2}),
      HasSubstr("wrong terms"));
}

TEST(Checker, RefusesAReductionOfOneAxisOutOfTwo) {
  Layout whole = layoutOf({replicate, replicate});
  EXPECT_THAT(verdict(layoutOf({sum, sum}), whole,
                      {{StepKind::AllReduce, {0}, whole}}, {2, 2}),
              HasSubstr("wrong terms"));
}

TEST(Checker, RefusesAMaxBeforeTheSumInsideIt) {
  Layout whole = layoutOf({replicate, replicate});
  EXPECT_THAT(verdict(layoutOf({sum, Placement::partial(Reduction::Max)}),
                      whole,
                      {{StepKind::AllReduce, {1}, layoutOf({sum, replicate})},
                       {StepKind::AllReduce, {0}, whole}},
                      {2, 2}),
              HasSubstr("wrong terms"));
}

TEST(Checker, RefusesAGatherOfTheOuterOfTwoAxes) {
  Layout to = layoutOf({replicate, shard(0)});
  EXPECT_THAT(verdict(layoutOf({shard(0), shard(0)}), to,
                      {{StepKind::AllGather, {0}, to}}, {2, 2}),
              HasSubstr("does not get"));
}

TEST(Checker, RefusesAPermuteOfShardsThatDiffer) {
  Layout to = layoutOf({shard(0), shard(0)});
  to.dims[0].axes = {1, 0};
  EXPECT_THAT(verdict(layoutOf({shard(0), shard(0)}), to,
                      {{StepKind::Permute, {0, 1}, to}}, {2, 3}),
              HasSubstr("does not get"));
}

TEST(Checker, RefusesWhatIsRightOnlyAtTheTypicalSize) {
  const Sizes mesh = {2, 3}, typical = {12}, shape = {unknownSize};
  Layout from = layoutOf({shard(0), shard(0)}, 1), to = from;
  to.dims[0].axes = {1, 0};
  Step permute = {StepKind::Permute, {0, 1}, to};
  EXPECT_EQ(toString(checkReshard(from, to, permute, {typical, mesh})), "");
  EXPECT_THAT(
      toString(checkReshard(from, to, permute, {shape, mesh, 4, typical})),
      HasSubstr("does not get"));
}

TEST(Checker, RefusesAPlanThatStopsEarly) {
  EXPECT_THAT(verdict(layoutOf({shard(0)}), layoutOf({shard(1)}), {}, {2}),
              HasSubstr("element"));
}
