//===- SkinnyKernel.cpp - The kernel of a skinny dispatch -----------------===//

#include "GPU/Skinny/SkinnyKernel.h"

#include "GPU/Skinny/BlockBuilder.h"
#include "GPU/Skinny/GroupedKernel.h"
#include "GPU/Skinny/TileSender.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "dtensor/Runtime/GpuABI.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;
using namespace mlir::dtensor;

namespace {

/// Builds the code of a block that has all the tokens.
class DenseBuilder final : BlockBuilder {
public:
  DenseBuilder(DeviceBuilder &builder, KernelContext &context,
               const SkinnyShape &shape, const GroupLane &lane)
      : BlockBuilder(builder, context, shape, lane.item, lane.index,
                     shape.tokens.getCount()) {}

  /// The grid has `blocks` blocks, and `hasWork` says whether there are tokens
  /// and columns.
  void build(Value blocks, Value hasWork);

private:
  Value getPartialAddress(size_t reduction, Value row, Value warp);
  void reduceRow(size_t number, Value row);
  void reduce(size_t number);
  Value getReduced(const Element &element, ValueRange loops) override;

  ElementBuilder atHead(Values point);
  void runHeadStore(const Store &store, Value head, Value firstToken);
  void finishHead(size_t number);
};

} // namespace

//===----------------------------------------------------------------------===//
// The prologue
//===----------------------------------------------------------------------===//

/// Each warp leaves its share of each row's reduction in shared memory.
Value DenseBuilder::getPartialAddress(size_t reduction, Value row, Value warp) {
  int64_t warps = builder.getThreads() / warpSize;
  int64_t slots = maxSkinnyTokens * warps;
  Value all = builder.getShared(std::ssize(plan.reductions) * slots *
                                int64_t{sizeof(double)});
  Value own = builder.address(all, builder.getF64Type(),
                              builder.i64(reduction * slots));
  return builder.address(
      own, plan.reductions[reduction].initial.getType(),
      builder.add(builder.mul(warp, builder.i64(maxSkinnyTokens)), row));
}

/// A thread takes the same chunks as it will multiply, so that it finds them in
/// the cache then. A row's terms are grouped alike however many rows there are.
void DenseBuilder::reduceRow(size_t number, Value row) {
  const SkinnyPlan::Reduction &reduction = plan.reductions[number];
  SmallVector<Size> extents = shape.getExtents(reduction.result);
  Axis rows(reduction.rowLoops, extents), terms(reduction.termLoops, extents);
  Value last = builder.sub(builder.i64(rows.getCount()), builder.i64(1));
  ElementBuilder elements = at(
      rows.place(builder, getOrigin(extents.size()), builder.min(row, last)));
  elements.hoist(reduction.term, terms);
  Value totals = tile.forEachChunk(
      terms.getCount(),
      builder.broadcast(getIdentity(builder, reduction.combiner), chunkLength),
      [&](const Chunk &chunk, ValueRange state) {
        Value term = elements.atChunk(terms, chunk).build(reduction.term);
        return Values{builder.select(
            chunk.mask, combine(reduction, state[0], term, chunkLength),
            state[0])};
      })[0];
  Value total = builder.extract(totals, 0);
  for (int64_t lane : llvm::seq<int64_t>(1, chunkLength))
    total = combine(reduction, total, builder.extract(totals, lane));
  for (int64_t distance = 1; distance < lanesPerSlot; distance *= 2)
    total = combine(reduction, total, builder.shuffle(total, distance));
  builder.store(total, getPartialAddress(number, row, tile.getWarp()),
                reduction.initial.getType(),
                builder.equal(builder.rem(thread, builder.i64(lanesPerSlot)),
                              builder.i64(0)));
}

void DenseBuilder::reduce(size_t number) {
  const SkinnyPlan::Reduction &reduction = plan.reductions[number];
  Size rows =
      Axis(reduction.rowLoops, shape.getExtents(reduction.result)).getCount();
  builder.loop(builder.i64(0), builder.i64(rows), builder.i64(tileSlots), {},
               [&](Value first, ValueRange) {
                 reduceRow(number, builder.add(first, tile.getSlot()));
                 return Values();
               });
  builder.barrier();
}

Value DenseBuilder::getReduced(const Element &element, ValueRange loops) {
  if (element.kind == Element::Kind::HeadReduced)
    return reduceInWarp(plan.headReductions[element.number], atHead(loops));
  const SkinnyPlan::Reduction &reduction = plan.reductions[element.number];
  Value row = Axis(reduction.rowLoops, shape.getExtents(reduction.result))
                  .getNumber(builder, loops);
  Value total = BodyTranslator(builder, context).lookup(reduction.initial);
  for (int64_t warp : llvm::seq(builder.getThreads() / warpSize))
    total = combine(
        reduction, total,
        builder.load(getPartialAddress(element.number, row, builder.i64(warp)),
                     reduction.initial.getType()));
  return total;
}

