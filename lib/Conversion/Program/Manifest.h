//===- Manifest.h - What a program says about itself ------------*- C++ -*-===//
//
// Builds the manifest: the JSON, embedded in a program, from which the runtime
// learns its mesh, arguments, results and imports.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_PROGRAM_MANIFEST_H
#define DTENSOR_LIB_CONVERSION_PROGRAM_MANIFEST_H

#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Runtime/ProgramABI.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/Support/JSON.h"

namespace mlir::dtensor {

/// Returns nullopt for a type that a program cannot take or return.
std::optional<DTensorElementType> getAbiType(Type element);

class Manifest {
public:
  Manifest(StringRef target, StringRef chip);
  /// Outlining hands the manifest to the conversion as an attribute.
  explicit Manifest(DictionaryAttr entries);
  DictionaryAttr getAttribute(MLIRContext *context) const;

  bool isForGpu() const { return root.getString("target") == "gpu"; }
  bool hasSymbolicSizes() const;
  /// Makes sure that the program has the event `index`.
  void addEvent(int64_t index);

  /// Records the mesh, sizes, arguments and results. Fails with a message if
  /// they are invalid.
  LogicalResult describe(func::FuncOp function);

  void set(StringRef key, llvm::json::Value value);
  /// Appends `value` to the list `key`, and returns its index.
  int64_t append(StringRef key, llvm::json::Value value);
  /// Like `append`, but reuses an equal element if the list has one.
  int64_t intern(StringRef key, llvm::json::Value value);

  int64_t addSite(Location loc, StringRef what);
  int64_t addSizeCheck(Location loc, StringRef what);
  void addCollective(collective::StartOpInterface start, int64_t bytes);
  void addFallback(StringRef callee);
  /// Returns the number by which the runtime launches the kernel `name`.
  int64_t addKernel(StringRef name);

  std::string str() const;

private:
  llvm::json::Array &getList(StringRef key);

  llvm::json::Object root;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_PROGRAM_MANIFEST_H
