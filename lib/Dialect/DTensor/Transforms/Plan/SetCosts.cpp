//===- SetCosts.cpp - The machine that a graph is compiled for ------------===//

#include "Plan/Remesh.h"
#include "dtensor/Analysis/CostModels.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Dialect/DTensor/Transforms/Plan/CostFile.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/Builders.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_SETCOSTSPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
namespace json = llvm::json;

/// The value of `field` for each axis of `mesh`. An object may name other axes
/// too, so that one file serves a mesh and its submeshes. It may leave out an
/// axis of one rank, whose figures are never used.
static FailureOr<json::Array> spreadOverAxes(const CostField &field,
                                             MeshAttr mesh) {
  if (const json::Array *list = field.value.getAsArray()) {
    if (list->size() == mesh.getNumAxes())
      return *list;
    return emitError(field.loc)
           << "'" << field.name << "' has " << list->size()
           << " item(s), and needs one for each axis of " << mesh;
  }
  const json::Object *byName = field.value.getAsObject();
  json::Array values;
  for (auto [name, ranks] : llvm::zip_equal(mesh.getNames(), mesh.getShape())) {
    const json::Value *value =
        byName ? byName->get(name.getValue()) : &field.value;
    if (!value && ranks == 1 && !byName->empty())
      value = &json::sortedElements(*byName).front()->second;
    if (!value)
      return emitError(field.loc)
             << "'" << field.name << "' has nothing for the axis '"
             << name.getValue() << "' of " << mesh;
    values.push_back(*value);
  }
  return values;
}

/// Converts `field` to the parameter of `#dtensor.cost_model` that it is.
static Attribute convert(const CostField &field, MeshAttr mesh) {
  Builder builder(mesh.getContext());
  if (std::optional<bool> flag = field.value.getAsBoolean())
    return builder.getBoolAttr(*flag);
  if (field.name == "memory_limit" || field.name == "schedule_memory")
    return builder.getI64IntegerAttr(field.value.getAsInteger().value_or(0));
  auto getNumber = [](const json::Value &value) {
    return value.getAsNumber().value_or(0);
  };
  if (!llvm::is_contained({"links", "latency", "bandwidth"}, field.name))
    return builder.getF64FloatAttr(getNumber(field.value));

  FailureOr<json::Array> values = spreadOverAxes(field, mesh);
  if (failed(values))
    return nullptr;
  if (field.name != "links")
    return builder.getDenseF64ArrayAttr(
        llvm::map_to_vector(*values, getNumber));
  return builder.getStrArrayAttr(
      llvm::map_to_vector(*values, [](const json::Value &value) {
        return value.getAsString().value_or("");
      }));
}

/// Returns `costs`, which may be null, with the parameters in `given` replaced.
static CostModelAttr replaceFields(CostModelAttr costs, DictionaryAttr given) {
  MLIRContext *context = given.getContext();
  if (!costs)
    costs = CostModelAttr::get(context, {}, {}, {}, {}, {}, {}, {}, {}, {}, {});
  auto pick = [&]<typename AttrT>(StringRef name, AttrT old) {
    return given.contains(name) ? given.getAs<AttrT>(name) : old;
  };
  auto pickBytes = [&](StringRef name, std::optional<int64_t> old) {
    auto bytes = given.getAs<IntegerAttr>(name);
    return bytes ? bytes.getInt() : old;
  };
  // The old `f32_flops` would hide a new `flops`.
  FloatAttr f32Flops = given.contains("flops") ? nullptr : costs.getF32Flops();
  return CostModelAttr::get(
      context, pick("latency", costs.getLatency()),
      pick("bandwidth", costs.getBandwidth()),
      pickBytes("memory_limit", costs.getMemoryLimit()),
      pick("flops", costs.getFlops()), pick("overlap", costs.getOverlap()),
      pickBytes("schedule_memory", costs.getScheduleMemory()),
      pick("links", costs.getLinks()),
      pick("peer_latency", costs.getPeerLatency()), pick("f32_flops", f32Flops),
      pick("memory_bandwidth", costs.getMemoryBandwidth()));
}

static LogicalResult applyFields(ArrayRef<CostField> fields,
                                 func::FuncOp function, MeshAttr mesh) {
  NamedAttrList given;
  for (const CostField &field : fields) {
    Attribute parameter = convert(field, mesh);
    if (!parameter)
      return failure();
    given.set(field.name, parameter);
  }
  function->setAttr(attr_names::costModel,
                    replaceFields(findCostModel(function),
                                  given.getDictionary(mesh.getContext())));
  return success();
}

namespace {
struct SetCostsPass : dtensor::impl::SetCostsPassBase<SetCostsPass> {
  using Base::Base;

  FailureOr<std::vector<CostField>> readFields() {
    FailureOr<std::vector<CostField>> fields =
        file.empty() ? std::vector<CostField>()
                     : readCostFile(file, &getContext());
    if (failed(fields) || links.empty())
      return fields;
    json::Array names;
    for (const std::string &name : links)
      names.push_back(json::isUTF8(name) ? name : json::fixUTF8(name));
    json::Value value = names.size() == 1 ? names.front() : std::move(names);
    Location loc = UnknownLoc::get(&getContext());
    if (llvm::Error error = checkCostField("links", value))
      return emitError(loc) << "'links': " << toString(std::move(error));
    fields->push_back({"links", loc, std::move(value)});
    return fields;
  }

  void runOnOperation() override {
    ModuleOp module = getOperation();
    auto mark = [&](StringRef name, bool isSet) {
      if (isSet)
        module->setAttr(name, UnitAttr::get(&getContext()));
      else
        module->removeAttr(name);
    };
    mark(attr_names::gpu, isForGpu);
    mark(attr_names::noPeers, isForGpu && !hasPeers);

    FailureOr<std::vector<CostField>> fields = readFields();
    if (failed(fields))
      return signalPassFailure();
    if (fields->empty())
      return;
    for (auto function : module.getOps<func::FuncOp>()) {
      // Until its boundaries are inserted, only the plan names a graph's mesh.
      MeshAttr mesh = getEnclosingMesh(function);
      if (!mesh && function.isPublic())
        mesh = findMesh(module);
      if (mesh && failed(applyFields(*fields, function, mesh)))
        return signalPassFailure();
    }
  }
};
} // namespace
