//===- TileSender.cpp - Sending a tile to peers from its own block --------===//

#include "GPU/Skinny/TileSender.h"

#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Support/ElementBytes.h"

using namespace mlir;
using namespace mlir::dtensor;

bool dtensor::storesWholeLines(kernel::DispatchOp op,
                               const SkinnyShape &shape) {
  const SkinnyPlan &plan = shape.plan;
  if (op.getOutputs().size() != 1 || plan.parts.size() != 1 ||
      !plan.plainStores.empty() || !plan.staged.empty() ||
      plan.parts.front().stores.size() != 1)
    return false;
  const SkinnyPlan::Store &store = plan.parts.front().stores.front();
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

void dtensor::sendTile(DeviceBuilder &builder, const SkinnyShape &shape,
                       const Exchanges::EarlySend &send,
                       const GroupLane &lane) {
  const SkinnyPlan::Part &part = shape.plan.parts.front();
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
