//===- Chunk.cpp - Pipelines a matmul with its collective -----------------===//
//
// A matmul cannot overlap the all-gather that feeds it, or the reduce-scatter
// that it feeds. Splitting both into chunks lets one chunk's communication run
// during another's computation:
//
//   before   gather   ========
//            matmul           ========
//
//   after    gather   =0==1=
//            matmul      =0==1=
//
// For each collective, the pass tries every dimension with 2, 4 and 8 chunks,
// and takes the pipeline that the cost model finds fastest, if it gains enough.
// All pipelines are found before any is built, because the search relies on the
// ops' original positions.
//
//===----------------------------------------------------------------------===//

#include "Chunking.h"
#include "Estimates.h"
#include "dtensor/Dialect/Collective/Transforms/Passes.h"
#include "dtensor/Dialect/Utils/Remarks.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/Support/FormatVariadic.h"

#include <cmath>

namespace mlir::collective {
#define GEN_PASS_DEF_CHUNKPASS
#include "dtensor/Dialect/Collective/Transforms/Passes.h.inc"
} // namespace mlir::collective

using namespace mlir;
using namespace mlir::collective;

static constexpr int64_t chunkCounts[] = {2, 4, 8};
/// The most light ops allowed between a matmul and its collective.
static constexpr size_t longestChain = 16;
/// A pipeline must take less than this fraction of the unchunked time.
static constexpr double worthwhile = 0.95;

namespace {
/// Ops that run chunk by chunk, around one collective.
struct Pipeline {
  bool isNeededWhole(Operation *op) const {
    return llvm::any_of(op->getUsers(), [&](Operation *user) {
      return !chunkings.contains(user);
    });
  }

  StartOpInterface start;
  /// The pipeline's ops in order, each with the chunking of its result.
  llvm::MapVector<Operation *, Chunking> chunkings = {};
  /// The op in front of which the chunks are built.
  Operation *place = nullptr;
};

class PipelineFinder {
public:
  PipelineFinder(Block &body, Estimates &estimates);

  /// Returns the fastest pipeline around `start`, if one is worthwhile. Its ops
  /// are then unavailable to other pipelines.
  std::optional<Pipeline> find(StartOpInterface start);

private:
  SmallVector<Pipeline> findAfterGather(StartOpInterface start, int64_t count);
  SmallVector<Pipeline> findBeforeScatter(StartOpInterface start,
                                          int64_t count);
  void addMatmuls(Pipeline &pipeline, Value gathered);
  bool addIfReady(Pipeline &pipeline, OpOperand &use);
  bool dropsMuch(Operation *op);
  Operation *findMatmulBefore(StartOpInterface start);
  double getTimeRatio(const Pipeline &pipeline);

  Block &body;
  Estimates &estimates;
  DenseMap<Operation *, size_t> positions;
  /// For each op, the estimated seconds of computation that come before it.
  DenseMap<Operation *, double> clock;
  DenseSet<Operation *> taken;
};
} // namespace

PipelineFinder::PipelineFinder(Block &body, Estimates &estimates)
    : body(body), estimates(estimates) {
  double now = 0;
  for (auto [position, op] : llvm::enumerate(body)) {
    positions[&op] = position + 1;
    clock[&op] = now;
    now += estimates.getSeconds(&op);
  }
}

/// The values that the chunks of `op` use. An empty or filled destination is
/// left out, since each chunk builds its own.
static SmallVector<Value> getValuesForChunks(Operation *op) {
  SmallVector<Value> values = getValuesUsed(op);
  if (!isa<linalg::LinalgOp>(op))
    return values;
  auto *destination = values.begin() + op->getNumOperands() - 1;
  if (auto fill = destination->getDefiningOp<linalg::FillOp>())
    *destination = fill.value();
  else if (destination->getDefiningOp<tensor::EmptyOp>())
    values.erase(destination);
  return values;
}

/// Adds the owner of `use` to `pipeline`, if the chunking of that operand
/// carries over to its result.
static bool addUser(Pipeline &pipeline, OpOperand &use) {
  std::optional<Chunking> chunking =
      followChunking(use, pipeline.chunkings.lookup(use.get().getDefiningOp()));
  return chunking &&
         pipeline.chunkings.insert({use.getOwner(), *chunking}).second;
}

