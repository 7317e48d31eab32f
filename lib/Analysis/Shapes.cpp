//===- Shapes.cpp - Dynamic sizes as symbolic expressions -----------------===//

#include "dtensor/Analysis/Shapes.h"

#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::dtensor;

static bool isSizeType(Type type) {
  return type.isIndex() || type.isSignlessInteger(64);
}

Shapes::Shapes(func::FuncOp function) : Sizes(function), function(function) {
  for (auto [index, size] : llvm::enumerate(getArguments()))
    known[size] = {getAffineSymbolExpr(index, function.getContext())};
  // Filling the cache in program order keeps the recursion shallow.
  for (Operation &op : function.front()) {
    for (Value result : op.getResults()) {
      auto type = dyn_cast<ShapedType>(result.getType());
      if (type && type.hasRank() && !type.hasStaticShape())
        getShape(result);
      else if (isSizeType(result.getType()))
        lift(result);
    }
  }
}

AffineExpr Shapes::addUnknown(Value value, std::optional<int64_t> dim) {
  unknowns.push_back({value, dim});
  return getAffineDimExpr(unknowns.size() - 1, value.getContext());
}

void Shapes::erase(Operation *op) {
  op->walk([&](Operation *nested) {
    for (Value result : nested->getResults())
      known.erase(result);
    for (Region &region : nested->getRegions())
      for (Block &block : region)
        for (Value argument : block.getArguments())
          known.erase(argument);
  });
  op->erase();
}

//===----------------------------------------------------------------------===//
// Indices
//===----------------------------------------------------------------------===//

AffineExpr Shapes::lift(OpFoldResult index) {
  if (std::optional<int64_t> value = getConstantIntValue(index))
    return constant(*value);
  auto value = cast<Value>(index);
  if (auto found = known.find(value); found != known.end())
    return found->second.front();
  AffineExpr expr = deriveIndex(value);
  if (!expr)
    expr = addUnknown(value, std::nullopt);
  known[value] = {expr};
  return expr;
}

/// Returns the value of `condition` if it is the same for all values of the
/// sizes.
static std::optional<bool> decide(Value condition, Shapes &shapes) {
  using enum arith::CmpIPredicate;
  auto compare = condition.getDefiningOp<arith::CmpIOp>();
  if (!compare || !isSizeType(compare.getLhs().getType()))
    return std::nullopt;
  AffineExpr excess =
      shapes.lift(compare.getLhs()) - shapes.lift(compare.getRhs());
  arith::CmpIPredicate predicate = compare.getPredicate();
  if (!Shapes::dependsOnlyOnSizes(excess) ||
      !llvm::is_contained({eq, ne, slt, sle, sgt, sge}, predicate))
    return std::nullopt;
  // Collect the comparison's result for each sign that lhs - rhs can have.
  SmallVector<bool, 3> answers;
  if (!shapes.isNonNegative(excess))
    answers.push_back(llvm::is_contained({ne, slt, sle}, predicate));
  if (!shapes.isNonNegative(-excess))
    answers.push_back(llvm::is_contained({ne, sgt, sge}, predicate));
  if (!shapes.isNonNegative(excess - 1) && !shapes.isNonNegative(-excess - 1))
    answers.push_back(llvm::is_contained({eq, sle, sge}, predicate));
  if (answers.empty() || !llvm::all_equal(answers))
    return std::nullopt;
  return answers.front();
}

/// Derives the result of an `index_cast`, a `select` or an `extui`. torch-mlir
/// uses these to compute sizes in `i64`, with Python's rules for negative
/// indices.
static AffineExpr deriveChoice(Operation *op, Shapes &shapes) {
  Value source = op->getOperand(0);
  if (!isa<arith::IndexCastOp>(op)) {
    std::optional<bool> holds = decide(source, shapes);
    if (!holds)
      return nullptr;
    if (isa<arith::ExtUIOp>(op))
      return shapes.constant(*holds);
    source = op->getOperand(*holds ? 1 : 2);
  }
  if (!isSizeType(source.getType()))
    return nullptr;
  AffineExpr expr = shapes.lift(source);
  return Shapes::dependsOnlyOnSizes(expr) ? expr : nullptr;
}

