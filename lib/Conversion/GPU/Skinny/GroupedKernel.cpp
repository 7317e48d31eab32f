//===- GroupedKernel.cpp - A grouped matmul of a few rows -----------------===//

#include "GPU/Skinny/GroupedKernel.h"

#include "Codegen/LibraryOperands.h"
#include "GPU/Skinny/BlockBuilder.h"
#include "dtensor/Dialect/Kernel/Transforms/SkinnyExperts.h"

using namespace mlir;
using namespace mlir::dtensor;

namespace {

/// A group multiplies the rows [`begin`, `end`). It also stores the rest of
/// [`first`, `last`): the gap before it, and the gap after the last group.
struct GroupRows {
  Value first, begin, end, last;
};

/// Builds the code of one block. For each tile, the grid has a *place* for each
/// group, or for each row if those are fewer. A group then goes to the place of
/// the first row that it writes.
class GroupBuilder final : BlockBuilder {
public:
  GroupBuilder(DeviceBuilder &builder, KernelContext &context,
               const SkinnyShape &shape, const GroupLane &lane, Value places)
      : BlockBuilder(builder, context, shape, builder.div(lane.item, places),
                     lane.index, SkinnyExperts::rowsPerPass),
        places(places), place(builder.rem(lane.item, places)),
        numRows(builder.i64(shape.tokens.getCount())),
        groups(builder.i64(shape.groups)) {}

  void build();

private:
  GroupRows loadRows(Value group);
  /// The group of this block's place. It is out of range if there is none, or
  /// if any bounds are wrong. All threads get the same.
  Value findGroup();

  Value getRowValueAddress(const Element *element, Value rowInPass);
  void reduceRows(Value from, Value end);
  Value getReduced(const Element &element, ValueRange loops) override;
  void runPass(Value group, Value from, Value end);

  /// Runs `body` once in the block for each of `rows` and each column of a
  /// tile of `part`.
  void forEachInTile(const Part &part, Value rows,
                     function_ref<void(Value row, Value offset)> body);
  void storeGaps(size_t number, const GroupRows &rows);
  void finishColumns(size_t number);

  Value places, place, numRows, groups;
  /// The row of the current pass whose activations this thread provides.
  Value ownInPass;
};

} // namespace

//===----------------------------------------------------------------------===//
// Finding the group
//===----------------------------------------------------------------------===//

GroupRows GroupBuilder::loadRows(Value group) {
  Value zero = builder.i64(0), one = builder.i64(1);
  auto load = [&](Value row, Value column) {
    return at({row, column}).build(plan.bounds);
  };
  Value previousEnd = load(builder.max(builder.sub(group, one), zero), one);
  Value end = load(group, one);
  Value isLast = builder.equal(builder.add(group, one), groups);
  return {builder.select(builder.equal(group, zero), zero, previousEnd),
          load(group, zero), end, builder.select(isLast, numRows, end)};
}

Value GroupBuilder::findGroup() {
  Value hasPlacePerRow = builder.less(numRows, groups);
  auto examine = [&](Value group, ValueRange found) {
    auto [first, begin, end, last] = loadRows(group);
    Value isWrong = builder.either(
        builder.either(builder.less(begin, first), builder.less(end, begin)),
        builder.less(last, end));
    Value isHere = builder.both(
        builder.less(first, last),
        builder.equal(builder.select(hasPlacePerRow, first, group), place));
    return Values{builder.max(
        found[0], builder.select(isWrong, groups,
                                 builder.select(isHere, group, found[0])))};
  };
  Values found = builder.loop(thread, groups, builder.i64(builder.getThreads()),
                              builder.i64(-1), examine);
  context.reportIf(builder, builder.equal(found[0], groups),
                   plan.matmuls.front().op, badBoundsMessage);
  return builder.combineLanes(found, [&](size_t, Value one, Value other) {
    return builder.max(one, other);
  })[0];
}

//===----------------------------------------------------------------------===//
// A pass over a few rows
//===----------------------------------------------------------------------===//

Value GroupBuilder::getRowValueAddress(const Element *element,
                                       Value rowInPass) {
  constexpr int64_t rows = SkinnyExperts::rowsPerPass;
  int64_t number = llvm::find(plan.rowValues, element) - plan.rowValues.begin();
  Value all = builder.getShared(std::ssize(plan.rowValues) * rows *
                                int64_t{sizeof(double)});
  return builder.address(all, builder.getF64Type(),
                         builder.add(builder.i64(number * rows), rowInPass));
}

/// A warp takes a row at a time, and leaves its values in shared memory.
void GroupBuilder::reduceRows(Value from, Value end) {
  Value isLeader =
      builder.equal(builder.rem(thread, builder.i64(warpSize)), builder.i64(0));
  auto reduceRow = [&](Value rowInPass, ValueRange) {
    Values point = atToken(builder.add(from, rowInPass)).getPoint();
    for (const Element *element : plan.rowValues) {
      const SkinnyPlan::Reduction &reduction = plan.reductions[element->number];
      Value total = reduceInWarp(
          reduction, at(evaluateIndices(builder, element->indices, point)));
      builder.store(total, getRowValueAddress(element, rowInPass),
                    reduction.initial.getType(), isLeader);
    }
    return Values();
  };
  builder.loop(tile.getWarp(), builder.sub(end, from),
               builder.i64(builder.getThreads() / warpSize), {}, reduceRow);
  builder.barrier();
}

Value GroupBuilder::getReduced(const Element &element, ValueRange) {
  return builder.load(getRowValueAddress(&element, ownInPass),
                      plan.reductions[element.number].initial.getType());
}

