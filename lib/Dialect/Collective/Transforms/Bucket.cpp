//===- Bucket.cpp - Merges small collectives ------------------------------===//
//
// A small collective costs mostly latency, so collectives of the same kind,
// axes and element type are merged into one. Their inputs are flattened and
// concatenated, and their results are sliced back out:
//
//   a = all_reduce(x)             y = matmul(...)
//   b = a * 2               ->    r = all_reduce(concat(x, y))
//   y = matmul(...)               a = r[:n]   c = r[n:]
//   c = all_reduce(y)             b = a * 2
//
// The merged collective runs where the last one was, so the users of the
// earlier ones must be postponed to there. A bucket therefore takes more
// collectives only while all those users are light ops (see `isHeavy`). That
// way, merging creates no cycle and delays no real work.
//
// A collective whose result is only returned, as a gradient's is, can wait for
// all the others. Those are merged up to larger sizes, since each collective
// also makes a rank wait for the slowest one.
//
//===----------------------------------------------------------------------===//

#include "Estimates.h"
#include "dtensor/Analysis/CostModels.h"
#include "dtensor/Dialect/Collective/Transforms/Passes.h"
#include "dtensor/Dialect/DTensor/IR/Locations.h"
#include "dtensor/Dialect/Utils/Remarks.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringExtras.h"

#include <array>
#include <cmath>
#include <deque>

namespace mlir::collective {
#define GEN_PASS_DEF_BUCKETPASS
#include "dtensor/Dialect/Collective/Transforms/Passes.h.inc"
} // namespace mlir::collective

using namespace mlir;
using namespace mlir::collective;

/// A bucket is full when sending its bytes takes this many times its latency.
static constexpr double fullBucket = 16;
/// The most bytes of one result that is merged though it is not small, and of a
/// bucket of such results. The latter is DDP's.
static constexpr double maxResultBytes = 1 << 20, maxResultsBytes = 25 << 20;

namespace {
struct Bucket {
  explicit Bucket(Estimates &estimates) : held(estimates) {}

  SmallVector<StartOpInterface> starts;
  /// The collectives' waits and the ops that depend on them, in program order.
  /// The first `numPostponed` come before the last collective, and must move.
  SmallVector<Operation *> postponed;
  size_t numPostponed = 0;
  HeldMemory held;
  /// The latency of one collective, and the transfer time of them all.
  double latency = 0, transfer = 0;
  double bytes = 0;
  bool isOpen = true;
  bool hasOnlyResults = true;
};

class BucketFinder {
public:
  explicit BucketFinder(Estimates &estimates) : estimates(estimates) {}

  void visit(Operation *op);
  std::deque<Bucket> &getBuckets() { return buckets; }

private:
  bool isSmall(StartOpInterface start);
  bool isModestResult(StartOpInterface start);
  void add(StartOpInterface start);

  Estimates &estimates;
  std::deque<Bucket> buckets;
  /// The latest bucket for each kind of collective, attributes and element
  /// type: first for the small collectives, and then for the others.
  std::array<DenseMap<std::tuple<OperationName, Attribute, Type>, Bucket *>, 2>
      latest;
  /// For each op, the buckets that it depends on and that were open when it was
  /// visited.
  DenseMap<Operation *, SmallVector<Bucket *, 1>> awaited;
};
} // namespace

/// Whether `start` is worth merging: its latency exceeds both the time to send
/// its bytes and the time to copy them into and out of a bucket.
bool BucketFinder::isSmall(StartOpInterface start) {
  WaitOp wait = getOnlyWait(start);
  if (!wait || std::isinf(estimates.getMostBytes(start.getInput())))
    return false;
  double bytes = estimates.getBytes(start.getInput());
  Delay delay = estimates.getDelay(start);
  // Only a static slot can be written in place, and the launch of a copy takes
  // as long as a collective over peer memory.
  if (delay.isOverPeers && !start.getInput().getType().hasStaticShape())
    return false;
  double copies =
      estimates.getCopySeconds(bytes + estimates.getBytes(wait.getResult()));
  return bytes > 0 && std::max(delay.transfer, copies) < delay.latency;
}

/// Whether `start` is an all-reduce of a modest size that is only returned.
bool BucketFinder::isModestResult(StartOpInterface start) {
  WaitOp wait = getOnlyWait(start);
  if (!wait || !isa<AllReduceOp>(*start) ||
      !start.getInput().getType().hasStaticShape())
    return false;
  Operation *last = wait;
  while (last->hasOneUse() && !isHeavy(last))
    last = *last->user_begin();
  double bytes = estimates.getBytes(start.getInput());
  return isa<func::ReturnOp>(last) && bytes > 0 && bytes <= maxResultBytes;
}

