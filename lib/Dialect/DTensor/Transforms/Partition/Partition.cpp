//===- Partition.cpp - From a global graph to a per-rank program ----------===//
//
// Rewrites a graph whose tensors all have layouts into the one program that
// every rank runs on its local shards. Most ops are cloned with local types. A
// redistribute becomes a collective (see LowerStep.h), and ops that depend on
// positions, such as slices and `linalg.index`, are offset by the rank's
// coordinates.
//
//===----------------------------------------------------------------------===//

#include "Graph.h"
#include "Partition/LowerStep.h"
#include "Rules/AttentionShards.h"
#include "Rules/Resharding.h"
#include "Rules/VerifyLayouts.h"
#include "SignatureAttrs.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "dtensor/Dialect/Utils/ShardBuilder.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/Transforms/RegionUtils.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_PARTITIONPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

static Type getLocalType(Type type) {
  if (isPlaced(type))
    type = getShardType(type);
  return isLocalShard(type) ? getPlainType(type) : type;
}

/// The placed type of an argument or result. For a local shard, that is the
/// type of its global tensor, or null if that cannot be derived.
static Type findGlobalType(Value value, Shapes &shapes) {
  if (!isLocalShard(value.getType()))
    return value.getType();
  if (auto toLocal = value.getDefiningOp<ToLocalOp>())
    return toLocal.getInput().getType();
  for (Operation *user : value.getUsers())
    if (auto fromLocal = dyn_cast<FromLocalOp>(user))
      return fromLocal.getType();
  auto shard = cast<RankedTensorType>(value.getType());
  LayoutAttr layout = getLayoutAttr(shard);
  SmallVector<int64_t> shape;
  for (auto [dim, size] : llvm::enumerate(shapes.getShape(value))) {
    if (!Shapes::dependsOnlyOnSizes(size))
      return {};
    auto constant = dyn_cast<AffineConstantExpr>(size);
    shape.push_back(constant && !shard.isDynamicDim(dim) ? constant.getValue()
                                                         : unknownSize);
  }
  return RankedTensorType::getChecked([&] { return emitError(value.getLoc()); },
                                      ArrayRef(shape), shard.getElementType(),
                                      layout);
}

namespace {
/// Builds the per-rank body in a second block, then drops the global one.
class Partitioner {
public:
  Partitioner(func::FuncOp function, Shapes &shapes)
      : function(function), shapes(shapes), mesh(getEnclosingMesh(function)),
        b(function.getLoc(), function) {}

  LogicalResult run();

private:
  ShardBuilder self() { return {b, b.getLoc(), mesh}; }
  Value cast(Value value, Type type) {
    return value.getType() == type ? value
                                   : tensor::CastOp::create(b, type, value);
  }
  SmallVector<OpFoldResult> globalShape(Value placed) {
    return sizeBuilder->build(llvm::cast<ShapedType>(placed.getType()),
                              shapes.getShape(placed));
  }
  SmallVector<OpFoldResult> localShape(Value placed) {
    return self().shape(llvm::cast<RankedTensorType>(placed.getType()),
                        globalShape(placed));
  }
  std::pair<DimSplit, OpFoldResult> getLoopSplit(linalg::LinalgOp op,
                                                 unsigned loop);
  LogicalResult recordGlobalTypes();
  LogicalResult partition(Operation *op);
  LogicalResult partitionRedistribute(RedistributeOp op);
  void partitionLocalMap(LocalMapOp op);
  Operation *cloneOnShards(Operation *op);
  void offsetIndices(linalg::LinalgOp op);
  void localizeGather(tensor::ExtractOp extract);
  template <typename OpT>
  std::pair<SmallVector<OpFoldResult>, SmallVector<OpFoldResult>>
  localizeSlice(OpT op, Value whole);

  func::FuncOp function;
  Shapes &shapes;
  MeshAttr mesh;
  ImplicitLocOpBuilder b;
  /// Maps each value of the global body to its per-rank counterpart.
  IRMapping shards;
  /// Builds size expressions at the start of the per-rank body.
  std::optional<SizeBuilder> sizeBuilder;
};
} // namespace

