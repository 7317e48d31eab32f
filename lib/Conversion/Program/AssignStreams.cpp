//===- AssignStreams.cpp - Collectives on a stream of their own -----------===//
//
// Adjacent collectives form one NCCL group and share one event. The event is
// first recorded on the compute stream, so that the collectives wait for their
// inputs and for all earlier uses of their outputs' memory. It is then recorded
// on the collective stream, for the wait. Using it twice is safe because
// cudaStreamWaitEvent waits for the latest record before the call.
//
// Collectives that the compiler has scheduled are never grouped. Small ones are
// already bucketed, chunks must finish one by one, and the ops between two
// starts may differ by rank, while NCCL needs the same groups on all ranks.
//
// A collective that may be skipped is in no group. Its call and its wait are
// made only if it is not.
//
// Every collective has a wait, so the streams are joined at the end, as the
// capture of a CUDA graph requires.
//
//===----------------------------------------------------------------------===//

#include "Program/Symbols.h"
#include "dtensor/Conversion/Passes.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_ASSIGNSTREAMSPASS
#include "dtensor/Conversion/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using collective::StartOpInterface;

/// The collective that could share an NCCL group with `op`, or null.
static Operation *getNextInGroup(Operation *op) {
  if (op->getParentOfType<func::FuncOp>()->hasAttr(
          collective::attr_names::scheduled))
    return nullptr;
  do
    op = op->getNextNode();
  while (op && (isa<program::BufferOp, program::LaunchInfoOp>(op) ||
                isMemoryEffectFree(op)));
  return isa_and_nonnull<StartOpInterface>(op) ? op : nullptr;
}

namespace {

class StreamAssigner {
public:
  LogicalResult run(Block &body);

private:
  /// Moves `group` to the collective stream, at the place of its last op.
  void start(ArrayRef<Operation *> group);
  void wait(collective::WaitOp op);

  DenseMap<Operation *, size_t> events;
  /// The condition under which a collective is skipped, if it may be.
  DenseMap<Operation *, Value> skips;
  /// For each event, the number of its waits that are still to come. An event
  /// with none is free.
  SmallVector<size_t> pendingWaits;
};

} // namespace

/// Moves `builder` into a new branch that runs unless `isSkipped`, if that is
/// not null.
static void enterUnless(ImplicitLocOpBuilder &builder, Value isSkipped) {
  if (isSkipped)
    builder.setInsertionPointToStart(
        scf::IfOp::create(builder, isSkipped, /*withElseRegion=*/true)
            .elseBlock());
}

void StreamAssigner::start(ArrayRef<Operation *> group) {
  size_t event = llvm::find(pendingWaits, 0) - pendingWaits.begin();
  pendingWaits.resize(std::max(pendingWaits.size(), event + 1));
  pendingWaits[event] = group.size();

  ImplicitLocOpBuilder builder(group.front()->getLoc(), group.back());
  enterUnless(builder, skips.lookup(group.front()));
  program::RecordEventOp::create(builder, event, "compute");
  program::WaitEventOp::create(builder, event, "collective");
  builder.setLoc(group.back()->getLoc());
  auto stream = program::OnCollectiveStreamOp::create(
      builder, /*grouped=*/group.size() > 1);
  program::RecordEventOp::create(builder, event, "collective");
  Block &body = stream.getRegion().emplaceBlock();
  for (Operation *op : group) {
    events[op] = event;
    op->moveBefore(&body, body.end());
  }
}

void StreamAssigner::wait(collective::WaitOp op) {
  size_t event = events.at(op.getStart());
  --pendingWaits[event];
  ImplicitLocOpBuilder builder(op.getLoc(), op);
  enterUnless(builder, skips.lookup(op.getStart()));
  program::WaitEventOp::create(builder, event, "compute");
  op.erase();
}

LogicalResult StreamAssigner::run(Block &body) {
  for (auto skip :
       llvm::make_early_inc_range(body.getOps<collective::SkipOp>())) {
    Operation *start = skip.getFuture().getDefiningOp();
    if (start != skip->getPrevNode())
      return skip.emitOpError("must come straight after its collective");
    if (!skips.try_emplace(start, skip.getCondition()).second)
      return skip.emitOpError("must be its collective's only one");
    skip.erase();
  }
  SmallVector<Operation *> group;
  for (Operation &op : llvm::make_early_inc_range(body)) {
    if (auto completion = dyn_cast<collective::WaitOp>(op)) {
      wait(completion);
    } else if (auto collective = dyn_cast<StartOpInterface>(op)) {
      if (!collective.getOutput() || !op.hasOneUse() ||
          !isa<collective::WaitOp>(*op.user_begin()) ||
          op.user_begin()->getBlock() != &body)
        return op.emitError("a collective needs buffers and exactly one wait");
      group.push_back(&op);
      Operation *next = getNextInGroup(&op);
      if (!next || skips.contains(&op) || skips.contains(next))
        start(std::exchange(group, {}));
    }
  }
  return success();
}

namespace {
struct AssignStreams : dtensor::impl::AssignStreamsPassBase<AssignStreams> {
  void runOnOperation() override {
    FailureOr<OutlinedProgram> outlined = OutlinedProgram::find(getOperation());
    if (failed(outlined))
      return signalPassFailure();
    // No collective is in flight across a loop or a branch, so the blocks can
    // use the same events.
    for (Block *block : flow::getHostBlocks(outlined->function))
      if (failed(StreamAssigner().run(*block)))
        return signalPassFailure();
  }
};
} // namespace
