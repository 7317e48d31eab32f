//===- Manifest.h - What a program says about itself ------------*- C++ -*-===//
//
// Collects the JSON that docs/programs.md describes.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_PROGRAM_MANIFEST_H
#define DTENSOR_LIB_CONVERSION_PROGRAM_MANIFEST_H

#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Runtime/ProgramABI.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/Support/JSON.h"

namespace mlir::dtensor {

/// Nothing for a type that cannot cross a program's edge.
std::optional<DTensorElementType> getAbiType(Type element);

class Manifest {
public:
  Manifest(StringRef target, StringRef chip);

  /// Records the mesh, sizes, arguments and results, or says what is wrong.
  LogicalResult describe(func::FuncOp function);

  void set(StringRef key, llvm::json::Value value);
  /// Adds to the list `key`, and returns the position there.
  int64_t append(StringRef key, llvm::json::Value value);
  /// The same, unless the list has it already.
  int64_t intern(StringRef key, llvm::json::Value value);

  int64_t addSite(Location loc, StringRef what);
  int64_t addSizeCheck(Location loc, StringRef what);
  void addCollective(collective::StartOpInterface start, int64_t bytes);
  void addFallback(StringRef callee);

  std::string str() const;

private:
  llvm::json::Object root;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_PROGRAM_MANIFEST_H
