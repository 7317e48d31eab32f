//===- ResolveSizes.cpp - Dims as arithmetic on sizes and coordinates -----===//

#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/Compute/Transforms/Buffers.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/DTensor/Transforms/PieceBuilder.h"
#include "dtensor/Dialect/DTensor/Transforms/Shapes.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_RESOLVESIZESPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

SmallVector<OpFoldResult> dtensor::buildGlobalShape(SizeBuilder &sizes,
                                                    DictionaryAttr attrs) {
  auto type =
      cast<ShapedType>(attrs.getAs<TypeAttr>(attr_names::global).getValue());
  if (auto shape = attrs.getAs<AffineMapAttr>(attr_names::shape))
    return sizes.build(type, shape.getValue().getResults());
  return getAsIndexOpFoldResult(attrs.getContext(), type.getShape());
}

/// The extent of this rank's piece of an argument; null for any other value.
static Value buildExtent(OpBuilder &builder, Value shaped, int64_t dim,
                         func::FuncOp function, Sizes &sizes) {
  auto argument = dyn_cast<BlockArgument>(shaped);
  DictionaryAttr attrs = argument && argument.getOwner() == &function.front()
                             ? function.getArgAttrDict(argument.getArgNumber())
                             : nullptr;
  auto global = attrs ? attrs.getAs<TypeAttr>(attr_names::global) : nullptr;
  if (!global || (!cast<ShapedType>(global.getValue()).hasStaticShape() &&
                  !attrs.contains(attr_names::shape)))
    return nullptr;
  Location loc = argument.getLoc();
  SizeBuilder globalSizes(builder, loc, sizes);
  PieceBuilder piece(builder, loc, getLayoutAttr(global.getValue()).getMesh());
  return getValueOrCreateConstantIndexOp(
      builder, loc,
      piece.extent(getLayout(global.getValue()).dims[dim],
                   buildGlobalShape(globalSizes, attrs)[dim]));
}

LogicalResult dtensor::resolveSizes(func::FuncOp function) {
  if (failed(verifyStraightLine(function)))
    return failure();
  Shapes shapes(function);
  // All answers come first, while the queries that some are made of exist.
  SmallVector<std::pair<ShapedDimOpInterface, AffineExpr>> queries;
  function.walk([&](ShapedDimOpInterface query) {
    queries.emplace_back(query, shapes.lift(query->getResult(0)));
  });

  OpBuilder prologue(function.getBody());
  DenseMap<AffineExpr, Value> extents;
  auto resolve = [&](AffineDimExpr identifier) -> Value {
    auto [value, dim] = shapes.getUnknown(identifier);
    if (!dim)
      return value.getDefiningOp<ShapedDimOpInterface>() ? nullptr : value;
    Value &extent = extents[identifier];
    if (!extent)
      extent = buildExtent(prologue, value, *dim, function, shapes);
    return extent;
  };
  for (auto [query, size] : queries) {
    Value resolved = SizeBuilder(OpBuilder(query), query.getLoc(), shapes,
                                 shapes.getArguments(), resolve)
                         .build(size);
    if (!resolved)
      return query.emitError("cannot compute this size of ")
             << query.getShapedValue().getType()
             << " from the mesh and the arguments' 'dtensor.global'";
    query->getResult(0).replaceAllUsesWith(resolved);
  }
  for (auto [query, size] : queries)
    query.erase();
  eraseDeadOps(function);
  return success();
}

namespace {
struct ResolveSizes : dtensor::impl::ResolveSizesPassBase<ResolveSizes> {
  void runOnOperation() override {
    if (failed(resolveSizes(getOperation())))
      signalPassFailure();
  }
};
} // namespace
