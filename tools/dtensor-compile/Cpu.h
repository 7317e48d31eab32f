//===- Cpu.h - The CPU that a program is for --------------------*- C++ -*-===//

#ifndef DTENSOR_TOOLS_COMPILE_CPU_H
#define DTENSOR_TOOLS_COMPILE_CPU_H

#include "llvm/Support/Error.h"
#include "llvm/Target/TargetMachine.h"

namespace mlir::dtensor {

/// `cpu` is "native" or one of LLVM's names, such as "x86-64-v2" or "znver4".
llvm::Expected<std::unique_ptr<llvm::TargetMachine>>
createMachine(llvm::StringRef cpu);

/// The extensions of the instruction set that code for `machine` may use.
std::vector<llvm::StringRef> getFeatures(const llvm::TargetMachine &machine);

/// The width of its vector registers.
int64_t getVectorBits(const llvm::TargetMachine &machine);

} // namespace mlir::dtensor

#endif // DTENSOR_TOOLS_COMPILE_CPU_H
