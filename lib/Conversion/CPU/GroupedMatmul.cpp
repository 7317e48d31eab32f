//===- GroupedMatmul.cpp - A grouped matmul as a loop of matmuls ----------===//

#include "CPU/GroupedMatmul.h"

using namespace mlir;
using namespace mlir::dtensor;

/// The address of the element of `view` at `indices`. Missing indices are 0.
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

/// Describes c = a b. If the rows of c are not contiguous, describes the
/// transposed equation instead.
static Gemm makeGemm(const View &a, const View &b, const View &c) {
  if (c.strides.back() != 1)
    return makeGemm(transpose(b), transpose(a), transpose(c));
  Gemm gemm;
  gemm.inputType = a.element;
  gemm.resultType = c.element;
  gemm.accumulate = false;
  gemm.batch = 1;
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

class GroupedMatmul {
public:
  GroupedMatmul(HostBuilder &host, KernelContext &context,
                compute::GroupedMatmulOp op, ArrayRef<View> views)
      : op(op), context(context), host(host), a(views[0]), b(views[1]),
        bounds(views[2]), c(views[3]), groups(bounds.sizes[0]),
        groupsRows(compute::groupsRows(op)), size(a.sizes[groupsRows ? 0 : 1]) {
  }

  void emitEachGroup();

private:
  /// Loads the bounds of `group`, and clamps them to [`earliest`, `size`]. If
  /// that changes them, the program reports an error.
  Span loadSpan(Value group, Value earliest);
  /// The slice of `view` that takes `span` of the dimension `dim`.
  View slice(View view, unsigned dim, Span span);
  View matrixOf(const View &view, Value group);

  compute::GroupedMatmulOp op;
  KernelContext &context;
  HostBuilder &host;
  const View &a, &b, &bounds, &c;
  Size groups;
  bool groupsRows;
  /// The extent of the dimension that is grouped.
  Size size;
};

} // namespace

Span GroupedMatmul::loadSpan(Value group, Value earliest) {
  auto load = [&](int64_t column) {
    return host.load(at(host, bounds, {group, host.i64(column)}),
                     bounds.element);
  };
  Span given = {load(0), load(1)}, span;
  Value limit = host.i64(size);
  span.begin = host.min(host.max(given.begin, earliest), limit);
  span.end = host.min(host.max(given.end, span.begin), limit);
  Value isValid = host.both(host.equal(span.begin, given.begin),
                            host.equal(span.end, given.end));
  context.reportIf(host, host.negate(isValid), op, badBoundsMessage);
  return span;
}

View GroupedMatmul::slice(View view, unsigned dim, Span span) {
  view.pointer =
      host.address(view.pointer, view.element,
                   host.mul(span.begin, host.i64(view.strides[dim])));
  view.sizes[dim] = Size(host.sub(span.end, span.begin));
  return view;
}

View GroupedMatmul::matrixOf(const View &view, Value group) {
  return {at(host, view, group),
          view.element,
          {view.sizes[1], view.sizes[2]},
          {view.strides[1], view.strides[2]}};
}

void GroupedMatmul::emitEachGroup() {
  // Zero the rows that are in no group, by a matmul with k = 0.
  auto zeroRows = [&](Span rows) {
    Gemm gemm = makeGemm(slice(a, 0, rows), matrixOf(b, host.i64(0)),
                         slice(c, 0, rows));
    gemm.k = 0;
    host.matmul(gemm);
  };
  auto multiply = [&](Value group, ValueRange previousEnd) {
    Span span = loadSpan(group, previousEnd[0]);
    if (groupsRows) {
      zeroRows({previousEnd[0], span.begin});
      host.matmul(
          makeGemm(slice(a, 0, span), matrixOf(b, group), slice(c, 0, span)));
    } else {
      host.matmul(
          makeGemm(slice(a, 1, span), slice(b, 0, span), matrixOf(c, group)));
    }
    return Values{span.end};
  };
  Value zero = host.i64(0), one = host.i64(1);
  Value end = host.loop(zero, host.i64(groups), one, zero, multiply)[0];
  if (groupsRows)
    zeroRows({end, host.i64(size)});
}

LogicalResult dtensor::multiplyEachGroup(HostBuilder &host,
                                         KernelContext &context,
                                         compute::GroupedMatmulOp op) {
  auto views = getDescribedViews(op, [&](Value memref) {
    return context.getHostValues().getView(memref);
  });
  if (failed(views))
    return failure();
  if (Type result = views->back().element;
      result != compute::getWideType(result))
    return op.emitOpError("needs an f32 result on the CPU");
  GroupedMatmul(host, context, op, *views).emitEachGroup();
  return success();
}