LogicalResult Partitioner::recordGlobalTypes() {
  Block &body = function.front();
  SignatureAttrs all(function);
  for (auto [values, side] :
       {std::pair(ValueRange(body.getArguments()), &all.arguments),
        std::pair(ValueRange(body.getTerminator()->getOperands()),
                  &all.results)}) {
    for (auto [value, attrs] : llvm::zip_equal(values, *side)) {
      if (!isa<TensorType>(value.getType()))
        continue;
      Type global = findGlobalType(value, shapes);
      if (!global)
        return emitError(value.getLoc())
               << "cannot tell which tensor " << value.getType()
               << " is a shard of; pass it to a from_local";
      attrs.set(attr_names::global, TypeAttr::get(global));
      if (llvm::cast<ShapedType>(global).hasStaticShape())
        continue;
      SmallVector<AffineExpr> shape = shapes.getShape(value);
      if (!llvm::all_of(shape, Shapes::dependsOnlyOnSizes))
        return emitError(value.getLoc())
               << "this local shard needs a 'dtensor.shape' that gives its "
                  "global shape";
      attrs.set(attr_names::shape, shapes.getShapeAttr(shape));
    }
  }
  return success();
}

LogicalResult Partitioner::partitionRedistribute(RedistributeOp op) {
  RankedTensorType from = op.getInput().getType();
  std::optional<Step> step = identifyStep(from, op.getType());
  if (!step)
    return emitError(op.getLoc())
           << "the redistribute from " << describeLayout(from) << " to "
           << describeLayout(op.getType())
           << " takes several steps; run --dtensor-plan-moves first";
  Value resharded = lowerStep(b, shards.lookup(op.getInput()), from,
                              globalShape(op), *step, op.getReasonAttr());
  shards.map(op.getResult(), cast(resharded, getLocalType(op.getType())));
  return success();
}

/// Turns a `local_map` into a `collective.local`. The casts to and from the
/// body's own shapes go inside it, since those shapes may differ between ranks.
void Partitioner::partitionLocalMap(LocalMapOp op) {
  auto local = collective::LocalOp::create(
      b, llvm::map_to_vector(op.getResultTypes(), getLocalType),
      llvm::map_to_vector(op.getInputs(),
                          [&](Value input) { return shards.lookup(input); }));
  shards.map(op.getResults(), local.getResults());

  OpBuilder::InsertionGuard guard(b);
  Block &body = *op.getBody();
  Block *inside = b.createBlock(&local.getRegion());
  for (auto [argument, input] :
       llvm::zip_equal(body.getArguments(), local.getInputs()))
    shards.map(argument, cast(inside->addArgument(input.getType(), b.getLoc()),
                              argument.getType()));
  for (Operation &inner : body.without_terminator())
    b.clone(inner, shards);
  SmallVector<Value> results;
  for (auto [yielded, type] : llvm::zip_equal(
           body.getTerminator()->getOperands(), local.getResultTypes()))
    results.push_back(cast(shards.lookup(yielded), type));
  collective::YieldOp::create(b, results);
}

Operation *Partitioner::cloneOnShards(Operation *op) {
  Operation *clone = b.clone(*op, shards);
  clone->removeDiscardableAttr(pinnedAttrName);
  for (Value result : clone->getResults())
    result.setType(getLocalType(result.getType()));
  return clone;
}

/// The split and the global size of the `loop`th loop, taken from a dimension
/// that the loop indexes.
std::pair<DimSplit, OpFoldResult> Partitioner::getLoopSplit(linalg::LinalgOp op,
                                                            unsigned loop) {
  auto [operand, dim] = getIndexedDim(op, loop);
  return {getLayout(operand.getType()).dims[dim], globalShape(operand)[dim]};
}

/// Makes each `linalg.index` in the clone of `op` give the global index.
void Partitioner::offsetIndices(linalg::LinalgOp op) {
  op.getBlock()->walk([&](linalg::IndexOp index) {
    auto [split, size] = getLoopSplit(op, index.getDim());
    if (split.isWhole() || index->getParentOfType<linalg::LinalgOp>() != op)
      return;
    Operation *clone = shards.lookup(index.getOperation());
    b.setInsertionPoint(clone);
    Value local = linalg::IndexOp::create(b, index.getDim());
    Value global = self().toGlobal(split, size, local);
    clone->getResult(0).replaceAllUsesWith(global);
    clone->erase();
  });
}

