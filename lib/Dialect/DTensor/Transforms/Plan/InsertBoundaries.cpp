//===- InsertBoundaries.cpp - Turning a plan into layout ops --------------===//
//
// Does at compile time what the hooks of PyTorch's parallel styles do in eager
// mode. It gives parameters their layouts, inserts `from_local`, `redistribute`
// and `to_local` around each module call, and inlines the call. Then it decides
// whether each result of the function is a DTensor or a plain tensor.
//
//===----------------------------------------------------------------------===//

#include "Graph.h"
#include "Plan/GradientClaims.h"
#include "Plan/PlanIndex.h"
#include "dtensor/Dialect/DTensor/IR/Limits.h"
#include "dtensor/Dialect/DTensor/IR/Locations.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Dialect/Utils/FunctionCalls.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Interfaces/LoopLikeInterface.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_INSERTBOUNDARIESPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

namespace {

/// What a value would be if PyTorch's hooks ran the plan eagerly. An op's
/// results take the greatest kind among its operands.
enum class EagerKind : uint8_t {
  /// A plain tensor that is the same on all ranks.
  Whole,
  /// A plain tensor that is, or comes from, this rank's shard.
  Local,
  DTensor,
};

/// A tensor that a plan entry applies to, described for diagnostics.
struct Subject {
  BoundaryOp entry;
  Location loc;
  /// As in "result 1 of 'layers.3.moe.gate'".
  std::string description;
  /// Whether the entry singles this tensor out, rather than covering several.
  bool isNamed;
};

class BoundaryInserter {
public:
  BoundaryInserter(func::FuncOp function, MeshAttr mesh, PlanIndex &plan)
      : function(function), mesh(mesh), plan(plan), builder(function) {}

  LogicalResult run();

private:
  FailureOr<RankedTensorType> fit(PlacementsAttr placements, Type type,
                                  const Subject &subject,
                                  bool allowsPartial = true);
  LogicalResult placeParameter(BlockArgument argument);
  LogicalResult declareArgument(BlockArgument argument,
                                RankedTensorType declared,
                                const Subject &subject);
  FailureOr<Value> convert(Value value, LeafAttr leaf, const Subject &subject);
  LogicalResult convertSide(CallOp call, Side side,
                            MutableArrayRef<Value> leaves);
  LogicalResult processBlock(Block &block);
  LogicalResult processCall(CallOp call);
  void replace(Value unplaced, Value replacement);
  void inferKind(Operation *op);
  void settleResults();

  func::FuncOp function;
  MeshAttr mesh;
  PlanIndex &plan;
  OpBuilder builder;
  DenseMap<Value, EagerKind> kinds;
  /// The `from_local` ops that directly follow a boundary's `to_local`. They
  /// keep the code after the boundary global, though eagerly it would be local.
  DenseSet<Operation *> reentries;
  SmallVector<LocalLeaf> localLeaves;
  /// For each plain argument that goes straight into a boundary, the first
  /// layout that was declared for it, and a description of where.
  DenseMap<Value, std::pair<Type, std::string>> declarations;
};

} // namespace

/// Returns `type` with `placements`. If they do not fit, such as shard(2) on a
/// matrix, that is an error when the plan singles the tensor out. When one
/// setting covers several tensors, the tensor is replicated instead, with a
/// remark.
FailureOr<RankedTensorType> BoundaryInserter::fit(PlacementsAttr placements,
                                                  Type type,
                                                  const Subject &subject,
                                                  bool allowsPartial) {
  auto tensor = cast<RankedTensorType>(type);
  ArrayRef<Placement> given = placements.getValue();
  std::optional<std::string> misfit =
      explainMisfit(given, tensor.getShape(), tensor.getElementType());
  if (!allowsPartial && llvm::any_of(given, std::mem_fn(&Placement::isPartial)))
    misfit = "its elements are not floating-point";
  if (!misfit)
    return getPlacedType(tensor, mesh, resolvePlacements(given, tensor));

  std::string message =
      subject.description + " cannot be " + toString(given) + ": " + *misfit;
  if (!subject.isNamed) {
    emitRemark(subject.loc) << message << ", so it is replicated";
    return getReplicatedType(tensor, mesh);
  }
  InFlightDiagnostic error = emitError(subject.loc) << message;
  BoundaryOp entry = subject.entry;
  Diagnostic &note = error.attachNote(entry.getLoc());
  note << "the layout comes from the plan entry '" << entry.getPattern()
       << "'; use ";
  for (int64_t dim : llvm::seq(tensor.getRank()))
    note << "shard(" << dim << (dim + 1 < tensor.getRank() ? "), " : ") or ");
  note << "replicate";
  return failure();
}

