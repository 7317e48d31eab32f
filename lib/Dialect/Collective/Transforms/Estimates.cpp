//===- Estimates.cpp - The time and memory of a per-rank program ----------===//

#include "Estimates.h"

#include "dtensor/Analysis/CostModels.h"
#include "dtensor/Analysis/Flops.h"
#include "dtensor/Dialect/Compute/IR/Compute.h"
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
    : shapes(std::make_unique<Shapes>(function)), bounds(function, *shapes),
      model(std::move(model)) {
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
  return dtensor::countFlops(
      op, [&](Value tensor, int64_t dim) { return getExtent(tensor, dim); });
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

double Estimates::getExtent(Value tensor, int64_t dim) {
  return static_cast<double>(bounds.getTypicalMaxSize(tensor, dim).value_or(1));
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
    if (!bounds.getTypicalMaxSize(tensor, dim))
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
