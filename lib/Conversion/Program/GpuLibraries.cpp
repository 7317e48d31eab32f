//===- GpuLibraries.cpp - Convolutions and sorts as calls -----------------===//

#include "Codegen/LibraryOperands.h"
#include "Program/Patterns.h"
#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "dtensor/Runtime/GpuABI.h"
#include "dtensor/Support/ElementBytes.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::dtensor;

static bool isReadyForCudnn(compute::ConvolutionOp op) {
  compute::ConvolutionOperands operands(op);
  Type element = getElementTypeOrSelf(op->getOperand(0));
  return !element.isF64() &&
         llvm::all_of(op->getOpOperands(), [&](OpOperand &operand) {
           auto type = cast<MemRefType>(operand.get().getType());
           return isDense(type) && type.getElementType() == element &&
                  compute::getStorageMap(operand) ==
                      operands.getChannelsLastMap(operand);
         });
}

static LogicalResult convertConvolution(AbiBuilder &host,
                                        compute::ConvolutionOp op) {
  auto views = getDescribedViews(op, AbiBuilder::getView);
  if (failed(views))
    return failure();
  if (!isReadyForCudnn(op))
    return op.emitOpError(
        "needs dense operands of one type with their channels "
        "last; run --dtensor-lower-convolutions=cudnn");
  Value argument = host.getArgumentArea(sizeof(DTensorConvolution));
  auto set = [&](size_t field, const Size &size, size_t index = 0) {
    host.storeAt(argument, field + index * sizeof(int64_t), host.i64(size));
  };
  auto setTensor = [&](size_t field, OpOperand &operand) -> ArrayRef<Size> {
    const View &view = (*views)[operand.getOperandNumber()];
    host.storeAt(argument, field, view.pointer);
    return view.sizes;
  };
  using Call = DTensorConvolution;
  compute::ConvolutionOperands operands(op);
  ArrayRef<Size> image = setTensor(offsetof(Call, image), operands.image);
  ArrayRef<Size> weight = setTensor(offsetof(Call, weight), operands.weight);
  ArrayRef<Size> output = setTensor(offsetof(Call, output), operands.output);
  set(offsetof(Call, computes), op.getForImage()    ? DTENSOR_FOR_IMAGE
                                : op.getForWeight() ? DTENSOR_FOR_WEIGHT
                                                    : DTENSOR_FOR_OUTPUT);
  set(offsetof(Call, elementType), *getAbiType(views->front().element));
  set(offsetof(Call, batch), image[0]);
  set(offsetof(Call, groups), weight[0]);
  set(offsetof(Call, outputChannels), weight[1]);
  set(offsetof(Call, inputChannels), weight[2]);
  // The op's dimensions are the call's last ones.
  size_t missing = 3 - op.getStrides().size();
  for (size_t dim : llvm::seq<size_t>(3)) {
    auto pick = [&](auto values, int64_t otherwise) -> Size {
      return dim < missing ? Size(otherwise) : values[values.size() + dim - 3];
    };
    set(offsetof(Call, sizes), pick(image, 1), dim);
    set(offsetof(Call, window), pick(weight, 1), dim);
    set(offsetof(Call, stops), pick(output, 1), dim);
    set(offsetof(Call, strides), pick(op.getStrides(), 1), dim);
    set(offsetof(Call, padding), pick(op.getPadding(), 0), dim);
    set(offsetof(Call, dilations), pick(op.getDilations(), 1), dim);
  }
  host.callRuntime("dtensorConvolution", argument);
  return success();
}

static void convertRadixSort(AbiBuilder &host, program::RadixSortOp op) {
  host.callRuntime("dtensorRadixSort", op.getOperands());
}

static Value convertArrivals(AbiBuilder &host, program::ArrivalsOp) {
  Value address = host.getArgumentArea(sizeof(void *));
  host.callRuntime("dtensorGetArrivals", address);
  return LLVM::LoadOp::create(host, host.getPointerType(), address);
}

static Value convertRead(AbiBuilder &host, flow::ReadOp op) {
  Value copy = host.getArgumentArea(sizeof(int64_t));
  host.callRuntime(
      "dtensorRead",
      {op.getAddress(), host.i64(getElementBytes(op.getType())), copy});
  return LLVM::LoadOp::create(host, op.getType(), copy);
}

static Value convertMeasuring(AbiBuilder &host, flow::MeasuringOp) {
  Value answer = host.getArgumentArea(sizeof(int64_t));
  host.callRuntime("dtensorIsMeasuring", answer);
  return host.less(host.i64(0), host.load(answer, host.getI64Type()));
}

void dtensor::addGpuLibraryPatterns(ProgramPatterns &patterns) {
  patterns.add(convertConvolution);
  patterns.add(convertRadixSort);
  patterns.add(convertArrivals);
  patterns.add(convertRead);
  patterns.add(convertMeasuring);
}
