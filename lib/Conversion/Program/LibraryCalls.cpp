//===- LibraryCalls.cpp - Code for attention and grouped products ---------===//

#include "Program/LibraryCalls.h"

#include "Program/GroupedProduct.h"
#include "dtensor/Runtime/AttentionABI.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::dtensor;

/// The view of each operand, with its dimensions as the op describes them.
static FailureOr<SmallVector<View, 0>>
describeOperands(Operation *op, const HostValues &values) {
  SmallVector<View, 0> views;
  for (OpOperand &operand : op->getOpOperands()) {
    auto type = cast<MemRefType>(operand.get().getType());
    if (type.getRank() == 0 || !type.isLastDimUnitStride())
      return op->emitOpError("needs a last stride of 1 in ") << type;
    View &view = views.emplace_back(values.getView(operand.get()));
    view.strides.back() = 1;
    view.sizes = compute::toDescribedOrder<Size>(operand, view.sizes);
    view.strides = compute::toDescribedOrder<Size>(operand, view.strides);
  }
  return views;
}

template <typename OpT>
static void emitAttention(OpT op, SmallVector<View, 0> views,
                          HostBuilder &host) {
  Value argument = host.allocate(sizeof(DTensorAttention));
  auto set = [&](size_t field, const Size &size) {
    host.storeAt(argument, field, host.i64(size));
  };
  auto setType = [&](size_t field, const View &view) {
    set(field, getAbiType(view.element).value_or(DTENSOR_F32));
  };
  auto setHeads = [&](size_t field, const View &view) {
    host.storeAt(argument, field + offsetof(DTensorHeads, data), view.pointer);
    for (size_t dim : llvm::seq<size_t>(4))
      set(field + offsetof(DTensorHeads, strides) + dim * sizeof(int64_t),
          dim < view.strides.size() ? view.strides[dim] : 1);
  };
  LLVM::MemsetOp::create(host, argument, host.integer(host.getI8Type(), 0),
                         host.i64(sizeof(DTensorAttention)),
                         /*isVolatile=*/false);

  if (OpOperand *operand = compute::getMask(op)) {
    View *mask = &views[operand->getOperandNumber()];
    for (auto [size, stride] : llvm::zip_equal(mask->sizes, mask->strides))
      if (size == 1)
        stride = 0;
    setType(offsetof(DTensorAttention, maskType), *mask);
    setHeads(offsetof(DTensorAttention, mask), *mask);
    views.erase(mask);
  } else {
    set(offsetof(DTensorAttention, maskType), -1);
  }
  constexpr size_t fields[] = {offsetof(DTensorAttention, query),
                               offsetof(DTensorAttention, key),
                               offsetof(DTensorAttention, value),
                               offsetof(DTensorAttention, output),
                               offsetof(DTensorAttention, logSumExp),
                               offsetof(DTensorAttention, outputGradient),
                               offsetof(DTensorAttention, queryGradient),
                               offsetof(DTensorAttention, keyGradient),
                               offsetof(DTensorAttention, valueGradient)};
  for (auto [field, view] : llvm::zip(fields, views))
    setHeads(field, view);

  const View &query = views[0], &value = views[2];
  setType(offsetof(DTensorAttention, elementType), query);
  set(offsetof(DTensorAttention, isCausal), op.getCausal() ? 1 : 0);
  set(offsetof(DTensorAttention, isBackward),
      std::is_same_v<OpT, compute::AttentionBackwardOp> ? 1 : 0);
  host.storeAt(argument, offsetof(DTensorAttention, scale),
               host.constant(op.getScaleAttr()));
  set(offsetof(DTensorAttention, batch), query.sizes[0]);
  set(offsetof(DTensorAttention, heads), query.sizes[1]);
  set(offsetof(DTensorAttention, queries), query.sizes[2]);
  set(offsetof(DTensorAttention, width), query.sizes[3]);
  set(offsetof(DTensorAttention, keyHeads), value.sizes[1]);
  set(offsetof(DTensorAttention, keys), value.sizes[2]);
  set(offsetof(DTensorAttention, valueWidth), value.sizes[3]);
  host.call("dtensorAttention",
            {host.loadPointer(offsetof(DTensorFrame, runtime)), argument});
}

LogicalResult dtensor::emitLibraryCall(Operation *op,
                                       const LibraryTarget &target) {
  FailureOr<SmallVector<View, 0>> views =
      describeOperands(op, target.context.getHostValues());
  if (failed(views))
    return failure();
  return TypeSwitch<Operation *, LogicalResult>(op)
      .Case<compute::AttentionOp, compute::AttentionBackwardOp>(
          [&](auto attention) {
            emitAttention(attention, *views, target.host);
            return success();
          })
      .Case([&](compute::GroupedMatmulOp product) {
        return emitGroupedProduct(product, *views, target);
      })
      .Default([](Operation *other) {
        return other->emitOpError("has no code for this target");
      });
}
