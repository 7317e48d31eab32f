//===- GroupedProduct.cpp - Code for compute.grouped_matmul ---------------===//

#include "Program/GroupedProduct.h"

#include "dtensor/Dialect/Compute/Transforms/GroupTiles.h"

using namespace mlir;
using namespace mlir::dtensor;
using namespace mlir::dtensor::group_tiles;

/// The address of the element of `view` at `indices`, which end in zeros.
static Value at(CodeBuilder &builder, const View &view, ValueRange indices) {
  Value offset = builder.i64(0);
  for (auto [index, stride] : llvm::zip(indices, view.strides))
    offset = builder.add(offset, builder.mul(index, builder.i64(stride)));
  return builder.address(view.pointer, view.element, offset);
}

/// The same memory with its last two dimensions swapped.
static View transpose(View view) {
  size_t rank = view.sizes.size();
  std::swap(view.sizes[rank - 2], view.sizes[rank - 1]);
  std::swap(view.strides[rank - 2], view.strides[rank - 1]);
  return view;
}

static Matrices asMatrices(const View &view) {
  ArrayRef<Size> sizes = ArrayRef(view.sizes).take_back(2);
  Size row = view.strides.end()[-2], column = view.strides.back();
  // Libraries check even a stride that is never taken.
  if (sizes[1] == 1)
    column = 1;
  if (sizes[0] == 1)
    row = column == 1 ? sizes[1] : 1;
  return {view.pointer, view.sizes.size() == 3 ? view.strides[0] : 0, row,
          column};
}

/// c = a b, as c' = b' a' if that is what gives c contiguous rows.
static Gemm makeGemm(const View &a, const View &b, const View &c) {
  if (c.strides.back() != 1)
    return makeGemm(transpose(b), transpose(a), transpose(c));
  Gemm gemm;
  gemm.inputType = a.element;
  gemm.resultType = c.element;
  gemm.accumulate = false;
  gemm.batch = c.sizes.size() == 3 ? c.sizes[0] : 1;
  gemm.m = c.sizes.end()[-2];
  gemm.n = c.sizes.back();
  gemm.k = a.sizes.back();
  gemm.a = asMatrices(a);
  gemm.b = asMatrices(b);
  gemm.c = asMatrices(c);
  return gemm;
}

namespace {

struct Span {
  Value begin, end;
};

class GroupedProduct {
public:
  GroupedProduct(compute::GroupedMatmulOp op, ArrayRef<View> views,
                 const LibraryTarget &target)
      : op(op), views(views), target(target), host(target.host), a(views[0]),
        b(views[1]), bounds(views[2]), c(views[3]), groups(bounds.sizes[0]),
        groupsRows(compute::groupsRows(op)), size(a.sizes[groupsRows ? 0 : 1]) {
  }

  void emitEachGroup();
  void emitTiles();

private:
  /// The bounds of `group`, forced to lie between `earliest` and `size`. If
  /// `checks`, having to force them is reported.
  Span loadSpan(CodeBuilder &builder, Value group, Value earliest, bool checks);
  /// The part of `view` that has only `span` of the dimension `dim`.
  View slice(View view, unsigned dim, Span span);
  View matrixOf(const View &view, Value group);

  /// Runs a kernel at each index of `shape`.
  void launch(ArrayRef<Size> shape, LibraryTarget::PointBody body);
  /// Carries `state` through the groups, each with its rows and its tiles.
  using Visitor = function_ref<Values(Value group, Span rows, Span tiles,
                                      ValueRange state)>;
  Values scanGroups(CodeBuilder &builder, bool checks, ValueRange state,
                    Visitor visit);
  Value tableAt(CodeBuilder &builder, Field field, Value tile) {
    return at(builder, views[Table], {builder.i64(field), tile});
  }
  View viewTiles(Scratch scratch, const Size &rows, const Size &columns) {
    return View::dense(views[scratch].pointer, views[scratch].element,
                       {Size(numTiles), rows, columns});
  }
  void writeTable(const View &left, const View &products);
  void writePlaces();
  /// Copies the rows of `source` to where the table puts them in `tiles`.
  void fillTiles(const View &source, const View &tiles);
  void multiplyRowTiles();
  void multiplyTermTiles();

