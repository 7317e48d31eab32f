//===- Expansions.cpp - Rewrites where a rule is not enough ---------------===//

#include "Rules/Expansions.h"

#include "Graph.h"
#include "Rules/Rules.h"
#include "dtensor/Dialect/Utils/Elementwise.h"
#include "dtensor/Dialect/Utils/ShardBuilder.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::dtensor;

using BodyBuilder = function_ref<SmallVector<Value>(ValueRange shards)>;

/// Builds a `local_map` that runs `buildBody` on the local shards of the placed
/// `inputs`. Tensor results go through a `from_local` to become `resultTypes`.
static SmallVector<Value> mapShards(ImplicitLocOpBuilder &b, ValueRange inputs,
                                    TypeRange resultTypes,
                                    BodyBuilder buildBody) {
  auto shards = llvm::map_to_vector(inputs, [&](Value input) -> Value {
    return ToLocalOp::create(b, getShardType(input.getType()), input,
                             PlacementsAttr());
  });
  auto shardTypes = llvm::map_to_vector(resultTypes, [](Type type) {
    return isPlaced(type) ? getShardType(type) : type;
  });
  auto map = LocalMapOp::create(b, shardTypes, shards);
  Block *body = b.createBlock(&map.getRegion());
  for (Value shard : shards)
    body->addArgument(getPlainType(shard.getType()), b.getLoc());
  YieldOp::create(b, buildBody(body->getArguments()));

  b.setInsertionPointAfter(map);
  SmallVector<Value> results(map.getResults());
  for (auto [result, type] : llvm::zip_equal(results, resultTypes))
    if (isPlaced(type))
      result = FromLocalOp::create(b, type, result, StringAttr());
  return results;
}

/// Records `shape` on the `from_local` that defines `placed`, if it is dynamic.
static void setShape(Value placed, ArrayRef<AffineExpr> shape, Shapes &shapes) {
  if (!cast<ShapedType>(placed.getType()).hasStaticShape())
    placed.getDefiningOp()->setAttr(attr_names::shape,
                                    shapes.getShapeAttr(shape));
}

/// Replaces the results of `op` by `values`, and erases it. If a result's type
/// has a layout, its replacement is redistributed to that layout.
static void replaceWith(ImplicitLocOpBuilder &b, Operation *op,
                        ValueRange values, Shapes &shapes) {
  for (auto [result, value] : llvm::zip_equal(op->getResults(), values))
    result.replaceAllUsesWith(
        isPlaced(result.getType())
            ? RedistributeOp::create(b, result.getType(), value, StringAttr())
            : value);
  shapes.erase(op);
}

/// Like `replaceWith`, for the results of `mapShards`.
static void replaceWithMapped(ImplicitLocOpBuilder &b, Operation *op,
                              ValueRange results, Shapes &shapes) {
  for (auto [result, original] : llvm::zip_equal(results, op->getResults()))
    if (isPlaced(result.getType()))
      setShape(result, shapes.getShape(original), shapes);
  replaceWith(b, op, results, shapes);
}

FailureOr<SmallVector<Value>>
dtensor::runReplicated(Operation *op, MeshAttr mesh, Shapes &shapes) {
  WalkResult walk = op->walk([&](Operation *nested) -> WalkResult {
    if (nested == op ||
        (llvm::none_of(nested->getResultTypes(), getLayoutAttr) &&
         llvm::none_of(nested->getBlock()->getArgumentTypes(), getLayoutAttr)))
      return WalkResult::advance();
    return emitError(nested->getLoc())
           << "a layout cannot be asked for inside " << op->getName();
  });
  if (walk.wasInterrupted())
    return failure();

  // A constant's value attribute repeats its type, so the layout must be
  // removed there too.
  if (auto constant = dyn_cast<arith::ConstantOp>(op);
      constant && isPlaced(constant.getType())) {
    auto elements = dyn_cast<DenseElementsAttr>(constant.getValue());
    if (!elements)
      return emitError(op->getLoc(), "only a dense constant can have a layout; "
                                     "redistribute this one");
    constant.setValueAttr(elements.reshape(getPlainType(constant.getType())));
  }

  SetVector<Value> tensors = getInputs(op);
  tensors.remove_if([](Value v) { return !isa<TensorType>(v.getType()); });

  ImplicitLocOpBuilder b(op->getLoc(), op);
  StringAttr reason =
      b.getStringAttr(op->getName().getStringRef() + " has no sharding rule");
  SmallVector<Value> inputs;
  for (Value tensor : tensors)
    inputs.push_back(RedistributeOp::create(
        b, getReplicatedType(tensor.getType(), mesh), tensor, reason));
  if (llvm::any_of(tensors,
                   [](Value v) { return getLayout(v.getType()).isSharded(); }))
    emitRemark(op->getLoc()) << reason.getValue() << ", so it runs replicated";

  auto resultTypes = llvm::map_to_vector(op->getResultTypes(), [&](Type type) {
    return isGlobal(type) ? getReplicatedType(type, mesh) : type;
  });
  SmallVector<Value> results =
      mapShards(b, inputs, resultTypes, [&](ValueRange shards) {
        IRMapping mapping;
        mapping.map(tensors.getArrayRef(), shards);
        Operation *clone = b.clone(*op, mapping);
        for (Value result : clone->getResults())
          if (isPlaced(result.getType()))
            result.setType(getPlainType(result.getType()));
        return SmallVector<Value>(clone->getResults());
      });
  replaceWithMapped(b, op, results, shapes);
  return results;
}

