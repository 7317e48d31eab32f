//===- RowsKernel.cpp - A thread group for each row of a kernel.rows ------===//
//
// Each thread of a group holds all of the row's scalars, such as its maximum,
// and takes the same columns in every sweep. So threads synchronize only to
// finish a reduction.
//
// A row that fits in registers is resident: it is read from memory once. A
// longer row is streamed: each sweep reads its inputs from memory and writes
// its outputs back.
//
//===----------------------------------------------------------------------===//

#include "Codegen/LongSums.h"
#include "GPU/Kernels.h"
#include "Outline/LaunchWork.h"

using namespace mlir;
using namespace mlir::dtensor;
using Sweep = RowNest::Sweep;
using Use = RowNest::Use;

/// Limits for one thread of a resident row: its columns, the values that it
/// holds between sweeps, and the ops in all its unrolled copies of the bodies.
static constexpr int64_t maxColumns = 32, maxHeldValues = 96, maxOps = 2048;

static size_t countOps(const RowNest &rows) {
  size_t total = 0;
  for (const Sweep &sweep : rows.sweeps)
    if (sweep.hasColumns)
      total += sweep.body->getOperations().size();
  return total;
}

/// Counts the accesses with columns that more than one sweep uses.
static int64_t countHeld(const RowNest &rows) {
  SmallVector<const Sweep *> first(rows.roles.size());
  llvm::SmallBitVector isHeld(rows.roles.size());
  for (const Sweep &sweep : rows.sweeps) {
    for (const Use &use :
         llvm::concat<const Use>(sweep.inputs, sweep.outputs)) {
      if (!first[use.access])
        first[use.access] = &sweep;
      if (first[use.access] != &sweep && rows.roles[use.access].hasColumns)
        isHeld.set(use.access);
    }
  }
  return static_cast<int64_t>(isHeld.count());
}

namespace {

/// For each access, the value that a thread holds in a register, or null.
using Registers = SmallVector<Value>;

/// Consecutive columns of a resident row.
struct Chunk {
  Position position;
  Value isValid;
  Registers registers;
};

class RowsKernel {
public:
  RowsKernel(DeviceBuilder &builder, KernelContext &context,
             const RowNest &rows, int64_t width)
      : builder(builder), context(context), rows(rows), nest(rows.nest),
        accesses(builder, context, nest), width(width) {}

  void emit();
  /// After `emit`, whether the rows stay in registers.
  bool isResident() const { return !chunks.empty(); }

private:
  /// How many chunks each thread holds, or 0 if the rows are streamed.
  int64_t countResidentChunks() const;
  void emitRow(const GroupLane &groupLane);
  void runOnColumns(const Sweep &sweep, const GroupLane &groupLane);
  Values runOnChunks(const Sweep &sweep, Values state);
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
  const LoopNest &nest;
  NestBuilder accesses;
  /// The columns in a chunk.
  int64_t width;
  ThreadGroups groups;

  Position row;
  Registers scalars;
  SmallVector<Chunk, 0> chunks;
};

} // namespace

int64_t RowsKernel::countResidentChunks() const {
  std::optional<int64_t> columns = countIterations(nest.carried).getConstant();
  if (!columns || builder.getLanes() != width)
    return 0;
  int64_t count = llvm::divideCeilSigned(*columns / width, groups.size);
  int64_t own = count * width;
  bool fits = own <= maxColumns && own * countHeld(rows) <= maxHeldValues &&
              own * static_cast<int64_t>(countOps(rows)) <= maxOps;
  return fits ? count : 0;
}

Values RowsKernel::step(const Sweep &sweep, const Position &position,
                        const Lanes &lanes, ValueRange state,
                        Registers &registers) {
  BodyTranslator body(builder, context, lanes.count);
  for (auto [value, access, combiner] : sweep.inputs) {
    if (!rows.roles[access].hasColumns)
      body.bind(value, scalars[access]);
    else if (!nest.accesses[access].pointer)
      body.bindIndex(value, position[access],
                     nest.carried.back().strides[access]);
    else
      body.bind(value, registers[access]
                           ? registers[access]
                           : accesses.load(access, position, lanes));
  }
  Values next;
  for (const Use &output : sweep.outputs) {
    if (!output.combiner)
      continue;
    next.push_back(state[next.size()]);
    body.bind(output.value, lanes.count == 1
                                ? next.back()
                                : getIdentity(builder, output.combiner));
  }

  Value *total = next.begin();
  for (auto [output, value] :
       llvm::zip_equal(sweep.outputs, body.translate(*sweep.body))) {
    if (!output.combiner) {
      registers[output.access] = builder.broadcast(value, lanes.count);
      if (chunks.empty() || !rows.roles[output.access].isPrivate)
        accesses.store(output.access, position, lanes, value);
      continue;
    }
    // Combine lane by lane, in the general variant's order, so that both
    // variants give the same bits.
    for (int64_t lane : llvm::seq(lanes.count))
      *total = lanes.count == 1
                   ? value
                   : applyCombiner(builder, context, output.combiner, *total,
                                   builder.extract(value, lane));
    ++total;
  }
  return next;
}

