//===- Arena.cpp - Temporary buffers in one allocation --------------------===//

#include "Memory/Arena.h"

#include "dtensor/Dialect/Utils/ShardBuilder.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"

using namespace mlir;
using namespace mlir::dtensor;

static int64_t evaluate(const Temporary &temporary, Sizes &sizes,
                        Sizes::Sample sample) {
  constexpr int64_t tooLarge = int64_t{1} << 47;
  return std::min(sizes.evaluate(temporary.bytes, sample), tooLarge);
}

bool Arena::addBelow(const Temporary &next, int64_t limit) {
  if (next.bytes == 0) {
    slots.push_back({next});
    return true;
  }
  int64_t bytes =
      std::max<int64_t>(evaluate(next, *sizes, Sizes::Sample::Large), 1);
  std::erase_if(live, [&](auto entry) {
    return !overlap(slots[entry.second].temporary.lifetime, next.lifetime);
  });
  int64_t offset = 0;
  auto above = live.begin();
  for (; above != live.end() && offset + bytes > above->first; ++above)
    offset = slots[above->second].planned.end;
  if (offset + bytes > limit)
    return false;

  size_t index = slots.size();
  Slot &slot = slots.emplace_back(Slot{next, {offset, offset + bytes}});
  if (above != live.end()) {
    slots[above->second].below.push_back(index);
    slot.isBelowAnother = true;
  }
  if (above != live.begin()) {
    size_t under = std::prev(above)->second;
    slot.below.push_back(under);
    slots[under].isBelowAnother = true;
  }
  live[offset] = index;
  plannedBytes = std::max(plannedBytes, slot.planned.end);
  return true;
}

void Arena::add(const Temporary &next) {
  addBelow(next, std::numeric_limits<int64_t>::max());
}

bool Arena::addIfRoom(const Temporary &next) {
  return addBelow(next, plannedBytes);
}

SmallVector<size_t> Arena::getUpwards() const {
  auto upwards = llvm::to_vector_of<size_t>(llvm::seq(slots.size()));
  llvm::sort(upwards, [&](size_t a, size_t b) {
    return std::pair(slots[a].planned.begin, a) <
           std::pair(slots[b].planned.begin, b);
  });
  return upwards;
}

int64_t Arena::getBytes(Sizes::Sample sample) const {
  SmallVector<int64_t> ends(slots.size());
  int64_t total = 0;
  for (size_t index : getUpwards()) {
    for (size_t other : slots[index].below)
      ends[index] = std::max(ends[index], ends[other]);
    ends[index] += evaluate(slots[index].temporary, *sizes, sample);
    total = std::max(total, ends[index]);
  }
  return total;
}

namespace {
/// Builds the arithmetic for offsets, and reuses equal expressions, which a
/// model's layers repeat.
class OffsetBuilder {
public:
  OffsetBuilder(OpBuilder &builder, Location loc)
      : builder(builder), loc(loc) {}

  OpFoldResult add(OpFoldResult lhs, OpFoldResult rhs) {
    return combine<arith::AddIOp>(sums, lhs, rhs, std::plus<>());
  }
  OpFoldResult max(OpFoldResult lhs, OpFoldResult rhs) {
    if (lhs == rhs)
      return lhs;
    return combine<arith::MaxSIOp>(
        maxima, lhs, rhs, [](int64_t a, int64_t b) { return std::max(a, b); });
  }

private:
  using Results = DenseMap<std::pair<void *, void *>, Value>;

  /// No offset is negative, so 0 changes neither a sum nor a maximum.
  template <typename OpT>
  OpFoldResult combine(Results &results, OpFoldResult lhs, OpFoldResult rhs,
                       function_ref<int64_t(int64_t, int64_t)> fold) {
    if (isZeroInteger(lhs) || isZeroInteger(rhs))
      return isZeroInteger(lhs) ? rhs : lhs;
    if (auto both = getConstantIntValues({lhs, rhs}))
      return builder.getIndexAttr(fold(both->front(), both->back()));
    Value &result = results[{lhs.getOpaqueValue(), rhs.getOpaqueValue()}];
    if (!result) {
      Value left = getValueOrCreateConstantIndexOp(builder, loc, lhs);
      result = OpT::create(builder, loc, left,
                           getValueOrCreateConstantIndexOp(builder, loc, rhs));
    }
    return result;
  }

  OpBuilder &builder;
  Location loc;
  Results sums, maxima;
};
} // namespace

static void replaceWithView(memref::AllocOp alloc, Value arena,
                            OpFoldResult offset) {
  OpBuilder builder(alloc);
  Value shift =
      getValueOrCreateConstantIndexOp(builder, alloc.getLoc(), offset);
  alloc->replaceAllUsesWith(
      memref::ViewOp::create(builder, alloc.getLoc(), alloc.getType(), arena,
                             shift, alloc.getDynamicSizes()));
  alloc.erase();
}

memref::AllocOp Arena::build(OpBuilder builder, Location loc) const {
  SizeBuilder sizeBuilder(builder, loc, *sizes);
  OffsetBuilder offsets(builder, loc);
  OpFoldResult total = builder.getIndexAttr(0);
  SmallVector<OpFoldResult> begins(slots.size(), total), ends = begins;
  for (size_t index : getUpwards()) {
    const Slot &slot = slots[index];
    for (size_t other : slot.below)
      begins[index] = offsets.max(begins[index], ends[other]);
    auto constant = dyn_cast<AffineConstantExpr>(slot.temporary.bytes);
    ends[index] = offsets.add(
        begins[index],
        constant ? OpFoldResult(builder.getIndexAttr(constant.getValue()))
                 : sizeBuilder.build(slot.temporary.bytes));
    if (!slot.isBelowAnother)
      total = offsets.max(total, ends[index]);
  }

  SmallVector<std::pair<memref::AllocOp, OpFoldResult>> views;
  for (auto [slot, begin] : llvm::zip_equal(slots, begins)) {
    views.emplace_back(slot.temporary.alloc, begin);
    for (memref::AllocOp alias : slot.temporary.aliases)
      views.emplace_back(alias, begin);
    if (const std::optional<Temporary::Block> &block =
            slot.temporary.ownBlock) {
      Value rank = ShardBuilder(builder, loc, getEnclosingMesh(block->alloc))
                       .groupRank(block->axes);
      Value skipped = arith::MulIOp::create(builder, loc, rank,
                                            sizeBuilder.build(block->bytes));
      views.emplace_back(block->alloc, offsets.add(begin, skipped));
    }
  }
  auto arena = memref::AllocOp::create(builder, loc, ArrayRef(total),
                                       builder.getI8Type());
  for (auto [alloc, offset] : views)
    replaceWithView(alloc, arena, offset);
  return arena;
}
