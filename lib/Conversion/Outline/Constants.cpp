//===- Constants.cpp - The bytes of a program's constants -----------------===//

#include "Outline/Constants.h"

#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "dtensor/Runtime/ProgramABI.h"
#include "dtensor/Support/ElementBytes.h"
#include "mlir/IR/DialectResourceBlobManager.h"

using namespace mlir;
using namespace mlir::dtensor;

/// The elements of `contents`, in row-major order.
static std::string serialize(Attribute contents, int64_t elementBytes) {
  std::string data;
  auto append = [&](const APInt &bits) {
    for (int64_t byte : llvm::seq(elementBytes))
      data.push_back(static_cast<char>(bits.getZExtValue() >> (8 * byte)));
  };
  if (auto integers = dyn_cast_or_null<DenseIntElementsAttr>(contents)) {
    llvm::for_each(integers, append);
  } else if (auto reals = dyn_cast_or_null<DenseFPElementsAttr>(contents)) {
    for (const APFloat &real : reals)
      append(real.bitcastToAPInt());
  } else if (auto resource =
                 dyn_cast_or_null<DenseResourceElementsAttr>(contents)) {
    llvm::append_range(data, resource.getData());
  }
  return data;
}

/// Appends the part of `whole` that has `indices` along its first dimensions,
/// whose sizes are `shape`.
static void appendShard(std::string &bytes, StringRef whole,
                        ArrayRef<int64_t> shape,
                        ArrayRef<SmallVector<int64_t>> indices) {
  if (indices.empty() || whole.empty()) {
    bytes += whole;
    return;
  }
  size_t slab = whole.size() / shape.front();
  for (int64_t index : indices.front())
    appendShard(bytes, whole.substr(index * slab, slab), shape.drop_front(),
                indices.drop_front());
}

FailureOr<Constants::Place> Constants::add(Attribute contents, ShapedType type,
                                           Location loc) {
  int64_t elementBytes = getElementBytes(type.getElementType());
  std::string whole = serialize(contents, elementBytes);
  if (std::ssize(whole) != type.getNumElements() * elementBytes)
    return emitError(loc, "this constant has no dense data that fits ") << type;
  bytes.resize(llvm::alignTo(bytes.size(), DTENSOR_WORKSPACE_ALIGNMENT));
  int64_t start = std::ssize(bytes);
  Place place = {start - skipped, 0, {}};
  if (isPlaced(type) && getLayout(type).isPartial())
    return emitError(loc, "a constant cannot be partial; run "
                          "--dtensor-shard-constants before partitioning");
  if (!isPlaced(type) || !getLayout(type).isSharded()) {
    bytes += whole;
    return place;
  }

  Layout layout = getLayout(type);
  MeshShape mesh = getLayoutAttr(type).getMesh().getShape();
  SmallVector<int64_t> group;
  for (auto [axis, size] : llvm::enumerate(mesh)) {
    group.push_back(layout.dimOf(axis) ? size : 1);
    if (layout.dimOf(axis))
      place.axes.push_back(axis);
  }
  int64_t numShards = groupSize(mesh, place.axes);
  int64_t stride = llvm::alignTo(
      llvm::product_of(layout.maxShardShape(type.getShape(), mesh),
                       elementBytes),
      DTENSOR_WORKSPACE_ALIGNMENT);
  while (layout.dims.back().isWhole())
    layout.dims.pop_back();
  for (int64_t shard : llvm::seq(numShards)) {
    SmallVector<SmallVector<int64_t>> indices;
    for (auto [split, size] : llvm::zip(layout.dims, type.getShape()))
      indices.push_back(
          indicesOf(split, size, mesh, coordinatesOf(group, shard)));
    appendShard(bytes, whole, type.getShape(), indices);
    bytes.resize(start + ((shard + 1) * stride));
  }
  if (!manifest.isForGpu())
    return Place{place.offset, stride, place.axes};
  manifest.append("constant_shards",
                  llvm::json::Object{{"offset", start},
                                     {"bytes", stride},
                                     {"axes", llvm::json::Array(place.axes)}});
  skipped += (numShards - 1) * stride;
  return Place{place.offset, 0, {}};
}
