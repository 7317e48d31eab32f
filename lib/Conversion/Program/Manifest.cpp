//===- Manifest.cpp - What a program says about itself --------------------===//

#include "Program/Manifest.h"

#include "Program/Stages.h"
#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Analysis/Sizes.h"
#include "dtensor/Dialect/DTensor/IR/ConstantAttrs.h"
#include "dtensor/Dialect/DTensor/IR/DeferralAttrs.h"
#include "dtensor/Dialect/DTensor/IR/GrowthAttrs.h"
#include "dtensor/Dialect/DTensor/IR/Locations.h"

using namespace mlir;
using namespace mlir::dtensor;
namespace json = llvm::json;

std::optional<DTensorElementType> dtensor::getAbiType(Type element) {
  Builder builder(element.getContext());
  const std::pair<Type, DTensorElementType> types[] = {
      {builder.getI1Type(), DTENSOR_BOOL},
      {builder.getI8Type(), DTENSOR_I8},
      {builder.getI16Type(), DTENSOR_I16},
      {builder.getI32Type(), DTENSOR_I32},
      {builder.getI64Type(), DTENSOR_I64},
      {builder.getF16Type(), DTENSOR_F16},
      {builder.getBF16Type(), DTENSOR_BF16},
      {builder.getF32Type(), DTENSOR_F32},
      {builder.getF64Type(), DTENSOR_F64}};
  for (auto [type, code] : types)
    if (type == element)
      return code;
  return std::nullopt;
}

/// An MLIR string may hold any bytes, but JSON is UTF-8.
static json::Value text(StringRef bytes) {
  return json::isUTF8(bytes) ? bytes.str() : json::fixUTF8(bytes);
}

static std::string describeElement(Type element) {
  if (element.isInteger(1))
    return "bool";
  std::string name;
  llvm::raw_string_ostream(name) << element;
  return name;
}

static json::Value describePlacement(const Placement &placement) {
  if (placement.isReplicate())
    return json::Object{{"kind", "replicate"}};
  if (placement.isPartial())
    return json::Object{{"kind", "partial"},
                        {"reduction", stringifyReduction(placement.reduction)}};
  return json::Object{{"kind", "shard"},
                      {"dim", placement.dim},
                      {"outer", placement.outer},
                      {"unit", placement.unit},
                      {"order", placement.order}};
}

static FailureOr<json::Object> describeTensor(func::FuncOp function,
                                              const Twine &which, Type type,
                                              DictionaryAttr attributes) {
  auto global =
      attributes ? attributes.getAs<TypeAttr>(attr_names::global) : nullptr;
  if (!isa<ShapedType>(type))
    return function.emitError(which)
           << " is " << type << ", but a program takes and gives only tensors";
  if (!global)
    return function.emitError(which)
           << " of a per-rank function needs a 'dtensor.global'";
  auto placed = cast<RankedTensorType>(global.getValue());
  if (getLayoutAttr(placed).getMesh() != getEnclosingMesh(function))
    return function.emitError(which) << " is on another mesh than its function";
  auto buffer = dyn_cast<MemRefType>(type);
  if (!buffer || !buffer.getLayout().isIdentity())
    return function.emitError(which)
           << " must be a dense memref; run --dtensor-bufferize first";
  Type element = placed.getElementType();
  if (!getAbiType(element))
    return function.emitError(which)
           << " has elements of type " << element
           << ", which a program cannot take or return";

  auto symbolic = attributes.getAs<AffineMapAttr>(attr_names::shape);
  if (!symbolic && !placed.hasStaticShape())
    return function.emitError(which)
           << " has a '?' and needs a 'dtensor.shape'";
  json::Array shape;
  for (auto [dim, size] : llvm::enumerate(placed.getShape())) {
    if (ShapedType::isStatic(size))
      shape.push_back(size);
    else if (getNumSizes(function) > 0)
      shape.push_back(nullptr);
    else
      shape.push_back(Sizes(function).evaluate(
          symbolic.getValue().getResult(dim), Sizes::Sample::Typical));
  }

  StringRef name;
  auto paths = attributes.getAs<ArrayAttr>(attr_names::parameter);
  if (auto given = attributes.getAs<StringAttr>(attr_names::name))
    name = given;
  else if (paths && !paths.empty())
    name = cast<StringAttr>(paths[0]);
  json::Object record{
      {"name", text(name)},
      {"dtype", describeElement(element)},
      {"shape", std::move(shape)},
      {"placements", json::Array(llvm::map_range(
                         getLayoutAttr(placed).getPlacements().getValue(),
                         describePlacement))}};
  if (!placed.hasStaticShape())
    record["shape_sizes"] = json::Array(llvm::map_range(
        symbolic.getValue().getResults(), [&](AffineExpr extent) {
          auto size = dyn_cast<AffineSymbolExpr>(extent);
          return size && size.getPosition() < getNumSizes(function)
                     ? json::Value(size.getPosition())
                     : nullptr;
        }));
  if (auto range = attributes.getAs<DenseI64ArrayAttr>(attr_names::range))
    record["range"] = json::Array(range.asArrayRef());
  for (StringRef link :
       {attr_names::writes, attr_names::extends, attr_names::tangentOf,
        attr_names::gradientOf, attr_names::primal, attr_names::saved})
    if (std::optional<unsigned> index = getIndex(attributes.get(link)))
      record[link.split('.').second] = *index;
  if (attributes.contains(attr_names::deferred))
    record["deferred"] = true;
  if (attributes.contains(attr_names::kept))
    record["kept"] = true;
  return record;
}

