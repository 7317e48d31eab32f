//===- RowsKernel.cpp - A thread group for each row of a dispatch ---------===//
//
// Each thread of a group holds all of the row's scalars, such as its maximum,
// and takes the same columns in every sweep. So threads synchronize only to
// finish a reduction.
//
// A row that fits in registers is resident: it is read from memory once. A
// longer row is streamed: each sweep reads its inputs from memory, and computes
// the private values of earlier sweeps again. A sweep that needs only the
// extremum of the one before shares its pass; see OnlineReduction.h.
//
// If there are column sums, a group takes a tile of rows, one after the other.
//
//===----------------------------------------------------------------------===//

#include "Codegen/LongSums.h"
#include "Codegen/SweepBuilder.h"
#include "GPU/Kernels.h"
#include "GPU/OnlineReduction.h"
#include "Outline/LaunchWork.h"

using namespace mlir;
using namespace mlir::dtensor;
using Registers = SweepBuilder::Registers;
using Sweep = RowNest::Sweep;
using Use = RowNest::Use;

/// Limits for one thread of a resident row: its columns, the values that it
/// holds between sweeps, and the ops in all its unrolled copies of the bodies.
static constexpr int64_t maxColumns = 32, maxHeldValues = 96, maxOps = 2048;
/// A thread of a larger block than usual has half as many registers.
static constexpr int64_t maxHeldInLargeBlock = 64;
/// Interleaved groups read at least this many adjacent elements together.
static constexpr int64_t minAdjacent = 8;
/// Fewer blocks than this leave some multiprocessors idle.
static constexpr int64_t fewBlocks = 128;
/// The two sweeps of an online reduction take turns after this many chunks for
/// each thread, which the second then finds in the L1 cache.
static constexpr int64_t chunksInTurn = 4;

static size_t countOps(const RowNest &rows, size_t nest) {
  size_t total = 0;
  for (const Sweep &sweep : rows.sweeps)
    if (sweep.nest == nest)
      total += sweep.body->getOperations().size();
  return total;
}

/// Counts the accesses of `nest` that a thread holds from one sweep or row to
/// another.
static int64_t countHeld(const RowNest &rows, size_t nest) {
  SmallVector<const Sweep *> first(rows.roles.size());
  llvm::SmallBitVector isHeld(rows.roles.size());
  for (const Sweep &sweep : rows.sweeps) {
    for (const Use &use :
         llvm::concat<const Use>(sweep.inputs, sweep.outputs)) {
      const RowNest::Role &role = rows.roles[use.access];
      if (!first[use.access])
        first[use.access] = &sweep;
      if (role.nest == nest &&
          (first[use.access] != &sweep || role.isColumnSum))
        isHeld.set(use.access);
    }
  }
  return static_cast<int64_t>(isHeld.count());
}

/// Whether memory is contiguous along the rows, and not along the columns.
static bool hasAdjacentRows(const RowNest &rows) {
  auto isContiguous = [&](const LoopNest &nest, const Loop &loop) {
    return llvm::any_of(llvm::seq(rows.roles.size()), [&](size_t access) {
      return nest.accesses[access].pointer && rows.roles[access].nest &&
             loop.strides[access] == 1;
    });
  };
  const LoopNest &first = rows.getRows();
  return !rows.tile && !first.parallel.empty() &&
         isContiguous(first, first.parallel.back()) &&
         llvm::none_of(rows.nests, [&](const LoopNest &nest) {
           return isContiguous(nest, nest.carried.back());
         });
}

namespace {

/// Consecutive columns of a resident row.
struct Chunk {
  /// Its index among the chunks of the row, and whether the row has as many.
  Value index, exists;
  Registers registers;
};

class RowsKernel {
public:
  RowsKernel(DeviceBuilder &builder, KernelContext &context,
             const RowNest &rows, ArrayRef<OnlineReduction> online,
             int64_t width)
      : builder(builder), context(context), rows(rows), online(online),
        steps(builder, context, rows), width(width) {}

