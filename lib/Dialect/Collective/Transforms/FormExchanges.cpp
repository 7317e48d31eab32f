//===- FormExchanges.cpp - Small collectives over peer memory -------------===//
//
// Each rank compiles on its own, and all must form the same exchanges. So the
// decisions depend only on the collectives' sizes and on the order of their
// starts and waits, which scheduling has fixed for all ranks.
//
//===----------------------------------------------------------------------===//

#include "dtensor/Analysis/BufferBounds.h"
#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Analysis/CostModels.h"
#include "dtensor/Dialect/Collective/Transforms/Passes.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "dtensor/Runtime/PeerABI.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::collective {
#define GEN_PASS_DEF_FORMEXCHANGESPASS
#include "dtensor/Dialect/Collective/Transforms/Passes.h.inc"
} // namespace mlir::collective

using namespace mlir;
using namespace mlir::collective;
using namespace mlir::dtensor;

namespace {
/// A collective that has started, and that is quicker over peer memory.
struct Candidate {
  StartOpInterface start;
  /// What it typically sends to each peer, and the most for which that pays.
  int64_t bytes, limit;
};
} // namespace

/// Puts the exchange for `own` before `wait`, with those of `open` that fit,
/// and removes them all from `open`.
static void formExchange(WaitOp wait, Candidate own,
                         SmallVector<Candidate> &open) {
  // Each collective's data is padded to whole lines.
  int64_t bytes = llvm::alignTo(own.bytes, DTENSOR_LINE_BYTES);
  int64_t limit = own.limit;
  SmallVector<Value> futures;
  for (Candidate &other : open) {
    if (other.start != own.start) {
      int64_t total = llvm::alignTo(bytes + other.bytes, DTENSOR_LINE_BYTES);
      if (other.start.getAxes() != own.start.getAxes() ||
          total > std::min(limit, other.limit))
        continue;
      bytes = total;
      limit = std::min(limit, other.limit);
    }
    futures.push_back(other.start.getFuture());
  }
  llvm::erase_if(open, [&](Candidate &each) {
    return llvm::is_contained(futures, each.start.getFuture());
  });
  OpBuilder builder(wait);
  ExchangeOp::create(builder, own.start.getLoc(), futures, limit);
}

static LogicalResult formExchanges(Block &block, const CostModel &model,
                                   BufferBounds &bounds) {
  SmallVector<Candidate> open;
  // A kernel that polls could keep these from starting, while another rank
  // needs them to go on.
  DenseSet<Operation *> overNccl;
  for (Operation &op : block) {
    if (auto wait = dyn_cast<WaitOp>(op)) {
      auto *own = llvm::find_if(
          open, [&](Candidate &each) { return each.start == wait.getStart(); });
      overNccl.erase(wait.getStart());
      if (own != open.end() && overNccl.empty())
        formExchange(wait, *own, open);
      else if (own != open.end())
        open.erase(own);
    }
    auto start = dyn_cast<StartOpInterface>(op);
    if (!start || ExchangeOp::find(start))
      continue;
    if (!start.getOutput())
      return start.emitError("this is on tensors; run --dtensor-bufferize "
                             "before --collective-form-exchanges");
    FailureOr<int64_t> bytes = bounds.getTypicalBytes(start);
    if (failed(bytes))
      return failure();
    int64_t ranks = getGroupSize(start);
    int64_t limit = model.getPeerLimit(getStepKind(start), getGroupAxes(start));
    if (isa<ReduceScatterOp, AllToAllOp>(op))
      limit /= ranks;
    limit -= limit % DTENSOR_LINE_BYTES;
    int64_t perPeer = isa<AllReduceOp>(op) ? *bytes : *bytes / ranks;
    if (limit > 0 && perPeer <= limit && op.hasOneUse())
      open.push_back({start, perPeer, limit});
    else
      overNccl.insert(&op);
  }
  return success();
}

static LogicalResult formExchanges(func::FuncOp function) {
  FailureOr<CostModel> model = getCostModel(function, /*isForGpu=*/true);
  if (failed(model) || failed(verifyStraightLine(function)))
    return failure();
  Shapes shapes(function);
  BufferBounds bounds(function, shapes);
  return success(llvm::all_of(flow::getHostBlocks(function), [&](Block *block) {
    return succeeded(formExchanges(*block, *model, bounds));
  }));
}

namespace {
struct FormExchanges : collective::impl::FormExchangesPassBase<FormExchanges> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!function.isExternal() &&
        function->hasAttr(collective::attr_names::scheduled) &&
        failed(formExchanges(function)))
      signalPassFailure();
  }
};
} // namespace
