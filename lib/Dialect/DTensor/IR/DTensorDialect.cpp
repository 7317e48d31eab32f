//===- DTensorDialect.cpp - The dialect and its attributes on functions ---===//

#include "dtensor/Dialect/DTensor/IR/DTensor.h"

#include "dtensor/Dialect/DTensor/IR/ConstantAttrs.h"
#include "dtensor/Dialect/DTensor/IR/DeferralAttrs.h"
#include "dtensor/Dialect/DTensor/IR/GraphFile.h"
#include "dtensor/Dialect/DTensor/IR/GrowthAttrs.h"
#include "dtensor/Dialect/DTensor/IR/ModuleAttrs.h"
#include "dtensor/Dialect/DTensor/IR/RecomputationAttrs.h"
#include "dtensor/Dialect/DTensor/IR/ReduceType.h"
#include "dtensor/Dialect/DTensor/IR/ShardingRule.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Interfaces/FunctionInterfaces.h"
#include "mlir/Transforms/InliningUtils.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::dtensor;

#include "dtensor/Dialect/DTensor/IR/DTensorDialect.cpp.inc"
#include "dtensor/Dialect/DTensor/IR/ShardingRule.cpp.inc"

namespace {
/// Prints layouts as aliases named after their placements: #shard1, #partial,
/// #shard0_replicate.
struct AliasInterface : OpAsmDialectInterface {
  using OpAsmDialectInterface::OpAsmDialectInterface;

  AliasResult getAlias(Attribute attr, raw_ostream &os) const override {
    if (isa<MeshAttr>(attr)) {
      os << "mesh";
      return AliasResult::FinalAlias;
    }
    auto layout = dyn_cast<LayoutAttr>(attr);
    if (!layout || layout.getPlacements().getValue().empty())
      return AliasResult::NoAlias;
    llvm::ListSeparator separator("_");
    for (const Placement &placement : layout.getPlacements().getValue()) {
      os << separator;
      if (placement.isShard())
        os << "shard" << placement.dim;
      else
        os << (placement.isPartial() ? "partial" : "replicate");
    }
    return AliasResult::FinalAlias;
  }
};

struct Inliner : DialectInlinerInterface {
  using DialectInlinerInterface::DialectInlinerInterface;

  bool isLegalToInline(Region *, Region *, bool, IRMapping &) const override {
    return true;
  }
  bool isLegalToInline(Operation *, Region *, bool,
                       IRMapping &) const override {
    return true;
  }
};
} // namespace

void DTensorDialect::initialize() {
  registerAttributes();
  addOperations<
#define GET_OP_LIST
#include "dtensor/Dialect/DTensor/IR/DTensorOps.cpp.inc"
      >();
  addInterfaces<AliasInterface, GraphBytecodeInterface, Inliner>();
}

unsigned dtensor::getNumSizes(Operation *op) {
  auto function = cast<FunctionOpInterface>(op);
  unsigned first = function.getNumArguments();
  while (first > 0 && function.getArgAttr(first - 1, attr_names::typical))
    --first;
  return function.getNumArguments() - first;
}

/// Whether `attr` maps no dimensions and at most `numSymbols` symbols to
/// `numResults` results.
static bool isMapOfSizes(Attribute attr, size_t numSymbols, size_t numResults) {
  auto map = dyn_cast<AffineMapAttr>(attr);
  return map && map.getValue().getNumDims() == 0 &&
         map.getValue().getNumSymbols() <= numSymbols &&
         map.getValue().getNumResults() == numResults;
}

static bool areMinima(Attribute attr, unsigned numSizes) {
  auto minima = dyn_cast<ArrayAttr>(attr);
  return minima && llvm::all_of(llvm::enumerate(minima), [&](auto minimum) {
           return isMapOfSizes(minimum.value(), numSizes + minimum.index(), 2);
         });
}

