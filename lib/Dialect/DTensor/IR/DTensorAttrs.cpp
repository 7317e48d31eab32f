//===- DTensorAttrs.cpp - Meshes, layouts and settings --------------------===//

#include "dtensor/Dialect/DTensor/IR/DTensor.h"

#include "dtensor/Dialect/DTensor/IR/Limits.h"
#include "dtensor/Sharding/CostModel.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/MathExtras.h"

#include <cmath>

using namespace mlir;
using namespace mlir::dtensor;

#define GET_ATTRDEF_CLASSES
#include "dtensor/Dialect/DTensor/IR/DTensorAttrs.cpp.inc"

void DTensorDialect::registerAttributes() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "dtensor/Dialect/DTensor/IR/DTensorAttrs.cpp.inc"
      >();
}

using ErrorEmitter = function_ref<InFlightDiagnostic()>;

//===----------------------------------------------------------------------===//
// MeshAttr
//===----------------------------------------------------------------------===//

LogicalResult MeshAttr::verify(ErrorEmitter emitError,
                               ArrayRef<StringAttr> names,
                               ArrayRef<int64_t> shape) {
  if (names.size() != shape.size())
    return emitError() << "a mesh needs one name for each axis";
  if (shape.size() > limits::meshAxes)
    return emitError() << "a mesh has at most " << limits::meshAxes
                       << " axes, not " << shape.size();
  int64_t ranks = 1;
  for (auto [name, size] : llvm::zip_equal(names, shape)) {
    if (name.empty())
      return emitError() << "a mesh axis needs a name";
    if (llvm::count(names, name) > 1)
      return emitError() << "the mesh has two axes named " << name;
    if (size < 1)
      return emitError() << "mesh axis " << name << " has size " << size
                         << "; it must be at least 1";
    if (size > limits::meshRanks / ranks)
      return emitError() << "a mesh has at most " << limits::meshRanks
                         << " ranks";
    ranks *= size;
  }
  return success();
}

std::optional<unsigned> MeshAttr::findAxis(StringRef name) const {
  for (auto [axis, axisName] : llvm::enumerate(getNames()))
    if (axisName == name)
      return axis;
  return std::nullopt;
}

Attribute MeshAttr::parse(AsmParser &parser, Type) {
  SMLoc loc = parser.getCurrentLocation();
  SmallVector<StringAttr> names;
  SmallVector<int64_t> shape;
  auto parseAxis = [&]() -> ParseResult {
    std::string name;
    if (parser.parseKeywordOrString(&name) || parser.parseEqual())
      return failure();
    names.push_back(parser.getBuilder().getStringAttr(name));
    return parser.parseInteger(shape.emplace_back());
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::LessGreater,
                                     parseAxis))
    return {};
  return parser.getChecked<MeshAttr>(loc, parser.getContext(), names, shape);
}

void MeshAttr::print(AsmPrinter &printer) const {
  printer << "<";
  llvm::interleaveComma(llvm::zip_equal(getNames(), getShape()), printer,
                        [&](auto axis) {
                          printer.printKeywordOrString(std::get<0>(axis));
                          printer << " = " << std::get<1>(axis);
                        });
  printer << ">";
}

//===----------------------------------------------------------------------===//
// ReductionAttr and PlacementsAttr
//===----------------------------------------------------------------------===//

static ParseResult parseReduction(AsmParser &parser, Reduction &reduction) {
  SMLoc loc = parser.getCurrentLocation();
  StringRef name;
  if (parser.parseKeyword(&name))
    return failure();
  std::optional<Reduction> parsed = symbolizeReduction(name);
  if (!parsed)
    return parser.emitError(loc,
                            "expected sum, avg, max, min or product, not '")
           << name << "'";
  reduction = *parsed;
  return success();
}

Attribute ReductionAttr::parse(AsmParser &parser, Type) {
  Reduction reduction = Reduction::Sum;
  if (parser.parseLess() || parseReduction(parser, reduction) ||
      parser.parseGreater())
    return {};
  return get(parser.getContext(), reduction);
}

