//===- KernelTable.h - One function for each distinct kernel ----*- C++ -*-===//
//
// A kernel is built with direct references to the host's values, which then
// become its arguments. The layers of a model differ only in those values, so
// they share kernels.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_OUTLINE_KERNELTABLE_H
#define DTENSOR_LIB_CONVERSION_OUTLINE_KERNELTABLE_H

#include "Codegen/CodeBuilder.h"

#include <unordered_map>

namespace mlir::dtensor {

struct KernelCall {
  FunctionOpInterface function;
  /// The host's values to pass, after those for the kernel's own parameters.
  Values arguments;
};

class KernelTable {
public:
  /// Returns the kernel that `build` emits. `build` may add parameters of its
  /// own to the block that it starts in. If no equal kernel exists yet, it is
  /// added to `parent` as `<name>_<number>`: a `gpu.func` in a `gpu.module`,
  /// and otherwise an `llvm.func`.
  KernelCall getOrCreate(Block *parent, Location loc,
                         function_ref<void(CodeBuilder &)> build,
                         StringRef name = "kernel");

private:
  /// The kernels, by the hash of their bodies.
  std::unordered_multimap<size_t, FunctionOpInterface> kernels;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_OUTLINE_KERNELTABLE_H
