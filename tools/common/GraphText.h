//===- GraphText.h - Any graph file, as text --------------------*- C++ -*-===//
//
// Upstream's bytecode reader builds types and attributes without checking them,
// so a damaged file can give IR that verifies and then crashes a pass. The
// tools therefore take bytecode through text, and get only what text can say.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TOOLS_COMMON_GRAPHTEXT_H
#define DTENSOR_TOOLS_COMMON_GRAPHTEXT_H

#include "llvm/Support/Error.h"
#include "llvm/Support/MemoryBuffer.h"

namespace mlir {
class DialectRegistry;
} // namespace mlir

namespace mlir::dtensor {

/// As `openGraphFile`, but prints bytecode, under a `ReadGuard` for `tool`.
llvm::Expected<std::unique_ptr<llvm::MemoryBuffer>>
openGraphText(llvm::StringRef tool, llvm::StringRef path,
              const DialectRegistry &registry);

} // namespace mlir::dtensor

#endif // DTENSOR_TOOLS_COMMON_GRAPHTEXT_H
