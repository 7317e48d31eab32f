//===- TopKKernels.cpp - Selecting and sorting with many threads ----------===//
//
// Each element becomes a *word*: an unsigned integer with the element's sort
// key above its index. No two words of a row are equal, and their order is that
// of a stable sort. The first k words then say which elements to output.
//
// | Task                        | Launches                                    |
// | k up to 2048                | Thread groups stream the row and keep a     |
// |                             | sorted run of its best words. If there are  |
// |                             | few rows, several groups share one, and a   |
// |                             | second launch merges their runs.            |
// | A sort of up to 2048        | The same, with a run as long as the row.    |
// | A sort of some 10^4 in all  | Sorted runs, and a launch in which each     |
// |                             | word counts the smaller words of all runs.  |
// | A larger sort               | CUB's radix sort, with the row's number     |
// |                             | above the key.                              |
//
//===----------------------------------------------------------------------===//

#include "Codegen/RowKernels.h"
#include "GPU/Kernels.h"
#include "GPU/SortingNetwork.h"
#include "dtensor/Support/ElementBytes.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;
using namespace mlir::dtensor;

/// The longest run that a block holds, and the runs of a longer sort.
static constexpr int64_t maxRun = 2048, mergedRun = 1024, maxThreads = 512;
/// Rows are shared among groups until there are this many blocks.
static constexpr int64_t wantedBlocks = 512;
/// A thread takes more than two words only if this many threads remain.
static constexpr int64_t wantedThreads = 1 << 15;
/// Each run is searched for the words of each other run. Beyond this many such
/// pairs, a radix sort is faster.
static constexpr int64_t maxRunPairs = 4096;
/// A radix sort takes as many rows at once as have this many elements. That
/// bounds its scratch memory, and the bits that number the rows.
static constexpr int64_t radixBatch = 1 << 22;

/// Maps `value` to an unsigned integer of the element's width, which is smaller
/// for elements that sort first.
static Value getKey(CodeBuilder &builder, Value value, Type element,
                    bool smallest) {
  using namespace arith;
  int64_t width = 8 * getElementBytes(element);
  Type type = builder.getIntegerType(width);
  Value sign = builder.integer(type, llvm::minIntN(width));
  Value all = builder.integer(type, -1), flipped = sign;
  Value bits =
      builder.createOrFold<BitcastOp>(type, builder.toStorage(value, element));
  if (isa<FloatType>(element)) {
    // Give both zeros one key, and rank all NaNs above the numbers.
    bits = builder.select(builder.equal(bits, sign), builder.zero(type), bits);
    bits = builder.select(
        CmpFOp::create(builder, CmpFPredicate::UNO, value, value),
        builder.integer(type, llvm::maxIntN(width)), bits);
    flipped = builder.select(builder.less(bits, builder.zero(type)), all, sign);
  }
  if (!smallest)
    flipped = builder.createOrFold<XOrIOp>(flipped, all);
  return XOrIOp::create(builder, bits, flipped);
}

/// Truncates an unsigned integer to `type`, or extends it with zeros.
static Value resize(CodeBuilder &builder, Value value, Type type) {
  if (value.getType() == type)
    return value;
  if (value.getType().getIntOrFloatBitWidth() < type.getIntOrFloatBitWidth())
    return builder.createOrFold<arith::ExtUIOp>(type, value);
  return builder.createOrFold<arith::TruncIOp>(type, value);
}

namespace {

class TopK {
public:
  TopK(Launcher &launcher, compute::TopKOp op);
  void launch();

private:
  /// A launch in which `parts` groups share each row, and each makes one run.
  struct Pass {
    int64_t run;
    Size parts;
    /// How many elements or words a row has.
    Size count;
    /// Whether it reads the runs of an earlier pass instead of the input.
    bool readsRuns = false;
    /// Whether a group gets more than a run, and drops the rest.
    bool selects = false;
  };