/// Gives a parameter with no layout the first layout that the plan has for it.
/// Each of its paths is tried, from the innermost module outwards.
LogicalResult BoundaryInserter::placeParameter(BlockArgument argument) {
  unsigned index = argument.getArgNumber();
  auto paths =
      function.getArgAttrOfType<ArrayAttr>(index, attr_names::parameter);
  if (!paths || !isGlobal(argument.getType()))
    return success();
  for (StringRef path : paths.getAsValueRange<StringAttr>()) {
    for (StringRef owner = path; !owner.empty();) {
      owner = owner.contains('.') ? owner.rsplit('.').first : "";
      StringRef name = owner.empty() ? path : path.drop_front(owner.size() + 1);
      for (BoundaryOp entry : plan.lookup(owner)) {
        DictionaryAttr given = entry.getParametersAttr();
        if (!given)
          continue;
        plan.addParameter(entry, name);
        if (!given.contains(name) && !given.contains("*"))
          continue;
        kinds[argument] = EagerKind::DTensor;
        if (isPlaced(argument.getType()) ||
            function.getArgAttr(index, attr_names::layout))
          continue;
        bool isNamed = given.contains(name);
        FailureOr<RankedTensorType> placed =
            fit(given.getAs<PlacementsAttr>(isNamed ? name : "*"),
                argument.getType(),
                {entry, argument.getLoc(), "the parameter '" + path.str() + "'",
                 isNamed});
        if (failed(placed))
          return failure();
        function.setArgAttr(index, attr_names::layout, getLayoutAttr(*placed));
      }
    }
  }
  return success();
}

/// Records that the caller passes a plain argument in the layout that a
/// boundary declares for it. Fails if two boundaries declare different layouts.
LogicalResult BoundaryInserter::declareArgument(BlockArgument argument,
                                                RankedTensorType declared,
                                                const Subject &subject) {
  unsigned index = argument.getArgNumber();
  if (auto first = declarations.find(argument); first != declarations.end()) {
    auto [type, description] = first->second;
    if (type == declared)
      return success();
    return emitError(subject.loc)
           << "argument " << index << " is declared "
           << describeLayout(declared) << " as " << subject.description
           << ", but " << describeLayout(type) << " as " << description;
  }
  if (!isUnplaced(argument.getType()) ||
      function.getArgAttr(index, attr_names::layout) ||
      function.getArgAttr(index, attr_names::parameter))
    return success();
  declarations[argument] = {declared, subject.description};
  if (!getLayout(declared).isReplicated()) {
    function.setArgAttr(index, attr_names::layout, getLayoutAttr(declared));
    kinds[argument] = EagerKind::Local;
  }
  return success();
}

/// Inserts the ops that `leaf` asks for, and returns the value after them.
FailureOr<Value> BoundaryInserter::convert(Value value, LeafAttr leaf,
                                           const Subject &subject) {
  if (!leaf || !isGlobal(value.getType()))
    return value;
  Type type = value.getType();
  bool isFloat = isa<FloatType>(cast<ShapedType>(type).getElementType());
  StringAttr reason = builder.getStringAttr(subject.description);
  auto track = [&](Operation *op) {
    inferKind(op);
    value = op->getResult(0);
  };

  // A declared layout applies only to a plain tensor. A DTensor has its own.
  if (leaf.getDeclared() && kinds.lookup(value) != EagerKind::DTensor) {
    FailureOr<RankedTensorType> declared =
        fit(leaf.getDeclared(), type, subject, isFloat || subject.isNamed);
    auto argument = dyn_cast<BlockArgument>(value);
    if (failed(declared) ||
        (argument && argument.getOwner() == &function.front() &&
         failed(declareArgument(argument, *declared, subject))))
      return failure();
    track(FromLocalOp::create(builder, subject.loc, *declared, value, reason));
  }

  PlacementsAttr placements = leaf.getWanted();
  if (!placements && leaf.getLocal() && !isPlaced(value.getType()))
    placements = leaf.getDeclared();
  if (placements) {
    FailureOr<RankedTensorType> wanted =
        fit(placements, type, subject, isFloat);
    if (failed(wanted))
      return failure();
    if (*wanted != value.getType())
      track(
          RedistributeOp::create(builder, subject.loc, *wanted, value, reason));
    else if (kinds.lookup(value) != EagerKind::DTensor)
      track(FromLocalOp::create(builder, subject.loc, *wanted, value, reason));
  }
  if (!leaf.getLocal())
    return value;

  PlacementsAttr gradient;
  if (leaf.getGradient() && isFloat) {
    FailureOr<RankedTensorType> placed = fit(leaf.getGradient(), type, subject);
    if (failed(placed))
      return failure();
    gradient = getLayoutAttr(*placed).getPlacements();
  }
  Value shard = ToLocalOp::create(
      builder, subject.loc, getShardType(value.getType()), value, gradient);
  auto reentry = FromLocalOp::create(builder, subject.loc, value.getType(),
                                     shard, StringAttr());
  reentries.insert(reentry);
  track(reentry);
  localLeaves.push_back({reentry, subject.description});
  return value;
}

