//===- Resharding.cpp - Costing and inserting redistributes ---------------===//

#include "Rules/Resharding.h"

#include "dtensor/Analysis/CostModels.h"
#include "dtensor/Dialect/DTensor/IR/ReduceType.h"
#include "dtensor/Support/ElementBytes.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::dtensor {

TensorOnMesh getTensorOnMesh(RankedTensorType placed) {
  return {placed.getShape(), getLayoutAttr(placed).getMesh().getShape(),
          getElementBytes(placed.getElementType())};
}

std::optional<Step> identifyStep(Type from, Type to) {
  TensorOnMesh tensor = getTensorOnMesh(cast<RankedTensorType>(from));
  return identifyStep(getLayout(from).canonical(tensor.shape, tensor.mesh),
                      getLayout(to).canonical(tensor.shape, tensor.mesh),
                      tensor);
}

bool isLocalReshard(Type from, Type to) {
  if (from == to)
    return true;
  std::optional<Step> step = identifyStep(from, to);
  return step && step->kind == StepKind::Local;
}

FailureOr<ReshardPlanner> ReshardPlanner::create(Operation *function,
                                                 Shapes &shapes) {
  FailureOr<CostModel> model = getCostModel(function);
  if (failed(model))
    return failure();
  return ReshardPlanner(function, shapes, std::move(*model));
}

double ReshardPlanner::getShardBytes(Value value, Type placed) {
  TensorOnMesh tensor = getTensorOnMesh(cast<RankedTensorType>(placed));
  auto bytes = static_cast<double>(tensor.elementBytes);
  for (int64_t extent : getLayout(placed).maxShardShape(
           shapes->getTypicalShape(value), tensor.mesh))
    bytes *= static_cast<double>(extent);
  return bytes;
}

const ReshardPlan *ReshardPlanner::plan(Value value, Type from, Type to) {
  auto placed = cast<RankedTensorType>(from);
  RankedTensorType typical = placed.hasStaticShape()
                                 ? placed
                                 : placed.clone(shapes->getTypicalShape(value));
  auto [entry, isNew] = plans.try_emplace({from, to, typical});
  if (!isNew)
    return entry->second.get();
  TensorOnMesh tensor = getTensorOnMesh(placed);
  tensor.typicalShape = typical.getShape();
  if (hasPendingSum(from))
    tensor.elementBytes =
        getElementBytes(getReduceType(function, placed.getElementType()));
  if (std::optional<ReshardPlan> plan =
          planReshard(getLayout(from), getLayout(to), tensor, model))
    entry->second = std::make_unique<ReshardPlan>(std::move(*plan));
  return entry->second.get();
}

double ReshardPlanner::seconds(Value tensor, Type from, Type to) {
  constexpr double localCopy = 1e-12, impossible = 1e30;
  if (from == to)
    return 0;
  const ReshardPlan *found = plan(tensor, from, to);
  return found ? found->seconds + localCopy : impossible;
}

double ReshardPlanner::secondsToReduce(Value tensor, Type placed) {
  return seconds(tensor, placed, getReducedType(placed));
}

RedistributeOp getOnlyRedistribute(Value value) {
  return value.hasOneUse() ? dyn_cast<RedistributeOp>(*value.user_begin())
                           : RedistributeOp();
}

bool isReduction(RedistributeOp redistribute) {
  RankedTensorType from = redistribute.getInput().getType();
  return getLayout(from).isPartial() &&
         !getLayout(redistribute.getType()).isPartial() &&
         isLocalReshard(getReducedType(from), redistribute.getType());
}

bool hasPendingSum(Type placed) {
  return llvm::any_of(getLayout(placed).partials, [](auto kind) {
    return kind == Reduction::Sum || kind == Reduction::Avg;
  });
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

SmallVector<RedistributeOp> reshard(Operation *op, const ShardingRule &rule,
                                    const OpSharding &sharding,
                                    Shapes &shapes) {
  OpBuilder builder(op);
  Location loc = op->getLoc();
  for (auto [operand, type] :
       llvm::zip_equal(rule.operands, sharding.operands)) {
    Value value = operand.use->get();
    if (value.getType() == type)
      continue;
    Value remade = operand.isRead
                       ? rematerialize(builder, value, type, shapes)
                       : shapes.buildEmpty(builder, loc, value, type);
    operand.use->set(remade ? remade
                            : RedistributeOp::create(builder, loc, type, value,
                                                     StringAttr()));
  }
  builder.setInsertionPointAfter(op);
  SmallVector<RedistributeOp> redistributesBack;
  for (auto [result, type] :
       llvm::zip_equal(op->getResults(), sharding.results)) {
    if (result.getType() == type)
      continue;
    // A redistribute accepts any layout, so it needs no conversion back.
    if (!llvm::all_of(result.getUsers(), llvm::IsaPred<RedistributeOp>)) {
      auto back = RedistributeOp::create(builder, loc, result.getType(), result,
                                         StringAttr());
      result.replaceAllUsesExcept(back, back);
      redistributesBack.push_back(back);
    }
    result.setType(type);
  }
  return redistributesBack;
}

void hoistSlices(Operation *op, Shapes &shapes) {
  SmallVector<Type> hints(op->getNumResults());
  for (OpOperand &use : op->getUses()) {
    auto redistribute = dyn_cast<RedistributeOp>(use.getOwner());
    if (!redistribute ||
        !isLocalReshard(use.get().getType(), redistribute.getType()))
      return;
    // Making the result partial earlier would save no work, so only the slicing
    // is hoisted.
    hints[cast<OpResult>(use.get()).getResultNumber()] =
        getReducedType(redistribute.getType());
  }
  std::optional<ShardingRule> rule = op->use_empty() || isPinned(op)
                                         ? std::nullopt
                                         : getShardingRule(op, shapes);
  if (!rule)
    return;

  auto isFree = [&](const OpSharding &sharding) {
    for (auto [operand, type] :
         llvm::zip_equal(rule->operands, sharding.operands))
      if (operand.isRead && !isLocalReshard(operand.use->get().getType(), type))
        return false;
    for (auto [result, type] :
         llvm::zip_equal(op->getResults(), sharding.results))
      for (Operation *user : result.getUsers())
        if (!isLocalReshard(result.getType(), type) ||
            !isLocalReshard(type, user->getResult(0).getType()))
          return false;
    return true;
  };
  std::optional<OpSharding> best;
  forEachSharding(op, *rule, hints, [&](const OpSharding &sharding) {
    if ((!best || sharding.parts > best->parts) && isFree(sharding))
      best = sharding;
  });
  if (!best || llvm::equal(best->results, op->getResultTypes()))
    return;

  reshard(op, *rule, *best, shapes);
}

} // namespace mlir::dtensor
