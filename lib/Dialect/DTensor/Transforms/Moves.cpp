//===- Moves.cpp - Pricing and making redistributes -----------------------===//

#include "Moves.h"

#include "Rules.h"
#include "dtensor/Dialect/DTensor/Transforms/CostModels.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::dtensor {

TensorOnMesh getTensorOnMesh(RankedTensorType placed) {
  Type element = placed.getElementType();
  unsigned bits = element.isIntOrFloat() ? element.getIntOrFloatBitWidth() : 64;
  return {placed.getShape(), getLayoutAttr(placed).getMesh().getShape(),
          llvm::divideCeilSigned(std::max(bits, 1U), 8)};
}

std::optional<Step> identifyStep(Type from, Type to) {
  TensorOnMesh tensor = getTensorOnMesh(cast<RankedTensorType>(from));
  return identifyStep(getLayout(from).canonical(tensor.shape, tensor.mesh),
                      getLayout(to).canonical(tensor.shape, tensor.mesh),
                      tensor);
}

bool isLocalMove(Type from, Type to) {
  if (from == to)
    return true;
  std::optional<Step> step = identifyStep(from, to);
  return step && step->kind == StepKind::Local;
}

FailureOr<MovePlanner> MovePlanner::create(Operation *function,
                                           Shapes &shapes) {
  FailureOr<CostModel> model = getCostModel(function);
  if (failed(model))
    return failure();
  MovePlanner planner(shapes);
  planner.model = std::move(*model);
  return planner;
}

const MovePlan *MovePlanner::plan(Value value, Type from, Type to) {
  auto placed = cast<RankedTensorType>(from);
  RankedTensorType typical = placed.hasStaticShape()
                                 ? placed
                                 : placed.clone(shapes->getTypicalShape(value));
  auto [entry, isNew] = plans.try_emplace({from, to, typical});
  if (!isNew)
    return entry->second.get();
  TensorOnMesh tensor = getTensorOnMesh(placed);
  tensor.typicalShape = typical.getShape();
  if (std::optional<MovePlan> plan =
          planMove(getLayout(from), getLayout(to), tensor, model))
    entry->second = std::make_unique<MovePlan>(std::move(*plan));
  return entry->second.get();
}

double MovePlanner::seconds(Value tensor, Type from, Type to) {
  constexpr double localCopy = 1e-12, impossible = 1e30;
  if (from == to)
    return 0;
  const MovePlan *found = plan(tensor, from, to);
  return found ? found->seconds + localCopy : impossible;
}

double MovePlanner::secondsToReduce(Value tensor, Type placed) {
  return seconds(tensor, placed, getReducedType(placed));
}

RedistributeOp getOnlyMove(Value value) {
  return value.hasOneUse() ? dyn_cast<RedistributeOp>(*value.user_begin())
                           : RedistributeOp();
}

bool isReduction(RedistributeOp move) {
  RankedTensorType from = move.getInput().getType();
  return getLayout(from).isPartial() &&
         !getLayout(move.getType()).isPartial() &&
         isLocalMove(getReducedType(from), move.getType());
}

RankedTensorType getReducedType(Type placed) {
  return getPlacedType(placed, getLayoutAttr(placed).getMesh(),
                       getLayout(placed).reduced());
}

Value rematerialize(OpBuilder &builder, Value value, RankedTensorType type,
                    Shapes &shapes) {
  auto makeEmpty = [&] {
    return shapes.buildEmpty(builder, value.getLoc(), value, type);
  };
  if (value.getDefiningOp<tensor::EmptyOp>())
    return makeEmpty();
  auto fill = value.getDefiningOp<linalg::FillOp>();
  std::optional<ShardingRule> rule =
      fill ? getShardingRule(fill, shapes) : std::nullopt;
  if (!rule)
    return {};
  bool isAllowed = false;
  forEachSharding(fill, *rule, type, [&](const OpSharding &sharding) {
    isAllowed |= sharding.results.front() == type;
  });
  if (!isAllowed)
    return {};
  return linalg::FillOp::create(builder, value.getLoc(), fill.value(),
                                makeEmpty())
      .result();
}

} // namespace mlir::dtensor
