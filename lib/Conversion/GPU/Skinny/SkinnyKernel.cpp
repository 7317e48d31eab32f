//===- SkinnyKernel.cpp - The kernel of a skinny dispatch -----------------===//

#include "GPU/Skinny/SkinnyKernel.h"

#include "Codegen/RowKernels.h"
#include "GPU/Skinny/SkinnyShape.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "dtensor/Runtime/GpuABI.h"
#include "dtensor/Support/ElementBytes.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;
using namespace mlir::dtensor;
using Element = SkinnyPlan::Element;
using Part = SkinnyPlan::Part;

using Store = SkinnyPlan::Store;

namespace {

/// Builds the code of one block.
class BlockBuilder {
public:
  BlockBuilder(DeviceBuilder &builder, KernelContext &context,
               const SkinnyShape &shape, const GroupLane &lane)
      : builder(builder), context(context), shape(shape), plan(shape.plan),
        block(lane.item), thread(lane.index),
        tile(builder, lane.index, shape.element, shape.depth.getCount(),
             shape.tokens.getCount()) {}

  /// The grid has `blocks` blocks, and `hasWork` says whether there are tokens
  /// and columns.
  void build(Value blocks, Value hasWork);

private:
  /// A value that is computed, and that a thread has yet to store.
  struct Pending {
    Value value, address, mask;
    Type element;
  };

  Values getOrigin(size_t numDims) { return Values(numDims, builder.i64(0)); }
  ElementBuilder at(Values point, ElementBuilder::Lookup getSum = {});
  Value getFirstColumn(size_t part);
  WeightRows getRows(size_t part);
  WeightRows selectRows();

  Value getPartialAddress(size_t reduction, Value row, Value warp);
  Value combine(const SkinnyPlan::Reduction &reduction, Value a, Value b,
                int64_t lanes = 1);
  void reduceRow(size_t number, Value row);
  void reduce(size_t number);
  Value getReduced(const Element &element, ValueRange loops);

  void multiply();
  Pending prepare(const Store &store, ElementBuilder elements);
  Value isLastUpdate(const Store &store, const Values &point, Value target);
  void commit(const Pending &pending);
  void runEpilogue(size_t number);

  Value isLastToArrive(Value counter, Value blocks);
  ElementBuilder atHead(Values point);
  Value reduceHead(const SkinnyPlan::Reduction &reduction, ValueRange loops);
  void runHeadStore(const Store &store, Value head, Value firstToken);
  void finishHead(size_t number);

  DeviceBuilder &builder;
  KernelContext &context;
  const SkinnyShape &shape;
  const SkinnyPlan &plan;
  Value block, thread;
  SkinnyTile tile;
};

} // namespace

ElementBuilder BlockBuilder::at(Values point, ElementBuilder::Lookup getSum) {
  auto lookup = [this, getSum = std::move(getSum)](const Element &element,
                                                   ValueRange loops) {
    if (element.kind == Element::Kind::HeadReduced)
      return reduceHead(plan.headReductions[element.number], loops);
    return element.kind == Element::Kind::Sum ? getSum(element, loops)
                                              : getReduced(element, loops);
  };
  return {builder, context, lookup, std::move(point)};
}

//===----------------------------------------------------------------------===//
// Weights
//===----------------------------------------------------------------------===//

Value BlockBuilder::getFirstColumn(size_t part) {
  Value number =
      part == 0 ? block : builder.sub(block, shape.tileEnds[part - 1]);
  return builder.mul(number,
                     builder.i64(SkinnyShape::getTileWidth(plan.parts[part])));
}

