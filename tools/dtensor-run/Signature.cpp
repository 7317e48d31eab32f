//===- Signature.cpp - A program's arguments and results ------------------===//

#include "Signature.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

using namespace llvm;
using namespace mlir::dtensor;

int64_t TensorSpec::getSize() const { return product_of(shape); }

int64_t Signature::getNumRanks() const { return product_of(mesh); }

Expected<Tensor>
TensorSpec::allocatePiece(MeshShape mesh, ArrayRef<int64_t> coordinates) const {
  int64_t count = 1;
  for (auto [split, size] : zip_equal(layout.dims, shape))
    count *= split.outer * blocksOf(split, size, mesh, coordinates).size() *
             split.unit;
  return Tensor::allocate(type, count);
}

std::vector<int64_t>
TensorSpec::positionsOf(MeshShape mesh, ArrayRef<int64_t> coordinates) const {
  std::vector<int64_t> positions{0};
  for (auto [split, size] : zip_equal(layout.dims, shape)) {
    SmallVector<int64_t> indices = indicesOf(split, size, mesh, coordinates);
    for (int64_t outer : std::exchange(positions, {}))
      for (int64_t index : indices)
        positions.push_back(outer * size + index);
  }
  return positions;
}

raw_ostream &mlir::dtensor::operator<<(raw_ostream &os,
                                       const TensorSpec &spec) {
  for (int64_t size : spec.shape)
    os << size << 'x';
  return os << spec.type.name << ' ' << spec.layout;
}

static bool require(bool condition, json::Path path, StringLiteral message) {
  if (!condition)
    path.report(message);
  return condition;
}

namespace {
struct MeshAxis {
  int64_t size = 1;
};

bool fromJSON(const json::Value &value, MeshAxis &axis, json::Path path) {
  json::ObjectMapper object(value, path);
  return object && object.map("size", axis.size);
}
} // namespace

namespace mlir::dtensor {

static bool fromJSON(const json::Value &value, Placement &placement,
                     json::Path path) {
  json::ObjectMapper object(value, path);
  std::string kind, name;
  if (!object || !object.map("kind", kind))
    return false;
  if (kind == "shard") {
    placement = Placement::shard(0);
    return object.map("dim", placement.dim) &&
           object.mapOptional("outer", placement.outer) &&
           object.mapOptional("unit", placement.unit) &&
           object.mapOptional("order", placement.order);
  }
  if (kind != "partial")
    return require(kind == "replicate", path, "unknown kind of placement");
  if (!object.map("reduction", name))
    return false;
  std::optional<Reduction> reduction = symbolizeReduction(name);
  placement = Placement::partial(reduction.value_or(Reduction::Sum));
  return require(reduction.has_value(), path, "unknown reduction");
}

static bool fromJSON(const json::Value &value, TensorSpec &spec,
                     json::Path path) {
  json::ObjectMapper object(value, path);
  std::string dtype;
  std::vector<Placement> placements;
  std::vector<int64_t> range{spec.range.begin, spec.range.end};
  if (!object || !object.map("name", spec.title) ||
      !object.map("dtype", dtype) || !object.map("shape", spec.shape) ||
      !object.map("placements", placements) ||
      !object.mapOptional("range", range))
    return false;

  std::optional<ElementType> type = ElementType::find(dtype);
  auto fits = [&](const Placement &p) {
    return !p.isShard() || (static_cast<size_t>(p.dim) < spec.shape.size() &&
                            p.outer > 0 && p.unit > 0);
  };
  if (!require(type.has_value(), path, "unknown dtype") ||
      !require(all_of(spec.shape, [](int64_t size) { return size >= 0; }), path,
               "negative size") ||
      !require(all_of(placements, fits), path, "impossible shard") ||
      !require(range.size() == 2 && range[0] < range[1], path, "empty range"))
    return false;
  spec.type = *type;
  spec.layout = Layout::fromPlacements(placements, spec.shape.size());
  spec.range = {range[0], range[1]};
  return true;
}

static bool fromJSON(const json::Value &value, Signature &signature,
                     json::Path path) {
  json::ObjectMapper object(value, path);
  std::vector<MeshAxis> axes;
  if (!object || !object.map("mesh", axes) ||
      !object.map("arguments", signature.arguments) ||
      !object.map("results", signature.results) ||
      !object.map("imports", signature.imports) ||
      !object.map("fallbacks", signature.fallbacks))
    return false;
  for (MeshAxis axis : axes)
    signature.mesh.push_back(axis.size);

  for (auto [role, specs] : {std::pair("argument", &signature.arguments),
                             std::pair("result", &signature.results)}) {
    for (auto [index, spec] : enumerate(*specs)) {
      spec.title = formatv("{0} {1}{2}", role, index,
                           spec.title.empty() ? "" : " '" + spec.title + "'");
      if (!require(spec.layout.partials.size() == axes.size(), path,
                   "a tensor does not have one placement for each mesh axis"))
        return false;
    }
  }
  return true;
}

} // namespace mlir::dtensor

Expected<Signature> Signature::parse(StringRef manifest) {
  return json::parse<Signature>(manifest, "manifest");
}