  const View &getView(Value buffer) {
    return launcher.context.getHostValues().getView(buffer);
  }
  /// The input, the values and the indices of row number `row`.
  std::vector<Row> locateRow(DeviceBuilder &builder, Value row) {
    Position start(op->getNumOperands(), builder.i64(0));
    return getRows(builder, launcher.context, op,
                   builder.locate(loops, start, row));
  }
  /// The `count` words of row number `row`, in scratch memory.
  Row getWords(CodeBuilder &builder, Value row, Value count) {
    return {builder, word,
            builder.address(scratch, word, builder.mul(row, count)), count,
            builder.i64(1)};
  }
  void chooseWord(int64_t minBits);
  Value encode(CodeBuilder &builder, const Row &input, Value index);
  /// Outputs the element that `encoded` stands for at `slot`, if that is among
  /// the first k.
  void output(CodeBuilder &builder, ArrayRef<Row> operands, Value slot,
              Value encoded);

  void describe(StringRef step, const SizeSum &bytes, const Size &ops);
  Size countInputBytes(const Size &numRows) {
    return numRows * length * getElementBytes(element);
  }
  Size countOutputBytes(const Size &numRows) {
    return numRows * k * (2 * getElementBytes(element) + 8);
  }
  void runIf(Value condition, function_ref<void()> body) {
    if (!isZeroInteger(condition))
      host.onlyIf(condition, body);
  }

  void launchPass(const Pass &pass);
  void emitPass(DeviceBuilder &builder, const GroupLane &groupLane,
                const Pass &pass, int64_t groupSize, int64_t perThread);
  void launchSelection(int64_t run);
  void launchRanking(const Size &runs);
  void launchRadixSort(Value firstRow, const Size &numRows);
  void launchSort();

  Launcher &launcher;
  HostBuilder &host;
  compute::TopKOp op;
  SmallVector<Loop> loops;
  Size rows, length, k;
  Type element, word;
  int64_t keyBits;
  Value indexBits, scratch;
};

} // namespace

TopK::TopK(Launcher &launcher, compute::TopKOp op)
    : launcher(launcher), host(launcher.host), op(op),
      loops(getRowLoops(op, launcher.context.getHostValues())),
      rows(countIterations(loops)),
      length(getView(op.getInputs()[0]).sizes[op.getDim()]),
      k(getView(op.getOutputs()[0]).sizes[op.getDim()]),
      element(getView(op.getInputs()[0]).element),
      keyBits(8 * getElementBytes(element)),
      indexBits(host.log2Ceil(host.i64(length))), scratch(host.getScratch()) {}

//===----------------------------------------------------------------------===//
// Words
//===----------------------------------------------------------------------===//

void TopK::chooseWord(int64_t minBits) {
  int64_t bits = keyBits + getConstantIntValue(indexBits).value_or(32);
  word = host.getIntegerType(fitPowerOfTwo(bits, minBits, 128));
}

Value TopK::encode(CodeBuilder &builder, const Row &input, Value index) {
  Value key = getKey(builder, input.load(index), element, op.getSmallest());
  return builder.either(builder.shiftLeft(resize(builder, key, word),
                                          resize(builder, indexBits, word)),
                        resize(builder, index, word));
}

void TopK::output(CodeBuilder &builder, ArrayRef<Row> operands, Value slot,
                  Value encoded) {
  builder.when(builder.less(slot, builder.i64(k)), [&] {
    Value one = builder.i64(1);
    Value index =
        builder.both(resize(builder, encoded, one.getType()),
                     builder.sub(builder.shiftLeft(one, indexBits), one));
    // The key has lost the sign of a zero and the bits of a NaN.
    operands[1].store(slot, operands[0].load(index));
    operands[2].store(slot, index);
  });
}

void TopK::describe(StringRef step, const SizeSum &bytes, const Size &ops) {
  std::string name;
  llvm::raw_string_ostream(name)
      << (k == length ? "sort" : "top_k") << step << '_' << element;
  launcher.work = {"kernel", name, element, bytes, {}, {{"Ops", {ops}}}};
}

//===----------------------------------------------------------------------===//
// Sorted runs
//===----------------------------------------------------------------------===//

