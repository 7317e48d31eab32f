//===- CostModels.cpp - The cost model in force at an op ------------------===//

#include "dtensor/Analysis/CostModels.h"

#include "mlir/IR/BuiltinOps.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::dtensor;

CostModelAttr dtensor::findCostModel(Operation *function) {
  CostModelAttr costs;
  for (Operation *op = function; op && !costs; op = op->getParentOp())
    costs = op->getAttrOfType<CostModelAttr>(attr_names::costModel);
  return costs;
}

static bool isMarked(Operation *function, StringRef name) {
  auto module = function->getParentOfType<ModuleOp>();
  return module && module->hasAttr(name);
}

/// Overrides the fields of `model` that `costs` gives, other than the links.
static void applyFields(CostModelAttr costs, CostModel &model) {
  for (auto [index, axis] : llvm::enumerate(model.axes)) {
    if (DenseF64ArrayAttr latency = costs.getLatency())
      axis.latency = latency[index];
    if (DenseF64ArrayAttr bandwidth = costs.getBandwidth())
      axis.bandwidth = bandwidth[index];
  }
  if (FloatAttr latency = costs.getPeerLatency(); latency && model.peerLatency)
    model.peerLatency = latency.getValueAsDouble();
  if (FloatAttr flops = costs.getFlops())
    model.flops = model.f32Flops = flops.getValueAsDouble();
  if (FloatAttr flops = costs.getF32Flops())
    model.f32Flops = flops.getValueAsDouble();
  if (FloatAttr bandwidth = costs.getMemoryBandwidth())
    model.memoryBandwidth = bandwidth.getValueAsDouble();
  if (BoolAttr overlap = costs.getOverlap())
    model.overlaps = overlap.getValue();
  model.scheduleMemory =
      costs.getScheduleMemory().value_or(model.scheduleMemory);
  model.memoryLimit = costs.getMemoryLimit();
}

FailureOr<CostModel> dtensor::getCostModel(Operation *function, bool isForGpu) {
  MeshAttr mesh = getEnclosingMesh(function);
  CostModelAttr costs = mesh ? findCostModel(function) : nullptr;
  SmallVector<Link> links;
  if (costs) {
    auto fits = [&](auto list) {
      return !list || static_cast<size_t>(list.size()) == mesh.getNumAxes();
    };
    if (!fits(costs.getLatency()) || !fits(costs.getBandwidth()))
      return emitError(function->getLoc())
             << costs << " needs one number for each axis of " << mesh;
    if (!fits(costs.getLinks()))
      return emitError(function->getLoc())
             << costs << " needs one link for each axis of " << mesh;
    if (ArrayAttr names = costs.getLinks())
      for (StringRef name : names.getAsValueRange<StringAttr>())
        if (std::optional<Link> link = symbolizeLink(name))
          links.push_back(*link);
  }

  CostModel model(mesh ? mesh.getShape() : MeshShape(),
                  isForGpu || isMarked(function, attr_names::gpu), links);
  if (isMarked(function, attr_names::noPeers))
    model.peerLatency.reset();
  if (costs)
    applyFields(costs, model);
  return model;
}

StepKind dtensor::getStepKind(collective::StartOpInterface start) {
  using namespace collective;
  return TypeSwitch<Operation *, StepKind>(start)
      .Case([](AllReduceOp) { return StepKind::AllReduce; })
      .Case([](AllGatherOp) { return StepKind::AllGather; })
      .Case([](ReduceScatterOp) { return StepKind::ReduceScatter; })
      .Case([](AllToAllOp) { return StepKind::AllToAll; })
      .Default(StepKind::Permute);
}
