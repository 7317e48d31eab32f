//===- ObjectFile.h - From LLVM IR to machine code --------------*- C++ -*-===//

#ifndef DTENSOR_TOOLS_COMPILE_OBJECTFILE_H
#define DTENSOR_TOOLS_COMPILE_OBJECTFILE_H

#include "llvm/IR/Module.h"
#include "llvm/Support/JSON.h"
#include "llvm/Target/TargetMachine.h"

namespace mlir::dtensor {

using ObjectFile = llvm::SmallString<0>;

/// Compiles the result of a target's pipeline, with `warnings` in its manifest
/// and with its imports called through `dtensor_imports`.
llvm::Expected<llvm::SmallVector<ObjectFile>>
emitObjectFiles(llvm::Module &program, llvm::TargetMachine &machine,
                llvm::json::Array warnings);

} // namespace mlir::dtensor

#endif // DTENSOR_TOOLS_COMPILE_OBJECTFILE_H