void TopK::emitPass(DeviceBuilder &builder, const GroupLane &groupLane,
                    const Pass &pass, int64_t groupSize, int64_t perThread) {
  Value zero = builder.i64(0), count = builder.i64(pass.count);
  // A surplus group works on row 0, and stores nothing.
  Value row = builder.select(groupLane.isActive, groupLane.item, zero);
  std::vector<Row> operands = locateRow(builder, row);
  SortingNetwork network(builder, groupLane.index, groupSize,
                         pass.run / perThread);
  Value first = builder.mul(groupLane.index, builder.i64(perThread));
  Value chunk = builder.i64(groupSize * perThread);
  Values padding(perThread, builder.integer(word, -1));

  auto loadSorted = [&](Value number) {
    Value start = builder.add(builder.mul(number, chunk), first);
    Values words;
    for (int64_t offset : llvm::seq(perThread)) {
      // Reading the last element again needs no branch, so the loads overlap.
      Value index = builder.add(start, builder.i64(offset));
      Value inside = builder.min(index, builder.sub(count, builder.i64(1)));
      Value loaded = pass.readsRuns ? getWords(builder, row, count).load(inside)
                                    : encode(builder, operands[0], inside);
      words.push_back(
          builder.select(builder.less(index, count), loaded, padding.front()));
    }
    if (pass.readsRuns)
      return words;
    return network.sort(words, builder.ceilDiv(count, builder.i64(perThread)));
  };
  Value parts = builder.i64(pass.parts);
  Value chunks = pass.selects
                     ? builder.ceilDiv(count, builder.mul(parts, chunk))
                     : builder.i64(1);
  auto addChunk = [&](Value step, const Values &best) {
    Value number = builder.add(builder.mul(step, parts), groupLane.part);
    return network.keepSmallest(best, loadSorted(number));
  };
  Values words = network.keepSmallestOfGroup(
      isOneInteger(chunks)
          ? loadSorted(groupLane.part)
          : builder.loop(zero, chunks, builder.i64(1), padding, addChunk));

  Value run = builder.i64(pass.run);
  Value isWhole = builder.equal(parts, builder.i64(1));
  builder.when(builder.both(groupLane.isActive, builder.less(first, run)), [&] {
    for (auto [offset, each] : llvm::enumerate(words)) {
      Value slot = builder.add(first, builder.i64(offset));
      builder.when(isWhole, [&] { output(builder, operands, slot, each); });
      builder.when(builder.negate(isWhole), [&] {
        Value number = builder.add(builder.mul(row, parts), groupLane.part);
        getWords(builder, number, run).store(slot, each);
      });
    }
  });
}

void TopK::launchPass(const Pass &pass) {
  int64_t wordBytes = getElementBytes(word), count = guess(pass.count);
  // A thread holds up to 64 bytes of each of two runs.
  int64_t perThread =
      fitPowerOfTwo(std::min(guess(rows), wantedThreads) *
                        std::min(count, 8 * wantedThreads) / wantedThreads,
                    std::max<int64_t>(2, pass.run / maxThreads),
                    std::min<int64_t>(8, 64 / wordBytes));
  perThread = std::min(perThread, pass.run);
  int64_t runThreads = pass.run / perThread;
  int64_t size =
      pass.selects
          ? fitPowerOfTwo(llvm::divideCeilSigned(count, perThread), runThreads,
                          std::max(runThreads, usualThreads))
          : runThreads;
  ThreadGroups groups = size > warpSize
                            ? ThreadGroups{size}
                            : ThreadGroups::forRows(guess(rows), size);

  // A step of the network takes some three ops for every four bytes of a word.
  int64_t levels = llvm::Log2_64(pass.run);
  int64_t steps = (pass.readsRuns ? 0 : levels * (levels + 1) / 2) +
                  (pass.selects ? levels + 1 : 0);
  describe(
      pass.readsRuns ? "_merge" : "",
      {pass.readsRuns ? rows * pass.count * wordBytes : countInputBytes(rows),
       pass.parts == 1 ? countOutputBytes(rows)
                       : rows * pass.parts * pass.run * wordBytes},
      rows * pass.count * (16 + steps * 3 * wordBytes / 4));
  launcher.launch(KernelVariants::withoutVectors(rows * pass.parts),
                  [&](DeviceBuilder &builder) {
                    builder.forEachThreadGroup(
                        groups, rows, pass.parts, [&](const GroupLane &lane) {
                          emitPass(builder, lane, pass, size, perThread);
                        });
                  });
}