void BucketFinder::add(StartOpInterface start) {
  NamedAttrList settings(start->getAttrDictionary());
  settings.erase("reason");
  Bucket *&bucket =
      latest[!isSmall(start)]
            [{start->getName(), settings.getDictionary(start.getContext()),
              start.getInput().getType().getElementType()}];
  Delay delay = estimates.getDelay(start);
  double bytes = estimates.getBytes(start.getInput());
  // A bucket that outgrows peer memory has the latency of NCCL.
  Delay merged = estimates.getModel().getDelay(
      dtensor::getStepKind(start), getGroupAxes(start),
      bytes + (bucket ? bucket->bytes : 0));
  bool isResult = isModestResult(start);
  if (bucket && merged.transfer > fullBucket * merged.latency &&
      !(isResult && bucket->hasOnlyResults &&
        bucket->bytes + bytes <= maxResultsBytes))
    bucket->isOpen = false;
  if (!bucket || !bucket->isOpen)
    bucket = &buckets.emplace_back(estimates);
  bucket->starts.push_back(start);
  bucket->latency = delay.latency;
  bucket->transfer += delay.transfer;
  bucket->bytes += bytes;
  bucket->hasOnlyResults &= isResult;
  bucket->numPostponed = bucket->postponed.size();
  awaited[start] = {bucket};
}

void BucketFinder::visit(Operation *op) {
  auto start = dyn_cast<StartOpInterface>(op);
  bool isLight = isa<WaitOp>(op) || (isMemoryEffectFree(op) && !isHeavy(op));
  SmallVector<Bucket *, 1> needed;
  for (Value input : getValuesUsed(op))
    for (Bucket *bucket : awaited.lookup(input.getDefiningOp()))
      if (bucket->isOpen && !llvm::is_contained(needed, bucket))
        needed.push_back(bucket);
  for (Bucket *bucket : needed) {
    // Results have a limit of their own.
    bucket->isOpen =
        isLight && (bucket->hasOnlyResults || succeeded(bucket->held.hold(op)));
    bucket->postponed.push_back(op);
  }
  if (start && (isSmall(start) || isModestResult(start)))
    add(start);
  else if (!needed.empty())
    awaited[op] = needed;
}

//===----------------------------------------------------------------------===//
// Merging
//===----------------------------------------------------------------------===//

static std::string describe(ArrayRef<StartOpInterface> starts) {
  constexpr size_t mostNamed = 4;
  SmallVector<std::string> reasons;
  for (StartOpInterface start : starts.take_front(mostNamed)) {
    StringRef reason = start.getReason().value_or("a redistribute");
    StringRef module = dtensor::getModulePath(start.getLoc()).value_or("");
    std::string text = reason.str();
    if (!reason.contains(module))
      text += " in '" + module.str() + "'";
    if (!llvm::is_contained(reasons, text))
      reasons.push_back(text);
  }
  if (starts.size() > mostNamed)
    reasons.emplace_back("...");
  return llvm::join(reasons, "; ") + " (a bucket of " +
         std::to_string(starts.size()) + ")";
}

namespace {
/// Flattens the inputs or the results of a bucket's collectives, and restores
/// them. A single block becomes a 1-D row. A stack with a block for each rank
/// becomes one row for each rank.
struct Side {
  /// The reassociation that flattens each block of a tensor of `rank`
  /// dimensions.
  SmallVector<ReassociationIndices> getGroups(int64_t rank) const {
    SmallVector<ReassociationIndices> groups;
    if (isStack)
      groups.push_back({0});
    groups.push_back(llvm::to_vector(llvm::seq<int64_t>(isStack, rank)));
    return groups;
  }
  /// The reassociation that turns each scalar block into a row of one element.
  SmallVector<ReassociationIndices> getScalarGroups() const {
    return SmallVector<ReassociationIndices>(isStack, {0, 1});
  }
  RankedTensorType getRowType(ShapedType type, int64_t length) const {
    SmallVector<int64_t> shape(type.getShape().take_front(isStack));
    shape.push_back(length);
    return RankedTensorType::get(shape, type.getElementType());
  }

  Value toRow(ImplicitLocOpBuilder &b, TypedValue<ShapedType> value) const {
    int64_t rank = value.getType().getRank();
    if (rank == (isStack ? 1 : 0))
      return tensor::ExpandShapeOp::create(b, getRowType(value.getType(), 1),
                                           value, getScalarGroups());
    return b.createOrFold<tensor::CollapseShapeOp>(value, getGroups(rank));
  }
  Value fromRow(ImplicitLocOpBuilder &b, Value row, ShapedType type,
                ArrayRef<OpFoldResult> sizes) const {
    if (type.getRank() == (isStack ? 1 : 0))
      return tensor::CollapseShapeOp::create(b, type, row, getScalarGroups());
    return b.createOrFold<tensor::ExpandShapeOp>(
        type, row, getGroups(type.getRank()), sizes);
  }