/// Like `addUser`, but only if the op's other inputs are available at
/// `pipeline.place`.
bool PipelineFinder::addIfReady(Pipeline &pipeline, OpOperand &use) {
  auto isReady = [&](Value value) {
    Operation *source = value.getDefiningOp();
    return value == use.get() || !source ||
           source->hasTrait<OpTrait::ConstantLike>() ||
           (!pipeline.chunkings.contains(source) &&
            positions.lookup(source) < positions.lookup(pipeline.place));
  };
  return canChunkLoops(use.getOwner()) &&
         llvm::all_of(getValuesForChunks(use.getOwner()), isReady) &&
         addUser(pipeline, use);
}

/// Adds the matmuls that read `gathered`. Each comes with the op that rounds it
/// or adds its bias, since a library may do that in the same call.
void PipelineFinder::addMatmuls(Pipeline &pipeline, Value gathered) {
  auto getUser = [&](OpOperand *use) {
    return body.findAncestorOpInBlock(*use->getOwner());
  };
  auto uses = llvm::to_vector(llvm::make_pointer_range(gathered.getUses()));
  llvm::sort(uses, [&](OpOperand *lhs, OpOperand *rhs) {
    return positions.lookup(getUser(lhs)) < positions.lookup(getUser(rhs));
  });
  if (uses.empty() || llvm::any_of(uses, [&](OpOperand *use) {
        return taken.contains(getUser(use));
      }))
    return;
  pipeline.place = getUser(uses.front());
  for (OpOperand *use : uses) {
    Operation *matmul = use->getOwner();
    if (matmul->getBlock() != &body || !isHeavy(matmul) ||
        !addIfReady(pipeline, *use) || !matmul->hasOneUse())
      continue;
    OpOperand &next = *matmul->use_begin();
    if (next.getOwner()->getBlock() == &body && !isHeavy(next.getOwner()))
      addIfReady(pipeline, next);
  }
}

/// Whether `op` is a slice that drops more than padding. The chunks of the ops
/// after it would compute all that it drops.
bool PipelineFinder::dropsMuch(Operation *op) {
  auto slice = dyn_cast<tensor::ExtractSliceOp>(op);
  return slice && estimates.getBytes(slice.getResult()) <
                      0.75 * estimates.getBytes(slice.getSource());
}

SmallVector<Pipeline> PipelineFinder::findAfterGather(StartOpInterface start,
                                                      int64_t count) {
  SmallVector<Pipeline> found;
  for (unsigned dim : llvm::seq(start.getInput().getType().getRank())) {
    // The result has the ranks' dimension in front.
    std::optional<Chunking> chunking = Chunking::get(
        start.getFuture().getType().getValueType(), dim + 1, 1, count);
    if (!chunking)
      continue;
    Pipeline pipeline = {start};
    pipeline.chunkings.insert({start, *chunking});
    Operation *last = start;
    while (last->hasOneUse() && pipeline.chunkings.size() < longestChain &&
           last->user_begin()->getBlock() == &body &&
           !isHeavy(*last->user_begin()) &&
           !isa<StartOpInterface>(*last->user_begin()) &&
           !dropsMuch(*last->user_begin()) &&
           addUser(pipeline, *last->use_begin()))
      last = *last->user_begin();
    addMatmuls(pipeline, last->getResult(0));
    found.push_back(std::move(pipeline));
  }
  return found;
}

/// The latest matmul whose result flows only to `start`, through light ops, or
/// null.
Operation *PipelineFinder::findMatmulBefore(StartOpInterface start) {
  Operation *op = start;
  for (size_t length = 0; op && !isHeavy(op) && length < longestChain;
       ++length) {
    Operation *latest = nullptr;
    for (Value operand : op->getOperands())
      if (Operation *source = operand.getDefiningOp();
          source && source->hasOneUse() && estimates.getTemporary(operand) &&
          positions.lookup(source) > positions.lookup(latest))
        latest = source;
    op = latest;
  }
  return op && isHeavy(op) && canChunkLoops(op) ? op : nullptr;
}

