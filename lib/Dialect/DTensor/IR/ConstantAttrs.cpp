//===- ConstantAttrs.cpp - Constant weights as arguments ------------------===//

#include "dtensor/Dialect/DTensor/IR/ConstantAttrs.h"

#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "mlir/Dialect/MLProgram/IR/MLProgram.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "mlir/IR/Matchers.h"
#include "mlir/Interfaces/FunctionInterfaces.h"

using namespace mlir;
using namespace mlir::dtensor;

unsigned dtensor::getNumConstants(Operation *op) {
  auto function = cast<FunctionOpInterface>(op);
  unsigned end = function.getNumArguments() - getNumSizes(op), first = end;
  while (first > 0 && function.getArgAttr(first - 1, attr_names::constant))
    --first;
  return end - first;
}

ElementsAttr dtensor::getConstantElements(Operation *op) {
  ElementsAttr value;
  if (auto global = dyn_cast<ml_program::GlobalOp>(op)) {
    if (!global.getIsMutable())
      value = dyn_cast_if_present<ElementsAttr>(global.getValueAttr());
  } else if (op->getNumResults() == 1) {
    matchPattern(op, m_Constant(&value));
  }
  return isa_and_present<DenseIntOrFPElementsAttr, DenseResourceElementsAttr>(
             value) &&
                 isUnplaced(value.getType()) &&
                 value.getShapedType().hasStaticShape()
             ? value
             : nullptr;
}

ArrayAttr dtensor::getConstantPaths(Operation *op) {
  ElementsAttr value = getConstantElements(op);
  if (!value)
    return nullptr;
  if (auto given = op->getAttrOfType<ArrayAttr>(attr_names::parameter))
    return given;
  Builder builder(op);
  if (auto global = dyn_cast<ml_program::GlobalOp>(op))
    return builder.getStrArrayAttr(global.getSymName());
  if (auto resource = dyn_cast<DenseResourceElementsAttr>(value))
    return builder.getStrArrayAttr(resource.getRawHandle().getKey());
  return nullptr;
}
