//===- LowerConvolutions.cpp - Convolutions as matmuls, or for cuDNN ------===//

#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/Utils/Elementwise.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/TypeUtilities.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_LOWERCONVOLUTIONSPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using compute::ConvolutionOp;
using compute::ConvolutionOperands;

static constexpr unsigned firstSpatial = ConvolutionOperands::firstSpatialDim;

/// Builds a generic that converts `tensor` to floats of type `element`.
static Value convert(ImplicitLocOpBuilder &b, Value tensor, Type element) {
  if (getElementTypeOrSelf(tensor) == element)
    return tensor;
  Value empty = tensor::EmptyOp::create(
      b, tensor::getMixedSizes(b, b.getLoc(), tensor), element);
  auto body = [&](ImplicitLocOpBuilder &at, ValueRange x) {
    return convertScalarToDtype(at, at.getLoc(), x[0], element,
                                /*isUnsignedCast=*/false);
  };
  return buildElementwise(b, tensor, empty, body).getResult(0);
}

//===----------------------------------------------------------------------===//
// As matmuls
//===----------------------------------------------------------------------===//

namespace {

/// The three kinds of convolution are matmuls between the weight, the output
/// and the image's windows, which are
/// `batch x groups x input channels x window... x stops...`.
class Im2Col {
public:
  Im2Col(ImplicitLocOpBuilder &b, ConvolutionOp op);
  Value build();

private:
  /// A tensor, and the loop of the matmul that indexes each of its dimensions.
  struct Factor {
    Value value;
    SmallVector<unsigned> loops;
  };

  SmallVector<OpFoldResult> getSizes(Value tensor) {
    return tensor::getMixedSizes(b, b.getLoc(), tensor);
  }
  Value constant(int64_t value) {
    return arith::ConstantIndexOp::create(b, value);
  }
  Value scale(Value index, int64_t factor) {
    return b.createOrFold<arith::MulIOp>(index, constant(factor));
  }
  Value buildZeros(ArrayRef<OpFoldResult> sizes, Type type);
  Value contract(const Factor &lhs, const Factor &rhs, ArrayRef<unsigned> loops,
                 ArrayRef<OpFoldResult> sizes);
  Value padImage();
  Value gatherWindows();
  /// Adds each element of `windows` to the element of the image that it covers.
  Value overlayWindows(Value windows);

  ImplicitLocOpBuilder &b;
  ConvolutionOp op;
  size_t rank;
  Type element, wide;
  Value image;
  Factor weight, output;
  SmallVector<unsigned> windowLoops;
  SmallVector<OpFoldResult> windowSizes;
};

} // namespace

Im2Col::Im2Col(ImplicitLocOpBuilder &b, ConvolutionOp op)
    : b(b), op(op), rank(op.getStrides().size()),
      element(getElementTypeOrSelf(op->getOperand(0))),
      wide(compute::getWideType(element)) {
  ConvolutionOperands operands(op);
  enum : uint8_t { Batch, Group, OutputChannel, InputChannel, FirstWindow };
  image = operands.image.get();
  weight = {operands.weight.get(), {Group, OutputChannel, InputChannel}};
  output = {operands.output.get(), {Batch, Group, OutputChannel}};
  windowLoops = {Batch, Group, InputChannel};
  windowSizes = getSizes(image);
  windowSizes.truncate(firstSpatial);
  for (Factor *factor : {&weight, &output}) {
    SmallVector<OpFoldResult> sizes = getSizes(factor->value);
    for (OpFoldResult size : llvm::drop_begin(sizes, firstSpatial)) {
      unsigned loop = FirstWindow + windowLoops.size() - firstSpatial;
      factor->loops.push_back(loop);
      windowLoops.push_back(loop);
      windowSizes.push_back(size);
    }
  }
}

Value Im2Col::buildZeros(ArrayRef<OpFoldResult> sizes, Type type) {
  Value zero = arith::ConstantOp::create(b, b.getZeroAttr(type));
  Value empty = tensor::EmptyOp::create(b, sizes, type);
  return linalg::FillOp::create(b, zero, empty).getResult(0);
}

