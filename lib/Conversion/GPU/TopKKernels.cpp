//===- TopKKernels.cpp - Selecting and sorting with many threads ----------===//
//
// In a short row, each element finds its position by counting the elements that
// sort before it.
//
// A longer row goes through a bitonic network whose comparisons all point the
// same way, so that a comparison with an element past the end can be skipped.
// Steps that stay within a tile run in shared memory, and each other step is a
// launch on the outputs. If k is less than the length of a long row, the k
// elements are selected first. None of this needs memory beyond the outputs.
//
//===----------------------------------------------------------------------===//

#include "Codegen/RowKernels.h"
#include "GPU/Kernels.h"

using namespace mlir;
using namespace mlir::dtensor;

static constexpr int64_t maxCountedRow = 64, maxTile = 1024;
/// Selection finds this many bits of its threshold in each pass over a row.
static constexpr int64_t bitsPerPass = 2;
static constexpr int64_t maxSelectingThreads = 512;

namespace {

struct Entries {
  Entry load(Value slot) const {
    return {values.load(slot), indices.load(slot)};
  }
  void store(Value slot, Entry entry) const {
    values.store(slot, entry.value);
    indices.store(slot, entry.index);
  }

  Row values, indices;
};

class TopK {
public:
  TopK(Launcher &launcher, compute::TopKOp op)
      : launcher(launcher), host(launcher.host), op(op),
        loops(getRowLoops(op, launcher.context.getHostValues())),
        length(getLength(op.getInputs()[0])), k(getLength(op.getOutputs()[0])) {
  }

  void launch();

private:
  enum class Tiles : uint8_t { SortInput, SortOutputs, FinishMerge };
  using RowBody = function_ref<void(DeviceBuilder &, const GroupLane &,
                                    const Row &input, const Entries &outputs)>;

  Size getLength(Value buffer) {
    return launcher.context.getHostValues().getView(buffer).sizes[op.getDim()];
  }
  /// Gives each row to `parts` blocks of `threads`.
  void launchBlocks(int64_t threads, const Size &parts, RowBody body);
  void launchCounting();
  void launchSelection();
  void launchTiles(Tiles task, const Size &count, int64_t tile);
  void launchMerges(int64_t tile);

  /// Maps `value` to an unsigned integer of the element's width, which is
  /// larger for elements that sort first.
  Value getKey(CodeBuilder &builder, Value value, Type element);
  /// Finds the key of the kth element, by radix selection.
  Value findThreshold(DeviceBuilder &builder, const GroupLane &groupLane,
                      const Row &input);
  /// One compare-and-swap: that of `pair`, in `step` of the merge that makes
  /// sorted runs of 2^`level` elements.
  void exchange(CodeBuilder &builder, const Entries &entries, Value count,
                Value level, Value step, Value pair);

  Launcher &launcher;
  HostBuilder &host;
  compute::TopKOp op;
  SmallVector<Loop> loops;
  Size length, k;
};

} // namespace

void TopK::launchBlocks(int64_t threads, const Size &parts, RowBody body) {
  Size count = countIterations(loops);
  launcher.launch(
      KernelVariants::withoutVectors(count * parts),
      [&](DeviceBuilder &builder) {
        builder.forEachThreadGroup(
            {threads}, count, parts, [&](const GroupLane &groupLane) {
              Position position = builder.locate(
                  loops, Position(3, builder.i64(0)), groupLane.item);
              auto rows = getRows(builder, launcher.context, op, position);
              body(builder, groupLane, rows[0], {rows[1], rows[2]});
            });
      });
}

void TopK::launchCounting() {
  SmallVector<Loop> elements = loops;
  for (Loop &loop : elements)
    loop.strides.emplace_back(0);
  elements.push_back({length, {0, 0, 0, 1}});
  auto place = [&](CodeBuilder &builder, const Position &position) {
    auto rows =
        getRows(builder, launcher.context, op, ArrayRef(position).drop_back());
    Entry own{rows[0].load(position.back()), position.back()};
    Value zero = builder.i64(0), one = builder.i64(1);
    Value slot = builder.loop(
        zero, rows[0].length, one, zero, [&](Value index, ValueRange count) {
          Value isBefore = comesFirst(builder, {rows[0].load(index), index},
                                      own, op.getSmallest());
          return Values{
              builder.add(count[0], builder.select(isBefore, one, zero))};
        })[0];
    builder.when(builder.less(slot, rows[1].length),
                 [&] { Entries{rows[1], rows[2]}.store(slot, own); });
  };
  launchPoints(launcher, elements, 4, place);
}

//===----------------------------------------------------------------------===//
// Selecting
//===----------------------------------------------------------------------===//

static int64_t getKeyBits(Type element) {
  return CodeBuilder::getStorageType(element).getIntOrFloatBitWidth();
}