void GroupBuilder::runPass(Value group, Value from, Value end) {
  tile.loadFirstWeights(selectRows(group));
  if (!plan.rowValues.empty())
    reduceRows(from, end);
  Value count = builder.sub(end, from);
  ownInPass = builder.min(tile.getToken(0), builder.sub(count, builder.i64(1)));
  multiply(builder.add(from, ownInPass));
  forEachPart([&](size_t number) {
    auto storeSum = [&](Value token, Value offset) {
      builder.when(builder.less(token, count), [&] {
        runEpilogue(number, builder.add(from, token), offset,
                    [&](Value, Value slot, Value isHigh) {
                      return tile.getSum(token, slot, isHigh);
                    });
      });
    };
    tile.forEachSum(SkinnyShape::getTileWidth(plan.parts[number]), storeSum);
  });
}

//===----------------------------------------------------------------------===//
// The whole kernel
//===----------------------------------------------------------------------===//

void GroupBuilder::forEachInTile(const Part &part, Value rows,
                                 function_ref<void(Value, Value)> body) {
  Value width = builder.i64(SkinnyShape::getTileWidth(part));
  builder.loop(thread, builder.mul(rows, width),
               builder.i64(builder.getThreads()), {},
               [&](Value item, ValueRange) {
                 body(builder.div(item, width), builder.rem(item, width));
                 return Values();
               });
}

void GroupBuilder::storeGaps(size_t number, const GroupRows &rows) {
  Value skipped = builder.sub(rows.end, rows.begin);
  Value count = builder.sub(builder.sub(rows.last, rows.first), skipped);
  forEachInTile(plan.parts[number], count, [&](Value index, Value offset) {
    Value row = builder.add(rows.first, index);
    row = builder.select(builder.less(row, rows.begin), row,
                         builder.add(row, skipped));
    runEpilogue(number, row, offset, [&](Value, Value, Value) {
      return builder.zero(builder.getF32Type());
    });
  });
}

void GroupBuilder::finishColumns(size_t number) {
  const Part &part = plan.parts[number];
  builder.barrier();
  builder.when(isLastToArrive(block, places), [&] {
    for (const Store &store : part.columnStores) {
      SmallVector<Size> sizes = shape.getSizes(store);
      Axis rows(store.tokenDims, sizes), columns(store.columnDims, sizes);
      auto storeElement = [&](Value row, Value offset) {
        Value column = builder.add(getFirstColumn(number), offset);
        builder.when(
            builder.less(column, builder.i64(columns.getCount())), [&] {
              stores.commit(
                  stores.prepare(store, at(getOrigin(sizes.size()))
                                            .atIndex(rows, row)
                                            .atIndex(columns, column)));
            });
      };
      forEachInTile(part, builder.i64(rows.getCount()), storeElement);
    }
  });
}

void GroupBuilder::build() {
  Value group = findGroup(), zero = builder.i64(0);
  // With no groups there is one place, and all rows are its gap.
  Value none = builder.select(builder.equal(groups, zero), numRows, zero);
  Values found = builder.when(
      builder.inRange(group, groups), {zero, zero, zero, none}, [&] {
        auto [first, begin, end, last] = loadRows(group);
        return Values{first, begin, end, last};
      });
  GroupRows rows{found[0], found[1], found[2], found[3]};
  Value step = builder.i64(SkinnyExperts::rowsPerPass);
  builder.loop(rows.begin, rows.end, step, {}, [&](Value from, ValueRange) {
    runPass(group, from, builder.min(builder.add(from, step), rows.end));
    return Values();
  });
  forEachPart([&](size_t number) {
    storeGaps(number, rows);
    if (!plan.parts[number].columnStores.empty())
      finishColumns(number);
  });
}

void dtensor::launchGroups(Launcher &launcher, const SkinnyShape &shape,
                           Value tiles) {
  CodeBuilder &host = launcher.host;
  Value places = host.max(host.i64(shape.usedGroups), host.i64(1));
  Size blocks(host.mul(tiles, places));
  // A block loads no weights until it has found its group, so another must keep
  // the memory busy meanwhile. Two fit a multiprocessor only with 8 warps each.
  ThreadGroups threads = SkinnyTile::getGroups(shape.depth.getCount());
  threads.size = std::min(threads.size, usualThreads);
  KernelVariants variants = shape.variants;
  variants.fast.minBlocks = 2;
  launcher.launch(variants, [&](DeviceBuilder &builder) {
    builder.forEachThreadGroup(threads, blocks, 1, [&](const GroupLane &lane) {
      GroupBuilder(builder, launcher.context, shape, lane, places).build();
    });
  });
}

LogicalResult dtensor::launchGroupedMatmul(Launcher &launcher,
                                           compute::GroupedMatmulOp op,
                                           function_ref<void()> callLibrary) {
  std::optional<int64_t> maxRows = SkinnyExperts::getMarkedRows(op);
  std::optional<SkinnyMatmul> matmul = SkinnyMatmul::match(op);
  SkinnyPlan plan;
  if (matmul)
    plan.matmuls = {*matmul};
  if (!maxRows || !matmul || plan.build({}, matmul->result)) {
    callLibrary();
    return success();
  }
  CodeBuilder &host = launcher.host;
  SkinnyShape shape(plan, launcher.context.getHostValues(), host);
  Value hasMany =
      host.less(host.i64(*maxRows), host.i64(shape.tokens.getCount()));
  host.when(hasMany, callLibrary);
  host.when(host.negate(hasMany), [&] {
    launcher.work = shape.describe(nullptr);
    launchGroups(launcher, shape, shape.tileEnds.back());
  });
  return success();
}