/// Makes the clone of `extract` read this rank's shard, and give zero for an
/// element that another rank holds.
void Partitioner::localizeGather(tensor::ExtractOp extract) {
  RankedTensorType type = extract.getTensor().getType();
  if (!isPlaced(type) || !getLayout(type).isSharded())
    return;
  auto clone = llvm::cast<tensor::ExtractOp>(shards.lookup(&*extract));
  auto owner = extract->getParentOfType<linalg::LinalgOp>();
  b.setInsertionPoint(clone);
  ShardBuilder me = self();
  Layout layout = getLayout(type);
  SmallVector<Value> indices(clone.getIndices());
  SmallVector<OpFoldResult> shape = globalShape(extract.getTensor());
  Value isHeld;
  for (auto [index, original, split, size] :
       llvm::zip_equal(indices, extract.getIndices(), layout.dims, shape)) {
    if (split.isWhole())
      continue;
    auto loop = original.getDefiningOp<linalg::IndexOp>();
    if (loop && getLoopSplit(owner, loop.getDim()).first == split) {
      index = linalg::IndexOp::create(b, loop.getDim());
      continue;
    }
    Value holds = me.holds(split, size, index);
    isHeld = isHeld ? arith::AndIOp::create(b, isHeld, holds) : holds;
    index = me.toLocal(split, size, index);
  }
  auto read = [&]() -> Value {
    return tensor::ExtractOp::create(b, clone.getTensor(), indices);
  };
  clone.getResult().replaceAllUsesWith(
      buildGuarded(b, isHeld, read, b.getZeroAttr(type.getElementType())));
  clone.erase();
}

/// The offsets and sizes of a slice within this rank's shard of `whole`. The
/// sharding rule lets a dimension be split only if the slice takes whole slabs
/// of it.
template <typename OpT>
std::pair<SmallVector<OpFoldResult>, SmallVector<OpFoldResult>>
Partitioner::localizeSlice(OpT op, Value whole) {
  SmallVector<OpFoldResult> offsets = op.getMixedOffsets();
  SmallVector<OpFoldResult> sizes = op.getMixedSizes();
  ShardBuilder me = self();
  auto type = llvm::cast<RankedTensorType>(whole.getType());
  Layout layout = getLayout(type);
  for (auto [dim, split] : llvm::enumerate(layout.dims)) {
    if (type.isDynamicDim(dim) && !split.isWhole()) {
      sizes[dim] = localShape(whole)[dim];
      continue;
    }
    for (OpFoldResult *bound : {&offsets[dim], &sizes[dim]}) {
      if (auto value = dyn_cast<Value>(*bound)) {
        *bound = shards.lookup(value);
      } else if (!split.isWhole()) {
        int64_t slab = type.getDimSize(dim) / split.outer;
        int64_t length =
            llvm::cast<IntegerAttr>(llvm::cast<Attribute>(*bound)).getInt();
        *bound =
            length == 0
                ? b.getIndexAttr(0)
                : me.extent({split.axes, length / slab, split.unit}, *bound);
      }
    }
  }
  return {offsets, sizes};
}

LogicalResult Partitioner::partition(Operation *op) {
  if (auto redistribute = dyn_cast<RedistributeOp>(op))
    return partitionRedistribute(redistribute);
  // Build each size from its expression, so that equal sizes are one value and
  // later passes can see that they are equal.
  if (op->getNumOperands() > 0 && op->getNumResults() == 1 &&
      op->getResultTypes().front().isIndex()) {
    if (AffineExpr size = shapes.lift(op->getResult(0));
        Shapes::dependsOnlyOnSizes(size)) {
      shards.map(op->getResult(0), sizeBuilder->build(size));
      return success();
    }
  }
  auto strides = [&](auto slice) {
    SmallVector<OpFoldResult> mapped = slice.getMixedStrides();
    for (OpFoldResult &stride : mapped)
      if (auto value = dyn_cast<Value>(stride))
        stride = shards.lookup(value);
    return mapped;
  };
  auto replaceBy = [&](Value shard) { shards.map(op->getResult(0), shard); };
  auto localType = [&] {
    return llvm::cast<RankedTensorType>(getLocalType(op->getResultTypes()[0]));
  };
  TypeSwitch<Operation *>(op)
      .Case<FromLocalOp, ToLocalOp>(
          [&](auto same) { replaceBy(shards.lookup(same.getInput())); })
      .Case([&](LocalMapOp map) { partitionLocalMap(map); })
      .Case([&](tensor::EmptyOp empty) {
        replaceBy(tensor::EmptyOp::create(b, localShape(empty),
                                          empty.getType().getElementType()));
      })
      .Case([&](tensor::ExpandShapeOp expand) {
        replaceBy(tensor::ExpandShapeOp::create(
            b, localType(), shards.lookup(expand.getSrc()),
            expand.getReassociationIndices(), localShape(expand)));
      })
      .Case([&](tensor::ExtractSliceOp slice) {
        auto [offsets, sizes] = localizeSlice(slice, slice.getSource());
        replaceBy(tensor::ExtractSliceOp::create(
            b, localType(), shards.lookup(slice.getSource()), offsets, sizes,
            strides(slice)));
      })
      .Case([&](tensor::InsertSliceOp slice) {
        auto [offsets, sizes] = localizeSlice(slice, slice.getDest());
        replaceBy(tensor::InsertSliceOp::create(
            b, shards.lookup(slice.getSource()), shards.lookup(slice.getDest()),
            offsets, sizes, strides(slice)));
      })
      .Case([&](linalg::LinalgOp structured) {
        cloneOnShards(op);
        OpBuilder::InsertionGuard guard(b);
        offsetIndices(structured);
        op->walk([&](tensor::ExtractOp extract) { localizeGather(extract); });
      })
      .Case<compute::AttentionOp, compute::AttentionBackwardOp>([&](auto) {
        localizeAttention(cloneOnShards(op), op->getResultTypes().front(),
                          globalShape(op->getResult(0)));
      })
      .Default([&](Operation *) { cloneOnShards(op); });
  return success();
}