  compute::GroupedMatmulOp op;
  ArrayRef<View> views;
  const LibraryTarget &target;
  HostBuilder &host;
  const View &a, &b, &bounds, &c;
  Size groups;
  bool groupsRows;
  /// The extent of the dimension that is grouped.
  Size size;
  Value height, numTiles;
};

} // namespace

Span GroupedProduct::loadSpan(CodeBuilder &builder, Value group, Value earliest,
                              bool checks) {
  auto load = [&](int64_t column) {
    return builder.load(at(builder, bounds, {group, builder.i64(column)}),
                        bounds.element);
  };
  Span given = {load(0), load(1)}, span;
  Value limit = builder.i64(size);
  span.begin = builder.min(builder.max(given.begin, earliest), limit);
  span.end = builder.min(builder.max(given.end, span.begin), limit);
  if (checks) {
    Value isValid = builder.both(builder.equal(span.begin, given.begin),
                                 builder.equal(span.end, given.end));
    target.context.reportIf(
        builder, builder.negate(isValid), op,
        "the offsets of a grouped product decrease or are out of range");
  }
  return span;
}

//===----------------------------------------------------------------------===//
// A GEMM for each group
//===----------------------------------------------------------------------===//

View GroupedProduct::slice(View view, unsigned dim, Span span) {
  view.pointer =
      host.address(view.pointer, view.element,
                   host.mul(span.begin, host.i64(view.strides[dim])));
  view.sizes[dim] = Size(host.sub(span.end, span.begin));
  return view;
}

View GroupedProduct::matrixOf(const View &view, Value group) {
  return {at(host, view, group),
          view.element,
          {view.sizes[1], view.sizes[2]},
          {view.strides[1], view.strides[2]}};
}

void GroupedProduct::emitEachGroup() {
  Type i64 = host.getI64Type();
  Value previousEnd = host.spill(host.i64(0));
  // A product of no terms is zero.
  auto zeroRows = [&](Span rows) {
    Gemm gemm = makeGemm(slice(a, 0, rows), matrixOf(b, host.i64(0)),
                         slice(c, 0, rows));
    gemm.k = 0;
    target.emitGemm(gemm);
  };
  host.forEach(Loop{groups, {1}}, {host.i64(0)}, [&](const Position &position) {
    Value group = position[0], earliest = host.load(previousEnd, i64);
    Span span = loadSpan(host, group, earliest, /*checks=*/true);
    host.store(span.end, previousEnd, i64);
    if (!groupsRows)
      return target.emitGemm(
          makeGemm(slice(a, 1, span), slice(b, 0, span), matrixOf(c, group)));
    zeroRows({earliest, span.begin});
    target.emitGemm(
        makeGemm(slice(a, 0, span), matrixOf(b, group), slice(c, 0, span)));
  });
  if (groupsRows)
    zeroRows({host.load(previousEnd, i64), host.i64(size)});
}

//===----------------------------------------------------------------------===//
// One GEMM for all tiles
//===----------------------------------------------------------------------===//

void GroupedProduct::launch(ArrayRef<Size> shape,
                            LibraryTarget::PointBody body) {
  SmallVector<Loop> loops;
  for (auto [dim, extent] : llvm::enumerate(shape)) {
    Loop &loop = loops.emplace_back(Loop{extent, {}});
    loop.strides.resize(shape.size());
    loop.strides[dim] = 1;
  }
  if (countIterations(loops) != 0)
    target.launch(loops, shape.size(), body);
}

