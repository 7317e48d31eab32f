//===- BlockBuilder.cpp - What the blocks of skinny kernels share ---------===//

#include "GPU/Skinny/BlockBuilder.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace mlir::dtensor;

ElementBuilder BlockBuilder::at(Values point, ElementBuilder::Lookup getSum) {
  auto lookup = [this, getSum = std::move(getSum)](const Element &element,
                                                   ValueRange loops) {
    return element.kind == Element::Kind::Sum ? getSum(element, loops)
                                              : getReduced(element, loops);
  };
  return {builder, context, lookup, std::move(point)};
}

ElementBuilder BlockBuilder::atToken(Value token) {
  auto type =
      cast<ShapedType>(plan.matmuls.front().activations->get().getType());
  return at(shape.tokens.place(builder, getOrigin(type.getRank()), token));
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
WeightRows BlockBuilder::getRows(size_t part, Value group) {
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
    point.push_back(group);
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
WeightRows BlockBuilder::selectRows(Value group) {
  WeightRows rows = getRows(plan.parts.size() - 1, group);
  for (size_t part : llvm::reverse(llvm::seq(plan.parts.size() - 1))) {
    WeightRows earlier = getRows(part, group);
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

void BlockBuilder::multiply(ValueRange tokens) {
  std::vector<ElementBuilder> groups;
  for (Value token : tokens) {
    groups.push_back(atToken(token));
    groups.back().hoist(plan.activations, shape.depth);
  }
  tile.multiply([&](int64_t group, const Chunk &chunk) {
    return groups[group].atChunk(shape.depth, chunk).build(plan.activations);
  });
}

//===----------------------------------------------------------------------===//
// Reductions
//===----------------------------------------------------------------------===//

Value BlockBuilder::combine(const SkinnyPlan::Reduction &reduction, Value a,
                            Value b, int64_t lanes) {
  return applyCombiner(builder, context, reduction.combiner, a, b, lanes);
}

Value BlockBuilder::reduceInWarp(const SkinnyPlan::Reduction &reduction,
                                 ElementBuilder elements) {
  Axis terms(reduction.termLoops, shape.getExtents(reduction.result));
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

//===----------------------------------------------------------------------===//
// The epilogue
//===----------------------------------------------------------------------===//

void BlockBuilder::forEachPart(function_ref<void(size_t)> body) {
  Value begin = builder.i64(0);
  for (auto [number, end] : llvm::enumerate(shape.tileEnds)) {
    builder.when(
        builder.inRange(builder.sub(block, begin), builder.sub(end, begin)),
        [&] { body(number); });
    begin = end;
  }
}

void BlockBuilder::runEpilogue(size_t number, Value token, Value offset,
                               GetSum getSum) {
  const Part &part = plan.parts[number];
  auto lookup = [&](const Element &sum, ValueRange loops) {
    const SkinnyMatmul &matmul = plan.matmuls[sum.number];
    Axis tokens = shape.tokens;
    tokens.dims = matmul.tokenLoops;
    Value own = tokens.getNumber(builder, loops), two = builder.i64(2);
    Value total;
    if (part.reads.size() == 1) {
      total = getSum(own, builder.div(offset, two), builder.rem(offset, two));
    } else {
      bool isHigh = part.reads.back() == SkinnyPlan::Read{sum.number, sum.row};
      total = getSum(own, offset, builder.i64(isHigh));
    }
    // The result of a grouped matmul may have the type of its operands.
    return builder.roundTo(total, shape.values.getView(sum.tensor).element);
  };
  Value column = builder.add(getFirstColumn(number), offset);
  Value end = builder.i64(shape.getColumns(part).getCount());
  builder.when(builder.less(column, end), [&] {
    // All loads come before the first store, so that they overlap.
    SmallVector<StoreBuilder::Pending> pending;
    for (const Store &store : part.stores) {
      SmallVector<Size> sizes = shape.getSizes(store);
      Values point = Axis(store.tokenDims, sizes)
                         .place(builder, getOrigin(sizes.size()), token);
      point = Axis(store.columnDims, sizes).place(builder, point, column);
      pending.push_back(stores.prepare(store, at(point, lookup)));
    }
    for (const StoreBuilder::Pending &each : pending)
      stores.commit(each);
  });
}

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
