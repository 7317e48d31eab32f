//===- ImportGlobals.cpp - Globals as constants, arguments and results ----===//

#include "dtensor/Dialect/DTensor/IR/ConstantAttrs.h"
#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "dtensor/Dialect/DTensor/Import/Passes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/MLProgram/IR/MLProgram.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_IMPORTGLOBALSPASS
#include "dtensor/Dialect/DTensor/Import/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using namespace mlir::ml_program;

/// Replaces the loads and stores of `global` in `function`, which are
/// `accesses` in program order. An initialized global that is never written
/// becomes a constant. Any other becomes an argument, and also a result if it
/// `isWritten`.
static LogicalResult importGlobal(GlobalOp global, func::FuncOp function,
                                  ArrayRef<Operation *> accesses,
                                  bool isWritten) {
  auto type = dyn_cast<RankedTensorType>(global.getType());
  if (!type || !type.hasStaticShape())
    return emitError(global.getLoc(), "a global must be a tensor with no '?'");
  OpBuilder builder(function.getBody());
  NamedAttribute name(attr_names::name, global.getSymNameAttr());
  unsigned index = function.getNumArguments() - getNumSizes(function) -
                   getNumConstants(function);
  Value current;
  if (auto value = dyn_cast_if_present<ElementsAttr>(global.getValueAttr());
      value && value.getType() == type && !isWritten) {
    auto constant = arith::ConstantOp::create(builder, global.getLoc(), value);
    if (ArrayAttr paths = getConstantPaths(global))
      constant->setAttr(attr_names::parameter, paths);
    if (Attribute layout = global->getAttr(attr_names::layout))
      constant->setAttr(attr_names::layout, layout);
    current = constant;
  } else if (succeeded(function.insertArgument(index, type,
                                               builder.getDictionaryAttr(name),
                                               global.getLoc()))) {
    current = function.getArgument(index);
  }

  for (Operation *access : accesses) {
    if (auto store = dyn_cast<GlobalStoreOp>(access))
      current = store.getValue();
    else
      access->getResult(0).replaceAllUsesWith(current);
    access->erase();
  }
  if (!isWritten)
    return success();
  Operation *terminator = function.front().getTerminator();
  terminator->insertOperands(terminator->getNumOperands(), current);
  NamedAttribute writes(attr_names::writes, builder.getI64IntegerAttr(index));
  return function.insertResult(function.getNumResults(), type,
                               builder.getDictionaryAttr({name, writes}));
}

static LogicalResult importGlobals(ModuleOp module) {
  SymbolTable symbols(module);
  llvm::MapVector<std::pair<GlobalOp, func::FuncOp>, SmallVector<Operation *>>
      accesses;
  DenseSet<Operation *> written;
  WalkResult walk = module.walk([&](Operation *op) -> WalkResult {
    if (!isa_and_present<MLProgramDialect>(op->getDialect()) ||
        isa<GlobalOp>(op))
      return success();
    if (!isa<GlobalLoadOp, GlobalLoadConstOp, GlobalStoreOp>(op))
      return emitError(op->getLoc()) << op->getName() << " has no equivalent";
    auto global = symbols.lookup<GlobalOp>(
        op->getAttrOfType<SymbolRefAttr>("global").getRootReference());
    auto function = op->getParentOfType<func::FuncOp>();
    if (!global || !function || !function.isPublic() ||
        !function.getBody().hasOneBlock() ||
        (global.getIsMutable() && op->getParentOp() != function))
      return emitError(op->getLoc(), "a global can only be used at the top "
                                     "level of an entry point");
    accesses[{global, function}].push_back(op);
    if (isa<GlobalStoreOp>(op))
      written.insert(global);
    return success();
  });
  if (walk.wasInterrupted())
    return failure();
  for (auto &[key, ops] : accesses)
    if (failed(importGlobal(key.first, key.second, ops,
                            written.contains(key.first))))
      return failure();
  for (GlobalOp global : llvm::make_early_inc_range(module.getOps<GlobalOp>()))
    global.erase();
  return success();
}

namespace {
struct ImportGlobalsPass
    : dtensor::impl::ImportGlobalsPassBase<ImportGlobalsPass> {
  void runOnOperation() override {
    if (!getContext().getLoadedDialect<MLProgramDialect>())
      return markAllAnalysesPreserved();
    if (failed(importGlobals(getOperation())))
      signalPassFailure();
  }
};
} // namespace