Values RowsKernel::runOnChunks(const Sweep &sweep, Values state) {
  Lanes lanes{&nest.carried.back(), width, nullptr};
  // All loads come before the first store, so that they are in flight together.
  for (Chunk &chunk : chunks) {
    for (const Use &input : sweep.inputs) {
      Value &held = chunk.registers[input.access];
      if (held || !rows.roles[input.access].hasColumns ||
          !nest.accesses[input.access].pointer)
        continue;
      held = builder.when(chunk.isValid, zero(input), [&] {
        return Values{builder.broadcast(
            accesses.load(input.access, chunk.position, lanes), width)};
      })[0];
    }
  }

  auto written = llvm::make_filter_range(
      sweep.outputs, [](const Use &output) { return !output.combiner; });
  for (Chunk &chunk : chunks) {
    Values results = state;
    for (const Use &output : written)
      results.push_back(zero(output));
    results = builder.when(chunk.isValid, results, [&] {
      Values next = step(sweep, chunk.position, lanes, state, chunk.registers);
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

void RowsKernel::runOnColumns(const Sweep &sweep, const GroupLane &groupLane) {
  auto reduced = llvm::filter_to_vector(
      sweep.outputs, [](const Use &output) { return output.combiner; });
  Values state = llvm::map_to_vector<4>(reduced, [&](const Use &output) {
    return getIdentity(builder, output.combiner);
  });
  LongSums sums(builder,
                llvm::map_to_vector(
                    reduced, [](const Use &output) { return output.combiner; }),
                countIterations(nest.carried), groups.size, width);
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
  auto stream = [&](ValueRange initial) {
    return builder.emitChunkLoop(nest.carried, width, row, groupLane.index,
                                 builder.i64(groups.size), initial,
                                 streamChunk);
  };
  if (!chunks.empty())
    state = runOnChunks(sweep, state);
  else
    state = builder.when(groupLane.isActive, state,
                         [&] { return sums.run(state, stream); });

  auto combine = [&](size_t index, Value a, Value b) {
    return applyCombiner(builder, context, reduced[index].combiner, a, b);
  };
  for (auto [index, total] :
       llvm::enumerate(builder.combineLanes(state, combine))) {
    Value &scalar = scalars[reduced[index].access];
    scalar = combine(index, scalar, total);
  }
}

void RowsKernel::emitRow(const GroupLane &groupLane) {
  // Inactive groups read the scalars of row 0, to stay in bounds.
  row = builder.locate(
      nest.parallel, accesses.getOrigin(),
      builder.select(groupLane.isActive, groupLane.item, builder.i64(0)));
  scalars.resize(rows.roles.size());
  for (auto [index, role, access] : llvm::enumerate(rows.roles, nest.accesses))
    if (!role.hasColumns && !role.isWritten)
      scalars[index] =
          access.pointer ? accesses.load(index, row, {}) : row[index];

  SmallVector<Loop> columns = builder.makeChunks(nest.carried, width);
  for (int64_t index : llvm::seq(countResidentChunks())) {
    int64_t first = index * groups.size;
    int64_t left = guess(countIterations(columns)) - first;
    Value isValid = groupLane.isActive;
    if (left < groups.size)
      isValid = builder.both(isValid,
                             builder.less(groupLane.index, builder.i64(left)));
    Value flat = builder.add(groupLane.index, builder.i64(first));
    chunks.push_back({builder.locate(columns, row, flat), isValid,
                      Registers(rows.roles.size())});
  }

  for (const Sweep &sweep : rows.sweeps)
    sweep.hasColumns
        ? runOnColumns(sweep, groupLane)
        : sweep.runOnRow(builder, context, scalars, groupLane.isActive);
  Value isFirst = builder.equal(groupLane.index, builder.i64(0));
  builder.when(builder.both(groupLane.isActive, isFirst), [&] {
    for (auto [index, role] : llvm::enumerate(rows.roles))
      if (!role.hasColumns && role.isWritten && !role.isPrivate)
        accesses.store(index, row, {}, scalars[index]);
  });
}

void RowsKernel::emit() {
  Size count = countIterations(nest.parallel);
  int64_t steps = guess(countIterations(nest.carried)) / width;
  groups =
      ThreadGroups::forRows(guess(count), steps > warpSize ? steps / 2 : steps);
  builder.forEachThreadGroup(groups, count, 1, [&](const GroupLane &groupLane) {
    emitRow(groupLane);
  });
}

void dtensor::launchRows(Launcher &launcher, const RowNest &rows) {
  KernelVariants variants = KernelVariants::choose(
      launcher.host, rows.nest, rows.nest.carried.back(), countOps(rows));
  const HostValues &values = launcher.context.getHostValues();
  launcher.work = describeRows(rows, values);
  SizeSum residentBytes = launcher.work.bytes;
  launcher.launch(variants, [&](DeviceBuilder &builder) {
    RowsKernel kernel(builder, launcher.context, rows, variants.fast.lanes);
    kernel.emit();
    launcher.work.bytes =
        kernel.isResident() ? residentBytes : countStreamedBytes(rows, values);
  });
}
