//===- LaunchLog.cpp - What a run of a program launches -------------------===//

#include "Outline/LaunchLog.h"

#include "dtensor/Analysis/CostModels.h"
#include "dtensor/Analysis/LaunchTimes.h"
#include "dtensor/Dialect/DTensor/IR/Locations.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "dtensor/Dialect/Program/IR/Program.h"
#include "dtensor/Dialect/Utils/Remarks.h"
#include "dtensor/Runtime/GpuABI.h"
#include "dtensor/Support/ElementBytes.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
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

/// One visit of a `program.launch_info`.
struct Visit : CountedLaunch {
  program::LaunchInfoOp op;
  bool launches = true;
  std::string module;
  /// The collective that it describes, if any, and whether that is skipped in
  /// favor of peer memory.
  collective::StartOpInterface start;
  bool isOverPeers = false;
  /// The visits of the collectives that are waited for after this one.
  SmallVector<size_t, 2> waits;
  double seconds = 0;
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
  void runLoop(scf::WhileOp op);
  void visit(program::LaunchInfoOp op);
  SmallVector<int64_t> getShape(program::MatmulOp op) const;
  bool canBatch(ArrayRef<program::MatmulOp> members) const;
  void runGroup(program::MatmulGroupOp op);
  void compare(LLVM::ICmpOp op);
  void skip(collective::SkipOp op);

  DenseMap<Value, Attribute> values;
  /// The values that come from tensors. A branch on one takes both its sides,
  /// and a loop on one runs once.
  DenseSet<Value> data;
  /// How many more iterations the program's own loops may take in all.
  int64_t iterationsLeft = 1 << 14;
  /// The index of each collective's visit, by its future.
  DenseMap<Value, size_t> started;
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
  if (isa<flow::ReadOp>(op) ||
      llvm::any_of(op->getOperands(),
                   [&](Value operand) { return data.contains(operand); }))
    data.insert_range(op->getResults());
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
  for (auto [target, source, value] :
       llvm::zip_equal(targets, sources, passed)) {
    values[target] = value;
    if (data.contains(source))
      data.insert(target);
  }
}