  bool isStack;
};
} // namespace

static OpFoldResult add(ImplicitLocOpBuilder &b, OpFoldResult lhs,
                        OpFoldResult rhs) {
  if (auto known = getConstantIntValues({lhs, rhs}))
    return b.getIndexAttr(known->front() + known->back());
  return b.createOrFold<arith::AddIOp>(
      getValueOrCreateConstantIndexOp(b, b.getLoc(), lhs),
      getValueOrCreateConstantIndexOp(b, b.getLoc(), rhs));
}

/// Builds one collective for the whole bucket, in front of its last one, and
/// replaces the result of each wait by a slice of the merged result.
static void merge(Bucket &bucket) {
  StartOpInterface last = bucket.starts.back();
  Side sent = {isa<ReduceScatterOp, AllToAllOp>(*last)};
  Side received = {isa<AllGatherOp, AllToAllOp>(*last)};
  ImplicitLocOpBuilder b(bucket.starts.front().getLoc(), last);
  // Neighbours of one shape can be written by one kernel.
  llvm::MapVector<Type, SmallVector<StartOpInterface>> byType;
  for (StartOpInterface start : bucket.starts)
    byType[start.getInput().getType()].push_back(start);
  SmallVector<StartOpInterface> members;
  for (auto &alike : llvm::make_second_range(byType))
    members.append(alike);
  auto rows = llvm::map_to_vector(members, [&](StartOpInterface start) {
    return sent.toRow(b, start.getInput());
  });
  auto packed = tensor::ConcatOp::create(b, sent.isStack ? 1 : 0, rows);

  auto merged = cast<StartOpInterface>(b.clone(*last));
  merged->setLoc(b.getLoc());
  if (dtensor::areRemarksEnabled(last))
    merged->setLoc(dtensor::withChoice(
        b.getLoc(),
        {"send them one by one", bucket.latency + bucket.transfer,
         bucket.latency * static_cast<double>(rows.size()) + bucket.transfer}));
  merged->setOperand(0, packed);
  merged->setAttr("reason", b.getStringAttr(describe(bucket.starts)));
  RankedTensorType type =
      received.getRowType(last.getFuture().getType().getValueType(),
                          packed.getType().getShape().back());
  merged.getFuture().setType(FutureType::get(type));
  Value all = WaitOp::create(b, merged.getFuture()).getResult();

  auto sizes = getAsIndexOpFoldResult(b.getContext(), type.getShape());
  SmallVector<OpFoldResult> offsets(sizes.size(), b.getIndexAttr(0));
  SmallVector<OpFoldResult> strides(sizes.size(), b.getIndexAttr(1));
  for (auto [start, row] : llvm::zip_equal(members, rows)) {
    sizes.back() = tensor::getMixedSizes(b, b.getLoc(), row).back();
    Value slice =
        tensor::ExtractSliceOp::create(b, all, offsets, sizes, strides);
    auto shape = tensor::getMixedSizes(b, b.getLoc(), start.getInput());
    shape.erase(shape.begin(), shape.begin() + sent.isStack);
    shape.insert(shape.begin(), received.isStack, sizes.front());
    Value result = getOnlyWait(start).getResult();
    result.replaceAllUsesWith(
        received.fromRow(b, slice, cast<ShapedType>(result.getType()), shape));
    offsets.back() = add(b, offsets.back(), sizes.back());
  }
  for (Operation *op :
       ArrayRef(bucket.postponed).take_front(bucket.numPostponed))
    op->moveBefore(last);
}

namespace {
struct BucketPass : collective::impl::BucketPassBase<BucketPass> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!isUniform(function))
      return;
    FailureOr<Estimates> estimates = Estimates::create(function, isForGpu);
    if (failed(estimates))
      return signalPassFailure();
    BucketFinder finder(*estimates);
    for (Operation &op : function.front())
      finder.visit(&op);

    // Merge the buckets in the order of their last collectives, so that an op
    // which two buckets postpone ends up after the later one.
    DenseMap<Operation *, Bucket *> byLastStart;
    for (Bucket &bucket : finder.getBuckets())
      if (bucket.starts.size() > 1)
        byLastStart[bucket.starts.back()] = &bucket;
    for (StartOpInterface start :
         llvm::to_vector(function.getOps<StartOpInterface>())) {
      Bucket *bucket = byLastStart.lookup(start);
      if (!bucket)
        continue;
      merge(*bucket);
      for (StartOpInterface replaced : bucket->starts) {
        getOnlyWait(replaced).erase();
        replaced.erase();
      }
    }
  }
};
} // namespace
