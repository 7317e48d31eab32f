//===- GroupedKernel.cpp - A grouped matmul of a few rows -----------------===//

#include "GPU/Skinny/GroupedKernel.h"

#include "Codegen/LibraryOperands.h"
#include "GPU/Skinny/AlignmentCheck.h"
#include "Outline/LaunchWork.h"
#include "dtensor/Dialect/Kernel/Transforms/SkinnyExperts.h"

using namespace mlir;
using namespace mlir::dtensor;
using WeightAccess = WeightRows::Access;

static constexpr int64_t tileWidth = 2 * tileSlots;

namespace {

/// What the host knows of `c[begin:end] = a[begin:end] b[group]`.
struct GroupedShape {
  GroupedShape(CodeBuilder &host, ArrayRef<View> views);

  const View &a, &b, &bounds, &c;
  Size rows, depth, columns, groups;
  /// The grid has a *place* for each group, or for each row if those are fewer.
  /// A group then goes to the place of the first row that it writes.
  Value hasPlacePerRow, places;
  KernelVariants variants;
  /// How the fast variant loads its weights.
  WeightAccess access = WeightAccess::Elements;
};

/// A group multiplies the rows [`begin`, `end`). It also zeroes the rest of
/// [`first`, `last`): the gap before it, and the gap after the last group.
struct GroupRows {
  Value first, begin, end, last;
};

/// Builds the code of one block.
class GroupBuilder {
public:
  GroupBuilder(DeviceBuilder &builder, const GroupedShape &shape,
               const GroupLane &lane)
      : builder(builder), shape(shape), thread(lane.index),
        place(builder.rem(lane.item, shape.places)),
        firstColumn(builder.mul(builder.div(lane.item, shape.places),
                                builder.i64(tileWidth))) {}

  void build(KernelContext &context, Operation *op, bool areWeightsConstant);

private:
  GroupRows loadRows(Value group);
  /// The group of this block's place. It is out of range if there is none, or
  /// if any bounds are wrong. All threads get the same.
  Value findGroup(KernelContext &context, Operation *op);
  WeightRows getWeights(Value group, Value slot);
  Value loadActivations(Value row, const Chunk &chunk);
  void store(Value value, Value row, Value offset);
  void zeroRows(Value begin, Value end);

  DeviceBuilder &builder;
  const GroupedShape &shape;
  Value thread, place, firstColumn;
};

} // namespace

GroupedShape::GroupedShape(CodeBuilder &host, ArrayRef<View> views)
    : a(views[0]), b(views[1]), bounds(views[2]), c(views[3]), rows(a.sizes[0]),
      depth(a.sizes[1]), columns(b.sizes[2]), groups(bounds.sizes[0]),
      hasPlacePerRow(host.less(host.i64(rows), host.i64(groups))),
      places(host.min(host.i64(rows), host.i64(groups))),
      variants(KernelVariants::withoutVectors({depth, rows * columns})) {
  auto indices = llvm::map_to_vector(
      llvm::seq(3U), [&](unsigned dim) { return host.getAffineDimExpr(dim); });
  bool isAlongDepth = b.strides[1] == 1;
  AlignmentCheck check(host);
  check.requireMultiple(depth, chunkLength);
  if (!isAlongDepth)
    check.requireMultiple(columns, 2);
  if (!check.requireVectors(a, ArrayRef(indices).drop_back(), 1, chunkLength) ||
      !(isAlongDepth ? check.requireVectors(b, indices, 1, chunkLength)
                     : check.requireVectors(b, indices, 2, 2)) ||
      !check.isPossible)
    return;
  access = isAlongDepth ? WeightAccess::Chunks : WeightAccess::Pairs;
  variants.fast = {chunkLength, variants.general.has32BitIndices};
  variants.isFast = check.holds();
}

GroupRows GroupBuilder::loadRows(Value group) {
  Value zero = builder.i64(0), one = builder.i64(1);
  auto load = [&](Value row, Value column) {
    return builder.load(getElementAddress(builder, shape.bounds, {row, column}),
                        shape.bounds.element);
  };
  Value previousEnd = load(builder.max(builder.sub(group, one), zero), one);
  Value end = load(group, one);
  Value isLast =
      builder.equal(builder.add(group, one), builder.i64(shape.groups));
  return {builder.select(builder.equal(group, zero), zero, previousEnd),
          load(group, zero), end,
          builder.select(isLast, builder.i64(shape.rows), end)};
}

Value GroupBuilder::findGroup(KernelContext &context, Operation *op) {
  Value groups = builder.i64(shape.groups);
  auto examine = [&](Value group, ValueRange found) {
    auto [first, begin, end, last] = loadRows(group);
    Value isWrong = builder.either(
        builder.either(builder.less(begin, first), builder.less(end, begin)),
        builder.less(last, end));
    Value isHere = builder.both(
        builder.less(first, last),
        builder.equal(builder.select(shape.hasPlacePerRow, first, group),
                      place));
    return Values{builder.max(
        found[0], builder.select(isWrong, groups,
                                 builder.select(isHere, group, found[0])))};
  };
  Values found = builder.loop(thread, groups, builder.i64(builder.getThreads()),
                              builder.i64(-1), examine);
  context.reportIf(builder, builder.equal(found[0], groups), op,
                   badBoundsMessage);
  return builder.combineLanes(found, [&](size_t, Value one, Value other) {
    return builder.max(one, other);
  })[0];
}

