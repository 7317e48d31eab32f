//===- StoreBuilder.h - The code for a plan's stores ------------*- C++ -*-===//
//
// Computes one element of a store, and writes it. The two are separate steps,
// so that a thread can issue all its loads before its first store.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_SKINNY_STOREBUILDER_H
#define DTENSOR_LIB_CONVERSION_GPU_SKINNY_STOREBUILDER_H

#include "GPU/Skinny/ElementBuilder.h"
#include "Outline/LaunchLog.h"

namespace mlir::dtensor {

/// The sizes of the space of `store`.
SmallVector<Size> getSizes(const SkinnyPlan::Store &store,
                           const HostValues &values);

/// The bytes that the stores of `plan` write, and those of the tensors that its
/// elements read. Weights are not among them.
SizeSum countBytes(const SkinnyPlan &plan, const HostValues &values);

class StoreBuilder {
public:
  /// A value that is computed, and that a thread has yet to store.
  struct Pending {
    Value value, address, mask;
    Type element;
  };

  StoreBuilder(DeviceBuilder &builder, KernelContext &context)
      : builder(builder), context(context) {}

  /// `elements` is at one point of the space of `store`.
  Pending prepare(const SkinnyPlan::Store &store, ElementBuilder elements);
  void commit(const Pending &pending);

private:
  Value isLastUpdate(const SkinnyPlan::Store &store,
                     const ElementBuilder &elements, Value target);

  DeviceBuilder &builder;
  KernelContext &context;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_SKINNY_STOREBUILDER_H
