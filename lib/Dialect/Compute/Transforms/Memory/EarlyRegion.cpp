//===- EarlyRegion.cpp - Memory that a backward releases ------------------===//

#include "Memory/EarlyRegion.h"

#include "dtensor/Analysis/ShardBytes.h"

using namespace mlir;
using namespace mlir::dtensor;

namespace {
struct Stage {
  /// Null for the ops before the first stage.
  memref::DeallocOp begin;
  /// At the stage's end, the bytes of the results so far, less those of the
  /// saved values that have been released.
  double held;
};
} // namespace

static SmallVector<Stage> findStages(func::FuncOp function, Sizes &sizes) {
  DenseMap<Operation *, unsigned> results;
  for (OpOperand &result : function.front().getTerminator()->getOpOperands())
    results[getWholeAllocation(result.get())] = result.getOperandNumber();
  SmallVector<Stage> stages = {{nullptr, 0}};
  for (Operation &op : function.front()) {
    if (auto result = results.find(&op); result != results.end())
      stages.back().held +=
          getShardBytes(function.getResultAttrDict(result->second), sizes);
    auto release = dyn_cast<memref::DeallocOp>(op);
    if (!release)
      continue;
    if (!isa_and_present<memref::DeallocOp>(op.getPrevNode()))
      stages.push_back({release, stages.back().held});
    if (auto saved = dyn_cast<BlockArgument>(release.getMemref()))
      stages.back().held -=
          getShardBytes(function.getArgAttrDict(saved.getArgNumber()), sizes);
  }
  return stages;
}

static double getPeak(ArrayRef<Stage> stages, int64_t workspaceBytes) {
  return std::ranges::max(stages, {}, &Stage::held).held +
         static_cast<double>(workspaceBytes);
}

std::optional<EarlyRegion>
dtensor::splitOffEarlyRegion(func::FuncOp function,
                             ArrayRef<Temporary> temporaries, Arena &workspace,
                             Sizes &sizes) {
  if (workspace.getBytes(Sizes::Sample::Large) <= maxKeptWorkspaceBytes)
    return std::nullopt;
  // Going backwards, the late buffers come first and fix the workspace's size.
  // Early ones can then fill its gaps, so the split costs little memory.
  auto backwards = llvm::to_vector(llvm::make_pointer_range(temporaries));
  llvm::sort(backwards, [](const Temporary *a, const Temporary *b) {
    return a->lifetime.last != b->lifetime.last
               ? b->lifetime.last->isBeforeInBlock(a->lifetime.last)
               : a < b;
  });

  SmallVector<Stage> stages = findStages(function, sizes);
  int64_t wholeBytes = workspace.getBytes(Sizes::Sample::Typical);
  // A smaller gain is not worth another allocation in each run.
  double lowest = getPeak(stages, wholeBytes - wholeBytes / 16);
  std::optional<EarlyRegion> best;
  for (size_t index : llvm::seq<size_t>(1, stages.size())) {
    Arena late(sizes);
    EarlyRegion early{Arena(sizes), stages[index].begin};
    for (const Temporary *next : backwards) {
      if (!next->lifetime.last->isBeforeInBlock(early.stage))
        late.add(*next);
      else if (!late.addIfRoom(*next))
        early.arena.add(*next);
    }
    int64_t lateBytes = late.getBytes(Sizes::Sample::Typical);
    int64_t earlyBytes = early.arena.getBytes(Sizes::Sample::Typical);
    double peak = std::max(
        getPeak(ArrayRef(stages).take_front(index), earlyBytes + lateBytes),
        getPeak(ArrayRef(stages).drop_front(index), lateBytes));
    if (peak >= lowest || early.arena.empty())
      continue;
    lowest = peak;
    best = std::move(early);
    workspace = std::move(late);
  }
  return best;
}
