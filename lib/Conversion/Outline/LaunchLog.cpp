//===- LaunchLog.cpp - What a run of a program launches -------------------===//

#include "Outline/LaunchLog.h"

#include "dtensor/Dialect/DTensor/IR/Locations.h"
#include "dtensor/Dialect/Program/IR/Program.h"
#include "dtensor/Dialect/Utils/Remarks.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::dtensor;
using remark::metric;

void LaunchLog::add(const Launch &launch, Value condition) {
  if (!isOn)
    return;
  SmallVector<StringRef> keys;
  Values counts;
  auto count = [&](StringRef key, const SizeSum &terms) {
    Value total = host.i64(0);
    for (const Size &term : terms)
      total = host.add(total, host.i64(term));
    keys.push_back(key);
    counts.push_back(total);
  };
  count("Bytes", launch.bytes);
  count("Flops", launch.flops);
  for (const auto &[key, terms] : launch.details)
    count(key, terms);
  program::LaunchInfoOp::create(
      host, launch.kind, launch.name,
      launch.element ? TypeAttr::get(launch.element) : nullptr,
      condition ? condition : host.integer(host.getI1Type(), 1),
      host.getStrArrayAttr(keys), counts);
}

namespace {

class Interpreter {
public:
  explicit Interpreter(func::FuncOp planned) : planned(planned) {}
  void run(Block &block);

private:
  Attribute lookup(Value value) const;
  int64_t getInteger(Value value) const;
  void assign(ValueRange targets, ValueRange sources);
  void evaluate(Operation *op);
  void runBranch(scf::IfOp op);
  void runLoop(scf::ForOp op);
  void emitRemark(program::LaunchInfoOp op) const;

  func::FuncOp planned;
  DenseMap<Value, Attribute> values;
};

} // namespace

Attribute Interpreter::lookup(Value value) const {
  if (Attribute known = values.lookup(value))
    return known;
  Type type = value.getType();
  return type.isIntOrIndex() ? IntegerAttr::get(type, 0) : Attribute();
}

int64_t Interpreter::getInteger(Value value) const {
  return cast<IntegerAttr>(lookup(value)).getValue().getSExtValue();
}

void Interpreter::evaluate(Operation *op) {
  if (op->getNumResults() != 1 || op->getNumRegions() > 0 ||
      !op->getResultTypes().front().isIntOrIndex() || !isMemoryEffectFree(op))
    return;
  auto operands = llvm::map_to_vector(
      op->getOperands(), [&](Value operand) { return lookup(operand); });
  Attribute result;
  SmallVector<OpFoldResult, 1> folded;
  if (succeeded(op->fold(operands, folded))) {
    if (folded.empty()) // The op has only been simplified in place.
      return evaluate(op);
    auto other = dyn_cast<Value>(folded.front());
    result = other ? lookup(other) : cast<Attribute>(folded.front());
  }
  values[op->getResult(0)] = dyn_cast_or_null<IntegerAttr>(result);
}

void Interpreter::assign(ValueRange targets, ValueRange sources) {
  auto passed = llvm::map_to_vector(
      sources, [&](Value source) { return lookup(source); });
  for (auto [target, value] : llvm::zip_equal(targets, passed))
    values[target] = value;
}

void Interpreter::runBranch(scf::IfOp op) {
  if (Block *taken =
          getInteger(op.getCondition()) ? op.thenBlock() : op.elseBlock()) {
    run(*taken);
    assign(op.getResults(), taken->getTerminator()->getOperands());
  }
}

void Interpreter::runLoop(scf::ForOp op) {
  assign(op.getRegionIterArgs(), op.getInitArgs());
  Value counter = op.getInductionVar();
  for (int64_t index = getInteger(op.getLowerBound());
       index < getInteger(op.getUpperBound());
       index += getInteger(op.getStep())) {
    values[counter] = IntegerAttr::get(counter.getType(), index);
    run(*op.getBody());
    assign(op.getRegionIterArgs(), op.getYieldedValues());
  }
  assign(op.getResults(), op.getRegionIterArgs());
}

void Interpreter::emitRemark(program::LaunchInfoOp op) const {
  if (!getInteger(op.getCondition()))
    return;
  bool isBackward = planned->hasAttr(attr_names::backward);
  auto remark = startRemark("dtensor-launch", op.getLoc(), planned);
  remark << metric("Phase", StringRef(isBackward ? "backward" : "forward"))
         << metric("Kind", op.getKind()) << metric("Name", op.getLaunchName())
         << metric("Module", getModulePath(op.getLoc()).value_or(""));
  if (std::optional<Type> element = op.getElement())
    remark << metric("Element", *element);
  for (auto [key, count] :
       llvm::zip(op.getKeys().getAsValueRange<StringAttr>(), op.getCounts()))
    remark << metric(key, getInteger(count));
}

void Interpreter::run(Block &block) {
  for (Operation &op : block)
    TypeSwitch<Operation *>(&op)
        .Case(
            [&](program::SizeOp size) { values[size] = size.getTypicalAttr(); })
        .Case([&](program::LaunchInfoOp info) { emitRemark(info); })
        .Case([&](scf::IfOp branch) { runBranch(branch); })
        .Case([&](scf::ForOp loop) { runLoop(loop); })
        .Default([&](Operation *other) { evaluate(other); });
}

void dtensor::emitLaunchRemarks(func::FuncOp outlined, func::FuncOp planned) {
  Interpreter(planned).run(outlined.front());
}