void dtensor::runOnShards(Operation *op, TypeRange resultTypes,
                          Shapes &shapes) {
  SetVector<Value> tensors(op->operand_begin(), op->operand_end());
  tensors.remove_if([](Value v) { return !isa<TensorType>(v.getType()); });
  ImplicitLocOpBuilder b(op->getLoc(), op);
  auto buildBody = [&](ValueRange shards) {
    IRMapping mapping;
    mapping.map(tensors.getArrayRef(), shards);
    SmallVector<Value> results(b.clone(*op, mapping)->getResults());
    for (auto [result, type] : llvm::zip_equal(results, resultTypes))
      if (isPlaced(type))
        result.setType(getPlainType(getShardType(type)));
    return results;
  };
  replaceWithMapped(b, op,
                    mapShards(b, tensors.getArrayRef(), resultTypes, buildBody),
                    shapes);
}

void dtensor::passShardsOn(RedistributeOp redistribute, Shapes &shapes) {
  ImplicitLocOpBuilder b(redistribute.getLoc(), redistribute);
  Value passed =
      mapShards(b, redistribute.getInput(), redistribute.getType(),
                [](ValueRange shards) { return SmallVector<Value>(shards); })
          .front();
  setShape(passed, shapes.getShape(redistribute), shapes);
  redistribute.replaceAllUsesWith(passed);
  shapes.erase(redistribute);
}

//===----------------------------------------------------------------------===//
// Top-k
//===----------------------------------------------------------------------===//

static RankedTensorType withSize(Type type, unsigned dim, int64_t size) {
  SmallVector<int64_t> shape(cast<ShapedType>(type).getShape());
  shape[dim] = size;
  return getPlainType(type).clone(shape);
}

/// Pads each rank's shard along `dim` to the length of the largest, with values
/// that come last in the top-k's order.
static Value padShards(ImplicitLocOpBuilder &b, Value input, unsigned dim,
                       int64_t paddedSize, bool smallest, MeshAttr mesh,
                       Shapes &shapes) {
  auto type = cast<RankedTensorType>(input.getType());
  Layout layout = getLayout(type).reduced();
  RankedTensorType reduced = getPlacedType(type, mesh, layout);
  RankedTensorType padded =
      getPlacedType(withSize(type, dim, paddedSize), mesh, layout);
  Type element = type.getElementType();
  TypedAttr loser =
      getIdentity(smallest ? Reduction::Min : Reduction::Max, element);
  if (auto real = dyn_cast<FloatType>(element); real && smallest)
    loser = FloatAttr::get(real, APFloat::getQNaN(real.getFloatSemantics()));

  input = RedistributeOp::create(b, reduced, input,
                                 b.getStringAttr("the operand of a top-k"));
  SmallVector<AffineExpr> shape = shapes.getShape(input), paddedShape = shape;
  paddedShape[dim] = shapes.constant(paddedSize);
  auto pad = [&](ValueRange shards) -> SmallVector<Value> {
    SizeBuilder sizes(b, b.getLoc(), shapes);
    ShardBuilder shard(b, b.getLoc(), mesh);
    Value empty = tensor::EmptyOp::create(
        b, shard.shape(padded, sizes.build(padded, paddedShape)), element);
    Value scalar = arith::ConstantOp::create(b, loser);
    Value filled = linalg::FillOp::create(b, scalar, empty).result();
    SmallVector<OpFoldResult> zeros(type.getRank(), b.getIndexAttr(0));
    SmallVector<OpFoldResult> ones(type.getRank(), b.getIndexAttr(1));
    return {tensor::InsertSliceOp::create(
        b, shards.front(), filled, zeros,
        shard.shape(reduced, sizes.build(reduced, shape)), ones)};
  };
  Value result = mapShards(b, input, padded, pad).front();
  setShape(result, paddedShape, shapes);
  return result;
}