AffineExpr Shapes::deriveIndex(Value index) {
  using namespace arith;
  Operation *op = index.getDefiningOp();
  if (isa_and_present<IndexCastOp, SelectOp, ExtUIOp>(op))
    return isSizeType(index.getType()) ? deriveChoice(op, *this) : nullptr;
  if (auto query = dyn_cast_if_present<ShapedDimOpInterface>(op)) {
    auto type = cast<ShapedType>(query.getShapedValue().getType());
    int64_t dim = getConstantIntValue(query.getDimension()).value_or(-1);
    if (!type.hasRank() || isLocalShard(type) || dim < 0 ||
        dim >= type.getRank())
      return nullptr;
    return getSize(query.getShapedValue(), dim);
  }
  if (!op || !isa_and_present<ArithDialect>(op->getDialect()) ||
      op->getNumOperands() != 2)
    return nullptr;
  AffineExpr lhs = lift(op->getOperand(0)), rhs = lift(op->getOperand(1));
  if (!dependsOnlyOnSizes(lhs) || !dependsOnlyOnSizes(rhs))
    return nullptr;
  if (isa<AddIOp, SubIOp>(op))
    return isa<AddIOp>(op) ? lhs + rhs : lhs - rhs;
  if (isa<MulIOp>(op))
    return lhs * rhs;
  if (isa<MinSIOp, MaxSIOp>(op))
    return isa<MinSIOp>(op) ? min(lhs, rhs) : max(lhs, rhs);
  if (isa<MinUIOp, MaxUIOp>(op) && isNonNegative(lhs) && isNonNegative(rhs))
    return isa<MinUIOp>(op) ? min(lhs, rhs) : max(lhs, rhs);

  if (auto divisor = dyn_cast<AffineConstantExpr>(rhs);
      divisor && divisor.getValue() < 1)
    return nullptr;
  if (isa<FloorDivSIOp, DivUIOp>(op))
    return lhs.floorDiv(rhs);
  if (isa<CeilDivSIOp, CeilDivUIOp>(op))
    return lhs.ceilDiv(rhs);
  if (isa<RemUIOp>(op))
    return lhs % rhs;
  if (!isa<DivSIOp, RemSIOp>(op))
    return nullptr;
  // Signed division and remainder round towards zero and the affine ones round
  // down, so treat the positive and the negative part separately.
  AffineExpr above = max(lhs, constant(0)), below = max(-lhs, constant(0));
  return isa<DivSIOp>(op) ? above.floorDiv(rhs) - below.floorDiv(rhs)
                          : above % rhs - below % rhs;
}

//===----------------------------------------------------------------------===//
// Tensors and buffers
//===----------------------------------------------------------------------===//

AffineExpr Shapes::getSize(Value shaped, int64_t dim) {
  auto type = cast<ShapedType>(shaped.getType());
  if (!type.isDynamicDim(dim)) {
    int64_t parts = isLocalShard(type)
                        ? groupSize(getLayoutAttr(type).getMesh().getShape(),
                                    getLayout(type).dims[dim].axes)
                        : 1;
    return constant(type.getDimSize(dim)) * parts;
  }
  auto entry = [&]() -> AffineExpr & {
    SmallVector<AffineExpr, 4> &shape = known[shaped];
    shape.resize(type.getRank());
    return shape[dim];
  };
  if (AffineExpr expr = entry())
    return expr;
  // Record the size as unknown while deriving it. A tangent takes its size from
  // a result, so the derivation may come back to this value.
  entry() = addUnknown(shaped, dim);
  auto argument = dyn_cast<BlockArgument>(shaped);
  if (AffineExpr expr = argument ? deriveArgument(argument, dim)
                                 : deriveResult(cast<OpResult>(shaped), dim))
    entry() = expr;
  return entry();
}

