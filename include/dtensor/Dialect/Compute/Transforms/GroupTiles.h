//===- GroupTiles.h - Groups of any size as tiles of one --------*- C++ -*-===//
//
// What --dtensor-tile-groups and the GPU's emitter agree on.
//
// A tile holds up to `height` rows (or terms) of one group, and then zeros.
// With `size` rows in `groups` groups, the height is at most ceil(size /
// groups). Each group wastes less than one tile, so whatever the bounds turn
// out to be, the tiles hold at most twice the rows. For 9 rows in groups of 1,
// 7 and 1:
//
//   [0 . .] [1 2 3] [4 5 6] [7 . .] [8 . .]
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_COMPUTE_TRANSFORMS_GROUPTILES_H
#define DTENSOR_DIALECT_COMPUTE_TRANSFORMS_GROUPTILES_H

#include <cstdint>

namespace mlir::dtensor::group_tiles {

/// The most rows in a tile: as many as a GEMM kernel's block takes. Tiles of
/// terms have no limit, since each costs a matrix of the result's size.
constexpr int64_t maxHeight = 128;

/// The positions of the scratch outs among the operands.
enum Scratch : uint8_t { Table = 4, Places, Left, Products, Right };

/// The rows of the table, which has a column for each tile.
enum Field : uint8_t {
  First,
  End,
  LeftAddress,
  RightAddress,
  ProductAddress,
  NumFields
};

} // namespace mlir::dtensor::group_tiles

#endif // DTENSOR_DIALECT_COMPUTE_TRANSFORMS_GROUPTILES_H
