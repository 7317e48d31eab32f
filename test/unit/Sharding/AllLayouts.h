//===- AllLayouts.h - Every layout of a tensor, for tests -------*- C++ -*-===//

#ifndef DTENSOR_TEST_UNIT_SHARDING_ALLLAYOUTS_H
#define DTENSOR_TEST_UNIT_SHARDING_ALLLAYOUTS_H

#include "dtensor/Sharding/Step.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/raw_ostream.h"

#include <vector>

namespace mlir::dtensor {

inline std::string show(const Layout &layout) {
  std::string text;
  llvm::raw_string_ostream(text) << layout;
  return text;
}

inline Placement shard(int64_t dim, int64_t outer = 1, int64_t unit = 1) {
  Placement placement = Placement::shard(dim);
  placement.outer = outer;
  placement.unit = unit;
  return placement;
}

/// Every layout that gives each axis one of `choices`, with the axes that share
/// a dimension in every order.
inline std::vector<Layout> allLayouts(TensorOnMesh tensor,
                                      llvm::ArrayRef<Placement> choices) {
  std::vector<Layout> layouts;
  llvm::SmallVector<int64_t> grid(tensor.mesh.size(),
                                  static_cast<int64_t>(choices.size()));
  for (int64_t pick = 0; pick < llvm::product_of(grid); ++pick) {
    llvm::SmallVector<int64_t> order;
    llvm::SmallVector<Placement> placements;
    for (int64_t choice : coordinatesOf(grid, pick)) {
      order.push_back(static_cast<int64_t>(order.size()));
      placements.push_back(choices[choice]);
    }
    do {
      for (auto [placement, position] : llvm::zip_equal(placements, order))
        placement.order = position;
      Layout layout = Layout::fromPlacements(placements, tensor.shape.size())
                          .canonical(tensor.shape, tensor.mesh);
      if (!llvm::is_contained(layouts, layout))
        layouts.push_back(layout);
    } while (std::next_permutation(order.begin(), order.end()));
  }
  return layouts;
}

} // namespace mlir::dtensor

#endif // DTENSOR_TEST_UNIT_SHARDING_ALLLAYOUTS_H
