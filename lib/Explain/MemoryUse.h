//===- MemoryUse.h - The peak memory of a per-rank function -----*- C++ -*-===//

#ifndef DTENSOR_LIB_EXPLAIN_MEMORYUSE_H
#define DTENSOR_LIB_EXPLAIN_MEMORYUSE_H

#include "dtensor/Analysis/Shapes.h"
#include "dtensor/Analysis/ShardBytes.h"

namespace mlir::dtensor {

inline StringRef getPhase(func::FuncOp function) {
  return function->hasAttr(attr_names::backward) ? "backward" : "forward";
}

/// The number of a forward's results that go to the caller. The rest are saved
/// for the backward.
unsigned getNumOutputs(func::FuncOp function);

/// The bytes in use at one moment, on the rank with the largest shards.
struct MemoryUse {
  double total() const {
    return parameters + kept + inputs + results + saved + gradients +
           workspace + registered;
  }

  double parameters = 0, inputs = 0, results = 0, saved = 0, gradients = 0,
         workspace = 0;
  /// The memory that is registered with NCCL. It stays between runs, so a
  /// backward holds at least as much as its forward.
  double registered = 0;
  /// The copies of parameters that the caller keeps; see `dtensor.kept`.
  double kept = 0;
};

/// The highest memory use while `function` runs. Its buffers must have been
/// planned. For a backward, pass its `forward`'s use, since the caller still
/// holds the forward's arguments and outputs.
FailureOr<MemoryUse> findPeak(func::FuncOp function, Shapes &shapes,
                              std::optional<MemoryUse> forward);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_EXPLAIN_MEMORYUSE_H
