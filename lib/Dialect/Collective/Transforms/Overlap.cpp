//===- Overlap.cpp - Overlaps collectives with computation ----------------===//
//
// Puts independent work between each collective's start and its wait:
//
//   a = matmul(...)               f = all_reduce(x)
//   f = all_reduce(x)             a = matmul(...)
//   y = wait(f)             ->    b = matmul(...)
//   b = matmul(...)               y = wait(f)
//
// It takes three steps, which only postpone ops. `startEarly` moves work that a
// start does not need from before it to after it. `WaitSinker` moves a wait,
// with the ops that depend on it, past later work. `GapFiller` then shares out
// the matmuls that nothing waits for among the collectives that are still
// exposed. None crosses an op with effects, so checks and fallbacks keep their
// places, and collectives start in their original order.
//
//===----------------------------------------------------------------------===//

#include "Estimates.h"
#include "dtensor/Dialect/Collective/Transforms/Passes.h"

#include <deque>

namespace mlir::collective {
#define GEN_PASS_DEF_OVERLAPPASS
#include "dtensor/Dialect/Collective/Transforms/Passes.h.inc"
} // namespace mlir::collective

using namespace mlir;
using namespace mlir::collective;

/// Estimates are rough, and a collective slows down what runs beside it. So the
/// pass tries to cover each with this many times its estimated time.
static constexpr double margin = 2;

/// The most ops that one start is moved past, which keeps the pass linear.
static constexpr size_t mostPassed = 256;

/// A spare matmul is moved past at most this many waits, which is about one
/// layer's, and only to where this share of its time hides a collective.
static constexpr size_t mostWaitsPassed = 6;
static constexpr double leastHiddenShare = 0.5;

static bool isMovableWait(Operation *op) {
  auto wait = dyn_cast<WaitOp>(op);
  return wait && getOnlyWait(wait.getStart());
}

static bool canBePostponed(Operation *op) {
  return isMovableWait(op) ||
         (isMemoryEffectFree(op) && !op->hasTrait<OpTrait::IsTerminator>());
}

/// Moves work that `start` does not need from before it to after it.
static void startEarly(StartOpInterface start, Estimates &estimates) {
  double exposed = margin * estimates.getDelay(start).total();
  DenseSet<Value> needed = {start.getInput()};
  HeldMemory held(estimates);
  if (failed(held.hold(getOnlyWait(start))))
    return;

  SmallVector<Operation *> passed;
  size_t worthPassing = 0;
  for (Operation *op = start->getPrevNode();
       op && exposed > 0 && canBePostponed(op); op = op->getPrevNode()) {
    if (llvm::any_of(op->getResults(),
                     [&](Value result) { return needed.contains(result); })) {
      // The work before this wait is hiding an earlier collective, so leave it.
      if (isa<WaitOp>(op))
        break;
      needed.insert_range(getValuesUsed(op));
      continue;
    }
    // Scalar ops stay and are not counted. Which ones exist depends on the
    // bodies of `collective.local` ops, and so may differ between ranks.
    if (llvm::none_of(op->getResultTypes(), llvm::IsaPred<TensorType>) &&
        llvm::none_of(op->getOperandTypes(), llvm::IsaPred<TensorType>)) {
      needed.insert_range(getValuesUsed(op));
      continue;
    }
    if (passed.size() == mostPassed || failed(held.hold(op)))
      break;
    passed.push_back(op);
    if (isHeavy(op)) {
      exposed -= estimates.getSeconds(op);
      worthPassing = passed.size();
    }
  }
  for (Operation *op : ArrayRef(passed).take_front(worthPassing))
    op->moveAfter(start);
}

namespace {
/// Simulates the program with a clock. A wait that would block goes into a
/// queue, followed by the ops that depend on it, while independent ops overtake
/// them. Queued ops are emitted once the collective has finished, or when
/// memory or an op with effects forces it.
class WaitSinker {
public:
  explicit WaitSinker(Estimates &estimates)
      : estimates(estimates), held(estimates) {}

  void visit(Operation *op);

private:
  bool wouldBlock(Operation *op) const {
    return isMovableWait(op) && ends.lookup(cast<WaitOp>(op).getStart()) > now;
  }
  bool needsQueued(ArrayRef<Value> values) const {
    return llvm::any_of(values, [&](Value value) {
      return queued.contains(value.getDefiningOp());
    });
  }
  void run(Operation *op);
  void runFirstQueued(Operation *before);

  Estimates &estimates;
  HeldMemory held;
  std::deque<Operation *> queue;
  DenseSet<Operation *> queued;
  /// The time at which each collective ends, and the latest of those times.
  /// Collectives run one at a time.
  DenseMap<Operation *, double> ends;
  double lastEnd = 0;
  double now = 0;
};
} // namespace

void WaitSinker::run(Operation *op) {
  if (auto start = dyn_cast<StartOpInterface>(op))
    ends[op] = lastEnd =
        std::max(now, lastEnd) + margin * estimates.getDelay(start).total();
  else if (auto wait = dyn_cast<WaitOp>(op))
    now = std::max(now, ends.lookup(wait.getStart()));
  else
    now += estimates.getSeconds(op);
}

void WaitSinker::runFirstQueued(Operation *before) {
  Operation *op = queue.front();
  queue.pop_front();
  queued.erase(op);
  held.release(op);
  op->moveBefore(before);
  run(op);
}

