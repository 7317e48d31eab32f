//===- LibraryOps.cpp - Attention, grouped matmuls and convolutions -------===//
//
// Each operand's dimensions are spelled as letters, as in an einsum. The
// verifiers and the sharding rules both follow from that spelling.
//
//===----------------------------------------------------------------------===//

#include "dtensor/Dialect/Compute/IR/LibraryOps.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::compute;
using dtensor::Reduction;
using dtensor::ShardingRule;

static constexpr StringLiteral storageMapsName = "storage_maps";

/// A scalar counts as a tensor with no dimensions.
static ShapedType typeOf(OpOperand &operand) {
  Type type = operand.get().getType();
  if (auto shaped = dyn_cast<ShapedType>(type))
    return shaped;
  return RankedTensorType::get({}, type);
}

AffineMap compute::getStorageMap(OpOperand &operand) {
  Operation *op = operand.getOwner();
  if (auto maps = op->getAttrOfType<ArrayAttr>(storageMapsName))
    return cast<AffineMapAttr>(maps[operand.getOperandNumber()]).getValue();
  return Builder(op).getMultiDimIdentityMap(typeOf(operand).getRank());
}

void compute::setStorageMap(OpOperand &operand, AffineMap map) {
  Operation *op = operand.getOwner();
  auto maps = llvm::map_to_vector(op->getOpOperands(), getStorageMap);
  maps[operand.getOperandNumber()] = map;
  op->setAttr(storageMapsName, Builder(op).getAffineMapArrayAttr(maps));
}

bool compute::canBeStoredAs(OpOperand &operand, AffineMap map) {
  if (map.isIdentity() || isa<ConvolutionOp>(operand.getOwner()))
    return true;
  // A matmul's operand may be transposed, but attention needs its last
  // dimension to stay innermost.
  unsigned rank = map.getNumDims();
  unsigned choices = isa<GroupedMatmulOp>(operand.getOwner()) ? 2 : 1;
  return map.getDimPosition(rank - 1) + choices >= rank;
}

unsigned compute::countRequiredInputs(Operation *attention) {
  return isa<AttentionOp>(attention) ? 3 : 6;
}

/// Calls `visit` with `attention` cast to AttentionOp or AttentionBackwardOp.
template <typename Visitor>
static auto visitAttention(Operation *attention, Visitor visit) {
  if (auto forward = dyn_cast<AttentionOp>(attention))
    return visit(forward);
  return visit(cast<AttentionBackwardOp>(attention));
}

/// The number of inputs that the op's properties imply. A mask is not counted,
/// since no property says whether there is one.
template <typename OpT>
static size_t countAnnouncedInputs(OpT op) {
  std::array isPresent = {op.getHasOffset(), op.getHasOffsets(),
                          op.getHasLengths(), op.getDropout() != 0};
  return countRequiredInputs(op) + llvm::count(isPresent, true);
}

AttentionOptions compute::getAttentionOptions(Operation *attention) {
  return visitAttention(attention, [](auto op) {
    unsigned next = countRequiredInputs(op);
    auto takeIf = [&](bool isPresent) {
      return isPresent ? op->getOperand(next++) : Value();
    };
    return AttentionOptions{
        .scale = op.getScale().convertToDouble(),
        .dropout = op.getDropout(),
        .isCausal = op.getCausal(),
        .window = op.getWindow(),
        .mask = takeIf(op.getInputs().size() > countAnnouncedInputs(op)),
        .offset = takeIf(op.getHasOffset()),
        .offsets = takeIf(op.getHasOffsets()),
        .lengths = takeIf(op.getHasLengths()),
        .seed = takeIf(op.getDropout() != 0)};
  });
}

