//===- SkinnyTile.cpp - 16 rows of weights times a few tokens -------------===//

#include "GPU/Skinny/SkinnyTile.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace mlir::dtensor;

/// In a step, each of a slot's four lanes takes a chunk. A warp loads a round
/// of steps at once, which keeps enough bytes in flight to fill the memory bus.
static constexpr int64_t stepLength = lanesPerSlot * chunkLength;
static constexpr int64_t stepsPerRound = 4;
static constexpr int64_t roundLength = stepsPerRound * stepLength;
/// On an H100, 16 warps were best or nearly so, and 4 took up to 40% longer.
static constexpr int64_t maxWarps = 16;
static constexpr int64_t tokensPerGroup = 8, sumsPerGroup = 4;
/// A token's 16 sums are padded, so that tokens start in different banks of
/// shared memory.
static constexpr int64_t paddedRows = 2 * tileSlots + 1;

ThreadGroups SkinnyTile::getGroups(const Size &depth) {
  int64_t rounds = depth.getConstant()
                       ? llvm::divideCeilSigned(guess(depth), roundLength)
                       : maxWarps;
  return {fitPowerOfTwo(rounds, 1, maxWarps) * warpSize};
}

int64_t SkinnyTile::countGroups(const Size &tokens) {
  return guess(tokens) <= tokensPerGroup ? 1 : 2;
}

SkinnyTile::SkinnyTile(DeviceBuilder &builder, Value thread, Type element,
                       const Size &depth, const Size &tokens)
    : builder(builder), element(element), depth(depth), tokens(tokens),
      warps(builder.getThreads() / warpSize), thread(thread) {
  warp = builder.div(thread, builder.i64(warpSize));
  slot = builder.rem(builder.div(thread, builder.i64(lanesPerSlot)),
                     builder.i64(tileSlots));
  quarter = builder.rem(thread, builder.i64(lanesPerSlot));
}

Value SkinnyTile::getToken(int64_t group) {
  return builder.min(builder.add(slot, builder.i64(group * tokensPerGroup)),
                     builder.sub(builder.i64(tokens), builder.i64(1)));
}

//===----------------------------------------------------------------------===//
// Walking the depth
//===----------------------------------------------------------------------===//

Values SkinnyTile::forEachRound(const Size &length, ValueRange state,
                                function_ref<Values(Value, ValueRange)> body) {
  return builder.loop(builder.mul(warp, builder.i64(roundLength)),
                      builder.i64(length), builder.i64(warps * roundLength),
                      state, body);
}

/// `body` gets the number of the step only if the loop is unrolled.
Values SkinnyTile::forEachStep(const Size &length, Value begin, bool unrolls,
                               ValueRange state, ChunkBody body) {
  bool isWhole = length.getConstant().value_or(1) % roundLength == 0;
  Value end = builder.i64(length);
  begin = builder.add(begin, builder.mul(quarter, builder.i64(chunkLength)));
  // Indices are clamped instead of guarded, so that no branch keeps a round's
  // loads from being issued together.
  auto getChunk = [&](Value step) {
    Value first =
        builder.add(begin, builder.mul(step, builder.i64(stepLength)));
    Chunk chunk{{}, builder.integer(builder.getI1Type(), 1)};
    bool isAllOrNone = builder.getLanes() == chunkLength;
    if (!isWhole && isAllOrNone) {
      chunk.mask = builder.less(first, end);
      first = builder.min(first, builder.sub(end, builder.i64(chunkLength)));
    }
    for (int64_t term : llvm::seq(chunkLength))
      chunk.indices.push_back(builder.add(first, builder.i64(term)));
    if (isWhole || isAllOrNone)
      return chunk;
    Values exist;
    for (Value &index : chunk.indices) {
      exist.push_back(builder.less(index, end));
      index = builder.min(index, builder.sub(end, builder.i64(1)));
    }
    chunk.mask = builder.pack(exist);
    return chunk;
  };
  if (!unrolls)
    return builder.loop(builder.i64(0), builder.i64(stepsPerRound),
                        builder.i64(1), state,
                        [&](Value step, ValueRange current) {
                          return body(-1, getChunk(step), current);
                        });
  Values current(state);
  for (int64_t step : llvm::seq(stepsPerRound))
    current = body(step, getChunk(builder.i64(step)), current);
  return current;
}