void WaitSinker::visit(Operation *op) {
  while (!queue.empty() && !wouldBlock(queue.front()))
    runFirstQueued(op);

  if (!canBePostponed(op)) {
    bool isStart = getOnlyWait(op) != nullptr;
    while (isStart ? needsQueued(op->getOperand(0)) : !queue.empty())
      runFirstQueued(op);
    run(op);
    return;
  }
  SmallVector<Value> inputs = getValuesUsed(op);
  while (wouldBlock(op) || needsQueued(inputs)) {
    if (succeeded(held.hold(op))) {
      queue.push_back(op);
      queued.insert(op);
      return;
    }
    if (queue.empty())
      break;
    runFirstQueued(op);
  }
  run(op);
}

namespace {
/// Hides collectives behind "spare" matmuls: those that only the function's
/// results need, such as weights' gradients. It simulates the program as if
/// they took no time. Each wait that would block then takes the latest of them
/// that it needs, which may come from before other collectives.
class GapFiller {
public:
  GapFiller(Block &body, Estimates &estimates);

  void visit(Operation *op);

private:
  /// A spare matmul, or a set of ops that was postponed.
  struct Work {
    Operation *matmul;
    /// How many waits had come before its place.
    size_t numWaits;
    SmallVector<Operation *> ops = {};
  };

  void fill(WaitOp wait);
  LogicalResult postpone(Work work, WaitOp wait);

  Estimates &estimates;
  /// The ops that a collective, a heavy op or an op with effects depends on.
  DenseSet<Operation *> urgent;
  SmallVector<Work> spare, postponed;
  DenseMap<Operation *, double> ends;
  double lastEnd = 0, now = 0;
  size_t numWaits = 0;
};
} // namespace

GapFiller::GapFiller(Block &body, Estimates &estimates) : estimates(estimates) {
  for (Operation &op : llvm::reverse(body.without_terminator()))
    if (urgent.contains(&op) || isHeavy(&op) || !isMemoryEffectFree(&op))
      for (Value input : getValuesUsed(&op))
        urgent.insert(input.getDefiningOp());
}

/// Moves a spare matmul, and the light ops that use it, in front of `wait`.
/// Fails if that would keep too much memory alive.
LogicalResult GapFiller::postpone(Work work, WaitOp wait) {
  DenseSet<Operation *> moving;
  for (Operation *op = work.matmul; op != wait; op = op->getNextNode()) {
    if (op == work.matmul || llvm::any_of(getValuesUsed(op), [&](Value input) {
          return moving.contains(input.getDefiningOp());
        })) {
      moving.insert(op);
      work.ops.push_back(op);
    }
  }
  HeldMemory held(estimates);
  auto fits = [&](const Work &other) {
    return other.numWaits < work.numWaits ||
           llvm::all_of(
               other.ops,
               [&](Operation *op) { return succeeded(held.hold(op)); });
  };
  if (!fits(work) || !llvm::all_of(postponed, fits))
    return failure();
  for (Operation *op : work.ops)
    op->moveBefore(wait);
  work.numWaits = numWaits;
  postponed.push_back(std::move(work));
  return success();
}

void GapFiller::fill(WaitOp wait) {
  auto isOld = [&](const Work &work) {
    return work.numWaits + mostWaitsPassed < numWaits;
  };
  llvm::erase_if(spare, isOld);
  llvm::erase_if(postponed, isOld);
  double end = ends.lookup(wait.getStart());
  for (size_t index : llvm::reverse(llvm::seq(spare.size()))) {
    Work work = spare[index];
    double seconds = estimates.getSeconds(work.matmul);
    // Leave a matmul for a later wait if it would mostly run beyond this one.
    if (end - now <= seconds * leastHiddenShare ||
        (work.matmul->isBeforeInBlock(wait.getStart()) &&
         failed(postpone(work, wait))))
      continue;
    now += seconds;
    spare.erase(spare.begin() + index);
  }
  now = std::max(now, end);
  ++numWaits;
}

void GapFiller::visit(Operation *op) {
  if (auto start = dyn_cast<StartOpInterface>(op)) {
    // Nothing can hide a collective over peer memory.
    if (Delay delay = estimates.getDelay(start); !delay.isOverPeers)
      ends[op] = lastEnd = std::max(now, lastEnd) + delay.total();
  } else if (isMovableWait(op)) {
    fill(cast<WaitOp>(op));
  } else if (!isMemoryEffectFree(op)) {
    spare.clear();
  } else if (isHeavy(op) && !urgent.contains(op)) {
    spare.push_back({op, numWaits});
  } else {
    now += estimates.getSeconds(op);
  }
}

namespace {
struct Overlap : collective::impl::OverlapPassBase<Overlap> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!isUniform(function))
      return;
    FailureOr<Estimates> estimates = Estimates::create(function, isForGpu);
    if (failed(estimates))
      return signalPassFailure();
    if (!estimates->canOverlap())
      return;

    for (StartOpInterface start :
         llvm::to_vector(function.getOps<StartOpInterface>()))
      if (getOnlyWait(start))
        startEarly(start, *estimates);
    WaitSinker sinker(*estimates);
    for (Operation &op : function.front())
      sinker.visit(&op);
    GapFiller filler(function.front(), *estimates);
    for (Operation &op : function.front())
      filler.visit(&op);
  }
};
} // namespace
