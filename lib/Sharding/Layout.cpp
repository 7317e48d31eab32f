//===- Layout.cpp - Which rank holds which elements -----------------------===//

#include "dtensor/Sharding/Layout.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/MathExtras.h"
#include "llvm/Support/raw_ostream.h"

#include <array>
#include <numeric>

using namespace llvm;

namespace mlir::dtensor {

static constexpr std::array<StringLiteral, 5> reductionNames = {
    "sum", "avg", "max", "min", "product"};

StringRef stringifyReduction(Reduction reduction) {
  return reductionNames[static_cast<size_t>(reduction)];
}

std::optional<Reduction> symbolizeReduction(StringRef name) {
  const auto *found = find(reductionNames, name);
  if (found == reductionNames.end())
    return std::nullopt;
  return static_cast<Reduction>(found - reductionNames.begin());
}

bool isIdempotent(Reduction reduction) {
  return reduction != Reduction::Sum && reduction != Reduction::Product;
}

hash_code hash_value(const Placement &placement) {
  return hash_combine(placement.kind, placement.reduction, placement.dim,
                      placement.outer, placement.unit, placement.order);
}

raw_ostream &operator<<(raw_ostream &os, const Placement &placement) {
  if (placement.isReplicate())
    return os << "replicate";
  if (placement.isPartial())
    return os << "partial(" << stringifyReduction(placement.reduction) << ")";
  os << "shard(" << placement.dim;
  if (placement.outer != 1)
    os << ", outer = " << placement.outer;
  if (placement.unit != 1)
    os << ", unit = " << placement.unit;
  if (placement.order != 0)
    os << ", order = " << placement.order;
  return os << ")";
}

Interval shardOf(int64_t size, int64_t parts, int64_t rank) {
  int64_t chunk = divideCeilSigned(size, parts);
  return {std::min(size, rank * chunk), std::min(size, (rank + 1) * chunk)};
}

int64_t groupSize(MeshShape mesh, ArrayRef<unsigned> axes) {
  int64_t size = 1;
  for (unsigned axis : axes)
    size *= mesh[axis];
  return size;
}

SmallVector<int64_t> coordinatesOf(MeshShape mesh, int64_t rank) {
  SmallVector<int64_t> coordinates(mesh.size());
  for (size_t axis = mesh.size(); axis-- > 0; rank /= mesh[axis])
    coordinates[axis] = rank % mesh[axis];
  return coordinates;
}

Interval blocksOf(const DimSplit &split, int64_t size, MeshShape mesh,
                  ArrayRef<int64_t> coordinates) {
  Interval held = {0, size / (split.outer * split.unit)};
  for (unsigned axis : split.axes) {
    Interval shard = shardOf(held.size(), mesh[axis], coordinates[axis]);
    held = {held.begin + shard.begin, held.begin + shard.end};
  }
  return held;
}

SmallVector<int64_t> indicesOf(const DimSplit &split, int64_t size,
                               MeshShape mesh, ArrayRef<int64_t> coordinates) {
  Interval held = blocksOf(split, size, mesh, coordinates);
  SmallVector<int64_t> indices;
  for (int64_t outer = 0; outer < split.outer; ++outer)
    for (int64_t i = held.begin * split.unit; i < held.end * split.unit; ++i)
      indices.push_back(outer * (size / split.outer) + i);
  return indices;
}

int64_t maxExtent(const DimSplit &split, int64_t size, MeshShape mesh) {
  if (size == unknownSize)
    return unknownSize;
  int64_t block = split.outer * split.unit;
  return divideCeilSigned(size / block, groupSize(mesh, split.axes)) * block;
}

bool isEven(const DimSplit &split, int64_t size, MeshShape mesh) {
  if (size == unknownSize)
    return groupSize(mesh, split.axes) == 1;
  int64_t block = split.outer * split.unit;
  return size % block == 0 && size / block % groupSize(mesh, split.axes) == 0;
}

DimSplit canonicalize(DimSplit split, int64_t size, MeshShape mesh) {
  erase_if(split.axes, [&](unsigned axis) { return mesh[axis] == 1; });
  if (split.isWhole())
    return {};
  if (size == unknownSize)
    return split;
  DimSplit plain = {split.axes, split.outer, 1};
  if (isEven(split, size, mesh))
    return plain;
  if (split.axes.size() > 1)
    return split;
  int64_t extent = maxExtent(split, size, mesh);
  if (extent == maxExtent(plain, size, mesh))
    return plain;
  split.unit = std::gcd(size, extent) / split.outer;
  return split;
}

Layout Layout::replicated(size_t rank, size_t numAxes) {
  Layout layout;
  layout.dims.resize(rank);
  layout.partials.resize(numAxes);
  return layout;
}

Layout Layout::fromPlacements(ArrayRef<Placement> placements, size_t rank) {
  Layout layout = replicated(rank, placements.size());
  for (auto [axis, placement] : enumerate(placements)) {
    if (placement.isPartial())
      layout.partials[axis] = placement.reduction;
    if (!placement.isShard())
      continue;
    DimSplit &split = layout.dims[placement.dim];
    split.axes.push_back(axis);
    split.outer = placement.outer;
    split.unit = placement.unit;
  }
  for (DimSplit &split : layout.dims)
    sort(split.axes, [&](unsigned lhs, unsigned rhs) {
      return std::pair(placements[lhs].order, lhs) <
             std::pair(placements[rhs].order, rhs);
    });
  return layout;
}

SmallVector<Placement> Layout::toPlacements() const {
  SmallVector<Placement> placements;
  for (std::optional<Reduction> reduction : partials)
    placements.push_back(reduction ? Placement::partial(*reduction)
                                   : Placement::replicate());
  for (auto [dim, split] : enumerate(dims)) {
    bool inMeshOrder = is_sorted(split.axes);
    for (auto [order, axis] : enumerate(split.axes)) {
      Placement &placement = placements[axis];
      placement = Placement::shard(static_cast<int64_t>(dim));
      placement.outer = split.outer;
      placement.unit = split.unit;
      placement.order = inMeshOrder ? 0 : static_cast<int64_t>(order);
    }
  }
  return placements;
}

std::optional<unsigned> Layout::dimOf(unsigned axis) const {
  for (auto [dim, split] : enumerate(dims))
    if (is_contained(split.axes, axis))
      return dim;
  return std::nullopt;
}

bool Layout::isSharded() const {
  return !all_of(dims, [](const DimSplit &split) { return split.isWhole(); });
}

bool Layout::isPartial() const {
  return any_of(partials, [](auto reduction) { return reduction.has_value(); });
}

Layout Layout::reduced() const {
  Layout layout = *this;
  layout.partials.assign(partials.size(), std::nullopt);
  return layout;
}

Layout Layout::canonical(ArrayRef<int64_t> shape, MeshShape mesh) const {
  Layout layout = *this;
  for (auto [split, size] : zip_equal(layout.dims, shape))
    split = canonicalize(split, size, mesh);
  for (auto [reduction, size] : zip_equal(layout.partials, mesh))
    if (size == 1)
      reduction.reset();
  return layout;
}

SmallVector<int64_t> Layout::maxShardShape(ArrayRef<int64_t> shape,
                                           MeshShape mesh) const {
  SmallVector<int64_t> extents;
  for (auto [split, size] : zip_equal(dims, shape))
    extents.push_back(maxExtent(split, size, mesh));
  return extents;
}

raw_ostream &operator<<(raw_ostream &os, const Layout &layout) {
  os << "[";
  interleaveComma(layout.toPlacements(), os);
  return os << "]";
}

} // namespace mlir::dtensor
