//===- RowKernels.cpp - Code for top_k, scan and scatter ------------------===//

#include "Codegen/RowKernels.h"

#include "Codegen/LongSums.h"
#include "dtensor/Dialect/Compute/IR/Compute.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::dtensor;

namespace {

/// Keeps the best k elements so far as a heap in the outputs, with the worst at
/// the root, and then sorts that in place: n log k steps and no other memory.
class TopK {
public:
  TopK(CodeBuilder &builder, ArrayRef<Row> rows, bool smallest)
      : builder(builder), input(rows[0]), values(rows[1]), indices(rows[2]),
        smallest(smallest) {}

  void emit();

private:
  Entry get(Value slot) { return {values.load(slot), indices.load(slot)}; }
  void set(Value slot, Entry entry) {
    values.store(slot, entry.value);
    indices.store(slot, entry.index);
  }
  Value isBetter(Entry a, Entry b) {
    return comesFirst(builder, a, b, smallest);
  }
  /// Places `entry` at or below the vacant `slot` of a heap of `size` elements.
  void siftDown(Value slot, Value size, Entry entry);

  CodeBuilder &builder;
  const Row &input, &values, &indices;
  bool smallest;
};

} // namespace

static Value isGreater(CodeBuilder &builder, Value a, Value b) {
  using namespace arith;
  if (a.getType().isInteger())
    return CmpIOp::create(builder,
                          a.getType().isInteger(1) ? CmpIPredicate::ugt
                                                   : CmpIPredicate::sgt,
                          a, b);
  Value greaterOrNan = CmpFOp::create(builder, CmpFPredicate::UGT, a, b);
  return builder.both(greaterOrNan,
                      CmpFOp::create(builder, CmpFPredicate::ORD, b, b));
}

Value dtensor::comesFirst(CodeBuilder &builder, Entry a, Entry b,
                          bool smallest) {
  Value wins = isGreater(builder, a.value, b.value);
  Value loses = isGreater(builder, b.value, a.value);
  if (smallest)
    std::swap(wins, loses);
  Value isEarlier = builder.less(a.index, b.index);
  return builder.either(wins, builder.both(builder.negate(loses), isEarlier));
}

void TopK::siftDown(Value slot, Value size, Entry entry) {
  Value one = builder.i64(1);
  auto descend = [&](OpBuilder &nested, Location, ValueRange state) {
    OpBuilder::InsertionGuard guard(builder);
    builder.restoreInsertionPoint(nested.saveInsertionPoint());
    Value hole = state[0];
    Value left = builder.add(builder.add(hole, hole), one);
    Value hasChild = builder.less(left, size);
    left = builder.select(hasChild, left, hole);
    Value right = builder.add(left, one);
    right = builder.select(builder.less(right, size), right, left);
    Entry leftEntry = get(left);
    Value worse = builder.select(isBetter(leftEntry, get(right)), right, left);
    Value sinks = builder.both(hasChild, isBetter(entry, get(worse)));
    scf::ConditionOp::create(builder, sinks, ValueRange{hole, worse});
  };
  auto lift = [&](OpBuilder &nested, Location, ValueRange state) {
    OpBuilder::InsertionGuard guard(builder);
    builder.restoreInsertionPoint(nested.saveInsertionPoint());
    set(state[0], get(state[1]));
    scf::YieldOp::create(builder, state[1]);
  };
  SmallVector<Type> types(2, builder.getI64Type());
  set(scf::WhileOp::create(builder, types, slot, descend, lift).getResult(0),
      entry);
}

void TopK::emit() {
  Value zero = builder.i64(0), one = builder.i64(1), k = values.length;
  Value last = builder.sub(k, one);
  builder.when(builder.less(zero, k), [&] {
    builder.loop(zero, k, [&](Value count) {
      Value slot = builder.sub(last, count);
      Entry entry{input.load(slot), slot};
      set(slot, entry);
      siftDown(slot, k, entry);
    });
    builder.loop(k, input.length, [&](Value index) {
      Entry entry{input.load(index), index};
      builder.when(isBetter(entry, get(zero)),
                   [&] { siftDown(zero, k, entry); });
    });
    builder.loop(zero, last, [&](Value count) {
      Value end = builder.sub(last, count);
      Entry entry = get(end);
      set(end, get(zero));
      siftDown(zero, end, entry);
    });
  });
}