//===----------------------------------------------------------------------===//
// Heads
//===----------------------------------------------------------------------===//

/// Like `at`, with sums that come from memory.
ElementBuilder DenseBuilder::atHead(Values point) {
  return at(std::move(point), [this](const Element &sum, ValueRange loops) {
    const View &view = shape.values.getView(sum.tensor);
    Values indices = evaluateIndices(
        builder, plan.matmuls[sum.number].resultMap.getResults(), loops);
    return builder.load(getElementAddress(builder, view, indices),
                        view.element);
  });
}

/// A warp takes a token at a time, and its lanes share the head's columns.
void DenseBuilder::runHeadStore(const Store &store, Value head,
                                Value firstToken) {
  SmallVector<Size> sizes = shape.getSizes(store);
  Axis heads(store.headDims, sizes), tokens(store.tokenDims, sizes),
      columns(store.columnDims, sizes);
  head = builder.sub(head, builder.i64(store.firstHead));
  Value count =
      builder.select(builder.inRange(head, builder.i64(heads.getCount())),
                     builder.i64(tokens.getCount()), builder.i64(0));
  Value lanes = builder.i64(warpSize);
  builder.loop(firstToken, count, builder.i64(builder.getThreads() / warpSize),
               {}, [&](Value token, ValueRange) {
                 ElementBuilder elements = atHead(getOrigin(sizes.size()))
                                               .atIndex(heads, head)
                                               .atIndex(tokens, token);
                 elements.hoist(store.value, columns);
                 return builder.loop(
                     builder.rem(thread, lanes),
                     builder.i64(columns.getCount()), lanes, {},
                     [&](Value column, ValueRange) {
                       stores.commit(stores.prepare(
                           store, elements.atIndex(columns, column)));
                       return Values();
                     });
               });
}

void DenseBuilder::finishHead(size_t number) {
  const Part &part = plan.parts[number];
  Value width = builder.i64(part.headWidth),
        tileWidth = builder.i64(SkinnyShape::getTileWidth(part));
  Value column = getFirstColumn(number), head = builder.div(column, width);
  Value left = builder.sub(builder.i64(shape.getColumns(part).getCount()),
                           builder.mul(head, width));
  Value firstTile =
      builder.sub(block, builder.div(builder.rem(column, width), tileWidth));
  Value tiles = builder.ceilDiv(builder.min(left, width), tileWidth);
  builder.when(isLastToArrive(firstTile, tiles), [&] {
    // Each store starts in another warp, so that few tokens keep several busy.
    Value warps = builder.i64(builder.getThreads() / warpSize);
    for (auto [index, store] : llvm::enumerate(part.headStores))
      runHeadStore(
          store, head,
          builder.rem(builder.add(tile.getWarp(), builder.i64(index)), warps));
  });
}

//===----------------------------------------------------------------------===//
// The whole kernel
//===----------------------------------------------------------------------===//

void DenseBuilder::build(Value blocks, Value hasWork) {
  // With no columns, a block may run only for the plain stores, and then there
  // is no row to load.
  bool loadsEarly = plan.plainStores.empty() ||
                    getConstantIntValue(shape.tileEnds.back()).value_or(0) > 0;
  if (loadsEarly) {
    WeightRows rows = selectRows();
    tile.loadFirstWeights(rows);
    if (rows.areConstant)
      builder.waitForInputs();
  }
  for (size_t number : llvm::seq(plan.reductions.size()))
    reduce(number);

  builder.when(hasWork, [&] {
    if (!loadsEarly)
      tile.loadFirstWeights(selectRows());
    multiply(llvm::map_to_vector(
        llvm::seq(SkinnyTile::countGroups(shape.tokens.getCount())),
        [&](int64_t group) { return tile.getToken(group); }));
    forEachPart([&](size_t number) {
      const Part &part = plan.parts[number];
      tile.forEachSum(
          SkinnyShape::getTileWidth(part), [&](Value token, Value offset) {
            runEpilogue(number, token, offset,
                        std::bind_front(&SkinnyTile::getSum, &tile));
          });
      if (!part.headStores.empty())
        finishHead(number);
    });
  });

  Value threads = builder.i64(builder.getThreads());
  for (const Store &store : plan.plainStores) {
    SmallVector<Size> sizes = shape.getSizes(store);
    Axis all(store.columnDims, sizes);
    builder.loop(builder.add(builder.mul(block, threads), thread),
                 builder.i64(all.getCount()), builder.mul(blocks, threads), {},
                 [&](Value index, ValueRange) {
                   stores.commit(stores.prepare(
                       store, at(getOrigin(sizes.size())).atIndex(all, index)));
                   return Values();
                 });
  }
  // The block's next tile will write the shared memory again.
  if (!plan.plainStores.empty() || !plan.staged.empty())
    builder.barrier();
}