LogicalResult BoundaryInserter::convertSide(CallOp call, Side side,
                                            MutableArrayRef<Value> leaves) {
  bool isInputs = side == Side::Inputs;
  ArrayAttr names =
      isInputs ? call.getInputNamesAttr() : call.getOutputNamesAttr();
  std::string module =
      call.getPath().empty() ? "the model" : "'" + call.getPath().str() + "'";
  for (BoundaryOp entry : plan.lookup(call.getPath())) {
    FailureOr<SmallVector<LeafSetting>> settings =
        plan.getSettings(entry, call, side);
    if (failed(settings))
      return failure();
    for (auto [index, setting] : llvm::enumerate(*settings)) {
      std::string name = names ? cast<StringAttr>(names[index]).str() : "";
      if (name.empty())
        name = std::to_string(index);
      else if (!llvm::isDigit(name.front()))
        name = llvm::formatv("'{0}'", name).str();
      std::string description = llvm::formatv(
          "{0} {1} of {2}", isInputs ? "input" : "result", name, module);
      FailureOr<Value> converted =
          convert(leaves[index], setting.leaf,
                  {entry, inModule(call.getLoc(), call.getPath()), description,
                   setting.isNamed});
      if (failed(converted))
        return failure();
      leaves[index] = *converted;
    }
  }
  return success();
}

/// Whether the use's owner still verifies when the operand gains a layout.
static bool acceptsLayout(OpOperand &use) {
  Operation *user = use.getOwner();
  if (auto structured = dyn_cast<DestinationStyleOpInterface>(user))
    return structured.isDpsInput(&use);
  if (isa<func::ReturnOp>(user))
    return cast<func::FuncOp>(user->getParentOp()).isPublic();
  return isa<CallOp, YieldOp, FromLocalOp, RedistributeOp, tensor::CastOp,
             tensor::CollapseShapeOp, tensor::ExpandShapeOp,
             tensor::ExtractSliceOp, tensor::ExtractOp, tensor::ConcatOp>(user);
}

/// Replaces the uses of `unplaced`. Those that cannot take a type with a layout
/// get `replacement` through a cast.
void BoundaryInserter::replace(Value unplaced, Value replacement) {
  if (unplaced.getType() != replacement.getType()) {
    unplaced.replaceUsesWithIf(replacement, acceptsLayout);
    if (unplaced.use_empty())
      return;
    auto cast = tensor::CastOp::create(builder, replacement.getLoc(),
                                       unplaced.getType(), replacement);
    inferKind(cast);
    replacement = cast;
  }
  unplaced.replaceAllUsesWith(replacement);
}

LogicalResult BoundaryInserter::processCall(CallOp call) {
  Block &body = *call.getBody();
  builder.setInsertionPoint(call);
  SmallVector<Value> inputs(call.getInputs());
  if (failed(convertSide(call, Side::Inputs, inputs)))
    return failure();
  for (auto [argument, input] : llvm::zip_equal(body.getArguments(), inputs))
    replace(argument, input);

  if (failed(processBlock(body)))
    return failure();
  body.walk([&](Operation *op) {
    op->setLoc(inModule(op->getLoc(), call.getPath()));
  });
  SmallVector<Value> results(body.getTerminator()->getOperands());
  body.getTerminator()->erase();
  call->getBlock()->getOperations().splice(call->getIterator(),
                                           body.getOperations());

  builder.setInsertionPoint(call);
  if (failed(convertSide(call, Side::Outputs, results)))
    return failure();
  for (auto [result, value] : llvm::zip_equal(call.getResults(), results))
    replace(result, value);
  call.erase();
  return success();
}

LogicalResult BoundaryInserter::processBlock(Block &block) {
  for (Operation &op : llvm::make_early_inc_range(block)) {
    if (auto call = dyn_cast<CallOp>(op)) {
      if (failed(processCall(call)))
        return failure();
      continue;
    }
    if (auto loop = dyn_cast<LoopLikeOpInterface>(op))
      for (auto [carried, init] :
           llvm::zip(loop.getRegionIterArgs(), loop.getInits()))
        kinds[carried] = kinds.lookup(init);
    for (Region &region : op.getRegions())
      for (Block &nested : region)
        if (failed(processBlock(nested)))
          return failure();
    inferKind(&op);
  }
  return success();
}