void compute::setAttentionOptions(Operation *attention,
                                  const AttentionOptions &options) {
  visitAttention(attention, [&](auto op) {
    SmallVector<Value> inputs(
        op.getInputs().take_front(countRequiredInputs(op)));
    for (Value input : {options.mask, options.offset, options.offsets,
                        options.lengths, options.seed})
      if (input)
        inputs.push_back(input);
    op.getInputsMutable().assign(inputs);
    op.setScale(APFloat(options.scale));
    op.setDropout(options.dropout);
    op.setCausal(options.isCausal);
    op.setWindow(options.window);
    op.setHasOffset(options.offset != nullptr);
    op.setHasOffsets(options.offsets != nullptr);
    op.setHasLengths(options.lengths != nullptr);
  });
}

bool compute::groupsRows(GroupedMatmulOp op) {
  return typeOf(op->getOpOperand(1)).getRank() == 3;
}

ConvolutionOperands::ConvolutionOperands(ConvolutionOp op)
    : image(op->getOpOperand(op.getForImage() ? 2 : 0)),
      weight(op->getOpOperand(op.getForWeight() ? 2 : !op.getForImage())),
      output(op->getOpOperand(op.getForImage() || op.getForWeight() ? 1 : 2)) {}

AffineMap ConvolutionOperands::getChannelsLastMap(OpOperand &operand) const {
  auto order = llvm::to_vector(llvm::seq(typeOf(operand).getRank()));
  std::rotate(&order[&operand == &weight ? 2 : 1], &order[firstSpatialDim],
              order.end());
  return AffineMap::getPermutationMap(order, operand.get().getContext());
}

Type compute::getWideType(Type element) {
  return element.isF16() || element.isBF16()
             ? Float32Type::get(element.getContext())
             : element;
}

//===----------------------------------------------------------------------===//
// Signatures
//===----------------------------------------------------------------------===//

namespace {
/// What an op expects of one operand.
struct Role {
  StringRef name;
  StringRef letters;
  SmallVector<Type, 3> elements;
  bool broadcasts = false;
};
/// A role for each operand.
using Signature = SmallVector<Role, 10>;
} // namespace

/// The letters are g (groups), 2 (a group's begin and end), and a matmul's
/// usual m, k and n.
static Signature getSignature(GroupedMatmulOp op) {
  Type element = getElementTypeOrSelf(op->getOperand(0));
  return {{"left operand", "mk", {element}},
          {"right operand", groupsRows(op) ? "gkn" : "kn", {element}},
          {"bounds", "g2", {Builder(op).getI64Type()}},
          {"result",
           groupsRows(op) ? "mn" : "gmn",
           {element, getWideType(element)}}};
}

/// The letters are b (batch), g (groups), i and o (input and output channels),
/// and for the spatial dimensions XYZ (size), uvw (window) and xyz (stops).
static Signature getSignature(ConvolutionOp op) {
  Type element = getElementTypeOrSelf(op->getOperand(0));
  size_t rank = ConvolutionOperands::firstSpatialDim + op.getStrides().size();
  Signature roles(3);
  auto describe = [&](OpOperand &operand, StringRef name, StringRef letters) {
    roles[operand.getOperandNumber()] = {
        name, letters.take_front(rank), {element}};
  };
  ConvolutionOperands operands(op);
  describe(operands.image, "image", "bgiXYZ");
  describe(operands.weight, "weight", "goiuvw");
  describe(operands.output, "output", "bgoxyz");
  roles.back().elements.push_back(getWideType(element));
  return roles;
}