void Interpreter::runBranch(scf::IfOp op) {
  bool isUnknown = data.contains(op.getCondition());
  if (isUnknown)
    data.insert_range(op.getResults());
  if (Block *taken = isUnknown || getInteger(op.getCondition())
                         ? op.thenBlock()
                         : op.elseBlock()) {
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

void Interpreter::runLoop(scf::WhileOp op) {
  scf::ConditionOp test = op.getConditionOp();
  assign(op.getBeforeArguments(), op.getInits());
  for (bool isFirst = true; iterationsLeft > 0; isFirst = false) {
    if (data.contains(test.getCondition()) ? !isFirst
                                           : !getInteger(test.getCondition()))
      break;
    --iterationsLeft;
    assign(op.getAfterArguments(), test.getArgs());
    run(*op.getAfterBody());
    assign(op.getBeforeArguments(), op.getYieldOp().getOperands());
  }
  assign(op.getResults(), test.getArgs());
  if (data.contains(test.getCondition()))
    data.insert_range(op.getResults());
}

void Interpreter::visit(program::LaunchInfoOp op) {
  Visit &visit = visits.emplace_back();
  visit.op = op;
  visit.launches = getInteger(op.getCondition()) != 0;
  visit.kind = op.getKind();
  visit.name = op.getLaunchName();
  visit.module = getModulePath(op.getLoc()).value_or("");
  if (std::optional<Type> element = op.getElement())
    visit.elementBytes = getElementBytes(*element);
  for (auto [key, count] :
       llvm::zip(op.getKeys().getAsValueRange<StringAttr>(), op.getCounts()))
    visit.counts[key] = getInteger(count);
}

/// A `program.peers` is not null.
void Interpreter::compare(LLVM::ICmpOp op) {
  if (!op.getLhs().getDefiningOp<program::PeersOp>())
    return evaluate(op);
  values[op] = BoolAttr::get(op.getContext(),
                             op.getPredicate() == LLVM::ICmpPredicate::ne);
}

void Interpreter::skip(collective::SkipOp op) {
  if (!getInteger(op.getCondition()))
    return;
  Visit &visit = visits[started.at(op.getFuture())];
  visit.launches = false;
  visit.isOverPeers = true;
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
        .Case([&](collective::StartOpInterface start) {
          visits.back().start = start;
          started[start.getFuture()] = visits.size() - 1;
        })
        .Case([&](collective::SkipOp each) { skip(each); })
        .Case([&](collective::WaitOp wait) {
          visits.back().waits.push_back(started.at(wait.getFuture()));
        })
        .Case([&](LLVM::ICmpOp comparison) { compare(comparison); })
        .Case([&](scf::IfOp branch) { runBranch(branch); })
        .Case<scf::ForOp, scf::WhileOp>([&](auto loop) { runLoop(loop); })
        .Default([&](Operation *other) { evaluate(other); });
}

static Delay getDelay(const Visit &visit, const CostModel &model,
                      MeshAttr mesh) {
  collective::StartOpInterface start = visit.start;
  Axes axes;
  for (auto [axis, name] : llvm::enumerate(mesh.getNames()))
    if (llvm::is_contained(start.getAxes(), name))
      axes.push_back(axis);
  StepKind kind = getStepKind(start);
  // "Buffer" is the larger of the input and the output.
  int64_t parts =
      kind == StepKind::AllGather ? groupSize(mesh.getShape(), axes) : 1;
  double bytes = static_cast<double>(visit.counts.lookup("Buffer")) /
                 static_cast<double>(parts);
  return visit.isOverPeers ? model.getDelay(kind, axes, bytes)
                           : model.getRingDelay(kind, axes, bytes);
}

/// Sets the seconds of each launch, and plays them on the two streams. The time
/// of a collective over peer memory is a part of the launch after its wait.
/// Only the launch that carries out the exchange pays the latency.
static Timeline simulate(MutableArrayRef<Visit> visits, const CostModel &model,
                         MeshAttr mesh) {
  Timeline timeline;
  SmallVector<double> ends(visits.size());
  Delay exchange;
  const Visit *previous = nullptr;
  for (auto [index, visit] : llvm::enumerate(visits)) {
    if (visit.launches && visit.start) {
      visit.seconds = getDelay(visit, model, mesh).total();
      ends[index] = timeline.start(visit.seconds);
      if (!model.overlaps)
        timeline.waitUntil(ends[index]);
    } else if (visit.launches) {
      double work = estimateSeconds(visit, previous, model);
      Delay received = std::exchange(exchange, {});
      double exchanging =
          visit.counts.contains("Peers") ? received.total() : received.transfer;
      timeline.exchange(exchanging);
      timeline.compute(work);
      visit.seconds = exchanging + work;
    }
    if (visit.launches)
      previous = &visit;
    for (size_t awaited : visit.waits) {
      timeline.waitUntil(ends[awaited]);
      if (!visits[awaited].isOverPeers)
        continue;
      Delay delay = getDelay(visits[awaited], model, mesh);
      exchange.latency = std::max(exchange.latency, delay.latency);
      exchange.transfer += delay.transfer;
    }
  }
  timeline.exchange(exchange.transfer);
  return timeline;
}

LogicalResult dtensor::emitLaunchRemarks(func::FuncOp outlined,
                                         func::FuncOp planned) {
  FailureOr<CostModel> model = getCostModel(planned, /*isForGpu=*/true);
  if (failed(model))
    return failure();
  Interpreter interpreter;
  interpreter.run(outlined.front());
  Timeline timeline =
      simulate(interpreter.visits, *model, getEnclosingMesh(planned));

  StringRef phase =
      planned->hasAttr(attr_names::backward) ? "backward" : "forward";
  for (Visit &visit : interpreter.visits) {
    if (!visit.launches)
      continue;
    auto remark = startRemark("dtensor-launch", visit.op.getLoc(), planned);
    remark << metric("Phase", phase) << metric("Kind", visit.kind)
           << metric("Name", visit.name)
           << metric("Module", StringRef(visit.module))
           << metric("Seconds", visit.seconds);
    if (std::optional<Type> element = visit.op.getElement())
      remark << metric("Element", *element);
    for (auto [key, count] : visit.counts)
      remark << metric(key, count);
  }
  CostModelAttr given = findCostModel(planned);
  bool hasOwnSpeeds = given && (given.getFlops() || given.getF32Flops() ||
                                given.getMemoryBandwidth());
  startRemark("dtensor-estimate", planned.getLoc(), planned)
      << metric("Phase", phase) << metric("Seconds", timeline.getSeconds())
      << metric("Communication", timeline.getCommunicationSeconds())
      << metric("Exposed", timeline.getExposedSeconds())
      << metric("GivenSpeeds", hasOwnSpeeds);
  return success();
}