SmallVector<Pipeline> PipelineFinder::findBeforeScatter(StartOpInterface start,
                                                        int64_t count) {
  SmallVector<Pipeline> found;
  Operation *matmul = findMatmulBefore(start);
  if (!matmul)
    return found;
  auto type = cast<ShapedType>(matmul->getResultTypes().front());
  for (unsigned dim : llvm::seq(type.getRank())) {
    // The scattered dimension has a slab for each rank, and each chunk must
    // take a part of every slab. Any other dimension is a single slab.
    for (int64_t outer : {int64_t{1}, getGroupSize(start)}) {
      std::optional<Chunking> chunking = Chunking::get(type, dim, outer, count);
      if (!chunking || type.isDynamicDim(dim))
        continue;
      Pipeline pipeline = {.start = start, .place = start};
      pipeline.chunkings.insert({matmul, *chunking});
      Operation *last = matmul;
      while (!isa<WaitOp>(last) && addUser(pipeline, *last->use_begin()))
        last = *last->user_begin();
      if (last == getOnlyWait(start))
        found.push_back(std::move(pipeline));
    }
  }
  return found;
}

/// Whether the chunks of `op` are padded, though the function returns them.
static bool isPaddedResult(Operation *op, Chunking chunking) {
  return chunking.unpadded &&
         llvm::any_of(op->getUsers(), [&](Operation *user) {
           return isa<tensor::CollapseShapeOp, tensor::ExpandShapeOp>(user)
                      ? isPaddedResult(user, chunking)
                      : isa<func::ReturnOp>(user);
         });
}

/// The pipeline's estimated time, divided by the time of its ops run whole, one
/// after another.
double PipelineFinder::getTimeRatio(const Pipeline &pipeline) {
  double work = 0, copiedBytes = 0, rereadBytes = 0;
  for (auto [op, chunking] : pipeline.chunkings) {
    work += estimates.getSeconds(op);
    // A generic writes its chunks in place, unless it is the matmul itself.
    if (pipeline.isNeededWhole(op) &&
        (isHeavy(op) || !isa<linalg::LinalgOp>(op) ||
         isPaddedResult(op, chunking)))
      copiedBytes += estimates.getBytes(op->getResult(0));
    if (isHeavy(op))
      for (OpOperand &operand : op->getOpOperands())
        if (!getOperandChunking(operand, chunking))
          rereadBytes += estimates.getBytes(operand.get());
  }
  if (work == 0)
    return 1;
  StartOpInterface start = pipeline.start;
  Delay delay = estimates.getDelay(start);
  auto count = static_cast<double>(pipeline.chunkings.front().second.count);
  double sending = delay.latency + delay.transfer / count;
  double working = work / count + estimates.getCopySeconds(rereadBytes) / 2;
  return (sending + working + (count - 1) * std::max(sending, working) +
          estimates.getCopySeconds(copiedBytes)) /
         (delay.total() + work);
}

std::optional<Pipeline> PipelineFinder::find(StartOpInterface start) {
  WaitOp wait = getOnlyWait(start);
  if (!wait || !isa<AllGatherOp, ReduceScatterOp>(*start) ||
      estimates.getDelay(start).isOverPeers ||
      std::isinf(estimates.getMostBytes(start.getInput())) ||
      clock.lookup(wait) - clock.lookup(start) >
          estimates.getDelay(start).total() / 2)
    return std::nullopt;

  std::optional<Pipeline> best;
  double lowest = worthwhile;
  for (int64_t count : chunkCounts) {
    for (Pipeline &pipeline : isa<AllGatherOp>(*start)
                                  ? findAfterGather(start, count)
                                  : findBeforeScatter(start, count)) {
      double ratio = getTimeRatio(pipeline);
      if (ratio < lowest &&
          llvm::none_of(
              pipeline.chunkings,
              [&](auto entry) { return taken.contains(entry.first); })) {
        lowest = ratio;
        best = std::move(pipeline);
      }
    }
  }
  if (!best)
    return best;
  double whole = estimates.getDelay(start).total();
  for (Operation *op : llvm::make_first_range(best->chunkings)) {
    whole += estimates.getSeconds(op);
    taken.insert(op);
    positions[op] = positions.lookup(best->place);
  }
  if (dtensor::areRemarksEnabled(start))
    start->setLoc(dtensor::withChoice(
        start.getLoc(), {"send it whole, not overlapped with its matmul",
                         lowest * whole, whole}));
  return best;
}

