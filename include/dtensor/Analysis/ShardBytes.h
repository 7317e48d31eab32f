//===- ShardBytes.h - The sizes of arguments and results --------*- C++ -*-===//
//
// Each function takes the attributes of an argument or a result of a per-rank
// function, which may be null, and answers for the typical sizes.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_ANALYSIS_SHARDBYTES_H
#define DTENSOR_ANALYSIS_SHARDBYTES_H

#include "dtensor/Analysis/Sizes.h"

namespace mlir::dtensor {

/// The global type. Null if it is not a shard of a tensor with a known shape.
RankedTensorType getTypicalGlobalType(DictionaryAttr attrs, Sizes &sizes);

/// The bytes of the largest shard, or 0 if there is no global type.
double getShardBytes(DictionaryAttr attrs, Sizes &sizes);
/// The same for a placed type of static shape, which may be null.
double getShardBytes(RankedTensorType globalType);

} // namespace mlir::dtensor

#endif // DTENSOR_ANALYSIS_SHARDBYTES_H