/// With two reads, a slot has one column of each. With one, it has two adjacent
/// columns.
WeightRows BlockBuilder::getRows(size_t part) {
  ArrayRef<SkinnyPlan::Read> reads = plan.parts[part].reads;
  Axis columns = shape.getColumns(plan.parts[part]);
  WeightRows rows;
  if (builder.getLanes() == chunkLength)
    rows.access = shape.access;
  for (const Size &extent : shape.depth.extents)
    rows.depth.push_back({extent, {}});
  for (int64_t isHigh : {0, 1}) {
    Value offset = tile.getSlot();
    if (reads.size() == 1)
      offset = builder.add(builder.add(offset, offset), builder.i64(isHigh));
    // A pair is loaded from the low row, which must not be the last column.
    int64_t margin = rows.access == WeightRows::Access::Pairs ? 2 : 1;
    Value column = builder.min(
        builder.add(getFirstColumn(part), offset),
        builder.sub(builder.i64(columns.getCount()), builder.i64(margin)));

    const SkinnyPlan::Read &read = isHigh ? reads.back() : reads.front();
    const View &view = shape.getWeights(read);
    SmallVector<AffineExpr> indices = shape.getWeightIndices(read);
    Values point = columns.place(
        builder, getOrigin(columns.dims.size() + rows.depth.size()), column);
    (isHigh ? rows.high : rows.low) = getElementAddress(
        builder, view, evaluateIndices(builder, indices, point));
    for (auto [number, loop] : llvm::enumerate(rows.depth))
      for (auto [index, stride] : llvm::zip_equal(indices, view.strides))
        if (index.isFunctionOfDim(columns.dims.size() + number))
          loop.strides.push_back(stride);
  }
  return rows;
}

/// Only addresses differ between the parts, so that all share one main loop.
WeightRows BlockBuilder::selectRows() {
  WeightRows rows = getRows(plan.parts.size() - 1);
  for (size_t part : llvm::reverse(llvm::seq(plan.parts.size() - 1))) {
    WeightRows earlier = getRows(part);
    Value isEarlier = builder.less(block, shape.tileEnds[part]);
    rows.low = builder.select(isEarlier, earlier.low, rows.low);
    rows.high = builder.select(isEarlier, earlier.high, rows.high);
    for (auto [loop, other] : llvm::zip_equal(rows.depth, earlier.depth))
      for (auto [stride, own] : llvm::zip_equal(loop.strides, other.strides))
        if (stride != own)
          stride = Size(
              builder.select(isEarlier, builder.i64(own), builder.i64(stride)));
  }
  mergeNeighbours(rows.depth);
  rows.areConstant = llvm::all_of(
      plan.matmuls, std::mem_fn(&SkinnyMatmul::hasConstantWeights));
  return rows;
}

//===----------------------------------------------------------------------===//
// The prologue
//===----------------------------------------------------------------------===//