/// Checks the `dtensor.shape` of a value of `type` in `function`. Like the
/// other check functions here, it returns what is wrong, or an empty string.
static std::string checkShape(Operation *function, Attribute value, Type type) {
  auto shaped = dyn_cast<ShapedType>(type);
  if (!function || !shaped || !shaped.hasRank())
    return "must be on a ranked tensor in a function";
  auto minima = function->getAttrOfType<ArrayAttr>(attr_names::minima);
  unsigned numSizes = getNumSizes(function);
  if (!isMapOfSizes(value, numSizes + (minima ? minima.size() : 0),
                    shaped.getRank()))
    return llvm::formatv("must be an affine map from the function's {0} "
                         "size(s), as symbols, to {1} dimension(s)",
                         numSizes, shaped.getRank());
  if (!isGlobal(type) || function->hasAttr(attr_names::perRank))
    return "";
  for (auto [dim, size, expr] :
       llvm::enumerate(shaped.getShape(),
                       cast<AffineMapAttr>(value).getValue().getResults()))
    if (ShapedType::isStatic(size) && expr != size)
      return llvm::formatv("must give {0} for dimension {1}", size, dim);
  return "";
}

static std::string checkFit(LayoutAttr layout, RankedTensorType tensor) {
  ArrayRef<Placement> placements = layout.getPlacements().getValue();
  auto misfit =
      explainMisfit(placements, tensor.getShape(), tensor.getElementType());
  return misfit ? "cannot be " + toString(placements) + ": " + *misfit : "";
}

static std::string checkPaths(Attribute value) {
  auto paths = dyn_cast<ArrayAttr>(value);
  bool valid =
      paths && !paths.empty() && llvm::all_of(paths, llvm::IsaPred<StringAttr>);
  return valid ? "" : "must be a list of one or more paths";
}

/// Checks the `dtensor.layout` or the `dtensor.parameter` of `op`.
static std::string checkAnnotation(Operation *op, StringRef name,
                                   Attribute value) {
  ElementsAttr elements = getConstantElements(op);
  if (!elements)
    return "goes on an argument, or on a constant tensor with no encoding";
  if (name == attr_names::parameter)
    return checkPaths(value);
  auto layout = dyn_cast<LayoutAttr>(value);
  return layout ? checkFit(layout, cast<RankedTensorType>(elements.getType()))
                : "must be a #dtensor.layout";
}

LogicalResult DTensorDialect::verifyOperationAttribute(Operation *op,
                                                       NamedAttribute attr) {
  StringRef name = attr.getName();
  if (name == attr_names::format)
    return verifyGraphFormat(op, attr.getValue());
  if (name == attr_names::reduceType)
    return verifyReduceType(op, attr.getValue());
  if (name == attr_names::gpu || name == attr_names::noPeers) {
    if (!isa<ModuleOp>(op) || !isa<UnitAttr>(attr.getValue()))
      return op->emitOpError("has '")
             << name << "', which goes on a module and takes no value";
    return success();
  }
  if (name == attr_names::recomputation) {
    if (!getIndex(attr.getValue()))
      return op->emitOpError("needs a number from 0 up in '") << name << "'";
    return success();
  }
  if (name == attr_names::costModel) {
    if (!isa<CostModelAttr>(attr.getValue()))
      return op->emitOpError("needs a #dtensor.cost_model in '") << name << "'";
    return success();
  }
  if (llvm::is_contained({attr_names::embeddings, attr_names::transposed,
                          attr_names::opaque, attr_names::inputOrder,
                          attr_names::outputOrder},
                         name)) {
    auto names = dyn_cast<ArrayAttr>(attr.getValue());
    if (!names || !llvm::all_of(names, llvm::IsaPred<StringAttr>))
      return op->emitOpError("needs a list of strings in '") << name << "'";
    return success();
  }
  // MLIR verifies attributes before their op, but the checks below read the
  // op's types. So verify the op first.
  bool annotates = name == attr_names::layout || name == attr_names::parameter;
  if ((annotates || name == attr_names::shape || name == attr_names::minima) &&
      failed(op->getName().verifyInvariants(op)))
    return failure();
  if (annotates || (name == attr_names::shape && isa<FromLocalOp>(op))) {
    std::string problem =
        annotates ? checkAnnotation(op, name, attr.getValue())
                  : checkShape(op->getParentOfType<FunctionOpInterface>(),
                               attr.getValue(), op->getResultTypes()[0]);
    if (problem.empty())
      return success();
    return op->emitOpError("'") << name << "' " << problem;
  }
  if (!llvm::is_contained({attr_names::mesh, attr_names::strict,
                           attr_names::perRank, attr_names::backward,
                           attr_names::minima},
                          name))
    return op->emitOpError("has the unknown attribute '") << name << "'";
  if (!isa<FunctionOpInterface>(op))
    return op->emitOpError("is not a function, but has '") << name << "'";
  if (name == attr_names::mesh && !isa<MeshAttr>(attr.getValue()))
    return op->emitOpError("needs a #dtensor.mesh in '") << name << "'";
  if (name == attr_names::perRank && !op->hasAttr(attr_names::mesh))
    return op->emitOpError("is per-rank, but has no 'dtensor.mesh'");
  if (name == attr_names::minima &&
      !areMinima(attr.getValue(), getNumSizes(op)))
    return op->emitOpError("needs in '")
           << name << "' a list of maps from earlier symbols to two results";
  return success();
}