/// The letters are b (batch), H (query heads), h (key heads), q (queries), k
/// (keys), w (the width of a query or key) and v (the width of a value).
static Signature getAttentionSignature(Operation *op) {
  Type element = getElementTypeOrSelf(op->getOperand(0));
  Type wide = getWideType(element);
  Signature roles = {{"query", "bHqw", {element}},
                     {"key", "bhkw", {element}},
                     {"value", "bhkv", {element}},
                     {"output", "bHqv", {element}},
                     {"log-sum-exp", "bHq", {wide}}};
  if (isa<AttentionBackwardOp>(op))
    roles.append({{"output's gradient", "bHqv", {element}},
                  {"query's gradient", "bHqw", {element, wide}},
                  {"key's gradient", "bhkw", {element, wide}},
                  {"value's gradient", "bhkv", {element, wide}}});
  Builder b(op);
  AttentionOptions options = getAttentionOptions(op);
  unsigned position = countRequiredInputs(op);
  auto insertIf = [&](Value operand, const Role &role) {
    if (operand)
      roles.insert(roles.begin() + position++, role);
  };
  insertIf(options.mask,
           {"mask", "bHqk", {b.getI1Type(), element, wide}, true});
  insertIf(options.offset, {"offset", "", {b.getIndexType()}});
  insertIf(options.offsets, {"offsets", "b", {b.getI64Type()}, true});
  insertIf(options.lengths, {"lengths", "b", {b.getI64Type()}, true});
  insertIf(options.seed, {"seed", "", {b.getI64Type()}});
  return roles;
}

/// The letter of each stored dimension; a blank where it broadcasts.
static std::string getStoredLetters(OpOperand &operand, const Role &role) {
  AffineMap map = getStorageMap(operand);
  std::string letters;
  for (auto [dim, size] : llvm::enumerate(typeOf(operand).getShape()))
    letters += role.broadcasts && size == 1
                   ? ' '
                   : role.letters[map.getDimPosition(dim)];
  return letters;
}

namespace {
/// Maps each letter to its size, which is static if any operand's is.
class Extents {
public:
  Extents(Operation *op, const Signature &signature) {
    for (auto [operand, role] : llvm::zip(op->getOpOperands(), signature))
      for (auto [letter, size] : llvm::zip_equal(
               getStoredLetters(operand, role), typeOf(operand).getShape()))
        if (letter != ' ' && ShapedType::isStatic(size))
          sizes.try_emplace(letter, size);
  }
  int64_t operator[](char letter) const {
    return sizes.lookup_or(letter, ShapedType::kDynamic);
  }

private:
  llvm::SmallDenseMap<char, int64_t> sizes = {{'2', 2}};
};
} // namespace

//===----------------------------------------------------------------------===//
// Verifiers
//===----------------------------------------------------------------------===//

static LogicalResult verifyStorageMaps(Operation *op) {
  auto maps = op->getAttrOfType<ArrayAttr>(storageMapsName);
  if (maps && maps.size() != op->getNumOperands())
    return op->emitOpError("has ") << maps.size() << " storage maps for "
                                   << op->getNumOperands() << " operands";
  for (OpOperand &operand : op->getOpOperands()) {
    AffineMap map = getStorageMap(operand);
    if (!map.isPermutation() || map.getNumDims() != typeOf(operand).getRank() ||
        !canBeStoredAs(operand, map))
      return op->emitOpError("cannot take ")
             << typeOf(operand) << " stored as " << AffineMapAttr::get(map);
  }
  return success();
}

static LogicalResult verifySignature(Operation *op,
                                     const Signature &signature) {
  if (!isa<Float16Type, BFloat16Type, Float32Type, Float64Type>(
          getElementTypeOrSelf(op->getOperand(0))))
    return op->emitOpError("cannot work on ") << op->getOperand(0).getType();
  for (auto [operand, role] : llvm::zip(op->getOpOperands(), signature)) {
    ShapedType type = typeOf(operand);
    if (type.getShape().size() != role.letters.size())
      return op->emitOpError("needs ")
             << role.letters.size() << " dimensions in its " << role.name
             << ", " << type;
    if (!llvm::is_contained(role.elements, type.getElementType()))
      return op->emitOpError("cannot take elements of type ")
             << type.getElementType() << " in its " << role.name << "; use "
             << role.elements.back();
  }
  if (failed(verifyStorageMaps(op)))
    return failure();
  Extents extents(op, signature);
  for (auto [operand, role] : llvm::zip(op->getOpOperands(), signature))
    for (auto [dim, letter, size] : llvm::enumerate(
             getStoredLetters(operand, role), typeOf(operand).getShape()))
      if (letter != ' ' && ShapedType::isStatic(size) &&
          size != extents[letter])
        return op->emitOpError("needs the size ")
               << extents[letter] << " in dimension " << dim << " of its "
               << role.name << ", " << typeOf(operand);
  return success();
}