Values GroupedProduct::scanGroups(CodeBuilder &builder, bool checks,
                                  ValueRange state, Visitor visit) {
  Value zero = builder.i64(0);
  Values initial = state;
  initial.append({zero, zero});
  Values last = builder.loop(
      zero, builder.i64(groups), builder.i64(1), initial,
      [&](Value group, ValueRange carried) {
        ValueRange ends = carried.take_back(2);
        Span rows = loadSpan(builder, group, ends[0], checks);
        Value count =
            builder.ceilDiv(builder.sub(rows.end, rows.begin), height);
        Span tiles = {ends[1], builder.add(ends[1], count)};
        Values next = visit(group, rows, tiles, carried.drop_back(2));
        next.append({rows.end, tiles.end});
        return next;
      });
  last.pop_back_n(2);
  return last;
}

static Value contains(CodeBuilder &builder, Span span, Value index) {
  return builder.inRange(builder.sub(index, span.begin),
                         builder.sub(span.end, span.begin));
}

void GroupedProduct::writeTable(const View &left, const View &products) {
  launch(Size(numTiles), [&](CodeBuilder &builder, const Position &position) {
    // A tile that no group needs has no rows, and the first group's matrix.
    Value tile = position[0], zero = builder.i64(0);
    Values found = scanGroups(
        builder, /*checks=*/false, {zero, zero, zero},
        [&](Value group, Span rows, Span tiles, ValueRange state) {
          Value isOurs = contains(builder, tiles, tile);
          Value skipped = builder.mul(builder.sub(tile, tiles.begin), height);
          Values next = {builder.add(rows.begin, skipped), rows.end, group};
          for (auto [value, old] : llvm::zip_equal(next, state))
            value = builder.select(isOurs, value, old);
          return next;
        });
    auto set = [&](Field field, Value value) {
      Type i64 = builder.getI64Type();
      if (value.getType() != i64)
        value = LLVM::PtrToIntOp::create(builder, i64, value);
      builder.store(value, tableAt(builder, field, tile), i64);
    };
    set(First, found[0]);
    set(End, found[1]);
    if (!groupsRows)
      return;
    set(LeftAddress, at(builder, left, tile));
    set(RightAddress, at(builder, b, found[2]));
    set(ProductAddress, at(builder, products, tile));
  });
}

/// For each row, its position among the tiles' rows, or -1. For each group of
/// terms, its first tile and the one after its last.
void GroupedProduct::writePlaces() {
  // Even with no rows, one thread has to check the bounds.
  Value count = host.i64(groupsRows ? size : groups);
  Size threads(host.max(count, host.i64(1)));
  launch(threads, [&](CodeBuilder &builder, const Position &position) {
    Value index = position[0];
    Values found = scanGroups(
        builder, /*checks=*/true, Values(groupsRows ? 1 : 2, builder.i64(-1)),
        [&](Value group, Span rows, Span tiles, ValueRange state) -> Values {
          if (groupsRows) {
            Value place = builder.add(builder.mul(tiles.begin, height),
                                      builder.sub(index, rows.begin));
            return {builder.select(contains(builder, rows, index), place,
                                   state[0])};
          }
          Value isOurs = builder.equal(group, index);
          return {builder.select(isOurs, tiles.begin, state[0]),
                  builder.select(isOurs, tiles.end, state[1])};
        });
    builder.when(builder.less(index, count), [&] {
      for (int64_t row : llvm::seq(std::ssize(found)))
        builder.store(found[row],
                      at(builder, views[Places], {builder.i64(row), index}),
                      builder.getI64Type());
    });
  });
}

void GroupedProduct::fillTiles(const View &source, const View &tiles) {
  launch(tiles.sizes, [&](CodeBuilder &builder, const Position &position) {
    auto get = [&](Field field) {
      return builder.load(tableAt(builder, field, position[0]),
                          builder.getI64Type());
    };
    Value row = builder.add(get(First), position[1]);
    Value isInGroup = builder.less(row, get(End));
    Value element = builder.load(at(builder, source, {row, position[2]}),
                                 source.element, /*lanes=*/1, isInGroup);
    builder.store(element, at(builder, tiles, position), tiles.element);
  });
}

