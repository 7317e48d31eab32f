//===- InitAll.h - Everything that a tool registers -------------*- C++ -*-===//

#ifndef DTENSOR_INITALL_H
#define DTENSOR_INITALL_H

namespace mlir {
class DialectRegistry;
} // namespace mlir

namespace mlir::dtensor {

/// Adds our dialects and their interface models. Upstream's are the tool's to
/// register.
void registerDialects(DialectRegistry &registry);

/// Registers our passes and pipelines.
void registerPasses();

} // namespace mlir::dtensor

#endif // DTENSOR_INITALL_H
