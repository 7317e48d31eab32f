//===- ReshardWeights.cpp - Moving weights instead of activations ---------===//

#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_RESHARDWEIGHTSPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;

namespace {
struct ReshardWeightsPass
    : dtensor::impl::ReshardWeightsPassBase<ReshardWeightsPass> {
  using Base::Base;

  void runOnOperation() override {}
};
} // namespace