/// Hoists the index arithmetic that depends only on the coordinates and the
/// sizes out of all regions, to the start of `body`.
static void gatherPrologue(Block &body, ValueRange sizes) {
  DenseSet<Value> prologue(llvm::from_range, sizes);
  SmallVector<Operation *> order;
  body.walk([&](Operation *op) {
    bool isIndexMath =
        isa<collective::CoordinateOp>(op) ||
        (isa_and_present<arith::ArithDialect>(op->getDialect()) && isPure(op) &&
         (isa<arith::CmpIOp>(op) || op->getResultTypes().front().isIndex()));
    if (isIndexMath && llvm::all_of(op->getOperands(), [&](Value operand) {
          return prologue.contains(operand);
        })) {
      prologue.insert_range(op->getResults());
      order.push_back(op);
    }
  });
  for (Operation *op : llvm::reverse(order)) {
    if (op->use_empty())
      op->erase();
    else
      op->moveBefore(&body, body.begin());
  }
}

/// Isolates the body of `local`: the scalars that it uses from above become
/// operands.
static void isolate(collective::LocalOp local) {
  SetVector<Value> scalars;
  getUsedValuesDefinedAbove(local.getRegion(), local.getRegion(), scalars);
  for (Value scalar : scalars) {
    Value argument =
        local.getBody()->addArgument(scalar.getType(), scalar.getLoc());
    replaceAllUsesInRegionWith(scalar, argument, local.getRegion());
    local.getInputsMutable().append(scalar);
  }
}

LogicalResult Partitioner::run() {
  if (failed(recordGlobalTypes()))
    return failure();
  Block &global = function.front();
  Block *local = b.createBlock(&function.getBody(), function.end());
  for (BlockArgument argument : global.getArguments())
    shards.map(argument, local->addArgument(getLocalType(argument.getType()),
                                            argument.getLoc()));
  ValueRange sizes = local->getArguments().take_back(getNumSizes(function));
  sizeBuilder.emplace(OpBuilder(arith::ConstantIndexOp::create(b, 0)),
                      function.getLoc(), shapes, sizes);
  for (Operation &op : global) {
    b.setLoc(op.getLoc());
    if (failed(partition(&op)))
      return failure();
  }
  global.erase();
  gatherPrologue(*local, sizes);
  local->walk(isolate);
  updateSignature(function);
  function->setAttr(attr_names::perRank, b.getUnitAttr());
  function->setAttr(collective::attr_names::uniform, b.getUnitAttr());
  function->removeAttr(attr_names::strict);
  return success();
}

namespace {
struct PartitionPass : dtensor::impl::PartitionPassBase<PartitionPass> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!isGlobalGraph(function))
      return;
    Shapes shapes(function);
    if (failed(verifyLayouts(function, shapes)) ||
        failed(Partitioner(function, shapes).run()))
      signalPassFailure();
  }
};
} // namespace