std::optional<unsigned> dtensor::getIndex(Attribute attr) {
  auto index = dyn_cast_if_present<IntegerAttr>(attr);
  if (!index || !index.getValue().isIntN(31))
    return std::nullopt;
  return index.getValue().getZExtValue();
}

/// Checks an attribute that both arguments and results may carry.
static std::string checkValueAttribute(FunctionOpInterface function,
                                       StringRef name, Attribute value,
                                       Type type) {
  if (name == attr_names::name)
    return isa<StringAttr>(value) ? "" : "must be a string";
  if (name == attr_names::distributed || name == attr_names::deferrable ||
      name == attr_names::deferred)
    return isa<UnitAttr>(value) ? "" : "takes no value";
  if (name == attr_names::shape)
    return checkShape(function, value, type);
  if (name == attr_names::layout) {
    auto layout = dyn_cast<LayoutAttr>(value);
    if (!layout || !isUnplaced(type))
      return "must be a #dtensor.layout on a tensor with no encoding";
    if (function->hasAttr(attr_names::perRank))
      return "is for a global graph; a per-rank function has 'dtensor.global'";
    auto tensor = cast<RankedTensorType>(type);
    return checkFit(layout, tensor);
  }
  if (name == attr_names::global) {
    if (!function->hasAttr(attr_names::perRank))
      return "is for a function that has 'dtensor.per_rank'";
    auto global = dyn_cast<TypeAttr>(value);
    if (!global || !isPlaced(global.getValue()))
      return "must be the type of a placed tensor";
    RankedTensorType shard = getShardType(global.getValue());
    auto shaped = dyn_cast<ShapedType>(type);
    bool matches = shaped && shaped.hasRank() &&
                   shaped.getShape() == shard.getShape() &&
                   shaped.getElementType() == shard.getElementType();
    return matches ? "" : "has local shards of another shape or element type";
  }
  return "is not an attribute that it can have";
}

static std::string checkTypical(FunctionOpInterface function, unsigned index,
                                Attribute value) {
  if (!function.getArgumentTypes()[index].isIndex() ||
      index + getNumSizes(function) < function.getNumArguments())
    return "marks a size, which is an index after all other arguments";
  auto range =
      function.getArgAttrOfType<DenseI64ArrayAttr>(index, attr_names::range);
  if (!range || range.size() != 2 || range[0] < 0)
    return "needs a 'dtensor.range' that is not negative";
  auto typical = dyn_cast<IntegerAttr>(value);
  if (!typical || typical.getValue().slt(range[0]) ||
      typical.getValue().sge(range[1]))
    return llvm::formatv("must be an integer in [{0}, {1})", range[0],
                         range[1]);
  return "";
}

static std::string checkKept(FunctionOpInterface function, unsigned index,
                             Attribute value) {
  auto global = function.getArgAttrOfType<TypeAttr>(index, attr_names::global);
  auto tensor = dyn_cast<RankedTensorType>(
      global ? global.getValue() : function.getArgumentTypes()[index]);
  auto layout = dyn_cast<LayoutAttr>(value);
  if (!layout || !tensor || !tensor.hasStaticShape() ||
      !function.getArgAttr(index, attr_names::parameter))
    return "must be a #dtensor.layout on a parameter of static shape";
  return checkFit(layout, tensor);
}