  void emit();
  /// After `emit`, whether the rows stay in registers.
  bool isResident() const { return !chunks.empty(); }
  /// After `emit`, the sweeps that share their pass with an earlier one.
  SmallVector<const Sweep *> getJoined() const {
    return llvm::map_to_vector(online, std::mem_fn(&OnlineReduction::second));
  }

private:
  ThreadGroups chooseGroups(int64_t numRows) const;
  /// Divides the columns of each nest into chunks, if the rows are resident.
  void makeChunks();
  Position locate(size_t nest, const Chunk &chunk) {
    return builder.locate(builder.makeChunks(rows.nests[nest].carried, width),
                          row, chunk.index);
  }
  Lanes getLanes(size_t nest) const {
    return {&rows.nests[nest].carried.back(), width, nullptr};
  }
  /// Calls `visit` on each column sum in each chunk of resident rows.
  void forEachColumnSum(
      function_ref<void(size_t access, size_t nest, Chunk &)> visit);
  void emitTile(const RowNest::Tile &tile);
  void emitRow();
  /// These three return this thread's share of each reduction of `sweep`.
  Values runOnColumns(const Sweep &sweep, size_t nest);
  Values runOnStream(const Sweep &sweep, size_t nest, Values state);
  Values runOnChunks(const Sweep &sweep, size_t nest, Values state);
  /// Streams a row through both sweeps of `pair`. Returns this thread's
  /// extremum, and its total against that.
  Values runOnline(const OnlineReduction &pair, size_t nest);
  Value countChunks(size_t nest) {
    return builder.i64(
        countIterations(builder.makeChunks(rows.nests[nest].carried, width)));
  }
  /// Runs `body` on the columns of a streamed row that this thread takes.
  Values stream(size_t nest, ValueRange state, DeviceBuilder::Step body) {
    return builder.emitChunkLoop(rows.nests[nest].carried, width, row,
                                 lane.index, builder.i64(groups.size), state,
                                 body);
  }
  /// Runs the body of `sweep` on one chunk, and returns the updated
  /// accumulators.
  Values step(const Sweep &sweep, const Position &position, const Lanes &lanes,
              ValueRange state, Registers &registers);
  Value zero(const Use &use) {
    return builder.broadcast(
        builder.zero(CodeBuilder::getRegisterType(use.value.getType())), width);
  }

  DeviceBuilder &builder;
  KernelContext &context;
  const RowNest &rows;
  ArrayRef<OnlineReduction> online;
  SweepBuilder steps;
  /// The columns in a chunk.
  int64_t width;
  ThreadGroups groups;
  GroupLane lane;

  /// The current row, and whether it exists. If not, `row` is some other row,
  /// so that its scalars can be loaded.
  Position row;
  Value isActive;
  /// The last result of `runOnline`.
  Values provisional;
  /// This thread's chunks of each nest.
  SmallVector<SmallVector<Chunk, 0>, 0> chunks;
};

} // namespace

ThreadGroups RowsKernel::chooseGroups(int64_t numRows) const {
  int64_t steps = 1;
  for (const LoopNest &nest : rows.nests)
    steps = std::max(steps, guess(countIterations(nest.carried)) / width);
  if (!hasAdjacentRows(rows))
    return ThreadGroups::forRows(numRows, steps > warpSize ? steps / 2 : steps,
                                 builder.getMaxThreads());
  return ThreadGroups::forColumns(
      std::min(numRows, std::max(numRows / fewBlocks, minAdjacent)), steps / 4,
      std::min(builder.getMaxThreads(), usualThreads));
}

