//===- TileGroups.cpp - Scratch memory for grouped products on a GPU ------===//

#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "dtensor/Dialect/Compute/Transforms/GroupTiles.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_TILEGROUPSPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// The scratch outs in their order. Every size only grows with the operands',
/// so that the bound over all ranks is as tight as theirs.
static SmallVector<Value> makeScratch(ImplicitLocOpBuilder &b,
                                      compute::GroupedMatmulOp op) {
  auto sizeOf = [&](unsigned index, unsigned dim) {
    OpOperand &operand = op->getOpOperand(index);
    AffineMap toDescribed = inversePermutation(compute::getStorageMap(operand));
    return b.createOrFold<tensor::DimOp>(operand.get(),
                                         toDescribed.getDimPosition(dim));
  };
  auto constant = [&](int64_t value) -> Value {
    return arith::ConstantIndexOp::create(b, value);
  };
  auto add = [&](Value x, Value y) {
    return b.createOrFold<arith::AddIOp>(x, y);
  };
  auto min = [&](Value x, Value y) {
    return b.createOrFold<arith::MinSIOp>(x, y);
  };
  auto empty = [&](ValueRange sizes, Type element) -> Value {
    return tensor::EmptyOp::create(b, getAsOpFoldResult(sizes), element);
  };
  Type element = getElementTypeOrSelf(op->getOperand(0));
  Type wide = compute::getWideType(element), i64 = b.getI64Type();
  Value m = sizeOf(0, 0), k = sizeOf(0, 1), groups = sizeOf(2, 0);
  Value fields = constant(group_tiles::NumFields), tiles = add(groups, groups);

  if (!compute::groupsRows(op)) {
    Value n = sizeOf(1, 1), slots = add(k, k);
    return {empty({fields, tiles}, i64), empty({constant(2), groups}, i64),
            empty({slots, m}, element), empty({tiles, m, n}, wide),
            empty({slots, n}, element)};
  }
  Value height = constant(group_tiles::maxHeight);
  tiles = add(tiles, b.createOrFold<arith::DivUIOp>(m, height));
  Value slots = add(m, min(m, b.createOrFold<arith::MulIOp>(groups, height)));
  return {empty({fields, tiles}, i64), empty({constant(1), m}, i64),
          empty({slots, k}, element), empty({slots, sizeOf(1, 2)}, wide)};
}

static void addScratch(compute::GroupedMatmulOp op) {
  ImplicitLocOpBuilder b(op.getLoc(), op);
  SmallVector<Value> outputs(op.getOutputs());
  auto maps = llvm::map_to_vector(op->getOpOperands(), compute::getStorageMap);
  for (Value scratch : makeScratch(b, op)) {
    outputs.push_back(scratch);
    maps.push_back(b.getMultiDimIdentityMap(
        cast<ShapedType>(scratch.getType()).getRank()));
  }
  auto tiled = compute::GroupedMatmulOp::create(
      b, ValueRange(outputs).getTypes(), op.getInputs(), outputs,
      b.getAffineMapArrayAttr(maps));
  op.getResult(0).replaceAllUsesWith(tiled.getResult(0));
  op.erase();
}

namespace {
struct TileGroups : dtensor::impl::TileGroupsPassBase<TileGroups> {
  void runOnOperation() override {
    for (auto op : llvm::make_early_inc_range(
             getOperation().getOps<compute::GroupedMatmulOp>()))
      if (op.hasPureTensorSemantics() && op.getOutputs().size() == 1)
        addScratch(op);
  }
};
} // namespace