Values
SkinnyTile::forEachChunk(const Size &length, ValueRange state,
                         function_ref<Values(const Chunk &, ValueRange)> body) {
  return forEachRound(length, state, [&](Value begin, ValueRange current) {
    return forEachStep(length, begin, builder.getLanes() == chunkLength,
                       current,
                       [&](int64_t, const Chunk &chunk, ValueRange inner) {
                         return body(chunk, inner);
                       });
  });
}

//===----------------------------------------------------------------------===//
// Weights
//===----------------------------------------------------------------------===//

/// A chunk of 16-bit numbers, two to a register.
static VectorType getWordsType(Builder &builder) {
  return VectorType::get(chunkLength / 2, builder.getI32Type());
}

static Value reinterpret(CodeBuilder &builder, Value vector, Type to) {
  return vector::BitCastOp::create(builder, cast<VectorType>(to), vector);
}

static Value toTerms(CodeBuilder &builder, Value words) {
  return reinterpret(builder, words,
                     VectorType::get(chunkLength, builder.getI16Type()));
}

/// Returns two vectors of words. They are the low and the high row, but for
/// pairs, where they are the first and the last four pairs.
Values SkinnyTile::loadChunk(const Chunk &chunk) {
  auto getAddress = [&](size_t row, Value index) {
    Position origin(2, builder.i64(0));
    return builder.address(row ? rows.high : rows.low, element,
                           builder.locate(rows.depth, origin, index)[row]);
  };
  auto gather = [&](size_t row, ArrayRef<Value> indices, Type type) {
    return builder.pack(llvm::map_to_vector(indices, [&](Value index) {
      return builder.load(getAddress(row, index), type);
    }));
  };
  Values loaded;
  for (size_t half : {0, 1}) {
    if (rows.access == WeightRows::Access::Pairs) {
      constexpr size_t count = chunkLength / 2;
      loaded.push_back(
          gather(0, ArrayRef(chunk.indices).slice(half * count, count),
                 builder.getI32Type()));
    } else if (rows.access == WeightRows::Access::Elements) {
      loaded.push_back(reinterpret(
          builder, gather(half, chunk.indices, builder.getI16Type()),
          getWordsType(builder)));
    } else {
      Value address = getAddress(half, chunk.indices.front());
      loaded.push_back(
          rows.areConstant
              ? builder.loadConstantOnce(address)
              : builder.load(address, builder.getI32Type(), chunkLength / 2));
    }
  }
  return loaded;
}

/// Nothing here uses what it loads, since the warp would then wait for it.
Values SkinnyTile::loadRound(Value begin) {
  if (!loadsAhead())
    return {};
  Values none(2 * stepsPerRound, builder.zero(getWordsType(builder)));
  return builder.when(builder.less(begin, builder.i64(depth)), none, [&] {
    return forEachStep(depth, begin, /*unrolls=*/true, {},
                       [&](int64_t, const Chunk &chunk, ValueRange earlier) {
                         Values all(earlier);
                         all.append(loadChunk(chunk));
                         return all;
                       });
  });
}

void SkinnyTile::loadFirstWeights(const WeightRows &weights) {
  rows = weights;
  firstWeights = loadRound(builder.mul(warp, builder.i64(roundLength)));
}

//===----------------------------------------------------------------------===//
// Sums
//===----------------------------------------------------------------------===//

Values SkinnyTile::accumulate(const Chunk &chunk, ValueRange weights,
                              Value activations, ValueRange sums) {
  Value low = toTerms(builder, weights[0]), high = toTerms(builder, weights[1]);
  if (rows.access == WeightRows::Access::Pairs) {
    auto split = [&, first = low, last = high](int64_t row) -> Value {
      SmallVector<int64_t> picks;
      for (int64_t term : llvm::seq(chunkLength))
        picks.push_back(2 * term + row);
      return vector::ShuffleOp::create(builder, first, last, picks);
    };
    low = split(0);
    high = split(1);
  }
  // Both factors of a missing term must be zero, since the other may be NaN.
  auto toWords = [&](Value terms) {
    return reinterpret(
        builder,
        builder.select(chunk.mask, terms, builder.zero(terms.getType())),
        getWordsType(builder));
  };
  low = toWords(low);
  high = toWords(high);
  Value x = toWords(
      builder.toStorage(builder.broadcast(activations, chunkLength), element));
  Values result(sums);
  for (int64_t word : {0, 2})
    result = builder.multiplyOnTensorCores(
        element,
        {builder.extract(low, word), builder.extract(high, word),
         builder.extract(low, word + 1), builder.extract(high, word + 1)},
        {builder.extract(x, word), builder.extract(x, word + 1)}, result);
  return result;
}