void GroupedProduct::multiplyRowTiles() {
  View left = viewTiles(Left, Size(height), a.sizes[1]);
  View products = viewTiles(Products, Size(height), c.sizes[1]);
  writeTable(left, products);
  fillTiles(a, left);

  Gemm gemm = makeGemm(left, b, products);
  gemm.a.addresses = tableAt(host, LeftAddress, host.i64(0));
  gemm.b.addresses = tableAt(host, RightAddress, host.i64(0));
  gemm.c.addresses = tableAt(host, ProductAddress, host.i64(0));
  target.emitGemm(gemm);

  launch(c.sizes, [&](CodeBuilder &builder, const Position &position) {
    Value zero = builder.i64(0);
    Value place = builder.load(at(builder, views[Places], {zero, position[0]}),
                               builder.getI64Type());
    // With no terms, the GEMM has written nothing.
    Value isComputed = builder.both(builder.less(builder.i64(-1), place),
                                    builder.less(zero, builder.i64(gemm.k)));
    Value element =
        builder.load(at(builder, products, {zero, place, position[1]}),
                     c.element, /*lanes=*/1, isComputed);
    builder.store(element, at(builder, c, position), c.element);
  });
}

void GroupedProduct::multiplyTermTiles() {
  View left = viewTiles(Left, Size(height), a.sizes[0]);
  View right = viewTiles(Right, Size(height), b.sizes[1]);
  // Products are stored as the result is, so that threads read and write alike.
  View result = c;
  if (c.strides.back() != 1)
    result = transpose(c);
  View products = viewTiles(Products, result.sizes[1], result.sizes[2]);
  writeTable(left, products);
  fillTiles(transpose(a), left);
  fillTiles(b, right);
  if (c.strides.back() != 1)
    std::swap(left, right);
  target.emitGemm(makeGemm(transpose(left), right, products));

  launch(result.sizes, [&](CodeBuilder &builder, const Position &position) {
    auto place = [&](int64_t row) {
      return builder.load(
          at(builder, views[Places], {builder.i64(row), position[0]}),
          builder.getI64Type());
    };
    Value begin = place(0), end = place(1), one = builder.i64(1);
    Values sum = builder.loop(
        begin, end, one, builder.zero(c.element),
        [&](Value tile, ValueRange state) -> Values {
          Value term = builder.load(
              at(builder, products, {tile, position[1], position[2]}),
              c.element);
          return {arith::AddFOp::create(builder, state[0], term)};
        });
    builder.store(sum[0], at(builder, result, position), c.element);
  });
}

void GroupedProduct::emitTiles() {
  Value one = host.i64(1), rows = host.i64(size), count = host.i64(groups);
  height = host.max(host.ceilDiv(rows, host.max(count, one)), one);
  if (groupsRows)
    height = host.min(height, host.i64(maxHeight));
  Value padding = host.mul(host.min(count, rows), host.sub(height, one));
  numTiles =
      host.mul(host.div(host.add(rows, padding), height), host.min(count, one));
  writePlaces();
  if (groupsRows)
    multiplyRowTiles();
  else
    multiplyTermTiles();
}

LogicalResult dtensor::emitGroupedProduct(compute::GroupedMatmulOp op,
                                          ArrayRef<View> views,
                                          const LibraryTarget &target) {
  GroupedProduct product(op, views, target);
  if (!target.launch) {
    product.emitEachGroup();
    return success();
  }
  if (views.size() <= (compute::groupsRows(op) ? Products : Right))
    return op.emitOpError("has no scratch memory; run --dtensor-tile-groups "
                          "before --dtensor-bufferize");
  product.emitTiles();
  return success();
}
