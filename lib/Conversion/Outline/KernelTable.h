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
  LLVM::LLVMFuncOp function;
  /// Kernels are numbered in the order of their first use.
  int64_t number = 0;
  Values arguments;
};

class KernelTable {
public:
  /// Returns the kernel that `build` emits. If no equal kernel exists yet, it
  /// is added to `parent` as `<name>_<number>`.
  KernelCall getOrCreate(Block *parent, Location loc,
                         function_ref<void(CodeBuilder &)> build,
                         StringRef name = "kernel");

private:
  /// Each kernel and its number, by the hash of its body.
  std::unordered_multimap<size_t, std::pair<LLVM::LLVMFuncOp, int64_t>> kernels;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_OUTLINE_KERNELTABLE_H
