//===- Candidates.h - The layouts that are worth trying ---------*- C++ -*-===//
//
// Any dimension may be split plainly. A reshape or a slice may need more: a
// fused QKV needs `outer = 3`, and 12 heads on 8 ranks need `unit = 64`. Those
// forms are found by passing splits back and forth through the ops' rules.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_CANDIDATES_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_CANDIDATES_H

#include "Rules/Rules.h"
#include "llvm/ADT/MapVector.h"

#include <set>

namespace mlir::dtensor {

using OpRules = llvm::MapVector<Operation *, ShardingRule>;

/// The axes of `mesh` that have more than one rank.
Axes getSplittingAxes(MeshAttr mesh);

class Candidates {
public:
  /// Every tensor of the ops must be placed. Without ops, splits are plain.
  explicit Candidates(MeshAttr mesh, const OpRules &rules = {});

  /// The placed types of `tensor` that differ from `current` only on the axes
  /// `free`.
  SetVector<RankedTensorType> getTypes(Value tensor, RankedTensorType current,
                                       ArrayRef<unsigned> free) const;
  /// The same for the shardings of an op. `current` is the first of them.
  SmallVector<OpSharding, 0> getShardings(Operation *op,
                                          const ShardingRule &rule,
                                          const OpSharding &current,
                                          ArrayRef<unsigned> free) const;

private:
  /// The `outer` and the `unit` of a split.
  using Form = std::pair<int64_t, int64_t>;

  SmallVector<Form> getForms(Value tensor, unsigned dim) const;
  /// Returns the tensors of `op` that got a new form.
  SmallVector<Value> findForms(Operation *op, const ShardingRule &rule,
                               const Axes &axes);

  MeshAttr mesh;
  DenseMap<std::pair<Value, unsigned>, std::set<Form>> forms;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_CANDIDATES_H