void TopK::launchSelection(int64_t run) {
  if (!length.getConstant() && keyBits == 32)
    launcher.context.reportIf(
        host, host.less(host.i64(32), indexBits), op,
        "on a GPU, a top-k of symbolic length takes at most 2^32 elements");
  Value count = host.i64(length),
        numRows = host.max(host.i64(rows), host.i64(1));
  // With about the square root of a row's runs, both launches do as much work
  // in each group.
  Value runs = host.ceilDiv(count, host.i64(run));
  int64_t most = std::min(wantedBlocks, DTENSOR_MIN_BLAS_WORKSPACE /
                                            (run * getElementBytes(word)));
  Size parts = countParts(
      host,
      {host.div(host.i64(most), numRows), host.div(count, host.i64(maxRun)),
       host.shiftLeft(host.i64(2),
                      host.div(host.log2Ceil(runs), host.i64(2)))});
  launchPass({run, parts, length, /*readsRuns=*/false, /*selects=*/true});
  runIf(host.less(host.i64(1), host.i64(parts)), [&] {
    launchPass({run, 1, parts * run, /*readsRuns=*/true, /*selects=*/true});
  });
}

/// Counts, by bisection, the words of the sorted `run` that are below `own`.
static Value countSmaller(CodeBuilder &builder, const Row &run, Value own) {
  Value count = builder.i64(0);
  auto advance = [&](int64_t step) {
    Value probe = run.load(builder.add(count, builder.i64(step - 1)));
    count = builder.select(builder.inRange(probe, own),
                           builder.add(count, builder.i64(step)), count);
  };
  for (int64_t step = mergedRun / 2; step > 0; step /= 2)
    advance(step);
  advance(1);
  return count;
}

// The lanes of a group search different runs. A warp has adjacent words, whose
// searches take nearly the same path, so its loads coalesce.
void TopK::launchRanking(const Size &runs) {
  Size padded = runs * mergedRun, words = rows * padded;
  ThreadGroups groups = ThreadGroups::forColumns(mergedRun, guess(runs));
  auto place = [&](DeviceBuilder &builder, const GroupLane &groupLane) {
    Value run = builder.i64(mergedRun), numRuns = builder.i64(runs);
    Value row = builder.div(groupLane.item, builder.i64(padded));
    Value own =
        builder.load(builder.address(scratch, word, groupLane.item), word);
    Values slot = builder.loop(
        groupLane.index, numRuns, builder.i64(groups.size), builder.i64(0),
        [&](Value other, ValueRange count) {
          Value number = builder.add(builder.mul(row, numRuns), other);
          return Values{builder.add(
              count[0],
              countSmaller(builder, getWords(builder, number, run), own))};
        });
    slot = builder.combineLanes(
        slot, [&](size_t, Value a, Value b) { return builder.add(a, b); });
    builder.when(builder.equal(groupLane.index, builder.i64(0)), [&] {
      output(builder, locateRow(builder, row), slot[0], own);
    });
  };
  int64_t wordBytes = getElementBytes(word);
  describe("_merge", {words * wordBytes, countOutputBytes(rows)},
           words * runs * (llvm::Log2_64(mergedRun) + 1) * (6 + wordBytes / 4));
  launcher.launch(KernelVariants::withoutVectors(words),
                  [&](DeviceBuilder &builder) {
                    builder.forEachThreadGroup(
                        groups, words, 1,
                        [&](const GroupLane &lane) { place(builder, lane); });
                  });
}

//===----------------------------------------------------------------------===//
// Large sorts
//===----------------------------------------------------------------------===//