LogicalResult GroupedMatmulOp::verify() {
  if (getInputs().size() != 3 || getOutputs().size() != 1)
    return emitOpError("takes 3 ins and 1 out");
  return verifySignature(*this, getSignature(*this));
}

LogicalResult ConvolutionOp::verify() {
  if (getInputs().size() != 2 || getOutputs().size() != 1)
    return emitOpError("takes 2 ins and 1 out");
  if (getForImage() && getForWeight())
    return emitOpError("cannot be both for_image and for_weight");
  size_t rank = getStrides().size();
  if (rank < 1 || rank > 3 || getPadding().size() != rank ||
      getDilations().size() != rank)
    return emitOpError("needs a stride, a padding and a dilation for each of "
                       "one to three dimensions");
  Signature signature = getSignature(*this);
  if (failed(verifySignature(*this, signature)))
    return failure();
  Extents extents(*this, signature);
  for (auto [dim, stride, padding, dilation] :
       llvm::enumerate(getStrides(), getPadding(), getDilations())) {
    int64_t size = extents["XYZ"[dim]], window = extents["uvw"[dim]],
            stops = extents["xyz"[dim]];
    if (std::min({stride, dilation, window}) < 1 || padding < 0 ||
        std::max({stride, dilation, window, padding}) > INT32_MAX)
      return emitOpError("needs a static window, a stride and a dilation from "
                         "1, and a padding from 0, all below 2^31");
    // How much of the image the first window needs.
    int64_t span = (window - 1) * dilation + 1 - 2 * padding;
    if (ShapedType::isStaticShape({size, stops}) &&
        (size < span || (static_cast<uint64_t>(size) - span) / stride + 1 !=
                            static_cast<uint64_t>(stops)))
      return emitOpError("cannot have ")
             << stops << " stops in spatial dimension " << dim
             << ", whose size is " << size;
  }
  return success();
}

template <typename OpT>
static LogicalResult verifyAttention(OpT op, size_t numOutputs) {
  size_t numInputs = countAnnouncedInputs(op);
  if (!llvm::is_contained({numInputs, numInputs + 1}, op.getInputs().size()) ||
      op.getOutputs().size() != numOutputs)
    return op.emitOpError("takes ")
           << numInputs << " ins, an optional mask, and " << numOutputs
           << " outs";
  AttentionOptions options = getAttentionOptions(op);
  if (options.window < 0)
    return op.emitOpError("has the negative window ") << options.window;
  if (!options.isCausal &&
      (options.window != 0 || options.offset || options.offsets))
    return op.emitOpError("must be causal to have a window or offsets");
  if (std::isnan(options.dropout) || options.dropout < 0 ||
      options.dropout >= 1)
    return op.emitOpError("needs a dropout in [0, 1), not ") << options.dropout;
  if (options.offset && !options.offset.getType().isIndex())
    return op.emitOpError("needs an index as its offset");
  Signature signature = getAttentionSignature(op);
  if (failed(verifySignature(op, signature)))
    return failure();
  Extents extents(op, signature);
  int64_t heads = extents['H'], keyHeads = extents['h'];
  if (ShapedType::isStaticShape({heads, keyHeads}) &&
      (keyHeads == 0 ? heads : heads % keyHeads) != 0)
    return op.emitOpError("cannot share ")
           << keyHeads << " key heads among " << heads << " heads";
  return success();
}

LogicalResult AttentionOp::verify() { return verifyAttention(*this, 2); }

LogicalResult AttentionBackwardOp::verify() {
  return verifyAttention(*this, 3);
}