static ResultRange createTopK(ImplicitLocOpBuilder &b, Value input,
                              unsigned dim, int64_t k, bool smallest,
                              Shapes &shapes) {
  SmallVector<OpFoldResult> shape = shapes.buildShape(b, b.getLoc(), input);
  shape[dim] = b.getIndexAttr(k);
  SmallVector<Value> outputs = {
      tensor::EmptyOp::create(b, shape, getElementTypeOrSelf(input)),
      tensor::EmptyOp::create(b, shape, b.getI64Type())};
  return compute::TopKOp::create(b, ValueRange(outputs).getTypes(), input,
                                 outputs, dim, smallest)
      .getResults();
}

/// Builds an elementwise op on the integer tensors `inputs`.
static Value mapIndices(ImplicitLocOpBuilder &b, ValueRange inputs,
                        Shapes &shapes,
                        function_ref<Value(ValueRange)> compute) {
  RankedTensorType type = getPlainType(inputs.front().getType());
  Value empty = shapes.buildEmpty(b, b.getLoc(), inputs.front(), type);
  return buildElementwise(b, inputs, empty,
                          [&](ImplicitLocOpBuilder &, ValueRange elements) {
                            return compute(elements);
                          })
      .getResult(0);
}

LogicalResult dtensor::splitTopK(compute::TopKOp op, MeshAttr mesh,
                                 Shapes &shapes) {
  Value input = op.getInputs().front();
  if (!op.hasPureTensorSemantics())
    return failure();
  auto type = cast<RankedTensorType>(input.getType());
  unsigned dim = op.getDim();
  DimSplit split = getLayout(type).dims[dim];
  int64_t size = type.getDimSize(dim);
  int64_t k = cast<ShapedType>(op.getType(0)).getDimSize(dim);
  if (size == unknownSize || k == unknownSize ||
      llvm::is_contained(type.getShape(), 0))
    return failure();
  int64_t ranks = groupSize(mesh.getShape(), split.axes);
  int64_t chunk = maxExtent(split, size, mesh.getShape());
  bool even = isEven(split, size, mesh.getShape());
  // Ties go to the lower index, so the padding must come after all real
  // elements. With several axes, uneven shards would put padding between them.
  if (split.isWhole() || split.outer != 1 || k == 0 || ranks * k >= size ||
      (!even && split.axes.size() > 1))
    return failure();

  ImplicitLocOpBuilder b(op.getLoc(), op);
  bool smallest = op.getSmallest();
  if (!even)
    input = padShards(b, input, dim, ranks * chunk, smallest, mesh, shapes);
  SmallVector<OpFoldResult> byRank = shapes.buildShape(b, b.getLoc(), input);
  byRank[dim] = b.getIndexAttr(chunk);
  byRank.insert(byRank.begin() + dim, b.getIndexAttr(ranks));
  SmallVector<ReassociationIndices> groups(type.getRank());
  for (int64_t i : llvm::seq(type.getRank() + 1))
    groups[i > dim ? i - 1 : i].push_back(i);
  Value rows = tensor::ExpandShapeOp::create(
      b, getPlainType(type).clone(decomposeMixedValues(byRank).first), input,
      groups, byRank);

  auto candidates = llvm::map_to_vector(
      createTopK(b, rows, dim + 1, k, smallest, shapes),
      [&](Value result) -> Value {
        return tensor::CollapseShapeOp::create(b, result, groups);
      });
  ResultRange winners = createTopK(b, candidates[0], dim, k, smallest, shapes);
  Value withinShard =
      mapIndices(b, winners[1], shapes, [&](ValueRange elements) {
        SmallVector<Value> at;
        for (int64_t loop : llvm::seq(type.getRank()))
          at.push_back(linalg::IndexOp::create(b, loop));
        at[dim] = arith::IndexCastOp::create(b, b.getIndexType(), elements[0]);
        return tensor::ExtractOp::create(b, candidates[1], at);
      });
  Value indices = mapIndices(
      b, {winners[1], withinShard}, shapes, [&](ValueRange elements) {
        Value rank = arith::DivSIOp::create(
            b, elements[0], arith::ConstantIntOp::create(b, k, 64));
        Value offset = arith::MulIOp::create(
            b, rank, arith::ConstantIntOp::create(b, chunk, 64));
        return arith::AddIOp::create(b, offset, elements[1]);
      });
  replaceWith(b, op, {winners[0], indices}, shapes);
  return success();
}