void TopK::launchRadixSort(Value firstRow, const Size &numRows) {
  using Body = function_ref<void(DeviceBuilder &, Value row, Value index)>;
  auto forEachOfFirst = [&](const Size &count, Body body) {
    launcher.launch(KernelVariants::withoutVectors(numRows * count),
                    [&](DeviceBuilder &builder) {
                      builder.forEachThread(numRows * count, [&](Value flat) {
                        Loop byRow{numRows, {1, 0}}, byIndex{count, {0, 1}};
                        Position at =
                            builder.locate({byRow, byIndex},
                                           Position(2, builder.i64(0)), flat);
                        body(builder, at[0], at[1]);
                      });
                    });
  };
  int64_t wordBytes = getElementBytes(word);
  Size words = numRows * length;
  Value rowShift = host.add(indexBits, host.i64(keyBits));

  describe("_encode", {countInputBytes(numRows), words * wordBytes},
           words * 32);
  forEachOfFirst(length, [&](DeviceBuilder &builder, Value row, Value index) {
    Row input = locateRow(builder, builder.add(firstRow, row)).front();
    // If the key ends at the word's top bit, there is only row 0.
    Value shift = builder.min(rowShift, builder.i64(8 * wordBytes - 1));
    Value above = builder.shiftLeft(resize(builder, row, word),
                                    resize(builder, shift, word));
    getWords(builder, row, input.length)
        .store(index, builder.either(above, encode(builder, input, index)));
  });

  // The sort is stable, so it can skip the bits of the index.
  launcher.sortScratch(words, wordBytes, indexBits,
                       host.add(rowShift, host.log2Ceil(host.i64(numRows))));

  describe("_decode", {numRows * k * wordBytes, countOutputBytes(numRows)},
           numRows * k * 24);
  forEachOfFirst(k, [&](DeviceBuilder &builder, Value row, Value slot) {
    Row sorted = getWords(builder, builder.add(builder.i64(numRows), row),
                          builder.i64(length));
    output(builder, locateRow(builder, builder.add(firstRow, row)), slot,
           sorted.load(slot));
  });
}

void TopK::launchSort() {
  Value one = host.i64(1), count = host.i64(length), numRows = host.i64(rows);
  Size runs(host.ceilDiv(count, host.i64(mergedRun)));
  Value isLong = host.less(one, host.i64(runs));
  int64_t room =
      DTENSOR_MIN_BLAS_WORKSPACE / (mergedRun * getElementBytes(word));
  Value isLarge = host.both(
      isLong, host.either(host.less(host.i64(room), host.i64(rows * runs)),
                          host.less(host.i64(maxRunPairs),
                                    host.i64(rows * runs * runs))));
  runIf(host.negate(isLarge), [&] {
    launchPass({mergedRun, runs, length});
    runIf(isLong, [&] { launchRanking(runs); });
  });
  runIf(isLarge, [&] {
    chooseWord(/*minBits=*/64);
    Value batch = host.max(host.div(host.i64(radixBatch), count), one);
    Size batches(host.ceilDiv(numRows, batch));
    if (batches == 1)
      return launchRadixSort(host.i64(0), rows);
    host.forEach(Loop{batches, {Size(batch)}}, {host.i64(0)},
                 [&](const Position &first) {
                   launchRadixSort(
                       first[0],
                       Size(host.min(batch, host.sub(numRows, first[0]))));
                 });
  });
}

void TopK::launch() {
  if (rows * k == 0)
    return;
  chooseWord(/*minBits=*/32);
  // A run of one word would leave a thread with a single load in flight.
  auto getRun = [](const Size &count, int64_t least) {
    return fitPowerOfTwo(count.getConstant().value_or(2 * maxRun), least,
                         2 * maxRun);
  };
  int64_t whole = getRun(length, 2), kept = getRun(k, 4);
  if (kept < whole)
    launchSelection(kept);
  else if (whole <= maxRun)
    launchPass({whole, 1, length});
  else
    launchSort();
}

void dtensor::launchTopK(Launcher &launcher, compute::TopKOp op) {
  TopK(launcher, op).launch();
}
