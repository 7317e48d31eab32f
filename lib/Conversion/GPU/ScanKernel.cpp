//===- ScanKernel.cpp - Thread groups that scan rows ----------------------===//
//
// A group goes along its row in tiles. Each thread scans a few elements of the
// tile, the group scans the threads' totals, and the tile's total is carried
// on. If there are many tiles, a total of floats is carried in f64.
//
// If there are too few rows to keep a device busy, each is divided into parts.
// A first launch totals the parts, and in the second each part starts from the
// totals before it. That reads the input twice, but unlike a scan in one pass
// it adds the terms in an order that depends only on the sizes.
//
//===----------------------------------------------------------------------===//

#include "Codegen/LongSums.h"
#include "Codegen/RowKernels.h"
#include "GPU/Kernels.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace mlir::dtensor;

/// Short rows get one thread each instead of a group, and so do strided rows if
/// there are many, since adjacent threads then read adjacent elements.
static constexpr int64_t shortRow = 8, manyRows = 1 << 17;
static constexpr int64_t minPerThread = 4;
/// Rows are divided until there are `wantedBlocks` blocks. Fewer than
/// `minParts` parts do not pay for the second launch.
static constexpr int64_t wantedBlocks = 1024, minParts = 4;

namespace {

class GroupScan {
public:
  GroupScan(Launcher &launcher, compute::ScanOp op, SmallVector<Loop> loops);
  void launch();

private:
  /// What a thread works on.
  struct Share {
    const GroupLane &groupLane;
    Row input, output;
  };
  using TileBody =
      function_ref<Value(Value first, const Values &running, Value carried)>;

  const View &getView(Value buffer) {
    return launcher.context.getHostValues().getView(buffer);
  }
  KernelVariants chooseVariants();
  Value getIdentity(CodeBuilder &builder, Type of) const {
    return arith::getIdentityValue(kind, of, builder, builder.getLoc());
  }
  Value combine(CodeBuilder &builder, Value a, Value b) const {
    return arith::getReductionOp(kind, builder, builder.getLoc(), a, b);
  }
  Value combineLanes(DeviceBuilder &builder, Value value) const {
    return builder.combineLanes({value}, [&](size_t, Value a, Value b) {
      return combine(builder, a, b);
    })[0];
  }
  /// The totals of the parts of a group's row, in scratch memory.
  Row getTotals(CodeBuilder &builder, const GroupLane &groupLane) const;
  /// Calls `body` for each tile of the part, with the index of the thread's
  /// first element and the scan of its elements. Returns the last result.
  Value forEachTile(DeviceBuilder &builder, const Share &share, Value carried,
                    TileBody body);
  void totalPart(DeviceBuilder &builder, const Share &share);
  void scanPart(DeviceBuilder &builder, const Share &share);
  void launchShares(void (GroupScan::*emit)(DeviceBuilder &, const Share &));

  Launcher &launcher;
  HostBuilder &host;
  compute::ScanOp op;
  SmallVector<Loop> loops;
  Size rows, length;
  /// The types of an element in a register, and of the carried total.
  Type type, wide;
  arith::AtomicRMWKind kind;
  KernelVariants variants;
  int64_t perThread;
  ThreadGroups groups;
  Size parts;
  Value partLength, scratch;
};

} // namespace

GroupScan::GroupScan(Launcher &launcher, compute::ScanOp op,
                     SmallVector<Loop> rowLoops)
    : launcher(launcher), host(launcher.host), op(op),
      loops(std::move(rowLoops)), rows(countIterations(loops)),
      length(getView(op.getInputs()[0]).sizes[op.getDim()]),
      type(CodeBuilder::getRegisterType(getView(op.getInputs()[0]).element)),
      kind(getArithKind(op.getReduction(), type)), variants(chooseVariants()),
      perThread(std::max(minPerThread, variants.fast.lanes)),
      scratch(host.getScratch()) {
  int64_t steps = llvm::divideCeilSigned(guess(length), perThread);
  groups = getView(op.getInputs()[0]).strides[op.getDim()] == 1
               ? ThreadGroups::forRows(guess(rows), steps)
               : ThreadGroups::forColumns(guess(rows), steps);
  Value tile = host.i64(groups.size * perThread);
  Value tiles = host.ceilDiv(host.i64(length), tile);
  Value blocks = host.ceilDiv(host.max(host.i64(rows), host.i64(1)),
                              host.i64(groups.perBlock));
  wide = getScanType(type, Size(tiles));
  parts = countParts(host, {host.div(host.i64(wantedBlocks), blocks), tiles},
                     minParts);
  partLength = host.mul(host.ceilDiv(tiles, host.i64(parts)), tile);
}

KernelVariants GroupScan::chooseVariants() {
  LoopNest nest;
  nest.parallel.assign(loops);
  Loop &along = nest.carried.emplace_back(Loop{length, {}});
  for (Value operand : op->getOperands()) {
    const View &view = getView(operand);
    if (view.strides[op.getDim()] != 1)
      return KernelVariants::withoutVectors(rows * wantedBlocks);
    along.strides.emplace_back(1);
    Access &access = nest.accesses.emplace_back();
    access.value = host.zero(CodeBuilder::getStorageType(view.element));
    access.pointer = view.pointer;
  }
  return KernelVariants::choose(host, nest, along, /*numOps=*/1);
}

