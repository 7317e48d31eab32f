//===- Grains.h - Where a dimension is best cut -----------------*- C++ -*-===//
//
// Propagation looks one op ahead. This looks through the whole graph, for the
// unit in which a dimension would have to be split to pass all its reshapes
// with no move. Queries of 9 heads of 64 that share 3 key heads have a grain of
// 192.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_GRAINS_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_GRAINS_H

#include "dtensor/Dialect/DTensor/Transforms/Shapes.h"

namespace mlir::dtensor {

class Grains {
public:
  Grains(Block &body, Shapes &shapes);

  /// Divides the size of `dim`, and is 1 for a `?`.
  int64_t get(Value tensor, unsigned dim) const;

private:
  void spread(Operation *op, Shapes &shapes);

  DenseMap<std::pair<Value, unsigned>, int64_t> grains;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_GRAINS_H