Manifest::Manifest(StringRef target, StringRef chip) {
  set("format", int64_t{DTENSOR_PROGRAM_FORMAT});
  set("target", text(target));
  set("chip", text(chip));
  for (StringRef count : {"workspace_bytes", "constant_bytes", "events"})
    set(count, 0);
  for (StringRef list :
       {"mesh", "sizes", "size_checks", "arguments", "results", "groups",
        "imports", "kernels", "sites", "collectives", "fallbacks", "warnings"})
    set(list, json::Array());
}

static Attribute toAttribute(Builder &builder, const json::Value &value) {
  if (const json::Object *object = value.getAsObject())
    return builder.getDictionaryAttr(
        llvm::map_to_vector(*object, [&](const auto &entry) {
          return builder.getNamedAttr(entry.first,
                                      toAttribute(builder, entry.second));
        }));
  if (const json::Array *array = value.getAsArray())
    return builder.getArrayAttr(
        llvm::map_to_vector(*array, [&](const json::Value &element) {
          return toAttribute(builder, element);
        }));
  if (std::optional<StringRef> string = value.getAsString())
    return builder.getStringAttr(*string);
  if (std::optional<bool> flag = value.getAsBoolean())
    return builder.getBoolAttr(*flag);
  if (std::optional<int64_t> number = value.getAsInteger())
    return builder.getI64IntegerAttr(*number);
  return builder.getUnitAttr();
}

static json::Value toJson(Attribute attribute) {
  if (auto dictionary = dyn_cast<DictionaryAttr>(attribute)) {
    json::Object object;
    for (NamedAttribute entry : dictionary)
      object[text(entry.getName()).getAsString()->str()] =
          toJson(entry.getValue());
    return object;
  }
  if (auto array = dyn_cast<ArrayAttr>(attribute))
    return json::Array(llvm::map_range(array, toJson));
  if (auto string = dyn_cast<StringAttr>(attribute))
    return text(string);
  if (auto flag = dyn_cast<BoolAttr>(attribute))
    return flag.getValue();
  if (auto number = dyn_cast<IntegerAttr>(attribute))
    return number.getValue().trySExtValue();
  return nullptr;
}

Manifest::Manifest(DictionaryAttr entries)
    : root(std::move(*toJson(entries).getAsObject())) {}

DictionaryAttr Manifest::getAttribute(MLIRContext *context) const {
  Builder builder(context);
  return cast<DictionaryAttr>(toAttribute(builder, json::Object(root)));
}

bool Manifest::hasSymbolicSizes() const {
  const json::Array *sizes = root.getArray("sizes");
  return sizes && !sizes->empty();
}

void Manifest::addEvent(int64_t index) {
  set("events", std::max(root.getInteger("events").value_or(0), index + 1));
}