Value SkinnyTile::getSumAddress(Value ofWarp, Value token, Value row) {
  int64_t capacity = countGroups(tokens) * tokensPerGroup;
  Value line = builder.add(builder.mul(ofWarp, builder.i64(capacity)), token);
  return builder.address(
      builder.getShared(warps * capacity * paddedRows * int64_t{sizeof(float)}),
      builder.getF32Type(),
      builder.add(builder.mul(line, builder.i64(paddedRows)), row));
}

void SkinnyTile::multiply(Activations activations) {
  int64_t groups = countGroups(tokens);
  Value needsAll = builder.less(builder.i64((groups - 1) * tokensPerGroup),
                                builder.i64(tokens));
  if (groups == 1 || tokens.getConstant()) {
    multiplyGroups(groups, activations);
  } else {
    // A branch inside the loop would keep its loads from being issued together.
    builder.when(needsAll, [&] { multiplyGroups(groups, activations); });
    builder.when(builder.negate(needsAll),
                 [&] { multiplyGroups(1, activations); });
  }
  builder.barrier();
}

void SkinnyTile::multiplyGroups(int64_t groups, Activations activations) {
  int64_t numSums = groups * sumsPerGroup;
  Values state(numSums, builder.zero(builder.getF32Type()));
  state.append(firstWeights);
  state = forEachRound(depth, state, [&](Value begin, ValueRange current) {
    ValueRange loaded = current.drop_front(numSums);
    auto step = [&](int64_t index, const Chunk &chunk, ValueRange sums) {
      Values weights =
          loadsAhead() ? Values(loaded.slice(2 * index, 2)) : loadChunk(chunk);
      Values next;
      for (int64_t group : llvm::seq(groups))
        next.append(accumulate(chunk, weights, activations(group, chunk),
                               sums.slice(group * sumsPerGroup, sumsPerGroup)));
      return next;
    };
    Values next = forEachStep(depth, begin, loadsAhead(),
                              current.take_front(numSums), step);
    next.append(
        loadRound(builder.add(begin, builder.i64(warps * roundLength))));
    return next;
  });

  // A lane ends with the sums of its slot's two rows, for two tokens a group.
  for (int64_t index : llvm::seq(numSums)) {
    int64_t group = index / sumsPerGroup, isHigh = index % sumsPerGroup / 2;
    Value token = builder.add(builder.mul(quarter, builder.i64(2)),
                              builder.i64(group * tokensPerGroup + index % 2));
    Value row = builder.add(slot, builder.i64(isHigh * tileSlots));
    builder.store(state[index], getSumAddress(warp, token, row),
                  builder.getF32Type());
  }
}

Value SkinnyTile::getSum(Value token, Value ofSlot, Value isHigh) {
  Value row = builder.add(ofSlot, builder.mul(isHigh, builder.i64(tileSlots)));
  Value total;
  for (int64_t each : llvm::seq(warps)) {
    Value part = builder.load(getSumAddress(builder.i64(each), token, row),
                              builder.getF32Type());
    total = total ? arith::AddFOp::create(builder, total, part) : part;
  }
  return total;
}

void SkinnyTile::forEachSum(int64_t columns,
                            function_ref<void(Value, Value)> body) {
  Value width = builder.i64(columns);
  builder.loop(thread, builder.mul(builder.i64(tokens), width),
               builder.i64(warps * warpSize), {}, [&](Value item, ValueRange) {
                 body(builder.div(item, width), builder.rem(item, width));
                 return Values();
               });
  // The block's next tile will write the sums again.
  builder.barrier();
}