/// Moves the constants that `user` needs to the start of the block, since its
/// chunks may be built earlier than they are defined.
static void hoistConstants(Operation *user) {
  for (Value value : getValuesForChunks(user))
    if (Operation *source = value.getDefiningOp();
        source && source->hasTrait<OpTrait::ConstantLike>())
      source->moveBefore(source->getBlock(), source->getBlock()->begin());
}

static void build(const Pipeline &pipeline) {
  StartOpInterface start = pipeline.start;
  ArrayRef<std::pair<Operation *, Chunking>> ops =
      pipeline.chunkings.getArrayRef();
  Chunking first = ops.front().second;
  int64_t count = first.count;
  ImplicitLocOpBuilder b(start.getLoc(), pipeline.place);
  // Only an all-gather is chunked along a dynamic dimension.
  OpFoldResult blocks = b.getIndexAttr(first.blocks);
  if (ShapedType::isDynamic(first.blocks))
    blocks =
        tensor::DimOp::create(b, start.getInput(), first.dim - 1).getResult();
  SmallVector<ChunkBuilder> chunks;
  for (int64_t index : llvm::seq(count))
    chunks.emplace_back(b, blocks, index, count);
  DenseMap<Operation *, Value> joined;
  auto run = [&](ArrayRef<std::pair<Operation *, Chunking>> some,
                 int64_t index) {
    for (auto [op, chunking] : some) {
      Value chunk = chunks[index].clone(op, chunking);
      if (pipeline.isNeededWhole(op))
        joined[op] = chunks[index].insert(chunk, joined[op], chunking);
      if (op == start)
        chunk.getDefiningOp()->setAttr(
            "reason", b.getStringAttr(llvm::formatv(
                          "{0} (chunk {1} of {2})",
                          start.getReason().value_or("a redistribute"),
                          index + 1, count)));
    }
  };

  if (isa<AllGatherOp>(*start)) {
    run(ops.front(), 0);
    for (int64_t index : llvm::seq(count)) {
      run(ops[1], index);
      if (index + 1 < count)
        run(ops.front(), index + 1);
      run(ops.drop_front(2), index);
    }
  } else {
    for (int64_t index : llvm::seq(count))
      run(ops.drop_back(), index);
    for (int64_t index : llvm::seq(count))
      run(ops.back(), index);
  }

  for (auto [op, chunking] : ops) {
    if (!joined.contains(op))
      continue;
    b.setLoc(op->getLoc());
    Value whole = chunks.back().finish(joined[op], chunking);
    // Bufferization would copy it too, but only when the function returns.
    if (isPaddedResult(op, chunking))
      whole = linalg::CopyOp::create(
                  b, whole,
                  Value(tensor::EmptyOp::create(
                      b, tensor::getMixedSizes(b, b.getLoc(), whole),
                      getElementTypeOrSelf(whole))))
                  .getResult(0);
    op->getResult(0).replaceAllUsesWith(
        b.createOrFold<tensor::CastOp>(op->getResultTypes().front(), whole));
  }
  for (auto [op, chunking] : llvm::reverse(ops))
    op->erase();
}

namespace {
struct Chunk : collective::impl::ChunkPassBase<Chunk> {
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

    PipelineFinder finder(function.front(), *estimates);
    SmallVector<Pipeline> pipelines;
    for (StartOpInterface start : function.getOps<StartOpInterface>())
      if (std::optional<Pipeline> pipeline = finder.find(start))
        pipelines.push_back(std::move(*pipeline));
    for (const Pipeline &pipeline : pipelines) {
      llvm::for_each(llvm::make_first_range(pipeline.chunkings),
                     hoistConstants);
      build(pipeline);
    }
  }
};
} // namespace
