//===- OpTimes.cpp - How long sharded ops take ----------------------------===//

#include "Rules/OpTimes.h"

#include "Graph.h"
#include "dtensor/Analysis/Flops.h"
#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace mlir::dtensor {

bool isHeavy(Operation *op) {
  if (auto loops = dyn_cast<linalg::LinalgOp>(op))
    return loops.getNumReductionLoops() > 0 && loops.getNumDpsInputs() > 1;
  return compute::isAttention(op) ||
         isa<compute::GroupedMatmulOp, compute::ConvolutionOp>(op);
}

OpSharding getSharding(Operation *op, const ShardingRule &rule) {
  OpSharding sharding;
  for (const ShardingRule::Operand &operand : rule.operands)
    sharding.operands.push_back(
        cast<RankedTensorType>(operand.use->get().getType()));
  for (Type type : op->getResultTypes())
    sharding.results.push_back(cast<RankedTensorType>(type));
  return sharding;
}

double getHeavySeconds(Operation *op, const ShardingRule &rule,
                       const OpSharding &sharding, Shapes &shapes,
                       ReshardPlanner &planner) {
  double operations = countFlops(op, [&](Value tensor, int64_t dim) {
    return static_cast<double>(
        shapes.evaluate(shapes.getSize(tensor, dim), Sizes::Sample::Typical));
  });
  // A wider result is an accumulator, which is rounded before it is stored.
  int64_t elementBytes = getTensorOnMesh(sharding.operands[0]).elementBytes;
  double bytes = 0, share = 1;
  auto add = [&](Value tensor, RankedTensorType type) {
    double held = planner.getShardBytes(tensor, type);
    Type whole = getReplicatedType(type, getLayoutAttr(type).getMesh());
    share = std::min(
        share, held / std::max(planner.getShardBytes(tensor, whole), 1.0));
    bytes += held * std::min(1.0, static_cast<double>(elementBytes) /
                                      static_cast<double>(
                                          getTensorOnMesh(type).elementBytes));
  };
  for (auto [operand, type] : llvm::zip_equal(rule.operands, sharding.operands))
    if (!operand.tiedResult)
      add(operand.use->get(), type);
  for (auto [result, type] :
       llvm::zip_equal(op->getResults(), sharding.results))
    add(result, type);
  return planner.getModel().getMatmulSeconds(operations * share, bytes,
                                             elementBytes);
}

double getPackingSeconds(Value tensor, Type from, Type to,
                         ReshardPlanner &planner) {
  return planner.getModel().getMemorySeconds(
      2 * (planner.getShardBytes(tensor, from) +
           planner.getShardBytes(tensor, to)));
}

} // namespace mlir::dtensor