LogicalResult Manifest::describe(func::FuncOp function) {
  MeshAttr mesh = getEnclosingMesh(function);
  for (auto [name, size] : llvm::zip_equal(mesh.getNames(), mesh.getShape()))
    append("mesh", json::Object{{"name", text(name)}, {"size", size}});

  Sizes sizes(function);
  for (auto [name, range, typical] : sizes.getDeclared())
    append("sizes", json::Object{{"name", text(name)},
                                 {"range", json::Array{range.begin, range.end}},
                                 {"typical", typical}});

  Stages stages(function);
  for (auto [index, type] :
       llvm::enumerate(function.getArgumentTypes().drop_back(
           getNumSizes(function) + getNumConstants(function)))) {
    FailureOr<json::Object> record =
        describeTensor(function, "argument " + Twine(index), type,
                       function.getArgAttrDict(index));
    if (failed(record))
      return failure();
    if (int64_t stage = stages.getRelease(function.getArgument(index)))
      (*record)["stage"] = stage;
    append("arguments", std::move(*record));
  }
  for (auto [index, type] : llvm::enumerate(function.getResultTypes())) {
    DictionaryAttr attributes = function.getResultAttrDict(index);
    FailureOr<json::Object> record =
        describeTensor(function, "result " + Twine(index), type, attributes);
    if (failed(record))
      return failure();
    (*record)["distributed"] = attributes.contains(attr_names::distributed);
    if (attributes.contains(inPlaceAttrName))
      (*record)["in_place"] = true;
    Value result = function.front().getTerminator()->getOperand(index);
    if (int64_t stage = stages.getAllocation(result))
      (*record)["stage"] = stage;
    if (int64_t stage = stages.getCompletion(result))
      (*record)["complete_at"] = stage;
    append("results", std::move(*record));
  }
  return success();
}

void Manifest::set(StringRef key, json::Value value) {
  root[key.str()] = std::move(value);
}

json::Array &Manifest::getList(StringRef key) {
  if (!root.getArray(key))
    set(key, json::Array());
  return *root.getArray(key);
}

int64_t Manifest::append(StringRef key, json::Value value) {
  json::Array &list = getList(key);
  list.push_back(std::move(value));
  return static_cast<int64_t>(list.size()) - 1;
}

int64_t Manifest::intern(StringRef key, json::Value value) {
  json::Array &list = getList(key);
  auto known = llvm::find(list, value);
  return known == list.end() ? append(key, std::move(value))
                             : known - list.begin();
}

static json::Object describeOrigin(Location loc) {
  return json::Object{{"module", text(getModulePath(loc).value_or(""))},
                      {"source", text(getSourcePosition(loc))}};
}

int64_t Manifest::addSite(Location loc, StringRef what) {
  json::Object site = describeOrigin(loc);
  site["what"] = text(what);
  return append("sites", std::move(site));
}

int64_t Manifest::addSizeCheck(Location loc, StringRef what) {
  json::Object check = describeOrigin(loc);
  check["what"] = text(what);
  return append("size_checks", std::move(check));
}

void Manifest::addCollective(collective::StartOpInterface start,
                             int64_t bytes) {
  json::Object record = describeOrigin(start.getLoc());
  record["kind"] = text(start->getName().stripDialect());
  record["axes"] = json::Array(
      llvm::map_range(start.getAxes().getAsValueRange<StringAttr>(), text));
  record["bytes"] = bytes;
  if (auto exchange = collective::ExchangeOp::find(start)) {
    record["peer_limit"] = exchange.getLimitAttr().getInt();
    record["peer_step"] = std::count_if(
        exchange->getBlock()->begin(), exchange->getIterator(),
        llvm::IsaPred<collective::StartOpInterface, collective::WaitOp,
                      collective::ExchangeOp>);
  }
  record["dtype"] =
      describeElement(start.getInput().getType().getElementType());
  record["reason"] = text(start.getReason().value_or(""));
  record["phase"] =
      start->getParentOfType<func::FuncOp>()->hasAttr(attr_names::backward)
          ? "backward"
          : "forward";
  append("collectives", std::move(record));
}

void Manifest::addFallback(StringRef callee) {
  append("fallbacks", text(callee));
}

int64_t Manifest::addKernel(StringRef name) {
  return intern("kernels", text(name));
}

std::string Manifest::str() const {
  std::string result;
  llvm::raw_string_ostream(result) << json::Value(json::Object(root));
  return result;
}