void BoundaryInserter::inferKind(Operation *op) {
  EagerKind kind = EagerKind::Whole;
  if (reentries.contains(op)) {
    if (!getLayout(op->getResult(0).getType()).isReplicated())
      kind = EagerKind::Local;
  } else if (isa<FromLocalOp, RedistributeOp>(op)) {
    kind = EagerKind::DTensor;
  } else {
    op->walk([&](Operation *nested) {
      for (Value operand : nested->getOperands())
        if (isa<TensorType>(operand.getType()))
          kind = std::max(kind, kinds.lookup(operand));
    });
  }
  for (Value result : op->getResults())
    kinds[result] = kind;
}

/// Makes each result what eager PyTorch would return: a DTensor, a local shard,
/// or a plain replicated tensor.
void BoundaryInserter::settleResults() {
  for (OpOperand &result : function.front().getTerminator()->getOpOperands()) {
    unsigned index = result.getOperandNumber();
    Value value = result.get();
    if (!isGlobal(value.getType()) ||
        function.getResultAttr(index, attr_names::gradientOf))
      continue;
    bool isState = function.getResultAttr(index, attr_names::state) &&
                   !function.getResultAttr(index, attr_names::writes) &&
                   !function.getResultAttr(index, attr_names::layout);
    EagerKind kind = isState ? EagerKind::DTensor : kinds.lookup(value);
    if (kind == EagerKind::DTensor)
      function.setResultAttr(index, attr_names::distributed,
                             builder.getUnitAttr());
    if (isState || function.getResultAttr(index, attr_names::writes))
      continue;
    if (function.getResultAttr(index, attr_names::layout)) {
      builder.setInsertionPoint(result.getOwner());
      if (isPlaced(value.getType()))
        result.set(tensor::CastOp::create(
            builder, value.getLoc(), getPlainType(value.getType()), value));
    } else if (reentries.contains(value.getDefiningOp())) {
      result.set(value.getDefiningOp()->getOperand(0));
    } else if (kind == EagerKind::Whole && isUnplaced(value.getType())) {
      function.setResultAttr(
          index, attr_names::layout,
          getLayoutAttr(getReplicatedType(value.getType(), mesh)));
    }
  }
  updateSignature(function);
}

LogicalResult BoundaryInserter::run() {
  for (BlockArgument argument : function.getArguments()) {
    unsigned index = argument.getArgNumber();
    auto layout =
        function.getArgAttrOfType<LayoutAttr>(index, attr_names::layout);
    bool differsByRank =
        layout && !llvm::all_of(layout.getPlacements().getValue(),
                                std::mem_fn(&Placement::isReplicate));
    if (isPlaced(argument.getType()) ||
        function.getArgAttr(index, attr_names::distributed) ||
        (differsByRank && function.getArgAttr(index, attr_names::parameter)))
      kinds[argument] = EagerKind::DTensor;
    else if (differsByRank)
      kinds[argument] = EagerKind::Local;
    if (failed(placeParameter(argument)))
      return failure();
  }
  if (failed(processBlock(function.front())))
    return failure();
  // A boundary may have declared an argument to be a shard after its first uses
  // were visited, so the kinds are inferred again.
  for (Operation &op : function.front())
    inferKind(&op);
  if (failed(checkGradientClaims(function, localLeaves, [&](Value value) {
        return kinds.lookup(value) == EagerKind::DTensor;
      })))
    return failure();
  if (function.isPublic())
    settleResults();
  for (Operation *reentry : reentries)
    if (reentry->use_empty())
      reentry->erase();
  return success();
}

namespace {
struct InsertBoundariesPass
    : dtensor::impl::InsertBoundariesPassBase<InsertBoundariesPass> {
  void runOnOperation() override {
    // Every pipeline starts with this pass, so the size limits are checked
    // here.
    if (failed(verifyLimits(getOperation())))
      return signalPassFailure();
    markFunctionCalls(getOperation());
    auto plans = getOperation().getOps<PlanOp>();
    PlanOp plan = plans.empty() ? PlanOp() : *plans.begin();
    PlanIndex index(plan);
    for (func::FuncOp function : getOperation().getOps<func::FuncOp>()) {
      // A function that this pass has already seen is skipped. Its calls are
      // gone, so the kinds of its results could not be inferred again.
      bool isDone = !plan && function->hasAttr(attr_names::mesh) &&
                    function.getOps<CallOp>().empty();
      if (function.isExternal() || function->hasAttr(attr_names::perRank) ||
          isDone)
        continue;
      if (plan && plan.getStrict())
        function->setAttr(attr_names::strict, UnitAttr::get(&getContext()));
      FailureOr<MeshAttr> mesh =
          resolveMesh(function, plan ? plan.getMesh() : MeshAttr());
      if (failed(mesh) ||
          failed(BoundaryInserter(function, *mesh, index).run()))
        return signalPassFailure();
    }
    if (failed(index.verifyAllMatched()))
      return signalPassFailure();
    if (plan)
      plan.erase();
  }
};
} // namespace