void RowsKernel::makeChunks() {
  SmallVector<int64_t> totals;
  int64_t held = 0, ops = 0;
  for (auto [index, nest] : llvm::enumerate(rows.nests)) {
    std::optional<int64_t> columns =
        countIterations(nest.carried).getConstant();
    if (!columns)
      return;
    totals.push_back(*columns / width);
    int64_t own = llvm::divideCeilSigned(totals.back(), groups.size) * width;
    if (own > maxColumns)
      return;
    held += own * countHeld(rows, index);
    ops += own * static_cast<int64_t>(countOps(rows, index));
  }
  if (ops > maxOps ||
      held > (builder.getThreads() > usualThreads ? maxHeldInLargeBlock
                                                  : maxHeldValues))
    return;
  // The general variant streams even these rows. It must round as the fast one
  // does, which makes no online reduction.
  online = {};
  if (builder.getLanes() != width)
    return;
  for (int64_t total : totals) {
    auto &own = chunks.emplace_back();
    for (int64_t first = 0; first < total; first += groups.size)
      own.push_back({builder.add(lane.index, builder.i64(first)),
                     total - first < groups.size
                         ? builder.less(lane.index, builder.i64(total - first))
                         : builder.integer(builder.getI1Type(), 1),
                     Registers(rows.roles.size())});
  }
}

Values RowsKernel::step(const Sweep &sweep, const Position &position,
                        const Lanes &lanes, ValueRange state,
                        Registers &registers) {
  Values terms = steps.evaluate(
      sweep, position, lanes,
      lanes.count == 1 ? Values(state) : steps.getIdentities(sweep), registers);
  Registers stored = registers;
  for (auto [role, value] : llvm::zip_equal(rows.roles, stored))
    if (role.isColumnSum && isResident())
      value = nullptr;
  steps.store(sweep, position, lanes, stored);
  if (lanes.count == 1)
    return terms;

  // Combine lane by lane, in the general variant's order, so that both variants
  // give the same bits.
  Values next(state);
  for (auto [output, total, term] :
       llvm::zip_equal(sweep.getReduced(), next, terms))
    for (int64_t index : llvm::seq(lanes.count))
      total = applyCombiner(builder, context, output.combiner, total,
                            builder.extract(term, index));
  return next;
}

Values RowsKernel::runOnChunks(const Sweep &sweep, size_t nest, Values state) {
  Lanes lanes = getLanes(nest);
  // All loads come before the first store, so that they are in flight together.
  for (Chunk &chunk : chunks[nest]) {
    for (const Use &input : sweep.inputs) {
      Value &held = chunk.registers[input.access];
      const RowNest::Role &role = rows.roles[input.access];
      if (held || !role.nest || role.isIndex)
        continue;
      held =
          builder.when(builder.both(isActive, chunk.exists), zero(input), [&] {
            return Values{builder.broadcast(
                steps.accesses.load(input.access, locate(nest, chunk), lanes),
                width)};
          })[0];
    }
  }

  auto written = llvm::make_filter_range(
      sweep.outputs, [](const Use &output) { return !output.combiner; });
  for (Chunk &chunk : chunks[nest]) {
    Values results = state;
    for (const Use &output : written)
      results.push_back(rows.roles[output.access].isColumnSum
                            ? chunk.registers[output.access]
                            : zero(output));
    results = builder.when(builder.both(isActive, chunk.exists), results, [&] {
      Values next =
          step(sweep, locate(nest, chunk), lanes, state, chunk.registers);
      for (const Use &output : written)
        next.push_back(chunk.registers[output.access]);
      return next;
    });
    for (auto [output, value] :
         llvm::zip_equal(written, llvm::drop_begin(results, state.size())))
      chunk.registers[output.access] = value;
    state.assign(results.begin(), results.begin() + state.size());
  }
  return state;
}

Values RowsKernel::runOnStream(const Sweep &sweep, size_t nest, Values state) {
  auto combiners = llvm::map_to_vector(
      sweep.getReduced(), [](const Use &output) { return output.combiner; });
  LongSums sums(builder, combiners, countIterations(rows.nests[nest].carried),
                groups.size, width);
  auto streamChunk = [&](const Position &position, const Lanes &lanes,
                         ValueRange carried) {
    Registers none(rows.roles.size());
    return sums.step(
        carried,
        [&](ValueRange current) {
          return step(sweep, position, lanes, current, none);
        },
        lanes.count);
  };
  return builder.when(isActive, state, [&] {
    return sums.run(state, [&](ValueRange initial) {
      return stream(nest, initial, streamChunk);
    });
  });
}