Value TopK::getKey(CodeBuilder &builder, Value value, Type element) {
  using namespace arith;
  int64_t width = getKeyBits(element);
  Type type = builder.getIntegerType(width);
  Value sign = builder.integer(type, llvm::minIntN(width));
  Value all = builder.integer(type, -1), flipped = sign;
  Value bits =
      builder.createOrFold<BitcastOp>(type, builder.toStorage(value, element));
  if (isa<FloatType>(element)) {
    // Give both zeros one key, and all NaNs the largest key.
    bits = builder.select(builder.equal(bits, sign), builder.zero(type), bits);
    bits = builder.select(
        CmpFOp::create(builder, CmpFPredicate::UNO, value, value),
        builder.integer(type, llvm::maxIntN(width)), bits);
    flipped = builder.select(builder.less(bits, builder.zero(type)), all, sign);
  }
  if (op.getSmallest())
    flipped = builder.createOrFold<XOrIOp>(flipped, all);
  return XOrIOp::create(builder, bits, flipped);
}

static Value countIf(CodeBuilder &builder, Value count, Value condition) {
  return builder.add(
      count, arith::ExtUIOp::create(builder, builder.getI64Type(), condition));
}

Value TopK::findThreshold(DeviceBuilder &builder, const GroupLane &groupLane,
                          const Row &input) {
  int64_t width = getKeyBits(input.element);
  Type type = builder.getIntegerType(width);
  auto pass = [&](Value, ValueRange state) {
    // The threshold so far, and the lowest of the bits that are found next.
    Value threshold = state[0], unit = state[1];
    Values candidates{builder.add(threshold, unit)};
    while (candidates.size() + 1 < 1 << bitsPerPass)
      candidates.push_back(builder.add(candidates.back(), unit));
    Values counts = builder.loop(
        groupLane.index, input.length, builder.i64(builder.getThreads()),
        Values(candidates.size(), builder.i64(0)),
        [&](Value index, ValueRange current) {
          Value key = getKey(builder, input.load(index), input.element);
          Values next;
          for (auto [count, candidate] : llvm::zip_equal(current, candidates))
            next.push_back(
                countIf(builder, count,
                        builder.negate(builder.inRange(key, candidate))));
          return next;
        });
    counts = builder.combineLanes(
        counts, [&](size_t, Value a, Value b) { return builder.add(a, b); });
    for (auto [count, candidate] : llvm::zip_equal(counts, candidates))
      threshold = builder.select(builder.less(count, builder.i64(k)), threshold,
                                 candidate);
    return Values{threshold,
                  arith::ShRUIOp::create(builder, unit,
                                         builder.integer(type, bitsPerPass))};
  };
  Value highest = builder.integer(type, int64_t{1} << (width - bitsPerPass));
  return builder.loop(builder.i64(0), builder.i64(width / bitsPerPass),
                      builder.i64(1), {builder.zero(type), highest}, pass)[0];
}

/// Writes the elements whose keys exceed the threshold, and then the earliest
/// of those that equal it. Each thread takes a contiguous part of the row, so a
/// scan of the threads' counts gives every element its slot.
void TopK::launchSelection() {
  auto select = [&](DeviceBuilder &builder, const GroupLane &groupLane,
                    const Row &input, const Entries &outputs) {
    Value threshold = findThreshold(builder, groupLane, input);
    Value zero = builder.i64(0);
    Value stretch =
        builder.ceilDiv(input.length, builder.i64(builder.getThreads()));
    Value begin = builder.mul(groupLane.index, stretch);
    Value end = builder.min(builder.add(begin, stretch), input.length);
    auto count = [&](ValueRange from, bool stores) {
      auto visit = [&](Value index, ValueRange slots) {
        Value value = input.load(index);
        Value key = getKey(builder, value, input.element);
        Value isAbove = builder.inRange(threshold, key);
        Value isAt = builder.equal(key, threshold);
        if (stores) {
          Value slot = builder.select(isAbove, slots[0], slots[1]);
          builder.when(builder.both(builder.either(isAbove, isAt),
                                    builder.less(slot, outputs.values.length)),
                       [&] { outputs.store(slot, {value, index}); });
        }
        return Values{countIf(builder, slots[0], isAbove),
                      countIf(builder, slots[1], isAt)};
      };
      return builder.loop(begin, end, builder.i64(1), from, visit);
    };
    auto add = [&](Value a, Value b) { return builder.add(a, b); };
    Values own = count({zero, zero}, /*stores=*/false);
    auto [aboveBefore, allAbove] = builder.scanThreadGroup(own[0], zero, add);
    Value atBefore = builder.scanThreadGroup(own[1], zero, add).first;
    count({aboveBefore, builder.add(allAbove, atBefore)}, /*stores=*/true);
  };
  launchBlocks(fitPowerOfTwo(guess(length) / 8, warpSize, maxSelectingThreads),
               1, select);
}

//===----------------------------------------------------------------------===//
// Sorting
//===----------------------------------------------------------------------===//

