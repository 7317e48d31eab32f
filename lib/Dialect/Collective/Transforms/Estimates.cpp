//===- Estimates.cpp - The time and memory of a per-rank program ----------===//

#include "Estimates.h"

#include "dtensor/Analysis/CostModels.h"
#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "dtensor/Support/ElementBytes.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;
using namespace mlir::collective;
using dtensor::Shapes;

bool collective::isUniform(func::FuncOp function) {
  return function->hasAttr(attr_names::uniform) &&
         function.getBody().hasOneBlock() &&
         dtensor::getEnclosingMesh(function);
}

WaitOp collective::getOnlyWait(Operation *start) {
  if (!isa<StartOpInterface>(start) || !start->hasOneUse())
    return nullptr;
  auto wait = dyn_cast<WaitOp>(*start->user_begin());
  return wait && wait.getResult() && wait.getKept().empty() &&
                 wait->getBlock() == start->getBlock()
             ? wait
             : nullptr;
}

bool collective::isHeavy(Operation *op) {
  if (auto structured = dyn_cast<linalg::LinalgOp>(op))
    return structured.getNumDpsInputs() > 1 &&
           structured.getNumReductionLoops() > 0;
  return isa_and_present<compute::ComputeDialect>(op->getDialect());
}

SmallVector<Value> collective::getValuesUsed(Operation *op) {
  SmallVector<Value> values(op->getOperands());
  visitUsedValuesDefinedAbove(
      op->getRegions(), [&](OpOperand *use) { values.push_back(use->get()); });
  return values;
}

//===----------------------------------------------------------------------===//
// Time
//===----------------------------------------------------------------------===//