Values RowsKernel::runOnline(const OnlineReduction &pair, size_t nest) {
  Value count = countChunks(nest),
        turn = builder.i64(chunksInTurn * groups.size);
  Use sum = pair.second->getReduced().front();
  Value identity = getIdentity(builder, sum.combiner);
  // As in LongSums.h, each turn is added in f32, and the turns in f64.
  Type type = identity.getType(),
       wide = type.isF32() ? builder.getF64Type() : type;
  auto runTurn = [&](Value first, ValueRange state) {
    auto run = [&](const Sweep &sweep, Value initial) {
      return builder.emitChunkLoop(
          rows.nests[nest].carried, width, row, first, builder.i64(groups.size),
          initial,
          [&](const Position &position, const Lanes &lanes, ValueRange own) {
            Registers none(rows.roles.size());
            return step(sweep, position, lanes, own, none);
          },
          builder.min(builder.add(first, turn), count))[0];
    };
    Value extremum = run(*pair.first, state[0]);
    Value reference = pair.getReference(builder, extremum);
    steps.getScalar(pair.reference) = reference;
    Value own = convertFloat(builder, run(*pair.second, identity), wide);
    Value earlier =
        pair.rebase(builder, context, state[1], state[0], reference);
    Value total = type == wide ? applyCombiner(builder, context, sum.combiner,
                                               earlier, own)
                               : arith::AddFOp::create(builder, earlier, own);
    return Values{extremum,
                  builder.select(builder.equal(first, lane.index), own, total)};
  };
  Values state = steps.getIdentities(*pair.first);
  state.push_back(convertFloat(builder, identity, wide));
  state =
      builder.loop(lane.index, builder.select(isActive, count, builder.i64(0)),
                   turn, state, runTurn);
  return {state[0], convertFloat(builder, state[1], type)};
}

Values RowsKernel::runOnColumns(const Sweep &sweep, size_t nest) {
  Values identities = steps.getIdentities(sweep);
  if (isResident())
    return runOnChunks(sweep, nest, identities);
  for (const OnlineReduction &pair : online) {
    if (pair.first == &sweep) {
      provisional = runOnline(pair, nest);
      return {provisional[0]};
    }
    if (pair.second == &sweep)
      return {builder.select(builder.less(lane.index, countChunks(nest)),
                             pair.rebase(builder, context, provisional[1],
                                         provisional[0],
                                         steps.getScalar(pair.reference)),
                             identities[0])};
  }
  return runOnStream(sweep, nest, identities);
}

void RowsKernel::emitRow() {
  steps.beginRow(row);
  for (const Sweep &sweep : rows.sweeps) {
    if (!sweep.nest) {
      steps.runOnRow(sweep, isActive);
      continue;
    }
    auto combine = [&](size_t index, Value a, Value b) {
      return applyCombiner(builder, context, sweep.getReduced()[index].combiner,
                           a, b);
    };
    steps.finish(
        sweep, builder.combineLanes(runOnColumns(sweep, *sweep.nest), combine));
  }
  Value isFirst = builder.equal(lane.index, builder.i64(0));
  builder.when(builder.both(isActive, isFirst), [&] { steps.endRow(row); });
}

void RowsKernel::forEachColumnSum(
    function_ref<void(size_t, size_t, Chunk &)> visit) {
  for (auto [access, role] : llvm::enumerate(rows.roles))
    if (role.isColumnSum && role.nest && isResident())
      for (Chunk &chunk : chunks[*role.nest])
        visit(access, *role.nest, chunk);
}