Value Im2Col::contract(const Factor &lhs, const Factor &rhs,
                       ArrayRef<unsigned> loops, ArrayRef<OpFoldResult> sizes) {
  // The result's loops come first, and the others follow in their order.
  SetVector<unsigned> order(loops.begin(), loops.end());
  order.insert_range(lhs.loops);
  order.insert_range(rhs.loops);
  SmallVector<AffineMap> maps;
  for (ArrayRef<unsigned> indexed :
       {ArrayRef(lhs.loops), ArrayRef(rhs.loops), loops}) {
    auto dims = llvm::map_to_vector(indexed, [&](unsigned loop) -> unsigned {
      return llvm::find(order, loop) - order.begin();
    });
    maps.push_back(AffineMap::getMultiDimMapWithTargets(order.size(), dims,
                                                        b.getContext()));
  }
  Value zeros = buildZeros(sizes, wide);
  return linalg::ContractOp::create(b, zeros.getType(),
                                    ValueRange{lhs.value, rhs.value}, zeros,
                                    b.getAffineMapArrayAttr(maps))
      .getResult(0);
}

Value Im2Col::padImage() {
  if (llvm::all_of(op.getPadding(), [](int64_t each) { return each == 0; }))
    return image;
  SmallVector<OpFoldResult> sizes = getSizes(image), padded = sizes;
  SmallVector<OpFoldResult> offsets(firstSpatial, b.getIndexAttr(0));
  for (auto [size, padding] :
       llvm::zip(llvm::drop_begin(padded, firstSpatial), op.getPadding())) {
    offsets.push_back(b.getIndexAttr(padding));
    size = getAsOpFoldResult(b.createOrFold<arith::AddIOp>(
        getValueOrCreateConstantIndexOp(b, b.getLoc(), size),
        constant(2 * padding)));
  }
  return tensor::InsertSliceOp::create(
      b, image, buildZeros(padded, element), offsets, sizes,
      SmallVector<OpFoldResult>(sizes.size(), b.getIndexAttr(1)));
}

Value Im2Col::gatherWindows() {
  Value padded = padImage();
  return buildFromIndices(b, windowSizes, element, [&](ValueRange at) -> Value {
    SmallVector<Value> indices(at.take_front(firstSpatial));
    for (auto [tap, stop, stride, dilation] :
         llvm::zip(at.drop_front(firstSpatial), at.take_back(rank),
                   op.getStrides(), op.getDilations())) {
      Value start = scale(stop, stride);
      indices.push_back(arith::AddIOp::create(b, start, scale(tap, dilation)));
    }
    return tensor::ExtractOp::create(b, padded, indices);
  });
}

Value Im2Col::overlayWindows(Value windows) {
  using namespace arith;
  SmallVector<OpFoldResult> sizes = getSizes(image);
  SmallVector<OpFoldResult> termSizes(ArrayRef(windowSizes).drop_back(rank));
  llvm::append_range(termSizes, ArrayRef(sizes).take_back(rank));
  auto counts = getValueOrCreateConstantIndexOp(
      b, b.getLoc(), ArrayRef(windowSizes).take_back(rank));

  // For each tap of the window and each element of the image, at most one stop
  // brings the two together.
  auto findTerm = [&](ValueRange at) -> Value {
    SmallVector<Value> indices(at.drop_back(rank));
    Value hits = ConstantIntOp::create(b, 1, /*width=*/1);
    for (auto [dim, count] : llvm::enumerate(counts)) {
      Value place = b.createOrFold<AddIOp>(at.take_back(rank)[dim],
                                           constant(op.getPadding()[dim]));
      Value start = SubIOp::create(
          b, place, scale(at[firstSpatial + dim], op.getDilations()[dim]));
      Value stride = constant(op.getStrides()[dim]), zero = constant(0);
      Value stop = b.createOrFold<DivSIOp>(start, stride);
      Value isAtStop = b.createOrFold<CmpIOp>(
          CmpIPredicate::eq, b.createOrFold<RemSIOp>(start, stride), zero);
      Value isInside = CmpIOp::create(b, CmpIPredicate::ult, stop, count);
      Value hit = b.createOrFold<AndIOp>(isAtStop, isInside);
      indices.push_back(SelectOp::create(b, hit, stop, zero));
      hits = b.createOrFold<AndIOp>(hits, hit);
    }
    Value term = tensor::ExtractOp::create(b, windows, indices);
    return SelectOp::create(b, hits, term,
                            ConstantOp::create(b, b.getZeroAttr(wide)));
  };
  Value terms = buildFromIndices(b, termSizes, wide, findTerm);
  auto taps = llvm::to_vector(llvm::seq<int64_t>(
      firstSpatial, static_cast<int64_t>(firstSpatial + rank)));
  auto add = [](OpBuilder &at, Location loc, ValueRange x) {
    linalg::YieldOp::create(at, loc, {AddFOp::create(at, loc, x[1], x[0])});
  };
  return linalg::ReduceOp::create(b, terms, buildZeros(sizes, wide), taps, add)
      .getResult(0);
}

