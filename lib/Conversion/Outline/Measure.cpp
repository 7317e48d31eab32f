//===- Measure.cpp - The code of dtensor_measure --------------------------===//

#include "Outline/Measure.h"

#include "Codegen/CodeBuilder.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace mlir::dtensor;

/// The ops that compute the values in `measures`, in program order.
static SmallVector<Operation *> findNeededOps(const Measures &measures) {
  SmallVector<Value> needed(measures.extents);
  llvm::append_range(needed, measures.regionBytes);
  if (measures.workspaceBytes)
    needed.push_back(measures.workspaceBytes);
  for (const Measures::Check &check : measures.checks)
    needed.push_back(check.condition);
  SetVector<Operation *> ops;
  while (!needed.empty())
    if (Operation *op = needed.pop_back_val().getDefiningOp();
        op && ops.insert(op))
      llvm::append_range(needed, op->getOperands());
  SmallVector<Operation *> ordered(ops.getArrayRef());
  llvm::sort(ordered, std::mem_fn(&Operation::isBeforeInBlock));
  return ordered;
}

template <typename OpT>
static Value buildChecked(CodeBuilder &b, ValueRange operands,
                          Value &hasOverflowed) {
  Value pair = OpT::create(b,
                           LLVM::LLVMStructType::getLiteral(
                               b.getContext(), {b.getI64Type(), b.getI1Type()}),
                           operands[0], operands[1]);
  hasOverflowed =
      b.either(hasOverflowed, LLVM::ExtractValueOp::create(b, pair, 1));
  return LLVM::ExtractValueOp::create(b, pair, 0);
}

static Value translate(CodeBuilder &b, Operation *op, Values operands,
                       Value &hasOverflowed) {
  using namespace arith;
  if (auto constant = dyn_cast<ConstantOp>(op))
    return b.constant(constant.getValue());
  if (isa<AddIOp>(op))
    return buildChecked<LLVM::SAddWithOverflowOp>(b, operands, hasOverflowed);
  if (isa<SubIOp>(op))
    return buildChecked<LLVM::SSubWithOverflowOp>(b, operands, hasOverflowed);
  if (isa<MulIOp>(op))
    return buildChecked<LLVM::SMulWithOverflowOp>(b, operands, hasOverflowed);
  // As in `dtensor_main`, a divisor of 0 counts as 1.
  if (isa<FloorDivSIOp, CeilDivSIOp, DivSIOp, DivUIOp, RemSIOp, RemUIOp>(op))
    operands[1] =
        b.select(b.equal(operands[1], b.i64(0)), b.i64(1), operands[1]);
  Operation *copy = b.clone(*op);
  copy->setOperands(operands);
  Value result = copy->getResult(0);
  result.setType(CodeBuilder::getRegisterType(result.getType()));
  return result;
}

void dtensor::emitMeasure(ModuleOp module, const Measures &measures) {
  CodeBuilder b(module.getLoc(), module.getBody(), module.getBody()->end());
  Type i64 = b.getI64Type(), pointer = b.getPointerType();
  auto function = LLVM::LLVMFuncOp::create(
      b, "dtensor_measure",
      LLVM::LLVMFunctionType::get(i64, {pointer, pointer}));
  b.setInsertionPointToStart(function.addEntryBlock(b));
  auto element = [&](unsigned argument, size_t index) {
    return b.address(function.getArgument(argument), i64,
                     b.i64(static_cast<int64_t>(index)));
  };

  IRMapping values;
  for (auto [index, size] : llvm::enumerate(measures.sizes))
    values.map(size, b.load(element(0, index), i64));
  Value hasOverflowed = b.zero(b.getI1Type());
  for (Operation *op : findNeededOps(measures)) {
    Values operands = llvm::map_to_vector<4>(
        op->getOperands(), [&](Value value) { return values.lookup(value); });
    values.map(op->getResult(0), translate(b, op, operands, hasOverflowed));
  }

  size_t index = 0;
  for (Value count :
       llvm::concat<const Value>(measures.extents, measures.regionBytes))
    b.store(values.lookup(count), element(1, index++), i64);
  Value result = measures.workspaceBytes
                     ? values.lookup(measures.workspaceBytes)
                     : b.i64(0);
  for (const Measures::Check &check : llvm::reverse(measures.checks))
    result = b.select(values.lookup(check.condition), result,
                      b.i64(-2 - check.index));
  LLVM::ReturnOp::create(b, b.select(hasOverflowed, b.i64(-1), result));
}