void ReductionAttr::print(AsmPrinter &printer) const {
  printer << "<" << stringifyReduction(getValue()) << ">";
}

static ParseResult parseShardOptions(AsmParser &parser, Placement &placement) {
  while (succeeded(parser.parseOptionalComma())) {
    SMLoc loc = parser.getCurrentLocation();
    StringRef name;
    if (parser.parseKeyword(&name))
      return failure();
    int64_t *field = StringSwitch<int64_t *>(name)
                         .Case("outer", &placement.outer)
                         .Case("unit", &placement.unit)
                         .Case("order", &placement.order)
                         .Default(nullptr);
    if (!field)
      return parser.emitError(loc, "expected outer, unit or order, not '")
             << name << "'";
    if (parser.parseEqual() || parser.parseInteger(*field))
      return failure();
  }
  return success();
}

static ParseResult parsePlacement(AsmParser &parser, Placement &placement) {
  SMLoc loc = parser.getCurrentLocation();
  StringRef kind;
  if (parser.parseKeyword(&kind))
    return failure();
  if (kind == "replicate")
    return success();
  if (kind == "partial") {
    placement = Placement::partial();
    return failure(parser.parseLParen() ||
                   parseReduction(parser, placement.reduction) ||
                   parser.parseRParen());
  }
  if (kind != "shard")
    return parser.emitError(loc, "expected replicate, shard or partial, not '")
           << kind << "'";
  placement = Placement::shard(0);
  return failure(parser.parseLParen() || parser.parseInteger(placement.dim) ||
                 parseShardOptions(parser, placement) || parser.parseRParen());
}

Attribute PlacementsAttr::parse(AsmParser &parser, Type) {
  SMLoc loc = parser.getCurrentLocation();
  SmallVector<Placement> placements;
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, [&] {
        return parsePlacement(parser, placements.emplace_back());
      }))
    return {};
  return parser.getChecked<PlacementsAttr>(loc, parser.getContext(),
                                           placements);
}

void PlacementsAttr::print(AsmPrinter &printer) const {
  printer << "[";
  llvm::interleaveComma(getValue(), printer.getStream());
  printer << "]";
}

LogicalResult PlacementsAttr::verify(ErrorEmitter emitError,
                                     ArrayRef<Placement> placements) {
  for (const Placement &placement : placements) {
    if (int64_t least = std::min(placement.outer, placement.unit); least < 1)
      return emitError() << "a shard's outer and unit are at least 1, not "
                         << least;
    // A reshape can turn any part of a tensor into `outer` or `unit`, so their
    // only bound is the limit on a tensor's elements.
    if (llvm::SaturatingMultiply<uint64_t>(placement.outer, placement.unit) >
        limits::elements)
      return emitError() << "a shard is too large: its outer and unit multiply "
                            "to more than 2^"
                         << llvm::Log2_64(limits::elements);
    if (placement.order < 0)
      return emitError() << "a shard's order cannot be " << placement.order;
  }
  return success();
}

//===----------------------------------------------------------------------===//
// LayoutAttr and PieceAttr
//===----------------------------------------------------------------------===//

LogicalResult LayoutAttr::verify(ErrorEmitter emitError, MeshAttr mesh,
                                 PlacementsAttr placements) {
  if (placements.getValue().size() != mesh.getNumAxes())
    return emitError() << "the layout has " << placements.getValue().size()
                       << " placements, but its mesh has " << mesh.getNumAxes()
                       << " axes";
  for (const Placement &placement : placements.getValue())
    if (placement.dim < 0)
      return emitError() << "a layout cannot shard dimension " << placement.dim
                         << "; only a plan counts from the last";
  return success();
}

LogicalResult LayoutAttr::verifyEncoding(ArrayRef<int64_t> shape,
                                         Type elementType,
                                         ErrorEmitter emitError) const {
  // MLIR's parser calls this even after it has failed to parse the element
  // type.
  if (!elementType)
    return failure();
  ArrayRef<Placement> placements = getPlacements().getValue();
  if (auto misfit = explainMisfit(placements, shape, elementType))
    return emitError() << "the tensor cannot be " << toString(placements)
                       << ": " << *misfit;
  return success();
}

