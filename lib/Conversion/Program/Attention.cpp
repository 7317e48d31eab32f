//===- Attention.cpp - Attention as a call into the runtime ---------------===//

#include "Codegen/LibraryOperands.h"
#include "Program/Patterns.h"
#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "dtensor/Runtime/AttentionABI.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;
using namespace mlir::dtensor;

/// Whether the number of queries or keys, or the queries' offset, may change
/// from call to call.
static bool hasSymbolicLengths(Operation *op) {
  auto hasDynamicLength = [](OpOperand &heads) {
    ArrayRef<int64_t> shape =
        cast<ShapedType>(heads.get().getType()).getShape();
    return ShapedType::isDynamic(compute::toDescribedOrder(heads, shape)[2]);
  };
  Value offset = compute::getAttentionOptions(op).offset;
  return llvm::any_of(op->getOpOperands().take_front(2), hasDynamicLength) ||
         (offset && !getConstantIntValue(offset));
}

static void callAttention(AbiBuilder &host, Operation *op,
                          SmallVector<View, 0> views) {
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

  compute::AttentionOptions options = compute::getAttentionOptions(op);
  // Removes the next optional operand from `views`, and returns it with a
  // stride of 0 where it broadcasts.
  auto takeOptional = [&] {
    View *next = &views[compute::countRequiredInputs(op)];
    View view = *next;
    views.erase(next);
    for (auto [size, stride] : llvm::zip_equal(view.sizes, view.strides))
      if (size == 1)
        stride = 0;
    return view;
  };
  auto setPerSequence = [&](size_t field, const View &view) {
    host.storeAt(argument, field + offsetof(DTensorPerSequence, data),
                 view.pointer);
    set(field + offsetof(DTensorPerSequence, stride), view.strides.front());
  };
  if (options.mask) {
    View mask = takeOptional();
    setType(offsetof(DTensorAttention, maskType), mask);
    setHeads(offsetof(DTensorAttention, mask), mask);
  } else {
    set(offsetof(DTensorAttention, maskType), -1);
  }
  if (options.offset) {
    takeOptional();
    set(offsetof(DTensorAttention, queryOffset),
        Size(host.createOrFold<arith::IndexCastOp>(host.getI64Type(),
                                                   options.offset)));
  }
  if (options.offsets)
    setPerSequence(offsetof(DTensorAttention, queryOffsets), takeOptional());
  if (options.lengths)
    setPerSequence(offsetof(DTensorAttention, keyLengths), takeOptional());
  if (options.seed)
    host.storeAt(argument, offsetof(DTensorAttention, seed),
                 takeOptional().pointer);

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
  set(offsetof(DTensorAttention, isCausal), options.isCausal ? 1 : 0);
  set(offsetof(DTensorAttention, window), options.window);
  set(offsetof(DTensorAttention, hasSymbolicLengths),
      host.manifest.hasSymbolicSizes() && hasSymbolicLengths(op) ? 1 : 0);
  if (isa<compute::AttentionBackwardOp>(op)) {
    int64_t narrow = 0;
    for (auto [bit, gradient] : llvm::enumerate(ArrayRef(views).take_back(3)))
      if (gradient.element != compute::getWideType(query.element))
        narrow |= int64_t{1} << bit;
    set(offsetof(DTensorAttention, isBackward), 1);
    set(offsetof(DTensorAttention, narrowGradients), narrow);
  }
  host.storeAt(argument, offsetof(DTensorAttention, scale),
               host.constant(host.getF64FloatAttr(options.scale)));
  host.storeAt(argument, offsetof(DTensorAttention, dropout),
               host.constant(host.getF64FloatAttr(options.dropout)));
  set(offsetof(DTensorAttention, batch), query.sizes[0]);
  set(offsetof(DTensorAttention, heads), query.sizes[1]);
  set(offsetof(DTensorAttention, queries), query.sizes[2]);
  set(offsetof(DTensorAttention, width), query.sizes[3]);
  set(offsetof(DTensorAttention, keyHeads), value.sizes[1]);
  set(offsetof(DTensorAttention, keys), value.sizes[2]);
  set(offsetof(DTensorAttention, valueWidth), value.sizes[3]);
  host.callRuntime("dtensorAttention", argument);
}

template <typename OpT>
static LogicalResult convertAttention(AbiBuilder &host, OpT op) {
  auto views = getDescribedViews(op, AbiBuilder::getView);
  if (succeeded(views))
    callAttention(host, op, *views);
  return views;
}

void dtensor::addAttentionPatterns(ProgramPatterns &patterns) {
  patterns.add(convertAttention<compute::AttentionOp>);
  patterns.add(convertAttention<compute::AttentionBackwardOp>);
}