/// Each warp leaves its share of each row's reduction in shared memory.
Value BlockBuilder::getPartialAddress(size_t reduction, Value row, Value warp) {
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

Value BlockBuilder::combine(const SkinnyPlan::Reduction &reduction, Value a,
                            Value b, int64_t lanes) {
  return applyCombiner(builder, context, reduction.combiner, a, b, lanes);
}

/// A thread takes the same chunks as it will multiply, so that it finds them in
/// the cache then. A row's terms are grouped alike however many rows there are.
void BlockBuilder::reduceRow(size_t number, Value row) {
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

void BlockBuilder::reduce(size_t number) {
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

Value BlockBuilder::getReduced(const Element &element, ValueRange loops) {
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

void BlockBuilder::multiply() {
  size_t rank =
      cast<ShapedType>(plan.matmuls.front().activations->get().getType())
          .getRank();
  std::vector<ElementBuilder> groups;
  for (int64_t group :
       llvm::seq(SkinnyTile::countGroups(shape.tokens.getCount()))) {
    groups.push_back(
        at(shape.tokens.place(builder, getOrigin(rank), tile.getToken(group))));
    groups.back().hoist(plan.activations, shape.depth);
  }
  tile.multiply([&](int64_t group, const Chunk &chunk) {
    return groups[group].atChunk(shape.depth, chunk).build(plan.activations);
  });
}

//===----------------------------------------------------------------------===//
// Stores
//===----------------------------------------------------------------------===//

/// Of the updates that a scatter makes to one element, the last wins. Each has
/// a thread of its own here, so the others must hold back.
Value BlockBuilder::isLastUpdate(const Store &store, const Values &point,
                                 Value target) {
  size_t dim = store.result.getDefiningOp<compute::ScatterOp>().getDim();
  Value one = builder.i64(1);
  return builder.loop(
      builder.add(point[dim], one), builder.i64(shape.getSizes(store)[dim]),
      one, builder.integer(builder.getI1Type(), 1),
      [&](Value later, ValueRange state) {
        Values other = point;
        other[dim] = later;
        Value isSame = builder.equal(at(other).build(store.target), target);
        return Values{builder.both(state[0], builder.negate(isSame))};
      })[0];
}

BlockBuilder::Pending BlockBuilder::prepare(const Store &store,
                                            ElementBuilder elements) {
  const View &view = shape.values.getView(store.result);
  const Values &point = elements.getPoint();
  Values indices;
  for (auto [index, offset] : llvm::zip_equal(point, store.offsets))
    indices.push_back(builder.add(index, builder.i64(offset)));
  Value mask;
  if (auto scatter = store.result.getDefiningOp<compute::ScatterOp>()) {
    Value target = indices[scatter.getDim()] = elements.build(store.target);
    Value isValid = checkTarget(builder, context, scatter, target,
                                builder.i64(view.sizes[scatter.getDim()]));
    mask = builder.both(isValid, isLastUpdate(store, point, target));
  }
  return {elements.build(store.value),
          getElementAddress(builder, view, indices), mask, view.element};
}

void BlockBuilder::commit(const Pending &pending) {
  builder.store(pending.value, pending.address, pending.element, pending.mask);
}

void BlockBuilder::runEpilogue(size_t number) {
  const Part &part = plan.parts[number];
  tile.forEachSum(SkinnyShape::getTileWidth(part), [&](Value token,
                                                       Value offset) {
    auto getSum = [&](const Element &sum, ValueRange loops) {
      const SkinnyMatmul &matmul = plan.matmuls[sum.number];
      Value own = Axis(matmul.tokenLoops, shape.getExtents(sum.tensor))
                      .getNumber(builder, loops);
      Value two = builder.i64(2);
      if (part.reads.size() == 1)
        return tile.getSum(own, builder.div(offset, two),
                           builder.rem(offset, two));
      bool isHigh = part.reads.back() == SkinnyPlan::Read{sum.number, sum.row};
      return tile.getSum(own, offset, builder.i64(isHigh));
    };
    Value column = builder.add(getFirstColumn(number), offset);
    Value end = builder.i64(shape.getColumns(part).getCount());
    builder.when(builder.less(column, end), [&] {
      // All loads come before the first store, so that they overlap.
      SmallVector<Pending> pending;
      for (const Store &store : part.stores) {
        SmallVector<Size> sizes = shape.getSizes(store);
        Values point = Axis(store.tokenDims, sizes)
                           .place(builder, getOrigin(sizes.size()), token);
        point = Axis(store.columnDims, sizes).place(builder, point, column);
        pending.push_back(prepare(store, at(point, getSum)));
      }
      for (const Pending &each : pending)
        commit(each);
    });
  });
}

//===----------------------------------------------------------------------===//
// Heads
//===----------------------------------------------------------------------===//

/// Returns true in the last of `blocks` blocks to get here, which then sees
/// what the others have stored before their last barrier. It leaves the counter
/// at zero, as it was.
Value BlockBuilder::isLastToArrive(Value counter, Value blocks) {
  Type word = builder.getI32Type();
  Value address = builder.address(shape.arrivals, word, counter);
  Value flag = builder.getShared(sizeof(int32_t));
  Value last = builder.createOrFold<arith::TruncIOp>(
      word, builder.sub(blocks, builder.i64(1)));
  builder.when(builder.equal(thread, builder.i64(0)), [&] {
    NVVM::MembarOp::create(builder, NVVM::MemScopeKind::GPU);
    Value earlier = LLVM::AtomicRMWOp::create(
        builder, LLVM::AtomicBinOp::uinc_wrap, address, last,
        LLVM::AtomicOrdering::monotonic, "device");
    NVVM::MembarOp::create(builder, NVVM::MemScopeKind::GPU);
    builder.store(earlier, flag, word);
  });
  builder.barrier();
  return builder.equal(builder.load(flag, word), last);
}

/// Like `at`, with sums that come from memory.
ElementBuilder BlockBuilder::atHead(Values point) {
  return at(std::move(point), [this](const Element &sum, ValueRange loops) {
    linalg::GenericOp op = plan.matmuls[sum.number].op;
    const View &view = shape.values.getView(sum.tensor);
    Values indices = evaluateIndices(
        builder, op.getIndexingMapsArray().back().getResults(), loops);
    return builder.load(getElementAddress(builder, view, indices),
                        view.element);
  });
}

/// All threads of a warp must call this, for the same row.
Value BlockBuilder::reduceHead(const SkinnyPlan::Reduction &reduction,
                               ValueRange loops) {
  Axis terms(reduction.termLoops, shape.getExtents(reduction.result));
  ElementBuilder elements = atHead(loops);
  elements.hoist(reduction.term, terms);
  Value lanes = builder.i64(warpSize);
  Value total =
      builder.loop(builder.rem(thread, lanes), builder.i64(terms.getCount()),
                   lanes, getIdentity(builder, reduction.combiner),
                   [&](Value index, ValueRange state) {
                     return Values{combine(
                         reduction, state[0],
                         elements.atIndex(terms, index).build(reduction.term))};
                   })[0];
  for (int64_t distance = 1; distance < warpSize; distance *= 2)
    total = combine(reduction, total, builder.shuffle(total, distance));
  return combine(reduction,
                 BodyTranslator(builder, context).lookup(reduction.initial),
                 total);
}

/// A warp takes a token at a time, and its lanes share the head's columns.
void BlockBuilder::runHeadStore(const Store &store, Value head,
                                Value firstToken) {
  SmallVector<Size> sizes = shape.getSizes(store);
  Axis heads(store.headDims, sizes), tokens(store.tokenDims, sizes),
      columns(store.columnDims, sizes);
  head = builder.sub(head, builder.i64(store.firstHead));
  Value count =
      builder.select(builder.inRange(head, builder.i64(heads.getCount())),
                     builder.i64(tokens.getCount()), builder.i64(0));
  Value lanes = builder.i64(warpSize);
  builder.loop(
      firstToken, count, builder.i64(builder.getThreads() / warpSize), {},
      [&](Value token, ValueRange) {
        ElementBuilder elements = atHead(getOrigin(sizes.size()))
                                      .atIndex(heads, head)
                                      .atIndex(tokens, token);
        elements.hoist(store.value, columns);
        return builder.loop(
            builder.rem(thread, lanes), builder.i64(columns.getCount()), lanes,
            {}, [&](Value column, ValueRange) {
              commit(prepare(store, elements.atIndex(columns, column)));
              return Values();
            });
      });
}

void BlockBuilder::finishHead(size_t number) {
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

void BlockBuilder::build(Value blocks, Value hasWork) {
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
    multiply();
    Value begin = builder.i64(0);
    for (auto [number, end] : llvm::enumerate(shape.tileEnds)) {
      builder.when(
          builder.inRange(builder.sub(block, begin), builder.sub(end, begin)),
          [&] {
            runEpilogue(number);
            if (!plan.parts[number].headStores.empty())
              finishHead(number);
          });
      begin = end;
    }
  });

  Value threads = builder.i64(builder.getThreads());
  for (const Store &store : plan.plainStores) {
    SmallVector<Size> sizes = shape.getSizes(store);
    Axis all(store.columnDims, sizes);
    builder.loop(builder.add(builder.mul(block, threads), thread),
                 builder.i64(all.getCount()), builder.mul(blocks, threads), {},
                 [&](Value index, ValueRange) {
                   commit(prepare(
                       store, at(getOrigin(sizes.size())).atIndex(all, index)));
                   return Values();
                 });
  }
  // The block's next tile will write the shared memory again.
  if (!plan.plainStores.empty() || !plan.storedSums.empty())
    builder.barrier();
}

static LogicalResult buildPlan(kernel::DispatchOp op, SkinnyPlan &plan) {
  auto refuse = [&](StringRef reason) {
    return op.emitOpError("cannot run as a skinny matmul: ") << reason;
  };
  Block *body = op.getBody();
  for (auto generic :
       llvm::make_filter_range(body->getOps<linalg::GenericOp>(), isMatmul)) {
    std::optional<SkinnyMatmul> matmul = SkinnyMatmul::matchMarked(generic);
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
  DenseSet<Operation *> members(llvm::from_range,
                                llvm::make_pointer_range(*body));
  ValueRange results = body->getTerminator()->getOperands();
  size_t numInputs = op.getInputs().size();
  for (auto [number, result] : llvm::enumerate(results))
    if (!isa<OpResult>(result) ||
        kernel::getRoot(result) != body->getArgument(numInputs + number))
      return refuse("each result must be computed in one of its outs");
  if (auto obstacle = plan.build(members, results))
    return refuse(obstacle->reason);
  for (Value sums : plan.storedSums)
    if (!llvm::is_contained(results, sums))
      return refuse("a matmul whose result is reduced must be yielded too");
  return success();
}

/// Whether all that `op` does is to store a dense matrix of tokens by columns,
/// of which each block has whole lines.
static bool storesWholeLines(kernel::DispatchOp op, const SkinnyShape &shape) {
  const SkinnyPlan &plan = shape.plan;
  if (op.getOutputs().size() != 1 || plan.parts.size() != 1 ||
      !plan.plainStores.empty() || !plan.storedSums.empty() ||
      plan.parts.front().stores.size() != 1)
    return false;
  const Store &store = plan.parts.front().stores.front();
  const View &view = shape.values.getView(op.getOutputs().front());
  SmallVector<Size> sizes = shape.getSizes(store);
  // Dimensions of size 1 may be anywhere.
  Dims order = store.tokenDims;
  order.append(store.columnDims);
  llvm::erase_if(order, [&](unsigned dim) { return sizes[dim] == 1; });
  Size columns = shape.getColumns(plan.parts.front()).getCount();
  return !store.target && llvm::is_sorted(order) &&
         isDense(cast<MemRefType>(op.getOutputs().front().getType())) &&
         shape.values.getView(store.result).strides ==
             View::dense(view.pointer, view.element, sizes).strides &&
         view.getNumElements() == shape.tokens.getCount() * columns &&
         columns.getConstant().value_or(1) * getElementBytes(view.element) %
                 lineBytes ==
             0;
}

/// Sends what the block has stored before its last barrier to the peers.
static void sendTile(DeviceBuilder &builder, const SkinnyShape &shape,
                     const Exchanges::EarlySend &send, const GroupLane &lane) {
  const Part &part = shape.plan.parts.front();
  int64_t perLine = lineBytes / getElementBytes(send.message.element);
  Value perTile = builder.i64(SkinnyShape::getTileWidth(part) / perLine);
  Value perToken = builder.div(builder.i64(shape.getColumns(part).getCount()),
                               builder.i64(perLine));
  Value ranks = builder.i64(send.group.ranks);
  Value count = builder.select(
      builder.less(builder.i64(0), send.message.lines),
      builder.mul(builder.mul(builder.i64(shape.tokens.getCount()), ranks),
                  perTile),
      builder.i64(0));
  builder.loop(lane.index, count, builder.i64(builder.getThreads()), {},
               [&](Value index, ValueRange) {
                 Value inRow = builder.add(builder.mul(lane.item, perTile),
                                           builder.rem(index, perTile));
                 Value rest = builder.div(index, perTile);
                 builder.when(builder.less(inRow, perToken), [&] {
                   Value token = builder.div(rest, ranks);
                   emitSend(builder, send.group, send.message,
                            builder.add(builder.mul(token, perToken), inRow),
                            builder.rem(rest, ranks));
                 });
                 return Values();
               });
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
  auto limit = [&](Value count, int64_t most, StringRef message) {
    Value exceeds = host.less(host.i64(most), count);
    if (!isZeroInteger(exceeds))
      launcher.context.reportIf(host, exceeds, op, message);
    hasTooMany = host.either(hasTooMany, exceeds);
  };
  limit(tokens, maxSkinnyTokens, "a skinny matmul has more than 16 tokens");
  if (!plan.storedSums.empty()) {
    shape.arrivals = program::ArrivalsOp::create(host);
    limit(shape.tileEnds.back(), DTENSOR_ARRIVALS,
          "a skinny matmul with heads has too many columns");
  }

  Value blocks =
      host.select(host.less(zero, tokens), shape.tileEnds.back(), zero);
  Value hasWork = host.integer(host.getI1Type(), 1);
  if (!plan.plainStores.empty()) {
    hasWork = host.less(zero, blocks);
    blocks = host.max(blocks, host.i64(1));
  }
  blocks = host.select(hasTooMany, zero, blocks);
  launcher.work = shape.describe(*op.getBody());
  std::optional<Exchanges::EarlySend> send;
  if (storesWholeLines(op, shape))
    send = exchanges.sendEarly(op, op.getOutputs().front(),
                               host.negate(hasTooMany));
  launcher.launch(shape.variants, [&](DeviceBuilder &builder) {
    builder.forEachThreadGroup(SkinnyTile::getGroups(shape.depth.getCount()),
                               Size(blocks), 1, [&](const GroupLane &lane) {
                                 BlockBuilder(builder, launcher.context, shape,
                                              lane)
                                     .build(blocks, hasWork);
                                 if (send)
                                   sendTile(builder, shape, *send, lane);
                               });
  });
  return success();
}