void RowsKernel::emitTile(const RowNest::Tile &tile) {
  const LoopNest &common = rows.getRows();
  Position first = row;
  Values sums;
  forEachColumnSum([&](size_t access, size_t, Chunk &) {
    sums.push_back(builder.broadcast(common.accesses[access].initial, width));
  });
  // The sums of streamed rows stay in memory, each with one thread.
  for (auto [access, role] : llvm::enumerate(rows.roles)) {
    if (!role.isColumnSum || isResident())
      continue;
    auto clear = [&](const Position &position, const Lanes &lanes, ValueRange) {
      steps.accesses.store(access, position, lanes,
                           common.accesses[access].initial);
      return Values();
    };
    builder.when(lane.isActive,
                 [&] { stream(role.nest.value_or(0), {}, clear); });
  }

  auto setSums = [&](ValueRange values) {
    auto next = values.begin();
    forEachColumnSum([&](size_t access, size_t, Chunk &chunk) {
      chunk.registers[access] = *next++;
    });
  };
  const Loop &inTile = common.parallel.back();
  auto runRow = [&](Value index, ValueRange current) {
    Value exists = builder.less(builder.add(first[tile.index], index),
                                builder.i64(tile.end));
    isActive = builder.both(lane.isActive, exists);
    row = advance(builder, first, inTile,
                  builder.select(exists, index, builder.i64(0)));
    setSums(current);
    emitRow();
    Values next;
    forEachColumnSum([&](size_t access, size_t, Chunk &chunk) {
      next.push_back(chunk.registers[access]);
    });
    return next;
  };
  setSums(builder.loop(builder.i64(0), builder.i64(inTile.extent),
                       builder.i64(1), sums, runRow));
  row = first;
  forEachColumnSum([&](size_t access, size_t nest, Chunk &chunk) {
    builder.when(builder.both(lane.isActive, chunk.exists), [&] {
      steps.accesses.store(access, locate(nest, chunk), getLanes(nest),
                           chunk.registers[access]);
    });
  });
}

void RowsKernel::emit() {
  ArrayRef<Loop> items =
      ArrayRef(rows.getRows().parallel).drop_back(rows.tile ? 1 : 0);
  Size count = countIterations(items);
  groups = chooseGroups(guess(count));
  builder.forEachThreadGroup(groups, count, 1, [&](const GroupLane &groupLane) {
    lane = groupLane;
    isActive = lane.isActive;
    row = builder.locate(items, steps.accesses.getOrigin(),
                         builder.select(isActive, lane.item, builder.i64(0)));
    makeChunks();
    if (rows.tile)
      emitTile(*rows.tile);
    else
      emitRow();
  });
}

/// All the nests take the same vector width: the least that one of them allows.
static KernelVariants chooseVariants(CodeBuilder &host, const RowNest &rows) {
  KernelVariants all;
  for (auto [index, nest] : llvm::enumerate(rows.nests)) {
    KernelVariants own = KernelVariants::choose(host, nest, nest.carried.back(),
                                                countOps(rows, index));
    if (index == 0)
      all = own;
    all.general.has32BitIndices &= own.general.has32BitIndices;
    all.fast.has32BitIndices &= own.fast.has32BitIndices;
    all.fast.lanes = std::min(all.fast.lanes, own.fast.lanes);
    all.isFast =
        all.isFast && own.isFast ? host.both(all.isFast, own.isFast) : nullptr;
  }
  return all;
}

void dtensor::launchRows(Launcher &launcher, const RowNest &rows) {
  KernelVariants variants = chooseVariants(launcher.host, rows);
  const HostValues &values = launcher.context.getHostValues();
  launcher.work = describeRows(rows, values);
  SizeSum residentBytes = launcher.work.bytes;
  SmallVector<OnlineReduction> online = findOnlineReductions(rows);
  launcher.launch(variants, [&](DeviceBuilder &builder) {
    RowsKernel kernel(builder, launcher.context, rows, online,
                      variants.fast.lanes);
    kernel.emit();
    launcher.work.bytes =
        kernel.isResident()
            ? residentBytes
            : countStreamedBytes(rows, values, kernel.getJoined());
  });
}