Value Im2Col::build() {
  if (op.getForImage())
    return overlayWindows(contract(weight, output, windowLoops, windowSizes));
  Factor windows{gatherWindows(), windowLoops};
  const Factor &given = op.getForWeight() ? output : weight;
  const Factor &wanted = op.getForWeight() ? weight : output;
  return contract(given, windows, wanted.loops, getSizes(wanted.value));
}

//===----------------------------------------------------------------------===//
// For cuDNN
//===----------------------------------------------------------------------===//

/// Whether all that reads `sums` rounds them to `element`, perhaps after
/// reshaping them and adding a bias.
static bool isRoundedAnyway(Value sums, Type element) {
  return getElementTypeOrSelf(sums) == element ||
         llvm::all_of(sums.getUsers(), [&](Operation *user) {
           if (isa<tensor::CollapseShapeOp, tensor::ExpandShapeOp,
                   tensor::CastOp>(user))
             return isRoundedAnyway(user->getResult(0), element);
           return isa<tensor::DimOp>(user) ||
                  (isa<linalg::GenericOp>(user) && user->getNumResults() == 1 &&
                   getElementTypeOrSelf(user->getResult(0)) == element);
         });
}

static bool suitsCudnn(ConvolutionOp op) {
  auto weight =
      cast<ShapedType>(ConvolutionOperands(op).weight.get().getType());
  // Copying the windows of patches moves no more than a transpose would.
  bool arePatches =
      weight.getShape().drop_front(firstSpatial) == op.getStrides() &&
      computeProduct(op.getStrides()) > 1;
  Type element = weight.getElementType();
  return !element.isF64() && !arePatches &&
         isRoundedAnyway(op->getResult(0), element);
}

static Value transpose(ImplicitLocOpBuilder &b, Value tensor,
                       ArrayRef<int64_t> order) {
  Value empty = tensor::EmptyOp::create(
      b, applyPermutation(tensor::getMixedSizes(b, b.getLoc(), tensor), order),
      getElementTypeOrSelf(tensor));
  return linalg::TransposeOp::create(b, tensor, empty, order)->getResult(0);
}

static Value buildChannelsLast(ImplicitLocOpBuilder &b, ConvolutionOp op) {
  auto copy = cast<ConvolutionOp>(op->clone());
  ConvolutionOperands operands(copy);
  SmallVector<int64_t> order;
  for (OpOperand &operand : copy->getOpOperands()) {
    AffineMap map = operands.getChannelsLastMap(operand);
    order = applyPermutationMap<int64_t>(
        map, llvm::to_vector(llvm::seq<int64_t>(map.getNumDims())));
    if (copy.isDpsInput(&operand))
      operand.set(transpose(b, operand.get(), order));
    else
      operand.set(tensor::EmptyOp::create(
          b,
          applyPermutation(tensor::getMixedSizes(b, b.getLoc(), operand.get()),
                           order),
          getElementTypeOrSelf(op->getOperand(0))));
    compute::setStorageMap(operand, map);
  }
  copy->getResult(0).setType(copy.getOutputs().front().getType());
  return transpose(b, b.insert(copy)->getResult(0),
                   invertPermutationVector(order));
}

namespace {
struct LowerConvolutions
    : dtensor::impl::LowerConvolutionsPassBase<LowerConvolutions> {
  using Base::Base;

  LogicalResult lower(ConvolutionOp op) {
    // A convolution with storage maps has been prepared for cuDNN already.
    if (op.getStorageMaps() || !op.hasPureTensorSemantics())
      return success();
    Type type = op->getResult(0).getType();
    if (isPlaced(type))
      return op.emitOpError("can only be lowered in a per-rank program");
    ImplicitLocOpBuilder b(op.getLoc(), op);
    Value sums = cudnn && suitsCudnn(op) ? buildChannelsLast(b, op)
                                         : Im2Col(b, op).build();
    op->getResult(0).replaceAllUsesWith(b.createOrFold<tensor::CastOp>(
        type, convert(b, sums, getElementTypeOrSelf(type))));
    op.erase();
    return success();
  }

  void runOnOperation() override {
    WalkResult walk = getOperation().walk(
        [&](ConvolutionOp op) -> WalkResult { return lower(op); });
    if (walk.wasInterrupted())
      signalPassFailure();
  }
};
} // namespace