void TopK::exchange(CodeBuilder &builder, const Entries &entries, Value count,
                    Value level, Value step, Value pair) {
  Value one = builder.i64(1);
  Value distance =
      builder.shiftLeft(one, builder.sub(builder.sub(level, one), step));
  Value lowBits = builder.sub(distance, one);
  Value low = builder.sub(builder.add(pair, pair), builder.both(pair, lowBits));
  // The first step of a merge reads the second run in reverse.
  Value flip = builder.select(builder.equal(step, builder.i64(0)),
                              builder.add(distance, lowBits), distance);
  Value high = arith::XOrIOp::create(builder, low, flip);
  builder.when(builder.less(high, count), [&] {
    Entry first = entries.load(low), second = entries.load(high);
    builder.when(comesFirst(builder, second, first, op.getSmallest()), [&] {
      entries.store(low, second);
      entries.store(high, first);
    });
  });
}

void TopK::launchTiles(Tiles task, const Size &count, int64_t tile) {
  auto sort = [&](DeviceBuilder &builder, const GroupLane &groupLane,
                  const Row &input, const Entries &outputs) {
    Value zero = builder.i64(0), one = builder.i64(1), size = builder.i64(tile);
    Type i64 = builder.getI64Type();
    Value memory = builder.getShared(2 * tile * sizeof(int64_t));
    Entries shared{
        {builder, input.element, builder.address(memory, i64, size), size, one},
        {builder, i64, memory, size, one}};
    Value base = builder.mul(groupLane.part, size);
    Value here = builder.min(builder.sub(builder.i64(count), base), size);
    // A thread loads and stores the same two slots, so the block needs no
    // barrier before its next tile.
    auto forOwnSlots = [&](Value end, function_ref<void(Value, Value)> body) {
      for (int64_t half : {int64_t{0}, tile / 2}) {
        Value slot = builder.add(groupLane.index, builder.i64(half));
        builder.when(builder.less(slot, end),
                     [&] { body(slot, builder.add(base, slot)); });
      }
    };
    auto merge = [&](Value level, Value firstStep) {
      builder.loop(firstStep, level, [&](Value step) {
        exchange(builder, shared, here, level, step, groupLane.index);
        builder.barrier();
      });
    };

    forOwnSlots(here, [&](Value slot, Value index) {
      shared.store(slot, task == Tiles::SortInput
                             ? Entry{input.load(index), index}
                             : outputs.load(index));
    });
    builder.barrier();
    if (task == Tiles::FinishMerge)
      merge(builder.i64(llvm::Log2_64(tile) + 1), one);
    else
      builder.loop(one, builder.add(builder.log2Ceil(here), one),
                   [&](Value level) { merge(level, zero); });
    forOwnSlots(builder.min(here, builder.sub(outputs.values.length, base)),
                [&](Value slot, Value index) {
                  outputs.store(index, shared.load(slot));
                });
  };
  launchBlocks(tile / 2, Size(host.ceilDiv(host.i64(count), host.i64(tile))),
               sort);
}

void TopK::launchMerges(int64_t tile) {
  Value zero = host.i64(0), one = host.i64(1);
  Value tileLevel = host.i64(llvm::Log2_64(tile));
  Value topLevel = host.max(host.log2Ceil(host.i64(k)), tileLevel);
  Size levels(host.sub(topLevel, tileLevel));
  if (levels == 0)
    return;
  Size parts(host.shiftLeft(one, host.i64(levels)));
  auto repeat = [&](const Size &times, function_ref<void(Value)> body) {
    host.forEach(Loop{times, {1}}, {zero},
                 [&](const Position &position) { body(position[0]); });
  };
  repeat(levels, [&](Value done) {
    Value longSteps = host.add(done, one);
    Value level = host.add(tileLevel, longSteps);
    repeat(Size(longSteps), [&](Value step) {
      launchBlocks(tile / 2, parts,
                   [&](DeviceBuilder &builder, const GroupLane &groupLane,
                       const Row &, const Entries &outputs) {
                     Value first =
                         builder.mul(groupLane.part, builder.i64(tile / 2));
                     exchange(builder, outputs, outputs.values.length, level,
                              step, builder.add(first, groupLane.index));
                   });
    });
    launchTiles(Tiles::FinishMerge, k, tile);
  });
}

void TopK::launch() {
  if (countIterations(loops) * k == 0)
    return;
  auto fitTile = [](const Size &count) {
    return fitPowerOfTwo(guess(count), 2 * warpSize, maxTile);
  };
  std::optional<int64_t> known = length.getConstant();
  if (known && *known <= maxCountedRow)
    return launchCounting();
  if (known && *known <= maxTile)
    return launchTiles(Tiles::SortInput, length, fitTile(length));
  if (k != length)
    launchSelection();
  // From here on, kernels read and write only the outputs.
  SizeSum &bytes = launcher.work.bytes;
  bytes = {bytes[1] * 2, bytes[2] * 2};
  if (k != 1 || k == length)
    launchTiles(k == length ? Tiles::SortInput : Tiles::SortOutputs, k,
                fitTile(k));
  launchMerges(fitTile(k));
}

void dtensor::launchTopK(Launcher &launcher, compute::TopKOp op) {
  TopK(launcher, op).launch();
}
