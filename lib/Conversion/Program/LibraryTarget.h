//===- LibraryTarget.h - What library ops need from a target ----*- C++ -*-===//

#ifndef DTENSOR_LIB_CONVERSION_PROGRAM_LIBRARYTARGET_H
#define DTENSOR_LIB_CONVERSION_PROGRAM_LIBRARYTARGET_H

#include "Codegen/BodyTranslator.h"
#include "Outline/HostBuilder.h"
#include "Outline/Matmul.h"
#include "dtensor/Dialect/Compute/IR/Compute.h"

namespace mlir::dtensor {

/// What the code for a library op needs from the emitter of a target.
struct LibraryTarget {
  HostBuilder &host;
  KernelContext &context;
  function_ref<void(const Gemm &)> emitGemm;
  /// Emits a whole grouped matmul as one call. It is set only by a target whose
  /// host cannot read tensors.
  function_ref<void(compute::GroupedMatmulOp, ArrayRef<View>)> emitGroups =
      nullptr;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_PROGRAM_LIBRARYTARGET_H
