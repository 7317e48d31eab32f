//===- PlanQuery.h - What Python asks the compiler about plans --*- C++ -*-===//
//
// The plan file's reader and the table of named styles exist only in C++.
// `dtensor-compile --query` gives their results to the Python package, as JSON
// that needs no further checks. The two come from one build, so this format is
// not a stable one:
//
//   placement   ["replicate"], ["shard", dim, outer] or ["partial", reduction]
//   placements  {"alone": placement}, {"list": [...]} or {"by_axis": {...}}
//   leaf        {"declared", "wanted", "gradient": placements; "local": bool}
//   side        {"every": leaf}, {"list": [leaf]} or {"each": [[key, leaf]]}
//
// What a plan leaves out is null.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TOOLS_COMPILE_PLANQUERY_H
#define DTENSOR_TOOLS_COMPILE_PLANQUERY_H

#include "mlir/IR/MLIRContext.h"
#include "llvm/Support/JSON.h"

namespace mlir::dtensor {

enum class PlanQuery : uint8_t {
  /// The input is a plan file. The answer lists its entries as [key, style],
  /// where a style is a name or {"parameters", "inputs", "outputs"}.
  Entries,
  /// The input is not read. The answer maps each style's name to its "inputs",
  /// its "outputs", and either a "split" or a "placement" for its parameters.
  Styles,
  /// The input is a JSON list of the names of a mesh's axes. The answer is the
  /// name of the one that styles apply to.
  Axis,
  /// The input is a cost file. The answer is an object of its fields.
  Costs,
};

/// Answers `query` for the file `input`. An error is a diagnostic in `context`.
FailureOr<llvm::json::Value> answerPlanQuery(PlanQuery query, StringRef input,
                                             MLIRContext *context);

} // namespace mlir::dtensor

#endif // DTENSOR_TOOLS_COMPILE_PLANQUERY_H
