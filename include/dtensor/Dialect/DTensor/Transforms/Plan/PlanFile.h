//===- PlanFile.h - Plans as JSON files -------------------------*- C++ -*-===//
//
// The reader of plan files, for both --dtensor-apply-plan and `dtm.load_plan`.
// It checks all that can be checked without a mesh or a model. A file maps
// patterns of module paths to the name of a style or to a boundary record:
//
//   {"layers.*.up": "colwise", "gate": {"outputs": {"wanted": "replicate"}}}
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_DTENSOR_TRANSFORMS_PLAN_PLANFILE_H
#define DTENSOR_DIALECT_DTENSOR_TRANSFORMS_PLAN_PLANFILE_H

#include "dtensor/Sharding/Layout.h"
#include "mlir/IR/Location.h"

#include <map>
#include <variant>

namespace mlir::dtensor {

using PlacementList = std::vector<Placement>;
using PlacementsByAxis = std::map<std::string, Placement>;

/// Placements as a plan writes them: a single placement, a list in the order of
/// the mesh's axes, or a map by axis name. An axis that the map omits is
/// replicated.
using PlacementsRecord =
    std::variant<Placement, PlacementList, PlacementsByAxis>;

/// A `#dtensor.leaf` whose placements are not yet tied to a mesh.
struct LeafRecord {
  bool operator==(const LeafRecord &) const = default;

  std::optional<PlacementsRecord> declared, wanted, gradient;
  bool local = false;
};

/// The settings for a module's inputs, or for its results.
struct SideRecord {
  bool operator==(const SideRecord &) const = default;
  bool isEmpty() const {
    return !every && byName.empty() && byPosition.empty();
  }

  /// A setting that applies to all the tensors. If it is set, `byName` and
  /// `byPosition` are empty.
  std::optional<LeafRecord> every;
  std::map<std::string, LeafRecord> byName;
  std::map<size_t, LeafRecord> byPosition;
  /// The length of the list, if the settings were written as one.
  std::optional<size_t> length;
};

/// What a plan entry does to a module: the file's form of `dtm.Boundary`.
struct BoundaryRecord {
  bool operator==(const BoundaryRecord &) const = default;

  std::map<std::string, PlacementsRecord> parameters;
  SideRecord inputs, outputs;
};

struct PlanFileEntry {
  std::string key;
  Location loc;
  /// A string is a key of `getNamedStyles()`.
  std::variant<std::string, BoundaryRecord> style;
};

/// Returns the entries in the file's order, or reports the first mistake as a
/// diagnostic in `context`. The path "-" is the standard input.
FailureOr<std::vector<PlanFileEntry>> readPlanFile(StringRef path,
                                                   MLIRContext *context);

/// Writes `entries` as a plan file, with a line for each.
void writePlanFile(ArrayRef<PlanFileEntry> entries, raw_ostream &os);

} // namespace mlir::dtensor

#endif // DTENSOR_DIALECT_DTENSOR_TRANSFORMS_PLAN_PLANFILE_H
