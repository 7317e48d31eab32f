//===- LaunchLog.cpp - What a run of a program launches -------------------===//

#include "Outline/LaunchLog.h"

#include "dtensor/Dialect/DTensor/IR/Locations.h"
#include "dtensor/Dialect/Program/IR/Program.h"
#include "dtensor/Dialect/Utils/Remarks.h"
#include "dtensor/Runtime/GpuABI.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/ADT/MapVector.h"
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

/// One visit of a `program.launch_info`.
struct Visit {
  program::LaunchInfoOp op;
  bool launches;
  StringRef name;
  std::string module;
  llvm::SmallMapVector<StringRef, int64_t, 8> counts;
};

class Interpreter {
public:
  void run(Block &block);

  std::vector<Visit> visits;

private:
  Attribute lookup(Value value) const;
  int64_t getInteger(Value value) const;
  void assign(ValueRange targets, ValueRange sources);
  void evaluate(Operation *op);
  void runBranch(scf::IfOp op);
  void runLoop(scf::ForOp op);
  void visit(program::LaunchInfoOp op);
  SmallVector<int64_t> getShape(program::MatmulOp op) const;
  bool canBatch(ArrayRef<program::MatmulOp> members) const;
  void runGroup(program::MatmulGroupOp op);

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

void Interpreter::visit(program::LaunchInfoOp op) {
  Visit visit{op,
              getInteger(op.getCondition()) != 0,
              op.getLaunchName(),
              std::string(getModulePath(op.getLoc()).value_or("")),
              {}};
  for (auto [key, count] :
       llvm::zip(op.getKeys().getAsValueRange<StringAttr>(), op.getCounts()))
    visit.counts[key] = getInteger(count);
  visits.push_back(std::move(visit));
}

/// Returns the batch, m, n and k, and then the strides of rows and columns.
SmallVector<int64_t> Interpreter::getShape(program::MatmulOp op) const {
  SmallVector<int64_t> shape;
  auto append = [&](ArrayRef<int64_t> known, ValueRange dynamic, size_t first) {
    auto next = dynamic.begin();
    for (auto [index, value] : llvm::enumerate(known))
      if (int64_t actual =
              ShapedType::isDynamic(value) ? getInteger(*next++) : value;
          index >= first)
        shape.push_back(actual);
  };
  append(op.getStaticSizes(), op.getSizes(), 0);
  append(op.getStaticAStrides(), op.getAStrides(), 1);
  append(op.getStaticBStrides(), op.getBStrides(), 1);
  append(op.getStaticCStrides(), op.getCStrides(), 1);
  return shape;
}

bool Interpreter::canBatch(ArrayRef<program::MatmulOp> members) const {
  program::MatmulOp first = members.front();
  SmallVector<int64_t> shape = getShape(first);
  return shape[0] == 1 &&
         !llvm::is_contained(ArrayRef(shape).take_front(4), 0) &&
         llvm::all_of(members, [&](program::MatmulOp each) {
           return !each.getBias() && !each.getActivation() &&
                  each.getAccumulate() == first.getAccumulate() &&
                  each.getInputType() == first.getInputType() &&
                  each.getResultType() == first.getResultType() &&
                  getShape(each) == shape;
         });
}

/// Makes the first of `members` stand for them all, in the innermost module
/// that holds them.
static void mergeIntoBatch(ArrayRef<Visit *> members) {
  Visit &batch = *members.front();
  batch.name = "matmul_batch";
  for (Visit *other : members.drop_front()) {
    other->launches = false;
    for (StringRef key : {"Bytes", "Flops", "Batch"})
      batch.counts[key] += other->counts.lookup(key);
    while (!batch.module.empty() &&
           !(other->module + ".").starts_with(batch.module + ".")) {
      size_t dot = batch.module.rfind('.');
      batch.module.resize(dot == std::string::npos ? 0 : dot);
    }
  }
}

/// Follows dtensorMatmulGroup. The members are the last matmuls visited.
void Interpreter::runGroup(program::MatmulGroupOp op) {
  auto ops = llvm::to_vector(op.getOps<program::MatmulOp>());
  SmallVector<Visit *> all;
  for (Visit &each : llvm::reverse(visits))
    if (all.size() == ops.size())
      break;
    else if (each.name == "matmul")
      all.insert(all.begin(), &each);
  for (size_t first = 0; first + 1 < all.size();
       first += DTENSOR_MAX_TOGETHER) {
    ArrayRef<Visit *> members =
        ArrayRef(all).drop_front(first).take_front(DTENSOR_MAX_TOGETHER);
    double flops = 0;
    for (Visit *member : members)
      flops += static_cast<double>(member->counts.lookup("Flops"));
    if (flops > 2 * DTENSOR_MAX_WORK_TOGETHER)
      continue;
    if (canBatch(ArrayRef(ops).slice(first, members.size()))) {
      mergeIntoBatch(members);
      continue;
    }
    for (Visit *member : members) {
      member->name = "matmul_side_by_side";
      member->counts["Together"] = std::ssize(members);
    }
  }
}

void Interpreter::run(Block &block) {
  for (Operation &op : block)
    TypeSwitch<Operation *>(&op)
        .Case(
            [&](program::SizeOp size) { values[size] = size.getTypicalAttr(); })
        .Case([&](program::LaunchInfoOp info) { visit(info); })
        .Case([&](program::MatmulGroupOp group) { runGroup(group); })
        .Case([&](scf::IfOp branch) { runBranch(branch); })
        .Case([&](scf::ForOp loop) { runLoop(loop); })
        .Default([&](Operation *other) { evaluate(other); });
}

void dtensor::emitLaunchRemarks(func::FuncOp outlined, func::FuncOp planned) {
  Interpreter interpreter;
  interpreter.run(outlined.front());
  StringRef phase =
      planned->hasAttr(attr_names::backward) ? "backward" : "forward";
  for (auto &[op, launches, name, module, counts] : interpreter.visits) {
    if (!launches)
      continue;
    auto remark = startRemark("dtensor-launch", op.getLoc(), planned);
    remark << metric("Phase", phase) << metric("Kind", op.getKind())
           << metric("Name", name) << metric("Module", StringRef(module));
    if (std::optional<Type> element = op.getElement())
      remark << metric("Element", *element);
    for (auto [key, count] : counts)
      remark << metric(key, count);
  }
}
