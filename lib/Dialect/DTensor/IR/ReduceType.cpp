//===- ReduceType.cpp - The type in which ranks sum a tensor --------------===//

#include "dtensor/Dialect/DTensor/IR/ReduceType.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Interfaces/FunctionInterfaces.h"

using namespace mlir;
using namespace mlir::dtensor;

LogicalResult dtensor::verifyReduceType(Operation *op, Attribute value) {
  if (!isa<FunctionOpInterface, ModuleOp>(op))
    return op->emitOpError("is not a function or a module, but has '")
           << attr_names::reduceType << "'";
  auto type = dyn_cast<TypeAttr>(value);
  if (!type || !isa<Float16Type, BFloat16Type, Float32Type, Float64Type>(
                   type.getValue()))
    return op->emitOpError("needs f16, bf16, f32 or f64 in '")
           << attr_names::reduceType << "'";
  return success();
}

/// The innermost `dtensor.reduce_dtype` around `op`, or null.
static Type findRequest(Operation *op) {
  for (; op; op = op->getParentOp())
    if (auto request = dyn_cast_if_present<TypeAttr>(
            op->getDiscardableAttr(attr_names::reduceType)))
      return request.getValue();
  return {};
}

Type dtensor::getReduceType(Operation *op, Type element) {
  Type request = isa<FloatType>(element) ? findRequest(op) : Type();
  return request && request.getIntOrFloatBitWidth() >
                        element.getIntOrFloatBitWidth()
             ? request
             : element;
}

bool dtensor::mayRoundTerms(Operation *op, Type element) {
  return element.isBF16() ? getReduceType(op, element) == element
                          : findRequest(op) == element;
}