Row GroupScan::getTotals(CodeBuilder &builder,
                         const GroupLane &groupLane) const {
  return {builder, wide, builder.address(scratch, wide, groupLane.item),
          builder.i64(parts), builder.i64(rows)};
}

Value GroupScan::forEachTile(DeviceBuilder &builder, const Share &share,
                             Value carried, TileBody body) {
  const Row &input = share.input;
  int64_t lanes = builder.getLanes();
  Value start =
      builder.add(builder.mul(share.groupLane.part, partLength),
                  builder.mul(share.groupLane.index, builder.i64(perThread)));
  Value identity = builder.broadcast(getIdentity(builder, type), lanes);
  auto runTile = [&](Value offset, ValueRange state) {
    Value first = builder.add(start, offset);
    Values running;
    for (int64_t next = 0; next < perThread; next += lanes) {
      Value index = builder.add(first, builder.i64(next));
      Value loaded =
          builder.when(builder.less(index, input.length), identity, [&] {
            return Values{builder.load(input.at(index), input.element, lanes)};
          })[0];
      for (int64_t lane : llvm::seq(lanes))
        running.push_back(builder.extract(loaded, lane));
    }
    for (int64_t next : llvm::seq<int64_t>(1, perThread))
      running[next] = combine(builder, running[next - 1], running[next]);
    return Values{body(first, running, state[0])};
  };
  return builder.loop(builder.i64(0), partLength,
                      builder.i64(groups.size * perThread), carried,
                      runTile)[0];
}

void GroupScan::totalPart(DeviceBuilder &builder, const Share &share) {
  Value own =
      forEachTile(builder, share, getIdentity(builder, wide),
                  [&](Value, const Values &running, Value total) {
                    return combine(builder, total,
                                   convertFloat(builder, running.back(), wide));
                  });
  Value total = combineLanes(builder, own);
  const GroupLane &groupLane = share.groupLane;
  Value isFirst = builder.equal(groupLane.index, builder.i64(0));
  builder.when(builder.both(groupLane.isActive, isFirst), [&] {
    getTotals(builder, groupLane).store(groupLane.part, total);
  });
}

void GroupScan::scanPart(DeviceBuilder &builder, const Share &share) {
  const GroupLane &groupLane = share.groupLane;
  const Row &output = share.output;
  Value start = getIdentity(builder, wide);
  if (parts != 1) {
    Value end =
        builder.select(groupLane.isActive, groupLane.part, builder.i64(0));
    Values own = builder.loop(
        groupLane.index, end, builder.i64(groups.size), start,
        [&](Value part, ValueRange total) {
          return Values{combine(builder, total[0],
                                getTotals(builder, groupLane).load(part))};
        });
    start = combineLanes(builder, own[0]);
  }

  int64_t lanes = builder.getLanes();
  auto scanTile = [&](Value first, const Values &running, Value carried) {
    auto [inTile, total] = builder.scanThreadGroup(
        running.back(), getIdentity(builder, type),
        [&](Value a, Value b) { return combine(builder, a, b); });
    Value before =
        combine(builder, convertFloat(builder, carried, type), inTile);
    for (int64_t next = 0; next < perThread; next += lanes) {
      Value own = running[next];
      if (lanes > 1)
        own = vector::FromElementsOp::create(
            builder, VectorType::get(lanes, type),
            ArrayRef(running).slice(next, lanes));
      Value result = combine(builder, builder.broadcast(before, lanes), own);
      Value index = builder.add(first, builder.i64(next));
      builder.when(builder.less(index, output.length), [&] {
        output.store(index, builder.roundTo(result, output.element));
      });
    }
    return combine(builder, carried, convertFloat(builder, total, wide));
  };
  forEachTile(builder, share, start, scanTile);
}

void GroupScan::launchShares(void (GroupScan::*emit)(DeviceBuilder &,
                                                     const Share &)) {
  launcher.launch(variants, [&](DeviceBuilder &builder) {
    builder.forEachThreadGroup(groups, rows, parts, [&](const GroupLane &lane) {
      Position position =
          builder.locate(loops, Position(2, builder.i64(0)), lane.item);
      std::vector<Row> operands =
          getRows(builder, launcher.context, op, position);
      // A surplus group goes through the motions on an empty row.
      for (Row &row : operands)
        row.length = builder.select(lane.isActive, row.length, builder.i64(0));
      (this->*emit)(builder, {lane, operands[0], operands[1]});
    });
  });
}

void GroupScan::launch() {
  if (parts != 1) {
    Launch whole = launcher.work;
    launcher.work.name += "_totals";
    launcher.work.bytes.truncate(1);
    host.onlyIf(host.less(host.i64(1), host.i64(parts)),
                [&] { launchShares(&GroupScan::totalPart); });
    launcher.work = whole;
  }
  launchShares(&GroupScan::scanPart);
}

bool dtensor::launchScan(Launcher &launcher, compute::ScanOp op) {
  const HostValues &values = launcher.context.getHostValues();
  const View &input = values.getView(op.getInputs().front());
  SmallVector<Loop> loops = getRowLoops(op, values);
  Size count = countIterations(loops);
  if (count == 0 || guess(input.sizes[op.getDim()]) <= shortRow ||
      (input.strides[op.getDim()] != 1 && guess(count) >= manyRows))
    return false;
  GroupScan(launcher, op, std::move(loops)).launch();
  return true;
}
