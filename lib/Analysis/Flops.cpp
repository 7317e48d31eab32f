//===- Flops.cpp - Counting the arithmetic of a matmul --------------------===//

#include "dtensor/Analysis/Flops.h"

#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "mlir/Dialect/Linalg/IR/LinalgInterfaces.h"

using namespace mlir;

double dtensor::countFlops(Operation *op,
                           function_ref<double(Value, int64_t)> getExtent) {
  auto getElements = [&](Value tensor) {
    double elements = 1;
    for (int64_t dim : llvm::seq(cast<ShapedType>(tensor.getType()).getRank()))
      elements *= getExtent(tensor, dim);
    return elements;
  };
  if (auto structured = dyn_cast<linalg::LinalgOp>(op)) {
    double flops = 2;
    for (unsigned loop : llvm::seq(structured.getNumLoops())) {
      Value operand;
      unsigned dim = 0;
      if (succeeded(
              structured.mapIterationSpaceDimToOperandDim(loop, operand, dim)))
        flops *= getExtent(operand, dim);
    }
    return flops;
  }
  if (auto convolution = dyn_cast<compute::ConvolutionOp>(op)) {
    // Each element of the output meets all the weights of its channel.
    compute::ConvolutionOperands operands(convolution);
    Value weight = operands.weight.get();
    return 2 * getElements(operands.output.get()) * getElements(weight) /
           std::max(getExtent(weight, 0) * getExtent(weight, 1), 1.0);
  }
  if (!isa<compute::GroupedMatmulOp, compute::AttentionOp,
           compute::AttentionBackwardOp>(op))
    return 0;
  // A grouped matmul multiplies each left element with each right column.
  // Attention multiplies each query element with each key, in two matmuls for
  // the forward and five for the backward.
  Value right = op->getOperand(1);
  double left = getElements(op->getOperand(0));
  if (isa<compute::GroupedMatmulOp>(op))
    return 2 * left *
           getExtent(right, cast<ShapedType>(right.getType()).getRank() - 1);
  return (isa<compute::AttentionOp>(op) ? 4 : 10) * left * getExtent(right, 2);
}
