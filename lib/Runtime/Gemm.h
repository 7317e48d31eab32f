//===- Gemm.h - Matrix products on the CPU ----------------------*- C++ -*-===//
//
// Chooses between oneDNN and our streaming kernel; docs/runtime.md has the
// measurements behind the choice.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_GEMM_H
#define DTENSOR_LIB_RUNTIME_GEMM_H

#include "dtensor/Runtime/ProgramABI.h"

namespace dtensor::runtime {

void gemm(const DTensorGemm &product);

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_GEMM_H