LogicalResult PieceAttr::verifyEncoding(ArrayRef<int64_t> shape,
                                        Type elementType,
                                        ErrorEmitter emitError) const {
  // A shard is made of whole blocks from each slab, so its size is a multiple
  // of `outer * unit` just as the global size is.
  return getLayout().verifyEncoding(shape, elementType, emitError);
}

//===----------------------------------------------------------------------===//
// LeafAttr
//===----------------------------------------------------------------------===//

Attribute LeafAttr::parse(AsmParser &parser, Type) {
  PlacementsAttr declared, wanted, gradient;
  auto parseField = [&](StringRef name, PlacementsAttr &field) -> ParseResult {
    if (failed(parser.parseOptionalKeyword(name)))
      return success();
    return parser.parseCustomAttributeWithFallback(field);
  };
  if (parser.parseLess() || parseField("declared", declared) ||
      parseField("wanted", wanted))
    return {};
  bool local = succeeded(parser.parseOptionalKeyword("local"));
  if (parseField("gradient", gradient))
    return {};
  SMLoc loc = parser.getCurrentLocation();
  if (StringRef word; succeeded(parser.parseOptionalKeyword(&word))) {
    parser.emitError(loc, "expected declared, wanted, local or gradient, in "
                          "that order and at most once each, not '")
        << word << "'";
    return {};
  }
  if (parser.parseGreater())
    return {};
  return get(parser.getContext(), declared, wanted, local, gradient);
}

void LeafAttr::print(AsmPrinter &printer) const {
  llvm::ListSeparator space(" ");
  auto printField = [&](StringRef name, PlacementsAttr field) {
    if (!field)
      return;
    printer << StringRef(space) << name << " ";
    field.print(printer);
  };
  printer << "<";
  printField("declared", getDeclared());
  printField("wanted", getWanted());
  if (getLocal())
    printer << StringRef(space) << "local";
  printField("gradient", getGradient());
  printer << ">";
}

//===----------------------------------------------------------------------===//
// CostModelAttr
//===----------------------------------------------------------------------===//

LogicalResult
CostModelAttr::verify(ErrorEmitter emitError, DenseF64ArrayAttr latency,
                      DenseF64ArrayAttr bandwidth,
                      std::optional<int64_t> memoryLimit, FloatAttr flops,
                      BoolAttr, std::optional<int64_t> scheduleMemory,
                      ArrayAttr links, FloatAttr peerLatency,
                      FloatAttr f32Flops, FloatAttr memoryBandwidth) {
  for (Attribute link : links ? links.getValue() : ArrayRef<Attribute>())
    if (auto name = dyn_cast<StringAttr>(link);
        !name || !symbolizeLink(name.getValue()))
      return emitError() << "a link cannot be " << link << "; the links are "
                         << llvm::join(getLinkNames(), ", ");
  if (double seconds = peerLatency ? peerLatency.getValueAsDouble() : 0;
      !std::isfinite(seconds) || seconds < 0)
    return emitError() << "a latency cannot be " << seconds;
  for (double seconds : latency ? latency.asArrayRef() : ArrayRef<double>())
    if (!std::isfinite(seconds) || seconds < 0)
      return emitError() << "a latency cannot be " << seconds;
  for (double rate : bandwidth ? bandwidth.asArrayRef() : ArrayRef<double>())
    if (!std::isnormal(rate) || rate < 0)
      return emitError() << "a bandwidth cannot be " << rate;
  for (auto [name, given] :
       {std::pair("flops", flops), std::pair("f32_flops", f32Flops),
        std::pair("memory_bandwidth", memoryBandwidth)})
    if (double rate = given ? given.getValueAsDouble() : 1;
        !std::isnormal(rate) || rate < 0)
      return emitError() << name << " cannot be " << rate;
  for (std::optional<int64_t> bytes : {memoryLimit, scheduleMemory})
    if (bytes && *bytes < 0)
      return emitError() << "a memory limit cannot be " << *bytes;
  return success();
}
