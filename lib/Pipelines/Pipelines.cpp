//===- Pipelines.cpp - The import and SPMD pipelines ----------------------===//

#include "dtensor/Pipelines/Pipelines.h"

#include "dtensor/Dialect/Collective/Transforms/Passes.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/DTensor/Import/Passes.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Dialect/Flow/Transforms/Passes.h"
#include "dtensor/Explain/Passes.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Pass/PassRegistry.h"
#include "mlir/Transforms/Passes.h"

namespace mlir::dtensor {

/// Chunking runs last, so that it splits only the collectives that could not be
/// overlapped with other work.
static void buildSchedulePipeline(OpPassManager &pm,
                                  const PipelineOptions &options) {
  if (options.isEnabled(Switch::Bucket))
    pm.addPass(collective::createBucketPass({options.isForGpu()}));
  if (options.isEnabled(Switch::Overlap))
    pm.addPass(collective::createOverlapPass({options.isForGpu()}));
  if (options.isEnabled(Switch::Chunk))
    pm.addPass(collective::createChunkPass({options.isForGpu()}));
  pm.addPass(collective::createFinishSchedulePass());
}

void buildImportPipeline(OpPassManager &pm) {
  pm.addPass(createImportTmTensorPass());
  pm.addPass(createImportCallsPass());
  // Upstream's folds can change a layout silently, so none may run before
  // partitioning. The inliner's canonicalization is turned off through its
  // textual option, so that a printed pipeline reproduces it.
  std::unique_ptr<Pass> inliner = createInlinerPass();
  std::ignore = inliner->initializeOptions(
      "default-pipeline=", [](const Twine &) { return failure(); });
  pm.addPass(std::move(inliner));
  pm.addPass(createSymbolDCEPass());
  pm.addPass(createImportShardPass());
  pm.addPass(createImportGlobalsPass());
  pm.addNestedPass<func::FuncOp>(createImportConstantsPass());
  pm.addNestedPass<func::FuncOp>(createImportTosaPass());
  pm.addNestedPass<func::FuncOp>(createImportLinalgPass());
}

void buildSpmdPipeline(OpPassManager &pm, const PipelineOptions &options) {
  buildImportPipeline(pm);
  if (options.needsSupportedOps)
    pm.addNestedPass<func::FuncOp>(createVerifySupportedPass());
  if (options.explains)
    pm.addNestedPass<func::FuncOp>(createPrepareRemarksPass());
  pm.addPass(createInsertBoundariesPass());
  pm.addPass(createSetCostsPass(
      {.isForGpu = options.isForGpu(),
       .hasPeers = options.isEnabled(Switch::Peers),
       .file = options.costFile,
       .links = {options.links.begin(), options.links.end()}}));
  pm.addPass(flow::createOutlinePass());
  if (!options.isForGpu())
    pm.addNestedPass<func::FuncOp>(
        createDecomposeAttentionPass({.onlyDropout = true}));
  pm.addNestedPass<func::FuncOp>(createNormalizePass());
  if (options.isEnabled(Switch::Masks))
    pm.addNestedPass<func::FuncOp>(createRecognizeMasksPass());
  if (options.isEnabled(Switch::Indexing))
    pm.addNestedPass<func::FuncOp>(createSimplifyIndexingPass());
  if (options.isEnabled(Switch::ReshardWeights))
    pm.addNestedPass<func::FuncOp>(createReshardWeightsPass(
        {options.keepsWeights && options.isEnabled(Switch::KeepWeights)}));
  pm.addPass(createPropagateRegionsPass());
  pm.addNestedPass<func::FuncOp>(createPropagatePass());
  if (options.explains)
    pm.addPass(createCountUnoptimizedPass({options.entry}));
  if (options.isEnabled(Switch::KeepRowsLocal))
    pm.addNestedPass<func::FuncOp>(createKeepRowsLocalPass());
  if (options.isEnabled(Switch::MergeReductions))
    pm.addNestedPass<func::FuncOp>(createMergeLowRankSumsPass());
  if (options.isEnabled(Switch::ChunkLoss))
    pm.addNestedPass<func::FuncOp>(createPrepareLossesPass(
        {.defer = options.isEnabled(Switch::DeferLogits),
         .tokensPerChunk = options.lossChunk}));
  SimplifyPassOptions simplify = {
      .postpone = options.isEnabled(Switch::MergeReductions),
      .widen = options.isEnabled(Switch::WidenSums),
      .hoist = options.isEnabled(Switch::HoistSlices),
      .share = options.isEnabled(Switch::ShareMoves)};
  if (options.isEnabled(Switch::SequenceParallel))
    pm.addNestedPass<func::FuncOp>(createShardSequencesPass(
        {simplify.postpone, simplify.widen, simplify.hoist, simplify.share}));
  pm.addPass(createSplitBackwardPass(
      {options.entry, options.isEnabled(Switch::Recompute)}));
  pm.addNestedPass<func::FuncOp>(createSimplifyPass(simplify));
  pm.addPass(createShardConstantsPass());
  OpPassManager &graph = pm.nest<func::FuncOp>();
  graph.addPass(createPlanMovesPass());
  graph.addPass(createPartitionPass());
  graph.addPass(createCSEPass());
  if (options.isEnabled(Switch::ChunkLoss))
    graph.addPass(createChunkLossesPass({options.isForGpu()}));
  buildSchedulePipeline(graph, options);
}

void registerPipelines() {
  PassPipelineRegistration<>(
      "dtensor-import", "Turns a graph from another tool into one like ours",
      buildImportPipeline);
  PassPipelineRegistration<EitherTargetFlags>(
      "dtensor-spmd", "Turns an exported graph into the per-rank program",
      [](OpPassManager &pm, const EitherTargetFlags &flags) {
        PipelineOptions options = flags.getOptions();
        options.entry.clear();
        buildSpmdPipeline(pm, options);
      });
}

} // namespace mlir::dtensor