//===----------------------------------------------------------------------===//
// Sharding rules
//===----------------------------------------------------------------------===//

/// For each letter, the factors of the sharding rule that make up its
/// dimension.
using Factors = llvm::SmallDenseMap<char, SmallVector<unsigned, 2>>;

/// Adds the op's operands and results to `rule`. A result is a partial sum if a
/// factor that it does not have is sharded.
static void addTensors(ShardingRule &rule, DestinationStyleOpInterface op,
                       const Signature &signature, const Factors &factors) {
  for (auto [index, operand] : llvm::enumerate(op->getOpOperands())) {
    if (!isa<ShapedType>(operand.get().getType()))
      continue;
    ShardingRule::Dims dims(typeOf(operand).getRank());
    for (auto [dim, letter] :
         llvm::zip_equal(dims, getStoredLetters(operand, signature[index])))
      dim = factors.lookup(letter);
    if (op.isDpsInput(&operand)) {
      rule.operands.push_back({&operand, dims});
      continue;
    }
    rule.operands.push_back(
        {&operand, dims, rule.results.size(), /*isRead=*/false});
    rule.results.push_back({dims, Reduction::Sum});
  }
}

ShardingRule GroupedMatmulOp::getShardingRule() {
  Signature signature = getSignature(*this);
  Extents extents(*this, signature);
  // The grouped dimension cannot be sharded, because the bounds are positions
  // in the whole of it.
  char grouped = groupsRows(*this) ? 'm' : 'k';
  ShardingRule rule;
  Factors factors;
  for (char letter : StringRef("gmkn"))
    factors[letter] = {rule.addFactor(extents[letter], letter != grouped)};
  addTensors(rule, *this, signature, factors);
  // The rule takes no pending sum, since the other operand may hold an
  // infinity.
  return rule;
}

ShardingRule ConvolutionOp::getShardingRule() {
  Signature signature = getSignature(*this);
  Extents extents(*this, signature);
  ShardingRule rule;
  Factors factors;
  for (char letter : StringRef("bgio"))
    factors[letter] = {rule.addFactor(extents[letter])};
  addTensors(rule, *this, signature, factors);
  return rule;
}

template <typename OpT>
static ShardingRule getAttentionRule(OpT op) {
  Signature signature = getAttentionSignature(op);
  Extents extents(op, signature);
  ShardingRule rule;
  Factors factors;
  factors['b'] = {rule.addFactor(extents['b'])};
  // The query heads are two factors: the key head, and the query heads that
  // share it. Sharding the second allows more ranks than there are key heads.
  if (int64_t heads = extents['H'], keyHeads = extents['h'];
      heads > 0 && keyHeads > 0) {
    unsigned shared = rule.addFactor(keyHeads);
    factors['h'] = {shared};
    factors['H'] = {shared};
    if (heads > keyHeads)
      factors['H'].push_back(rule.addFactor(heads / keyHeads));
  }
  // Causal attention shards its queries by adding the index of the rank's first
  // query to the offset. So it needs an offset, and each rank's queries must be
  // consecutive.
  factors['q'] = {
      rule.addFactor(extents['q'], !op.getCausal() || op.getHasOffset())};
  if (op.getCausal())
    rule.canGive =
        [dim = getStoredLetters(*op.getDpsInitOperand(0), signature.front())
                   .find('q')](const dtensor::Layout &layout) {
          return layout.dims[dim].isWhole() || layout.dims[dim].outer == 1;
        };
  for (char letter : StringRef("Hhkwv"))
    if (!factors.contains(letter))
      factors[letter] = {rule.addFactor(extents[letter], /*canSplit=*/false)};
  addTensors(rule, op, signature, factors);
  return rule;
}

ShardingRule AttentionOp::getShardingRule() { return getAttentionRule(*this); }

ShardingRule AttentionBackwardOp::getShardingRule() {
  return getAttentionRule(*this);
}
