//===- LocalShards.h - Where a style's local output goes --------*- C++ -*-===//
//
// A style such as "colwise" returns each rank's shard as a plain tensor, which
// looks like the whole. That is safe inside a layer. But users and libraries
// also call a model's larger parts, such as its encoder, so those must not
// return one.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_LOCALSHARDS_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_LOCALSHARDS_H

#include "AutoPlan/Draft.h"

namespace mlir::dtensor {

/// Whether `style` on `module` would make a module above it return a local
/// shard. Modules in numbered layers do not count.
bool leaksLocalShard(const PlanSpace &space, const Draft &draft,
                     StringRef module, StringRef style);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_LOCALSHARDS_H
