//===- CostFile.h - Cost models as JSON files -------------------*- C++ -*-===//
//
// The reader of cost files, for both --dtensor-set-costs and
// `dtm.load_cost_model`. A file has the fields of `#dtensor.cost_model`. One
// that is for each mesh axis is a single value, a list, or an object by name:
//
//   {"links": "nvlink", "bandwidth": {"dp": 4.5e10, "tp": 3.6e11}}
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_DTENSOR_TRANSFORMS_PLAN_COSTFILE_H
#define DTENSOR_DIALECT_DTENSOR_TRANSFORMS_PLAN_COSTFILE_H

#include "mlir/IR/Location.h"
#include "llvm/Support/JSON.h"

namespace mlir::dtensor {

struct CostField {
  std::string name;
  Location loc;
  /// It has passed all the checks that need no mesh.
  llvm::json::Value value;
};

/// Returns the fields that are not null, or reports the first mistake as a
/// diagnostic in `context`. The path "-" is the standard input.
FailureOr<std::vector<CostField>> readCostFile(StringRef path,
                                               MLIRContext *context);

/// Checks `value` as the field `name` of such a file.
llvm::Error checkCostField(StringRef name, const llvm::json::Value &value);

} // namespace mlir::dtensor

#endif // DTENSOR_DIALECT_DTENSOR_TRANSFORMS_PLAN_COSTFILE_H
