//===- Overwriting.cpp - Ops that may write over what they read -----------===//

#include "Overwriting.h"

#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"
#include "dtensor/Support/ElementBytes.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::dtensor;

static bool isViewOf(Value view, Value buffer) {
  while (auto op = view.getDefiningOp<ViewLikeOpInterface>())
    view = op.getViewSource();
  return view == buffer;
}

bool dtensor::updatesEachElement(Operation *op, Value old, Value next) {
  auto styled = dyn_cast<DestinationStyleOpInterface>(op);
  if (!styled || getElementBytes(getElementTypeOrSelf(old)) !=
                     getElementBytes(getElementTypeOrSelf(next)))
    return false;
  SmallVector<OpOperand *> uses;
  op->walk([&](Operation *nested) {
    for (OpOperand &use : nested->getOpOperands())
      if (isViewOf(use.get(), old) || isViewOf(use.get(), next))
        uses.push_back(&use);
  });
  // If every access is to a whole buffer, equal indices are equal addresses.
  auto isWhole = [&](OpOperand *use) {
    return use->getOwner() == op &&
           getWholeSource(use->get()) == (styled.isDpsInit(use) ? next : old);
  };
  return llvm::all_of(uses, isWhole) && kernel::areAccessedElementwise(uses);
}
