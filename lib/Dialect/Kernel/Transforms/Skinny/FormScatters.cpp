//===- FormScatters.cpp - Dispatches for short scatters -------------------===//

#include "../PassDetail.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_FORMSCATTERSPASS
#include "dtensor/Dialect/Kernel/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

namespace {
struct FormScatters : dtensor::impl::FormScattersPassBase<FormScatters> {
  void runOnOperation() override {}
};
} // namespace