arith::AtomicRMWKind dtensor::getArithKind(Reduction reduction, Type type) {
  using Kind = arith::AtomicRMWKind;
  auto choose = [&](Kind boolean, Kind integer, Kind real) {
    if (type.isInteger(1))
      return boolean;
    return type.isInteger() ? integer : real;
  };
  if (reduction == Reduction::Product)
    return choose(Kind::andi, Kind::muli, Kind::mulf);
  return choose(Kind::ori, Kind::addi, Kind::addf);
}

static void emitScan(CodeBuilder &builder, const Row &input, const Row &output,
                     Reduction reduction) {
  Type type = CodeBuilder::getRegisterType(input.element);
  arith::AtomicRMWKind kind = getArithKind(reduction, type);
  Location loc = builder.getLoc();
  Type wide = getScanType(type, Size(input.length));
  Value identity = arith::getIdentityValue(kind, wide, builder, loc);
  Value zero = builder.i64(0), one = builder.i64(1);
  builder.loop(
      zero, input.length, one, identity, [&](Value index, ValueRange state) {
        Value total = arith::getReductionOp(
            kind, builder, loc, state[0],
            convertFloat(builder, input.load(index), wide));
        output.store(index, builder.roundTo(convertFloat(builder, total, type),
                                            output.element));
        return Values{total};
      });
}

Value dtensor::addElements(CodeBuilder &builder, Type element, Value a,
                           Value b) {
  return builder.roundTo(
      arith::getReductionOp(getArithKind(Reduction::Sum, a.getType()), builder,
                            builder.getLoc(), a, b),
      element);
}

Value dtensor::checkTarget(CodeBuilder &builder, KernelContext &context,
                           Operation *scatter, Value target, Value length) {
  Value isValid = builder.inRange(target, length);
  context.reportIf(builder, builder.negate(isValid), scatter,
                   "scatter index out of range");
  return isValid;
}

void dtensor::emitUpdate(CodeBuilder &builder, KernelContext &context,
                         Operation *scatter, ArrayRef<Row> rows, Value slot) {
  const Row &indices = rows[0], &updates = rows[1], &output = rows[2];
  Value target = indices.load(slot);
  builder.when(
      checkTarget(builder, context, scatter, target, output.length), [&] {
        Value value = updates.load(slot);
        if (cast<compute::ScatterOp>(scatter).getAccumulate())
          value =
              addElements(builder, output.element, output.load(target), value);
        output.store(target, value);
      });
}

static size_t getRowDim(Operation *op) {
  return TypeSwitch<Operation *, size_t>(op)
      .Case<compute::TopKOp, compute::ScanOp, compute::ScatterOp,
            kernel::SortedScatterOp>([](auto rowOp) { return rowOp.getDim(); });
}

SmallVector<Loop> dtensor::getRowLoops(Operation *op,
                                       const HostValues &values) {
  SmallVector<Loop> loops;
  // The last operand is an output, which unlike indices is never broadcast.
  for (auto [dim, size] :
       llvm::enumerate(values.getView(op->getOperands().back()).sizes)) {
    if (dim == getRowDim(op))
      continue;
    Loop &loop = loops.emplace_back();
    loop.extent = size;
    for (Value operand : op->getOperands()) {
      const View &view = values.getView(operand);
      loop.strides.push_back(view.sizes[dim] == 1 ? 0 : view.strides[dim]);
    }
  }
  return loops;
}

std::vector<Row> dtensor::getRows(CodeBuilder &builder, KernelContext &context,
                                  Operation *op, ArrayRef<Value> position) {
  size_t dim = getRowDim(op);
  std::vector<Row> rows;
  for (auto [operand, offset] : llvm::zip_equal(op->getOperands(), position)) {
    const View &view = context.getHostValues().getView(operand);
    rows.push_back({builder, view.element,
                    builder.address(view.pointer, view.element, offset),
                    builder.i64(view.sizes[dim]),
                    builder.i64(view.strides[dim])});
  }
  return rows;
}

void dtensor::emitRow(CodeBuilder &builder, KernelContext &context,
                      Operation *op, const Position &position) {
  std::vector<Row> rows = getRows(builder, context, op, position);
  if (auto topK = dyn_cast<compute::TopKOp>(op))
    TopK(builder, rows, topK.getSmallest()).emit();
  else if (auto scan = dyn_cast<compute::ScanOp>(op))
    emitScan(builder, rows[0], rows[1], scan.getReduction());
  else
    builder.loop(builder.i64(0), rows[0].length, [&](Value slot) {
      emitUpdate(builder, context, op, rows, slot);
    });
}
