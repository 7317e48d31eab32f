//===- HostCpu.h - The CPU that programs are made for -----------*- C++ -*-===//

#ifndef DTENSOR_LIB_CONVERSION_CPU_HOSTCPU_H
#define DTENSOR_LIB_CONVERSION_CPU_HOSTCPU_H

#include "llvm/ADT/StringMap.h"
#include "llvm/TargetParser/Host.h"

namespace mlir::dtensor {

/// The width of this CPU's vector registers.
inline int64_t getHostVectorBits() {
  llvm::StringMap<bool> features = llvm::sys::getHostCPUFeatures();
  if (features.lookup("avx512f"))
    return 512;
  return features.lookup("avx2") ? 256 : 128;
}

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CPU_HOSTCPU_H
