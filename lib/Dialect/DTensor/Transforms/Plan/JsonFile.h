//===- JsonFile.h - Reading a user's JSON file ------------------*- C++ -*-===//
//
// What the readers of plans and of cost models share: the file's encoding and
// syntax, the positions of its keys, and the wording of errors.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_PLAN_JSONFILE_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_PLAN_JSONFILE_H

#include "mlir/IR/Location.h"
#include "llvm/Support/JSON.h"

namespace mlir::dtensor {

/// Reads the JSON object in the file at `path`, and calls `read` on each of its
/// members, in the file's order. The first mistake becomes a diagnostic in
/// `context`, which shows `example` if the file holds no object.
LogicalResult readJsonObject(
    StringRef path, StringRef example, MLIRContext *context,
    function_ref<llvm::Error(StringRef, Location, const llvm::json::Value &)>
        read);

/// The error "expected `what`, not `found`".
llvm::Error expected(StringRef what, const llvm::json::Value &found);

/// Prefixes `error` with one step of the path to the bad value, so that the
/// message ends up as "'gate': 'outputs': item 1: ...".
llvm::Error within(const Twine &step, llvm::Error error);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_PLAN_JSONFILE_H