static std::string checkConstant(FunctionOpInterface function, unsigned index,
                                 Attribute value) {
  auto global = function.getArgAttrOfType<TypeAttr>(index, attr_names::global);
  Type type = global ? global.getValue() : function.getArgumentTypes()[index];
  auto elements = dyn_cast<ElementsAttr>(value);
  if (!elements || !isGlobal(type) ||
      elements.getType() != getPlainType(type) ||
      !elements.getShapedType().hasStaticShape())
    return "must be elements of the argument's global shape and element type";
  bool isLast = index + 1 == function.getNumArguments() ||
                function.getArgAttr(index + 1, attr_names::constant) ||
                function.getArgAttr(index + 1, attr_names::typical);
  return isLast ? "" : "may be followed only by other constants and by sizes";
}

static std::string checkArgumentAttribute(FunctionOpInterface function,
                                          unsigned index, StringRef name,
                                          Attribute value) {
  Type type = function.getArgumentTypes()[index];
  if (name == attr_names::typical)
    return checkTypical(function, index, value);
  if (name == attr_names::parameter)
    return checkPaths(value);
  if (name == attr_names::constant)
    return checkConstant(function, index, value);
  if (name == attr_names::tangentOf || name == attr_names::primal ||
      name == attr_names::saved)
    return getIndex(value) ? "" : "must be an index";
  if (name == attr_names::kept)
    return checkKept(function, index, value);
  if (name == attr_names::absent)
    return isa<UnitAttr>(value) ? "" : "takes no value";
  if (name == attr_names::range) {
    auto range = dyn_cast<DenseI64ArrayAttr>(value);
    bool valid = range && range.size() == 2 && range[0] < range[1];
    return valid ? "" : "must be array<i64: low, high> with low < high";
  }
  return checkValueAttribute(function, name, value, type);
}

static std::string checkWrites(FunctionOpInterface function, Attribute value,
                               Type type) {
  std::optional<unsigned> index = getIndex(value);
  if (!index || *index >= function.getNumArguments())
    return "must be the index of an argument";
  if (function.getArgAttr(*index, attr_names::constant))
    return "names a constant";
  Type written = function.getArgumentTypes()[*index];
  if (!isa<ShapedType>(written) || !isa<ShapedType>(type))
    return "must tie a tensor to a tensor";
  bool fits = cast<ShapedType>(written).getElementType() ==
                  cast<ShapedType>(type).getElementType() &&
              (isLocalShard(written) != isLocalShard(type) ||
               succeeded(verifyCompatibleShape(written, type)));
  return fits ? "" : "names an argument of another shape or element type";
}

static std::string checkExtends(FunctionOpInterface function, Attribute value,
                                Type type) {
  std::optional<unsigned> index = getIndex(value);
  if (!index || *index >= function.getNumArguments())
    return "must be the index of an argument";
  if (function.getArgAttr(*index, attr_names::constant))
    return "names a constant";
  bool areTensors = isa<ShapedType>(function.getArgumentTypes()[*index]) &&
                    isa<ShapedType>(type);
  return areTensors ? "" : "must tie a tensor to a tensor";
}

static std::string checkResultAttribute(FunctionOpInterface function,
                                        StringRef name, Attribute value,
                                        Type type) {
  if (name == attr_names::writes)
    return checkWrites(function, value, type);
  if (name == attr_names::extends)
    return checkExtends(function, value, type);
  if (name == attr_names::state)
    return isa<UnitAttr>(value) ? "" : "takes no value";
  if (name == attr_names::gradientOf || name == attr_names::saved)
    return getIndex(value) ? "" : "must be an index";
  return checkValueAttribute(function, name, value, type);
}

LogicalResult DTensorDialect::verifyRegionArgAttribute(Operation *op, unsigned,
                                                       unsigned index,
                                                       NamedAttribute attr) {
  std::string problem = checkArgumentAttribute(
      cast<FunctionOpInterface>(op), index, attr.getName(), attr.getValue());
  if (problem.empty())
    return success();
  return op->emitOpError("argument ")
         << index << ": '" << attr.getName().getValue() << "' " << problem;
}

LogicalResult DTensorDialect::verifyRegionResultAttribute(Operation *op,
                                                          unsigned,
                                                          unsigned index,
                                                          NamedAttribute attr) {
  auto function = cast<FunctionOpInterface>(op);
  Type type = function.getResultTypes()[index];
  std::string problem =
      checkResultAttribute(function, attr.getName(), attr.getValue(), type);
  if (problem.empty())
    return success();
  return op->emitOpError("result ")
         << index << ": '" << attr.getName().getValue() << "' " << problem;
}