/// Looks through casts, reshapes and slices to the tensor beneath them.
static Value skipViews(Value value) {
  while (isa_and_present<tensor::CastOp, tensor::CollapseShapeOp,
                         tensor::ExpandShapeOp, tensor::ExtractSliceOp>(
      value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

Estimates::Estimates(func::FuncOp function, dtensor::CostModel model)
    : function(function), shapes(function), model(std::move(model)) {
  for (Value result : function.front().getTerminator()->getOperands())
    results.insert(skipViews(result));
}

FailureOr<Estimates> Estimates::create(func::FuncOp function, bool isForGpu) {
  FailureOr<dtensor::CostModel> model =
      dtensor::getCostModel(function, isForGpu);
  if (failed(model))
    return failure();
  return Estimates(function, std::move(*model));
}

Delay Estimates::getDelay(StartOpInterface start) {
  return model.getDelay(dtensor::getStepKind(start), getGroupAxes(start),
                        getBytes(start.getInput()));
}

double Estimates::countFlops(Operation *op) {
  if (auto structured = dyn_cast<linalg::LinalgOp>(op)) {
    double flops = 2;
    for (unsigned loop : llvm::seq(structured.getNumLoops())) {
      Value operand;
      unsigned dim = 0;
      if (succeeded(
              structured.mapIterationSpaceDimToOperandDim(loop, operand, dim)))
        flops *= getExtent(operand, dim);
    }
    return flops;
  }
  if (auto convolution = dyn_cast<compute::ConvolutionOp>(op)) {
    // Each element of the output meets all the weights of its channel.
    compute::ConvolutionOperands operands(convolution);
    Value weight = operands.weight.get();
    return 2 * getElements(operands.output.get()) * getElements(weight) /
           std::max(getExtent(weight, 0) * getExtent(weight, 1), 1.0);
  }
  if (!isa<compute::GroupedMatmulOp, compute::AttentionOp,
           compute::AttentionBackwardOp>(op))
    return 0;
  // A grouped matmul multiplies each left element with each right column.
  // Attention multiplies each query element with each key, in two matmuls for
  // the forward and five for the backward.
  Value right = op->getOperand(1);
  double left = getElements(op->getOperand(0));
  if (isa<compute::GroupedMatmulOp>(op))
    return 2 * left *
           getExtent(right, cast<ShapedType>(right.getType()).getRank() - 1);
  return (isa<compute::AttentionOp>(op) ? 4 : 10) * left * getExtent(right, 2);
}

double Estimates::getSeconds(Operation *op) {
  if (!isHeavy(op))
    return 0;
  double bytes = 0;
  for (Value operand : op->getOperands())
    bytes += getBytes(operand);
  return model.getMatmulSeconds(
      countFlops(op), bytes,
      dtensor::getElementBytes(getElementTypeOrSelf(op->getOperand(0))));
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

/// The range of `index` over all ranks, at the typical sizes.
std::optional<ConstantIntRanges> Estimates::findRange(Value index) {
  if (auto known = ranges.find(index); known != ranges.end())
    return known->second;
  std::optional<ConstantIntRanges> range;
  AffineExpr size = index.getType().isIndex() ? shapes.lift(index) : nullptr;
  if (size && Shapes::dependsOnlyOnSizes(size)) {
    range = ConstantIntRanges::constant(APInt(
        IndexType::kInternalStorageBitWidth,
        shapes.evaluate(size, Shapes::Sample::Typical), /*isSigned=*/true));
  } else if (auto op = index.getDefiningOp<InferIntRangeInterface>();
             op && llvm::all_of(op->getOperandTypes(), [](Type type) {
               return type.isIntOrIndex();
             })) {
    SmallVector<ConstantIntRanges> operands;
    for (Value operand : op->getOperands())
      if (std::optional<ConstantIntRanges> its = findRange(operand))
        operands.push_back(*its);
    if (operands.size() == op->getNumOperands())
      op.inferResultRangesFromOptional(
          llvm::to_vector_of<IntegerValueRange>(operands),
          [&](Value result, const IntegerValueRange &its) {
            if (result == index && !its.isUninitialized())
              range = its.getValue();
          });
  }
  return ranges[index] = range;
}

std::optional<int64_t> Estimates::findArgumentExtent(BlockArgument argument,
                                                     int64_t dim) {
  unsigned index = argument.getArgNumber();
  auto global =
      function.getArgAttrOfType<TypeAttr>(index, dtensor::attr_names::global);
  if (!global)
    return std::nullopt;
  SmallVector<int64_t> shape(cast<ShapedType>(global.getValue()).getShape());
  if (auto symbolic = function.getArgAttrOfType<AffineMapAttr>(
          index, dtensor::attr_names::shape))
    for (auto [size, expr] :
         llvm::zip_equal(shape, symbolic.getValue().getResults()))
      size =
          std::max<int64_t>(shapes.evaluate(expr, Shapes::Sample::Typical), 0);
  if (ShapedType::isDynamicShape(shape))
    return std::nullopt;
  return dtensor::getLayout(global.getValue())
      .maxShardShape(shape,
                     dtensor::getEnclosingMesh(function).getShape())[dim];
}

/// The largest size that dimension `dim` of `tensor` has on any rank.
std::optional<int64_t> Estimates::findExtent(Value tensor, int64_t dim) {
  AffineExpr size = shapes.getSize(tensor, dim);
  DenseMap<AffineExpr, AffineExpr> largest;
  WalkResult walk = size.walk([&](AffineExpr part) {
    auto identifier = dyn_cast<AffineDimExpr>(part);
    if (!identifier)
      return WalkResult::advance();
    auto [value, itsDim] = shapes.getUnknown(identifier);
    std::optional<int64_t> most;
    if (!itsDim) {
      if (std::optional<ConstantIntRanges> range = findRange(value))
        most = range->smax().getSExtValue();
    } else if (auto argument = dyn_cast<BlockArgument>(value)) {
      most = findArgumentExtent(argument, *itsDim);
    }
    if (!most)
      return WalkResult::interrupt();
    largest[part] = shapes.constant(*most);
    return WalkResult::advance();
  });
  if (walk.wasInterrupted())
    return std::nullopt;
  return std::max<int64_t>(
      shapes.evaluate(size.replace(largest), Shapes::Sample::Typical), 0);
}

double Estimates::getExtent(Value tensor, int64_t dim) {
  return static_cast<double>(findExtent(tensor, dim).value_or(1));
}

double Estimates::getElements(Value tensor) {
  auto type = dyn_cast<RankedTensorType>(tensor.getType());
  if (!type)
    return 0;
  double elements = 1;
  for (int64_t dim : llvm::seq(type.getRank()))
    elements *= getExtent(tensor, dim);
  return elements;
}

double Estimates::getBytes(Value tensor) {
  return getElements(tensor) * static_cast<double>(dtensor::getElementBytes(
                                   getElementTypeOrSelf(tensor)));
}

double Estimates::getMostBytes(Value tensor) {
  for (int64_t dim : llvm::seq(cast<ShapedType>(tensor.getType()).getRank()))
    if (!findExtent(tensor, dim))
      return std::numeric_limits<double>::infinity();
  return getBytes(tensor);
}

Value Estimates::getTemporary(Value value) {
  if (!isa<RankedTensorType>(value.getType()))
    return nullptr;
  value = skipViews(value);
  Operation *source = value.getDefiningOp();
  // An empty or filled destination is rebuilt where it is used, so it holds no
  // memory in between.
  if (!source || isa<tensor::EmptyOp, linalg::FillOp>(source) ||
      source->hasTrait<OpTrait::ConstantLike>() || results.contains(value))
    return nullptr;
  return value;
}

SmallVector<Value> HeldMemory::findTemporaries(Operation *op) {
  SmallVector<Value> touched = getValuesUsed(op);
  llvm::append_range(touched, op->getResults());
  if (auto wait = dyn_cast<WaitOp>(op))
    touched.push_back(wait.getStart().getInput());
  SmallVector<Value> temporaries;
  for (Value value : touched)
    if (Value temporary = estimates->getTemporary(value);
        temporary && !llvm::is_contained(temporaries, temporary))
      temporaries.push_back(temporary);
  return temporaries;
}

LogicalResult HeldMemory::hold(Operation *op) {
  SmallVector<Value> temporaries = findTemporaries(op);
  double total = bytes;
  for (Value temporary : temporaries)
    if (holders.lookup(temporary) == 0)
      total += estimates->getMostBytes(temporary);
  if (total > estimates->getMemoryBudget())
    return failure();
  bytes = total;
  for (Value temporary : temporaries)
    ++holders[temporary];
  return success();
}

void HeldMemory::release(Operation *op) {
  for (Value temporary : findTemporaries(op))
    if (--holders[temporary] == 0)
      bytes -= estimates->getMostBytes(temporary);
}