SmallVector<AffineExpr> Shapes::getShape(Value shaped) {
  return llvm::map_to_vector(
      llvm::seq(cast<ShapedType>(shaped.getType()).getRank()),
      [&](int64_t dim) { return getSize(shaped, dim); });
}

AffineExpr Shapes::deriveArgument(BlockArgument argument, int64_t dim) {
  unsigned index = argument.getArgNumber();
  if (auto map = dyn_cast<LocalMapOp>(argument.getOwner()->getParentOp())) {
    Value shard = map.getInputs()[index];
    return getLayout(shard.getType()).dims[dim].isWhole() ? getSize(shard, dim)
                                                          : nullptr;
  }
  // A tensor that a loop carries keeps its shape, which --flow-outline checks.
  Operation *parent = argument.getOwner()->getParentOp();
  if (auto loop = dyn_cast<scf::ForOp>(parent))
    return getSize(loop.getTiedLoopInit(argument)->get(), dim);
  if (auto loop = dyn_cast<scf::WhileOp>(parent))
    return getSize(argument.getOwner() == loop.getBeforeBody()
                       ? loop.getInits()[index]
                       : loop.getConditionOp().getArgs()[index],
                   dim);
  if (argument.getOwner() != &function.front())
    return nullptr;

  DictionaryAttr attrs = function.getArgAttrDict(index);
  if (!attrs)
    return nullptr;
  if (auto global = attrs.getAs<TypeAttr>(attr_names::global);
      global && !getLayout(global.getValue()).dims[dim].isWhole())
    return nullptr;
  if (auto shape = attrs.getAs<AffineMapAttr>(attr_names::shape))
    return shape.getValue().getResult(dim);

  std::optional<unsigned> result = getIndex(attrs.get(attr_names::tangentOf));
  Operation &terminator = function.front().back();
  if (!result || *result >= terminator.getNumOperands() ||
      function->hasAttr(attr_names::backward))
    return nullptr;
  Value output = terminator.getOperand(*result);
  auto type = dyn_cast<RankedTensorType>(output.getType());
  return type && dim < type.getRank() ? getSize(output, dim) : nullptr;
}

/// Derives the global size of a `local_map`'s result. If the dimension is
/// split, the size is known only when the body passes on the local size of an
/// operand's dimension that is split the same way.
AffineExpr Shapes::deriveMapped(OpResult shard, int64_t dim) {
  auto map = cast<LocalMapOp>(shard.getOwner());
  AffineExpr inside = getSize(
      map.getBody()->getTerminator()->getOperand(shard.getResultNumber()), dim);
  DimSplit split = getLayout(shard.getType()).dims[dim];
  if (split.isWhole())
    return inside;
  for (auto [argument, input] :
       llvm::zip_equal(map.getBody()->getArguments(), map.getInputs())) {
    Layout layout = getLayout(input.getType());
    for (auto [inputDim, inputSplit] : llvm::enumerate(layout.dims))
      if (inputSplit == split && !dependsOnlyOnSizes(inside) &&
          getSize(argument, inputDim) == inside)
        return getSize(input, inputDim);
  }
  return nullptr;
}

