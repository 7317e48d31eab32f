//===- WeightGraph.cpp - Sharded weights before propagation ---------------===//

#include "Weights/WeightGraph.h"

#include "Graph.h"
#include "dtensor/Dialect/DTensor/IR/Locations.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::dtensor;

RankedTensorType dtensor::getArrivingType(BlockArgument argument) {
  auto function = cast<func::FuncOp>(argument.getOwner()->getParentOp());
  auto type = cast<RankedTensorType>(argument.getType());
  if (Attribute layout =
          function.getArgAttr(argument.getArgNumber(), attr_names::layout))
    type = type.cloneWithEncoding(layout);
  MeshAttr mesh = getEnclosingMesh(function);
  if (!isPlaced(type))
    return getReplicatedType(type, mesh);
  return getPlacedType(
      type, mesh,
      resolvePlacements(getLayoutAttr(type).getPlacements().getValue(), type));
}

WeightGraph::WeightGraph(func::FuncOp function, const Repeats &repeats)
    : function(function), mesh(getEnclosingMesh(function)), shapes(function) {
  DenseSet<unsigned> written;
  for (unsigned index : llvm::seq(function.getNumResults()))
    if (auto tied = getIndex(function.getResultAttr(index, attr_names::writes)))
      written.insert(*tied);
  for (BlockArgument argument : function.getArguments()) {
    unsigned index = argument.getArgNumber();
    if (function.getArgAttr(index, attr_names::tangentOf))
      gradients.insert(argument);
    if (isa<TensorType>(argument.getType()) &&
        !function.getArgAttr(index, attr_names::parameter))
      activations.insert(argument);
    if (!isUnplaced(argument.getType()) || written.contains(index) ||
        !function.getArgAttr(index, attr_names::parameter) ||
        function.getArgAttr(index, attr_names::kept))
      continue;
    RankedTensorType type = getArrivingType(argument);
    if (type.hasStaticShape() && type.getNumElements() > 0 &&
        getLayout(type).isSharded() && !getLayout(type).isPartial()) {
      weights[argument] = type;
      derived.insert(argument);
    }
  }
  for (Operation &op : function.front()) {
    SetVector<Value> inputs = getInputs(&op);
    for (DenseSet<Value> *set : {&derived, &activations, &gradients})
      if (llvm::any_of(inputs,
                       [&](Value input) { return set->contains(input); }))
        set->insert_range(op.getResults());
  }
  for (RedistributeOp move : repeats.weights)
    weights[move] = move.getType();
  moves.insert_range(repeats.weights);
  moves.insert_range(repeats.gradients);
}

const ShardingRule *WeightGraph::getRule(Operation *op) {
  auto [entry, isNew] = rules.try_emplace(op);
  if (isNew)
    if (std::optional<ShardingRule> rule = getShardingRule(op, shapes))
      entry->second = std::make_unique<ShardingRule>(std::move(*rule));
  return entry->second.get();
}

bool dtensor::isPassThrough(Operation *op) {
  if (auto cast = dyn_cast<tensor::CastOp>(op))
    return getPlainType(cast.getSource().getType()) ==
           getPlainType(cast.getType());
  return isa<FromLocalOp, ToLocalOp, RedistributeOp>(op);
}

bool dtensor::reinterpretsShards(Operation *op) {
  auto fromLocal = dyn_cast<FromLocalOp>(op);
  if (!fromLocal || isGlobal(fromLocal.getInput().getType()))
    return false;
  auto toLocal = fromLocal.getInput().getDefiningOp<ToLocalOp>();
  return !toLocal || toLocal.getInput().getType() != fromLocal.getType();
}

void dtensor::setGlobalType(Value value, RankedTensorType type) {
  value.setType(type);
  for (Operation *user : value.getUsers())
    if (isa<ToLocalOp>(user))
      user->getResult(0).setType(getShardType(type));
}

RedistributeOp dtensor::moveWeight(OpBuilder &builder, Value weight,
                                   Value input, RankedTensorType type,
                                   StringRef purpose) {
  auto argument = cast<BlockArgument>(weight);
  auto function = cast<func::FuncOp>(argument.getOwner()->getParentOp());
  auto paths = function.getArgAttrOfType<ArrayAttr>(argument.getArgNumber(),
                                                    attr_names::parameter);
  StringRef path = cast<StringAttr>(paths[0]);
  StringRef module = path.contains('.') ? path.rsplit('.').first : "";
  return RedistributeOp::create(
      builder, inModule(weight.getLoc(), module), type, input,
      builder.getStringAttr("the weight '" + path + "', " + purpose));
}

Value dtensor::hideLayout(OpBuilder &builder, Value placed) {
  return tensor::CastOp::create(builder, placed.getLoc(),
                                getPlainType(placed.getType()), placed);
}
