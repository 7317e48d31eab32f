//===- ObjectFile.h - From LLVM IR to machine code --------------*- C++ -*-===//

#ifndef DTENSOR_TOOLS_COMPILE_OBJECTFILE_H
#define DTENSOR_TOOLS_COMPILE_OBJECTFILE_H

#include "llvm/ADT/StringMap.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/JSON.h"
#include "llvm/Target/TargetMachine.h"

namespace mlir::dtensor {

using ObjectFile = llvm::SmallString<0>;

/// What the tool adds to the manifest that the passes wrote.
struct ManifestAdditions {
  /// By the name of a parameter, its other paths.
  using Aliases = llvm::StringMap<std::vector<std::string>>;

  llvm::json::Array warnings;
  Aliases aliases;
};

/// Compiles the result of a target's pipeline, with its imports called through
/// `dtensor_imports`.
llvm::Expected<llvm::SmallVector<ObjectFile>>
emitObjectFiles(llvm::Module &program, llvm::TargetMachine &machine,
                ManifestAdditions additions);

} // namespace mlir::dtensor

#endif // DTENSOR_TOOLS_COMPILE_OBJECTFILE_H