AffineExpr Shapes::deriveResult(OpResult result, int64_t dim) {
  auto type = cast<ShapedType>(result.getType());
  unsigned position = type.getDynamicDimIndex(dim);
  unsigned number = result.getResultNumber();
  auto sizeOf = [&](Value operand) {
    auto shaped = dyn_cast<ShapedType>(operand.getType());
    return shaped && shaped.hasRank() ? getSize(operand, dim) : nullptr;
  };
  return TypeSwitch<Operation *, AffineExpr>(result.getOwner())
      .Case<tensor::EmptyOp, tensor::SplatOp, memref::AllocOp>(
          [&](auto op) { return lift(op.getDynamicSizes()[position]); })
      .Case([&](tensor::GenerateOp op) {
        return lift(op.getDynamicExtents()[position]);
      })
      .Case<tensor::ExtractSliceOp, memref::SubViewOp, memref::ViewOp>(
          [&](auto op) { return lift(op.getSizes()[position]); })
      .Case<tensor::ExpandShapeOp, memref::ExpandShapeOp>([&](auto op) {
        return lift(getMixedValues(op.getStaticOutputShape(),
                                   op.getOutputShape(), op.getContext())[dim]);
      })
      .Case<tensor::CollapseShapeOp, memref::CollapseShapeOp>([&](auto op) {
        AffineExpr product = constant(1);
        ReassociationIndices group = op.getReassociationIndices()[dim];
        for (int64_t factor : group)
          product = product * getSize(op.getSrc(), factor);
        return product;
      })
      .Case([&](tensor::ReshapeOp op) {
        auto sizes = op.getShape().getDefiningOp<tensor::FromElementsOp>();
        AffineExpr size = sizes ? lift(sizes.getElements()[dim]) : nullptr;
        return size && dependsOnlyOnSizes(size) ? size : nullptr;
      })
      .Case([&](tensor::ConcatOp op) {
        AffineExpr sum = sizeOf(op.getInputs().front());
        if (op.getDim() == static_cast<uint64_t>(dim))
          for (Value input : op.getInputs().drop_front())
            sum = sum + sizeOf(input);
        return sum;
      })
      .Case([&](tensor::PadOp op) {
        return sizeOf(op.getSource()) + lift(op.getMixedLowPad()[dim]) +
               lift(op.getMixedHighPad()[dim]);
      })
      .Case([&](collective::WaitOp op) {
        // A collective only adds or removes a leading dimension.
        TypedValue<ShapedType> input = op.getStart().getInput();
        return getSize(input, dim + input.getType().getRank() - type.getRank());
      })
      .Case([&](FromLocalOp op) {
        auto shape = op->getAttrOfType<AffineMapAttr>(attr_names::shape);
        return shape ? shape.getValue().getResult(dim) : sizeOf(op.getInput());
      })
      .Case([&](scf::ForOp op) { return sizeOf(op.getInitArgs()[number]); })
      .Case([&](scf::WhileOp op) {
        return sizeOf(op.getConditionOp().getArgs()[number]);
      })
      .Case([&](scf::IfOp op) {
        return sizeOf(op.thenYield().getOperand(number));
      })
      .Case([&](flow::RunOp op) { return sizeOf(op.getOutputs()[number]); })
      .Case([&](LocalMapOp) { return deriveMapped(result, dim); })
      .Case<tensor::CastOp, memref::CastOp, ToLocalOp, RedistributeOp>(
          [&](Operation *op) { return sizeOf(op->getOperand(0)); })
      .Case([&](DestinationStyleOpInterface op) {
        return sizeOf(op.getTiedOpOperand(result)->get());
      })
      .Default([&](Operation *op) {
        return op->hasTrait<OpTrait::Elementwise>()
                   ? sizeOf(op->getOperands().back())
                   : nullptr;
      });
}

SmallVector<int64_t> Shapes::getTypicalShape(Value tensor) {
  SmallVector<int64_t> shape(cast<ShapedType>(tensor.getType()).getShape());
  for (auto [dim, size] : llvm::enumerate(shape))
    if (ShapedType::isDynamic(size))
      size = std::clamp<int64_t>(
          evaluate(getSize(tensor, dim), Sample::Typical), 0, int64_t{1} << 48);
  return shape;
}

SmallVector<OpFoldResult> Shapes::buildShape(OpBuilder &builder, Location loc,
                                             Value tensor) {
  return SizeBuilder(builder, loc, *this)
      .build(cast<ShapedType>(tensor.getType()), getShape(tensor));
}

Value Shapes::buildEmpty(OpBuilder &builder, Location loc, Value like,
                         Type type) {
  return tensor::EmptyOp::create(
      builder, loc, type,
      decomposeMixedValues(buildShape(builder, loc, like)).second);
}
