//===- ReshardWeights.cpp - Moving weights instead of activations ---------===//
//
// If a plan's shards cut through heads, propagation redistributes activations
// in every layer, and each matmul waits for that. Weights are there from the
// start, so their collectives merge and overlap, or leave the program
// altogether if the caller keeps the results.
//
// The pass compares three graphs: the one that it is given, one with the splits
// of AlignShards.h, and one that first repeats key heads.
//
//===----------------------------------------------------------------------===//

#include "Graph.h"
#include "SignatureAttrs.h"
#include "Weights/AlignShards.h"
#include "Weights/RepeatKeyHeads.h"
#include "Weights/Trial.h"
#include "dtensor/Analysis/CostModels.h"
#include "dtensor/Analysis/ShardBytes.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_RESHARDWEIGHTSPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// The copies of weights may take this share of the parameters' memory, or what
/// the cost model lets scheduling take if that is more.
static constexpr double mostCopied = 0.5;

static bool fitsInMemory(WeightGraph &graph, const Alignment &alignment) {
  double held = 0, copied = 0;
  for (auto [weight, type] : graph.getWeights()) {
    bool isParameter = isa<BlockArgument>(weight);
    if (isParameter)
      held += getShardBytes(type);
    if (RankedTensorType aligned = alignment.lookup(weight))
      copied += getShardBytes(aligned);
    else if (!isParameter)
      copied += getShardBytes(type);
  }
  FailureOr<CostModel> model = getCostModel(graph.function);
  return succeeded(model) &&
         copied <= std::max(mostCopied * held,
                            static_cast<double>(model->scheduleMemory));
}

/// Fails if there is nothing to change, and may then have repeated key heads.
static LogicalResult reshardWeights(func::FuncOp function, bool repeatsKeys,
                                    bool keeps) {
  Repeats repeats = repeatsKeys ? repeatKeyHeads(function) : Repeats();
  if (repeatsKeys && repeats.weights.empty())
    return failure();
  WeightGraph graph(function, repeats);
  Alignment alignment = alignShards(graph);
  if ((!repeatsKeys && alignment.empty()) || !fitsInMemory(graph, alignment))
    return failure();

  SignatureAttrs attrs(function);
  keeps &= llvm::none_of(attrs.results, [](const NamedAttrList &result) {
    return result.get(attr_names::gradientOf);
  });
  for (auto [value, type] : alignment)
    if (!isa<BlockArgument>(value))
      setGlobalType(value, type);
  // In the order of the arguments, which is roughly that of their use.
  auto builder = OpBuilder::atBlockBegin(&function.front());
  for (auto [weight, arriving] : graph.getWeights()) {
    auto argument = dyn_cast<BlockArgument>(weight);
    RankedTensorType type = alignment.lookup(weight);
    if (!argument || !type)
      continue;
    if (keeps) {
      NamedAttrList &its = attrs.arguments[argument.getArgNumber()];
      its.set(attr_names::kept, getLayoutAttr(arriving));
      its.set(attr_names::layout, getLayoutAttr(type));
      continue;
    }
    RedistributeOp move = moveWeight(builder, weight, weight, type,
                                     "whose shards would cut through heads");
    weight.replaceAllUsesExcept(hideLayout(builder, move), move);
  }
  return success();
}

static bool hasShardedParameter(func::FuncOp function) {
  return llvm::any_of(function.getArguments(), [&](BlockArgument argument) {
    unsigned index = argument.getArgNumber();
    auto layout =
        function.getArgAttrOfType<LayoutAttr>(index, attr_names::layout);
    return layout && function.getArgAttr(index, attr_names::parameter) &&
           llvm::any_of(layout.getPlacements().getValue(),
                        std::mem_fn(&Placement::isShard));
  });
}

namespace {
struct ReshardWeightsPass
    : dtensor::impl::ReshardWeightsPassBase<ReshardWeightsPass> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    // A trial could not follow a weight into a loop or a branch.
    if (!isGlobalGraph(function) || !hasShardedParameter(function) ||
        flow::containsRun(function))
      return;
    std::optional<Trial> given, best;
    bool bestRepeats = false;
    for (bool repeatsKeys : {false, true}) {
      std::optional<Trial> trial = runTrial(function, [&](func::FuncOp copy) {
        return reshardWeights(copy, repeatsKeys, keep);
      });
      if (trial && !given)
        given = runTrial(function, [](func::FuncOp) { return success(); });
      if (trial && given && trial->looksLike(*given) &&
          trial->seconds < best.value_or(*given).seconds) {
        best = trial;
        bestRepeats = repeatsKeys;
      }
    }
    if (best && (failed(resolveMesh(function)) ||
                 failed(reshardWeights(function, bestRepeats, keep))))
      signalPassFailure();
  }
};
} // namespace
