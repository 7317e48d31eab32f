//===- SortingNetwork.cpp - Sorting words that threads hold ---------------===//

#include "GPU/SortingNetwork.h"

#include "dtensor/Support/ElementBytes.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;
using namespace mlir::dtensor;

/// Orders each pair of a thread's words whose places differ by the bits of
/// `mask`.
static void orderPairs(CodeBuilder &builder, Values &words, size_t mask) {
  for (size_t low : llvm::seq(words.size())) {
    if ((low ^ mask) < low)
      continue;
    Value a = words[low], b = words[low ^ mask];
    Value swaps = builder.inRange(b, a);
    words[low] = builder.select(swaps, b, a);
    words[low ^ mask] = builder.select(swaps, a, b);
  }
}

/// Sorts bitonic sequences of `length` words within a thread.
static void mergeInThread(CodeBuilder &builder, Values &words, size_t length) {
  for (size_t distance = length / 2; distance > 0; distance /= 2)
    orderPairs(builder, words, distance);
}

static Values reversed(const Values &words) {
  return Values(llvm::reverse(words));
}

Values SortingNetwork::fetch(const Values &words, Value mask) {
  if (isZeroInteger(mask))
    return words;
  Value isInWarp = groupSize <= warpSize
                       ? builder.integer(builder.getI1Type(), 1)
                       : builder.less(mask, builder.i64(warpSize));
  Values near = builder.when(isInWarp, words, [&] {
    return llvm::map_to_vector<4>(
        words, [&](Value word) { return builder.shuffle(word, mask); });
  });
  return builder.when(builder.negate(isInWarp), near, [&] {
    Type type = words.front().getType();
    Value shared = builder.getShared(std::ssize(words) * groupSize *
                                     getElementBytes(type));
    auto getSlot = [&](size_t index, Value owner) {
      Value row = builder.i64(static_cast<int64_t>(index) * groupSize);
      return builder.address(shared, type, builder.add(row, owner));
    };
    for (auto [index, word] : llvm::enumerate(words))
      builder.store(word, getSlot(index, thread), type);
    builder.barrier();
    Value partner = arith::XOrIOp::create(builder, thread, mask);
    Values theirs;
    for (size_t index : llvm::seq(words.size()))
      theirs.push_back(builder.load(getSlot(index, partner), type));
    builder.barrier();
    return theirs;
  });
}

Values SortingNetwork::choose(const Values &words, const Values &theirs,
                              Value distance) {
  Value isLower = builder.equal(builder.both(thread, distance), builder.i64(0));
  Values kept;
  for (auto [own, other] : llvm::zip_equal(words, theirs))
    kept.push_back(builder.select(
        builder.equal(builder.inRange(other, own), isLower), other, own));
  return kept;
}

Values SortingNetwork::merge(Values words, Value level) {
  Value one = builder.i64(1);
  words = builder.loop(
      builder.i64(0), level, one, words, [&](Value step, const Values &held) {
        Value distance =
            builder.shiftLeft(one, builder.sub(builder.sub(level, one), step));
        return choose(held, fetch(held, distance), distance);
      });
  mergeInThread(builder, words, words.size());
  return words;
}

// Two sorted sequences are merged by comparing one with the other in reverse.
// That leaves the smaller half and the larger half each bitonic.
Values SortingNetwork::sort(Values words, Value usedThreads) {
  for (size_t length = 2; length <= words.size(); length *= 2) {
    orderPairs(builder, words, length - 1);
    mergeInThread(builder, words, length / 2);
  }
  Value one = builder.i64(1);
  Value levels =
      builder.log2Ceil(builder.min(usedThreads, builder.i64(runThreads)));
  return builder.loop(
      builder.i64(0), levels, one, words, [&](Value level, const Values &held) {
        Value half = builder.shiftLeft(one, level);
        Value mirror = builder.sub(builder.add(half, half), one);
        return merge(choose(held, reversed(fetch(held, mirror)), half), level);
      });
}

Values SortingNetwork::prune(const Values &words, const Values &others,
                             Value mask) {
  Value mirror = builder.either(mask, builder.i64(runThreads - 1));
  return merge(choose(words, reversed(fetch(others, mirror)), builder.i64(0)),
               builder.i64(llvm::Log2_64(runThreads)));
}

Values SortingNetwork::keepSmallest(const Values &words, const Values &others) {
  return prune(words, others, builder.i64(0));
}

Values SortingNetwork::keepSmallestOfGroup(const Values &words) {
  Value one = builder.i64(1);
  return builder.loop(builder.i64(llvm::Log2_64(runThreads)),
                      builder.i64(llvm::Log2_64(groupSize)), one, words,
                      [&](Value bit, const Values &held) {
                        return prune(held, held, builder.shiftLeft(one, bit));
                      });
}
