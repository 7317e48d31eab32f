//===- Step.h - One collective between two layouts --------------*- C++ -*-===//
//
// A step is a change of layout that takes a single collective or none. This
// file recognizes steps, CostModel.h prices them, and Planner.h chains them
// into a resharding between any two layouts.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_SHARDING_STEP_H
#define DTENSOR_SHARDING_STEP_H

#include "dtensor/Sharding/Layout.h"

namespace mlir::dtensor {

enum class StepKind : uint8_t {
  /// No communication. A replicated axis starts to split a dimension, so each
  /// rank slices its tensor. Or an axis becomes partial: one rank keeps each
  /// element, and the others replace it by the reduction's identity.
  Local,
  /// The last axes that split some dimensions become replicated.
  AllGather,
  /// Partial axes become replicated.
  AllReduce,
  /// Partial axes become the last axes that split some dimensions.
  ReduceScatter,
  /// The last axes that split some dimensions split other dimensions instead.
  AllToAll,
  /// Whole shards are exchanged between ranks.
  Permute,
  /// The shard boundaries of one dimension shift because its `unit` changes:
  /// 288 and 288 rows become 320 and 256. An all-to-all carries only the rows
  /// that change ranks.
  Rebalance,
};

llvm::StringRef stringifyStepKind(StepKind kind);

struct Step {
  StepKind kind = StepKind::Local;
  /// The mesh axes that the collective runs over, ascending.
  Axes axes;
  Layout to;
};

/// What the planner needs to know about a tensor, other than its layout.
struct TensorOnMesh {
  llvm::ArrayRef<int64_t> getTypicalShape() const {
    return typicalShape.empty() ? shape : typicalShape;
  }

  /// The global shape. It may contain `unknownSize`, and steps must then be
  /// correct for every value of that size.
  llvm::ArrayRef<int64_t> shape;
  MeshShape mesh;
  int64_t elementBytes = 4;
  /// The shape for which costs are estimated, if `shape` has unknown sizes.
  llvm::ArrayRef<int64_t> typicalShape = {};
};

/// Whether `fine` equals `coarse`, or splits the shards of `coarse` further
/// over more axes.
bool refines(const DimSplit &fine, const DimSplit &coarse, int64_t size,
             MeshShape mesh);

/// Whether each rank's shard under `to` lies within its shard under `from`.
bool keepsShards(const Layout &from, const Layout &to, TensorOnMesh tensor);

/// Returns the single step that leads from `from` to `to`, if there is one.
std::optional<Step> identifyStep(const Layout &from, const Layout &to,
                                 TensorOnMesh tensor);

/// For a permute, the rank that each rank receives from. Both are numbered
/// within the group.
llvm::SmallVector<int64_t> getPermuteSources(const Layout &from,
                                             const Step &step, MeshShape mesh);

/// For a rebalance, the dimension whose shard boundaries shift.
unsigned getRebalanceDim(const Layout &from, const Step &step);

/// The shape of one block of `step`: the smaller of what a rank sends and what
/// it receives, or for an all-to-all what it sends to one other rank. Uneven
/// blocks are all padded to this shape.
llvm::SmallVector<int64_t> getBlockShape(const Layout &from, const Step &step,
                                         TensorOnMesh tensor);

} // namespace mlir::dtensor

#endif // DTENSOR_SHARDING_STEP_H
