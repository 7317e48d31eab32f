//===- PieceBuilder.cpp - Index arithmetic on pieces, as IR ---------------===//

#include "dtensor/Dialect/DTensor/Transforms/PieceBuilder.h"

#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;
using namespace mlir::arith;
using namespace mlir::dtensor;

PieceBuilder::PieceBuilder(OpBuilder &builder, Location loc, MeshAttr mesh)
    : builder(builder), loc(loc), mesh(mesh), coordinates(mesh.getNumAxes()) {}

Value PieceBuilder::constant(int64_t value) {
  return ConstantIndexOp::create(builder, loc, value);
}

PieceBuilder PieceBuilder::forMember(ArrayRef<unsigned> axes, Value member) {
  PieceBuilder other = *this;
  for (unsigned axis : llvm::reverse(axes.drop_front())) {
    Value size = constant(mesh.getShape()[axis]);
    other.coordinates[axis] = make<RemUIOp>(member, size);
    member = make<DivUIOp>(member, size);
  }
  other.coordinates[axes.front()] = member;
  return other;
}

Value PieceBuilder::coordinate(unsigned axis) {
  if (!coordinates[axis])
    coordinates[axis] =
        collective::CoordinateOp::create(builder, loc, mesh.getNames()[axis]);
  return coordinates[axis];
}

Value PieceBuilder::member(ArrayRef<unsigned> axes) {
  Value member = constant(0);
  for (unsigned axis : axes)
    member = make<AddIOp>(make<MulIOp>(member, constant(mesh.getShape()[axis])),
                          coordinate(axis));
  return member;
}

Value PieceBuilder::chunk(Value blocks, unsigned axis) {
  int64_t parts = mesh.getShape()[axis];
  return make<DivUIOp>(make<AddIOp>(blocks, constant(parts - 1)),
                       constant(parts));
}

std::pair<Value, Value> PieceBuilder::span(const DimSplit &split,
                                           int64_t size) {
  if (isEven(split, size, mesh.getShape())) {
    Value length =
        constant(maxExtent(split, size, mesh.getShape()) / split.outer);
    return {make<MulIOp>(member(split.axes), length), length};
  }
  Value begin = constant(0);
  Value blocks = constant(size / (split.outer * split.unit));
  for (unsigned axis : split.axes) {
    Value length = chunk(blocks, axis);
    Value skipped = make<MulIOp>(coordinate(axis), length);
    begin = make<AddIOp>(begin, make<MinSIOp>(skipped, blocks));
    Value left = make<MaxSIOp>(make<SubIOp>(blocks, skipped), constant(0));
    blocks = make<MinSIOp>(left, length);
  }
  Value unit = constant(split.unit);
  return {make<MulIOp>(begin, unit), make<MulIOp>(blocks, unit)};
}

OpFoldResult PieceBuilder::extent(const DimSplit &split, int64_t size) {
  if (isEven(split, size, mesh.getShape()))
    return builder.getIndexAttr(maxExtent(split, size, mesh.getShape()));
  return make<MulIOp>(span(split, size).second, constant(split.outer));
}

SmallVector<OpFoldResult> PieceBuilder::shape(RankedTensorType placed) {
  Layout layout = getLayout(placed);
  SmallVector<OpFoldResult> extents;
  for (auto [split, size] : llvm::zip_equal(layout.dims, placed.getShape()))
    extents.push_back(extent(split, size));
  return extents;
}

Value PieceBuilder::toGlobal(const DimSplit &split, int64_t size, Value local) {
  if (split.isWhole())
    return local;
  auto [begin, length] = span(split, size);
  if (split.outer == 1)
    return make<AddIOp>(begin, local);
  length = make<MaxSIOp>(length, constant(1));
  Value slab =
      make<MulIOp>(make<DivUIOp>(local, length), constant(size / split.outer));
  return make<AddIOp>(make<AddIOp>(slab, begin), make<RemUIOp>(local, length));
}

Value PieceBuilder::withinSlab(const DimSplit &split, int64_t size,
                               Value global) {
  if (split.outer == 1 || size == 0)
    return global;
  return make<RemUIOp>(global, constant(size / split.outer));
}

Value PieceBuilder::toLocal(const DimSplit &split, int64_t size, Value global) {
  if (split.isWhole())
    return global;
  auto [begin, length] = span(split, size);
  Value local = make<SubIOp>(withinSlab(split, size, global), begin);
  if (split.outer == 1 || size == 0)
    return local;
  Value slab = make<DivUIOp>(global, constant(size / split.outer));
  return make<AddIOp>(make<MulIOp>(slab, length), local);
}

Value PieceBuilder::holds(const DimSplit &split, int64_t size, Value global) {
  auto [begin, length] = span(split, size);
  // Unsigned, so that an index before the piece wraps around and fails too.
  auto isBelow = [&](Value index, Value end) {
    return builder.createOrFold<CmpIOp>(loc, CmpIPredicate::ult, index, end);
  };
  Value inSlab =
      isBelow(make<SubIOp>(withinSlab(split, size, global), begin), length);
  if (split.outer == 1)
    return inSlab;
  return make<AndIOp>(inSlab, isBelow(global, constant(size)));
}

void PieceBuilder::moveToOwner(const DimSplit &split, int64_t size,
                               Value global) {
  Value block =
      make<DivUIOp>(withinSlab(split, size, global), constant(split.unit));
  Value blocks = constant(size / (split.outer * split.unit));
  for (unsigned axis : split.axes) {
    Value length = make<MaxSIOp>(chunk(blocks, axis), constant(1));
    coordinates[axis] = make<DivUIOp>(block, length);
    Value skipped = make<MulIOp>(coordinates[axis], length);
    block = make<SubIOp>(block, skipped);
    blocks = make<MinSIOp>(make<SubIOp>(blocks, skipped), length);
  }
}
