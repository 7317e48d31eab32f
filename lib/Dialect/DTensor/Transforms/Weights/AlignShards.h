//===- AlignShards.h - Layouts that a weight's users can take ---*- C++ -*-===//
//
// The sharding rules carry a split of one dimension to all the dimensions that
// share it: from the rows of a query weight to the heads of attention, and on
// to the key, value and output weights. The split *fits* if every op on the way
// can take it, so that no activation is redistributed.
//
// Where the plan's split does not fit, this file tries the others. For 9 heads
// of 64 that share 3 key heads, on 2 ranks, the query weight's 576 rows can be:
//
//   shard(0)                         288 rows end inside a head
//   shard(0, unit = 192)             fits: a rank has whole groups of heads
//   shard(0, outer = 3, unit = 64)   fits: a rank has some heads of each group,
//                                    and needs all of the keys and values
//
// It takes the one that leaves the fewest weights on the fullest rank.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_WEIGHTS_ALIGNSHARDS_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_WEIGHTS_ALIGNSHARDS_H

#include "Weights/WeightGraph.h"

namespace mlir::dtensor {

/// New placed types for some weights, and for the plan's boundaries between
/// them.
using Alignment = llvm::MapVector<Value, RankedTensorType>;

/// Finds types that fit for the weights whose shards cut through heads, or
/// through other blocks that a reshape or a slice takes apart. It leaves alone
/// a split that the caller or a `local_map` would see.
Alignment alignShards(WeightGraph &graph);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_WEIGHTS_ALIGNSHARDS_H