static LogicalResult buildPlan(kernel::DispatchOp op, SkinnyPlan &plan) {
  auto refuse = [&](StringRef reason) {
    return op.emitOpError("cannot run as a skinny matmul: ") << reason;
  };
  Block *body = op.getBody();
  for (Operation &each : *body) {
    auto generic = dyn_cast<linalg::GenericOp>(each);
    if (generic ? !isMatmul(generic) : !isa<compute::GroupedMatmulOp>(each))
      continue;
    std::optional<SkinnyMatmul> matmul = SkinnyMatmul::matchMarked(&each);
    if (!matmul || !matmul->startsFromZero() ||
        !isa<BlockArgument>(matmul->weights->get()))
      return refuse("each matmul must start from zero, have no batch, and have "
                    "weights in bf16 or f16 that are an operand");
    plan.matmuls.push_back(*matmul);
    if (!matmul->sharesActivationsWith(plan.matmuls.front()))
      return refuse("its matmuls have different activations");
  }
  if (plan.matmuls.empty())
    return refuse("it has no matmul");
  if (StringRef reason = plan.buildFor(op); !reason.empty())
    return refuse(reason);
  return success();
}

LogicalResult dtensor::launchSkinnyMatmul(Launcher &launcher,
                                          Exchanges &exchanges,
                                          kernel::DispatchOp op) {
  SkinnyPlan plan;
  if (failed(buildPlan(op, plan)))
    return failure();
  CodeBuilder &host = launcher.host;
  SkinnyShape shape(plan, launcher.context.getHostValues(), host);
  Value zero = host.i64(0), tokens = host.i64(shape.tokens.getCount());
  // Only a dispatch that was written by hand can have too many.
  Value hasTooMany = host.integer(host.getI1Type(), 0);
  auto limit = [&](Operation *of, Value count, int64_t most,
                   StringRef message) {
    Value exceeds = host.less(host.i64(most), count);
    if (!isZeroInteger(exceeds))
      launcher.context.reportIf(host, exceeds, of, message);
    hasTooMany = host.either(hasTooMany, exceeds);
  };
  if (!plan.staged.empty()) {
    shape.arrivals = program::ArrivalsOp::create(host);
    limit(op, shape.tileEnds.back(), DTENSOR_ARRIVALS,
          "a skinny matmul that reads its own results has too many columns");
  }
  launcher.work = shape.describe(op.getBody());
  if (plan.isGrouped()) {
    launchGroups(launcher, shape,
                 host.select(hasTooMany, zero, shape.tileEnds.back()));
    return success();
  }
  limit(plan.matmuls.front().op, tokens, maxSkinnyTokens,
        "a skinny matmul has more than 16 tokens");
  for (const SkinnyPlan::Reduction &reduction : plan.reductions)
    limit(reduction.result.getOwner(),
          host.i64(Axis(reduction.rowLoops, shape.getExtents(reduction.result))
                       .getCount()),
          maxSkinnyTokens, "a skinny matmul reduces more than 16 rows");

  Value blocks =
      host.select(host.less(zero, tokens), shape.tileEnds.back(), zero);
  Value hasWork = host.integer(host.getI1Type(), 1);
  if (!plan.plainStores.empty()) {
    hasWork = host.less(zero, blocks);
    blocks = host.max(blocks, host.i64(1));
  }
  blocks = host.select(hasTooMany, zero, blocks);
  std::optional<Exchanges::EarlySend> send;
  if (storesWholeLines(op, shape))
    send = exchanges.sendEarly(op, op.getOutputs().front(),
                               host.negate(hasTooMany));
  launcher.launch(shape.variants, [&](DeviceBuilder &builder) {
    builder.forEachThreadGroup(SkinnyTile::getGroups(shape.depth.getCount()),
                               Size(blocks), 1, [&](const GroupLane &lane) {
                                 DenseBuilder(builder, launcher.context, shape,
                                              lane)
                                     .build(blocks, hasWork);
                                 if (send)
                                   sendTile(builder, shape, *send, lane);
                               });
  });
  return success();
}