WeightRows GroupBuilder::getWeights(Value group, Value slot) {
  WeightRows weights;
  if (builder.getLanes() == chunkLength)
    weights.access = shape.access;
  // A pair is loaded from the low row, which must not be the last column.
  Value limit =
      builder.sub(builder.i64(shape.columns),
                  builder.i64(weights.access == WeightAccess::Pairs ? 2 : 1));
  auto getRow = [&](Value column) {
    return getElementAddress(
        builder, shape.b, {group, builder.i64(0), builder.min(column, limit)});
  };
  Value low = builder.add(firstColumn, builder.add(slot, slot));
  weights.low = getRow(low);
  weights.high = getRow(builder.add(low, builder.i64(1)));
  weights.depth = {{shape.depth, {shape.b.strides[1], shape.b.strides[1]}}};
  return weights;
}

Value GroupBuilder::loadActivations(Value row, const Chunk &chunk) {
  auto load = [&](Value term, int64_t lanes) {
    return builder.load(getElementAddress(builder, shape.a, {row, term}),
                        shape.a.element, lanes);
  };
  if (builder.getLanes() == chunkLength)
    return load(chunk.indices.front(), chunkLength);
  return builder.pack(llvm::map_to_vector(
      chunk.indices, [&](Value term) { return load(term, 1); }));
}

/// Stores the f32 `value` in column `offset` of the tile, if that exists.
void GroupBuilder::store(Value value, Value row, Value offset) {
  Value column = builder.add(firstColumn, offset);
  builder.store(builder.roundTo(value, shape.c.element),
                getElementAddress(builder, shape.c, {row, column}),
                shape.c.element,
                builder.less(column, builder.i64(shape.columns)));
}

void GroupBuilder::zeroRows(Value begin, Value end) {
  Value width = builder.i64(tileWidth);
  builder.loop(builder.add(builder.mul(begin, width), thread),
               builder.mul(end, width), builder.i64(builder.getThreads()), {},
               [&](Value item, ValueRange) {
                 store(builder.zero(builder.getF32Type()),
                       builder.div(item, width), builder.rem(item, width));
                 return Values();
               });
}

void GroupBuilder::build(KernelContext &context, Operation *op,
                         bool areWeightsConstant) {
  Value group = findGroup(context, op);
  builder.when(builder.inRange(group, builder.i64(shape.groups)), [&] {
    GroupRows rows = loadRows(group);
    Value two = builder.i64(2), last = builder.sub(rows.end, builder.i64(1));
    auto multiplyFrom = [&](Value from, ValueRange) {
      SkinnyTile tile(builder, thread, shape.a.element, shape.depth,
                      SkinnyExperts::rowsPerPass);
      WeightRows weights = getWeights(group, tile.getSlot());
      weights.areConstant = areWeightsConstant;
      tile.loadFirstWeights(weights);
      Value own = builder.min(builder.add(from, tile.getToken(0)), last);
      tile.multiply([&](int64_t, const Chunk &chunk) {
        return loadActivations(own, chunk);
      });
      tile.forEachSum(tileWidth, [&](Value token, Value offset) {
        Value row = builder.add(from, token);
        builder.when(builder.less(row, rows.end), [&] {
          store(tile.getSum(token, builder.div(offset, two),
                            builder.rem(offset, two)),
                row, offset);
        });
      });
      return Values();
    };
    builder.loop(rows.begin, rows.end, builder.i64(SkinnyExperts::rowsPerPass),
                 {}, multiplyFrom);
    zeroRows(rows.first, rows.begin);
    zeroRows(rows.end, rows.last);
  });
}

LogicalResult dtensor::launchGroupedMatmul(Launcher &launcher,
                                           compute::GroupedMatmulOp op,
                                           function_ref<void()> callLibrary) {
  std::optional<SkinnyExperts> skinny = SkinnyExperts::get(op);
  if (!skinny) {
    callLibrary();
    return success();
  }
  const HostValues &values = launcher.context.getHostValues();
  auto views = getDescribedViews(
      op, [&](Value memref) { return values.getView(memref); });
  if (failed(views))
    return failure();
  CodeBuilder &host = launcher.host;
  GroupedShape shape(host, *views);
  Value tiles = host.ceilDiv(host.i64(shape.columns), host.i64(tileWidth));
  Value blocks = host.mul(tiles, shape.places);
  // With no block, nothing would check the bounds or zero the result.
  Value isSkinny = host.both(
      host.less(host.i64(0), blocks),
      host.negate(host.less(host.i64(skinny->maxRows), host.i64(shape.rows))));
  host.when(host.negate(isSkinny), callLibrary);
  host.when(isSkinny, [&] {
    launcher.work = describeLibraryOp(op, values, host);
    launcher.work.name = "grouped_matmul_";
    llvm::raw_string_ostream(launcher.work.name) << shape.a.element;
    launcher.launch(shape.variants, [&](DeviceBuilder &builder) {
      builder.forEachThreadGroup(SkinnyTile::getGroups(shape.depth),
                                 Size(blocks), 1, [&](const GroupLane &lane) {
                                   GroupBuilder(builder, shape, lane)
                                       .build(launcher.context, op,
                                              skinny->areWeightsConstant);
                                 });
    });
  });
  return success();
}
