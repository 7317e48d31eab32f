//===- LayoutTest.cpp - Which rank holds which elements -------------------===//

#include "AllLayouts.h"

#include "gmock/gmock.h"

using namespace mlir::dtensor;
using testing::ElementsAre;

static std::vector<size_t> extents(const DimSplit &split, int64_t size,
                                   MeshShape mesh) {
  std::vector<size_t> result(llvm::product_of(mesh));
  for (auto [rank, extent] : llvm::enumerate(result))
    extent = indicesOf(split, size, mesh, coordinatesOf(mesh, rank)).size();
  return result;
}

TEST(Layout, ShardsAreTorchChunks) {
  EXPECT_THAT(extents({{0}}, 9, {4}), ElementsAre(3, 3, 3, 0));
  EXPECT_THAT(extents({{0}}, 10, {4}), ElementsAre(3, 3, 3, 1));
  EXPECT_THAT(extents({{0}}, 1, {2}), ElementsAre(1, 0));
}

TEST(Layout, TwoAxesSplitAgain) {
  EXPECT_THAT(extents({{0, 1}}, 10, {2, 2}), ElementsAre(3, 2, 3, 2));
  EXPECT_THAT(extents({{1, 0}}, 10, {2, 2}), ElementsAre(3, 3, 2, 2));
}

TEST(Layout, OuterSplitsEachSlab) {
  EXPECT_THAT(indicesOf({{0}, 3}, 12, {2}, {0}), ElementsAre(0, 1, 4, 5, 8, 9));
}

TEST(Layout, UnitKeepsHeadsWhole) {
  EXPECT_THAT(extents({{0}, 1, 64}, 576, {2}), ElementsAre(320, 256));
  EXPECT_THAT(extents({{0}}, 576, {2}), ElementsAre(288, 288));
}

TEST(Layout, AxisOfSizeOneIsReplicate) {
  Layout layout = Layout::fromPlacements({shard(0), Placement::partial()}, 1);
  EXPECT_TRUE(layout.canonical({4}, {1, 1}).isReplicated());
}

TEST(Layout, UnitsThatGiveEqualShardsHaveOneCanonicalForm) {
  // Either way, 6 of the 8 ranks hold 128 rows.
  EXPECT_EQ(canonicalize({{0}, 1, 64}, 768, {8}),
            canonicalize({{0}, 1, 128}, 768, {8}));
}

TEST(Layout, CanonicalFormAndExtentsAgreeWithTheShards) {
  const std::vector<int64_t> mesh = {2, 3};
  for (const Axes &axes : {Axes{0}, Axes{1}, Axes{0, 1}, Axes{1, 0}}) {
    for (int64_t code = 0; code < int64_t{3} * 4 * 14; ++code) {
      auto pick = coordinatesOf({3, 4, 14}, code);
      DimSplit split = {axes, pick[0] + 1, pick[1] + 1};
      int64_t size = split.outer * split.unit * pick[2];
      for (int64_t rank = 0; rank < 6; ++rank) {
        auto at = coordinatesOf(mesh, rank);
        EXPECT_EQ(indicesOf(split, size, mesh, at),
                  indicesOf(canonicalize(split, size, mesh), size, mesh, at));
      }
      std::vector<size_t> all = extents(split, size, mesh);
      EXPECT_EQ(maxExtent(split, size, mesh), *llvm::max_element(all));
      EXPECT_EQ(isEven(split, size, mesh), llvm::all_equal(all));
    }
  }
}

TEST(Layout, PlacementsRoundTrip) {
  const std::vector<int64_t> shape = {12, 12}, mesh = {2, 2, 2};
  for (const Layout &layout :
       allLayouts({shape, mesh}, {Placement::replicate(), shard(0), shard(1, 3),
                                  Placement::partial(Reduction::Max)}))
    EXPECT_EQ(Layout::fromPlacements(layout.toPlacements(), 2), layout)
        << show(layout);
}
